//! `solocron tidy`: removes what has expired from the state folder. The daemon runs it as a child.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use crate::history::retention;
use crate::history::retention::{Tidied, UnreadLogs};
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The folder and its limits, as the daemon gives them
    #[arg(long, hide = true, value_name = "JSON")]
    for_daemon: Option<String>,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let Some(request) = args.for_daemon else {
        retention::tidy(&state, retention::limits(&state), UnreadLogs::KeepUnlessFull)?;
        return Ok(ExitCode::SUCCESS);
    };
    let (state, retention, unread) = serde_json::from_str(&request)?;
    Ok(match retention::tidy(&state, retention, unread) {
        Ok(Tidied::Fully) => ExitCode::SUCCESS,
        Ok(Tidied::ExceptUnread) => ExitCode::from(retention::EXIT_UNREAD_LOGS),
        // The daemon reads only standard output.
        Err(error) => {
            write!(io::stdout(), "{error:#}")?;
            ExitCode::FAILURE
        }
    })
}
