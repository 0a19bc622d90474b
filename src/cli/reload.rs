//! `solocron reload`

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context as _, Result};

use super::context::{Context, TableArgs};
use super::exit_status::INVALID_TABLE;
use super::print;
use crate::control::{Frame, Reply, Request};
use crate::model::Problem;
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let daemon = Context::new(state, &args.table)?
        .daemon()?
        .context("no daemon runs this table; `solocron check` tries it without one")?;
    let mut problems = Vec::new();
    let summary = daemon.ask(&Request::Reload, |frame| {
        if let Frame::Message(Reply::Problem(problem)) = frame {
            problems.push(problem);
        }
    })?;
    print::problems(&problems);
    let _ = writeln!(std::io::stdout(), "{summary}");
    Ok(if problems.iter().any(Problem::is_error) { ExitCode::from(INVALID_TABLE) } else { ExitCode::SUCCESS })
}
