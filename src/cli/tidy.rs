//! `solocron tidy`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::daemon::upkeep::{self, Tidied, Unread};
use crate::model::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The folder and its limits, as the daemon gives them
    #[arg(long, hide = true, value_name = "JSON")]
    for_daemon: Option<String>,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let Some(order) = args.for_daemon else {
        return upkeep::tidy(&state, upkeep::retention(&state), Unread::Delay).map(|_| ExitCode::SUCCESS);
    };
    let (state, retention, unread) = serde_json::from_str(&order)?;
    Ok(match upkeep::tidy(&state, retention, unread) {
        Ok(Tidied::Fully) => ExitCode::SUCCESS,
        Ok(Tidied::ExceptUnread) => ExitCode::from(upkeep::SPARED),
        // The daemon listens to standard output alone.
        Err(error) => write!(io::stdout(), "{error:#}").map(|()| ExitCode::FAILURE)?,
    })
}
