//! What the program does when it is called through a link with another name.

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use super::context::path_from_env;
use super::crontab;
use super::daemon::{cron, supercronic};
use crate::state::StateDir;

/// Maintain a user's crontab
#[derive(Parser)]
#[command(name = "crontab", display_name = "solocron", version)]
struct Crontab {
    #[command(flatten)]
    args: crontab::Args,
}

/// None when the name is not one that stands for another program.
pub fn dispatch(arguments: &[OsString]) -> Option<Result<ExitCode>> {
    let run: fn(StateDir, &[OsString]) -> Result<ExitCode> =
        match Path::new(arguments.first()?).file_name()?.to_str()? {
            "crontab" => |state, arguments| crontab::run(state, Crontab::parse_from(arguments).args),
            "cron" => cron::cron,
            "crond" => cron::crond,
            // Its releases are named after their platform, as supercronic-linux-amd64.
            name if name.starts_with("supercronic") => supercronic::run,
            _ => return None,
        };
    let state = StateDir::locate(path_from_env("SOLOCRON_STATE_DIR").as_deref());
    Some(state.and_then(|state| run(state, arguments)))
}
