//! `solocron tidy`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::history::retention;
use crate::history::retention::{Tidied, Unread};
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The folder and its limits, as the daemon gives them
    #[arg(long, hide = true, value_name = "JSON")]
    for_daemon: Option<String>,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let Some(order) = args.for_daemon else {
        return retention::tidy(&state, retention::limits(&state), Unread::Delay).map(|_| ExitCode::SUCCESS);
    };
    let (state, retention, unread) = serde_json::from_str(&order)?;
    Ok(match retention::tidy(&state, retention, unread) {
        Ok(Tidied::Fully) => ExitCode::SUCCESS,
        Ok(Tidied::ExceptUnread) => ExitCode::from(retention::SPARED),
        // The daemon listens to standard output alone.
        Err(error) => write!(io::stdout(), "{error:#}").map(|()| ExitCode::FAILURE)?,
    })
}
