//! What the program does when it is called through a link with another name.

mod cron;
mod supercronic;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;

use super::crontab;
use crate::model::StateDir;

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
    let state = StateDir::locate(variable("SOLOCRON_STATE_DIR").as_deref().map(Path::new));
    Some(state.and_then(|state| run(state, arguments)))
}

/// With no flags of solocron's own, these command lines can be told of a table or state folder only this way.
fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}
