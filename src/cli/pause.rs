//! `solocron pause` and `solocron resume`

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, JobOrAll, TableArgs};
use super::{job_name, print};
use crate::control::Request;
use crate::crontab::edits;
use crate::fleet;
use crate::model::{Author, Level, Milestone, Name, Notice, Pause};
use crate::state::{StateDir, log, pauses};
use crate::sys::{hostname, user};
use crate::units::parse_duration;

#[derive(clap::Args)]
pub struct PauseArgs {
    #[command(flatten)]
    target: JobOrAll,
    /// Resume by itself after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = parse_duration)]
    duration: Option<Duration>,
    /// Why, for `status`, `why` and the log; up to 200 characters
    #[arg(long, value_name = "TEXT", value_parser = Pause::parse_reason)]
    reason: Option<String>,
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

pub fn pause(state: StateDir, args: PauseArgs) -> Result<ExitCode> {
    let PauseArgs { target: JobOrAll { job, .. }, duration, reason, table } = args;
    let context = Context::new(state, &table)?;
    let job = job_name::resolve_if_given(&context, job.as_deref())?;
    let request = Request::Pause { job: job.clone(), duration, reason: reason.clone(), sudo_user: sudo_user() };
    let pause = |author| Some(Pause::starting(Timestamp::now(), duration).made_by(author, reason));
    set(context, &request, job, pause)
}

pub fn resume(state: StateDir, ResumeArgs { target: JobOrAll { job, .. }, table }: ResumeArgs) -> Result<ExitCode> {
    let context = Context::new(state, &table)?;
    let job = job_name::resolve_if_given(&context, job.as_deref())?;
    let request = Request::Resume { job: job.clone(), sudo_user: sudo_user() };
    set(context, &request, job, |_| None)
}

fn sudo_user() -> Option<String> {
    std::env::var("SUDO_USER").ok()
}

/// Sends the request to the daemon. With no daemon it sets the `pause` itself, or resumes if that is None.
fn set(
    context: Context,
    request: &Request,
    job: Option<Name>,
    pause: impl FnOnce(Author) -> Option<Pause>,
) -> Result<ExitCode> {
    // Pauses belong to the state folder, so its daemon must hear of them whichever table was named.
    let daemon = match context.daemon()? {
        Some(daemon) => Some(daemon),
        None => context.any_daemon()?,
    };
    let summary = match daemon {
        Some(daemon) => daemon.ask(request, |_| {})?,
        None => {
            let author = Author::new(user::uid(), user::name_of(user::uid()), sudo_user().as_deref(), hostname());
            set_without_daemon(&context, job.as_ref(), pause(author.clone()).as_ref(), &author)?
        }
    };
    writeln!(std::io::stdout(), "{summary}")?;
    Ok(ExitCode::SUCCESS)
}

fn set_without_daemon(context: &Context, job: Option<&Name>, pause: Option<&Pause>, author: &Author) -> Result<String> {
    let (mut table, jobs) = context.jobs_with_store(job)?;
    edits::follow_last_daemon(&context.state, &mut table);
    fleet::pause::set(&context.state, &table, &jobs, job.is_none(), pause)?;
    // The next daemon follows each line from the name that the last one knew, however often it is edited until then.
    let edited = || jobs.iter().filter_map(|job| table.earlier_names.get_key_value(&job.name));
    match pause {
        Some(_) => pauses::rename(&context.state, edited())?,
        None => drop(pauses::change(&context.state, edited().map(|(_, earlier)| earlier), None)?),
    }
    let summary = Pause::summary(pause, &jobs, &print::zone());
    let notice = Notice::new(Timestamp::now(), Level::Info, None, Pause::log_message(pause, &summary, author));
    // The change is in force, whether or not it can be logged.
    if let Err(error) = log::append(&context.state, &Notice { milestone: Some(Milestone::PausesChanged), ..notice }) {
        print::to_stderr(format_args!("{error:#}"));
    }
    Ok(summary)
}
