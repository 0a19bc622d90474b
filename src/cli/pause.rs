//! `solocron pause` and `solocron resume`

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, JobOrAll, TableArgs};
use super::print;
use crate::control::Request;
use crate::model::{Name, Pause};
use crate::state::StateDir;
use crate::store;
use crate::units::parse_duration;

#[derive(clap::Args)]
pub struct PauseArgs {
    #[command(flatten)]
    target: JobOrAll,
    /// Resume by itself after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    table: TableArgs,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    #[command(flatten)]
    target: JobOrAll,
    #[command(flatten)]
    table: TableArgs,
}

pub fn pause(
    state: StateDir,
    PauseArgs { target: JobOrAll { job, .. }, duration, table }: PauseArgs,
) -> Result<ExitCode> {
    let request = Request::Pause { job: job.clone(), duration };
    set(Context::new(state, &table)?, &request, job, Some(Pause::starting(Timestamp::now(), duration)))
}

pub fn resume(state: StateDir, ResumeArgs { target: JobOrAll { job, .. }, table }: ResumeArgs) -> Result<ExitCode> {
    set(Context::new(state, &table)?, &Request::Resume { job: job.clone() }, job, None)
}

fn set(context: Context, request: &Request, job: Option<Name>, pause: Option<Pause>) -> Result<ExitCode> {
    // Pauses belong to the state folder, so its daemon must hear of them whichever table was named.
    let daemon = match context.daemon()? {
        Some(daemon) => Some(daemon),
        None => context.any_daemon()?,
    };
    let summary = match daemon {
        Some(daemon) => daemon.ask(request, |_| {})?,
        None => {
            let jobs = context.jobs_with_store(job.as_ref())?;
            store::set_pause(&context.state, &jobs, pause)?;
            Pause::summary(pause, &jobs, &print::zone())
        }
    };
    writeln!(std::io::stdout(), "{summary}")?;
    Ok(ExitCode::SUCCESS)
}
