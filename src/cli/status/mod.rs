//! `solocron status`

mod text;

use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, TableArgs};
use super::layout::Screen;
use super::print;
use crate::control::{Frame, Reply, Request};
use crate::daemon::{InvalidTable, books, fleet};
use crate::engine::{Input, Now};
use crate::journal::pauses;
use crate::model::text::printable;
use crate::model::{Health, Holder, Name, RunSpec, StateDir, Status, Trigger, unknown_job};
use crate::process::tree::{self, LiveRun};
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;

#[derive(clap::Args)]
pub struct Args {
    /// Only this job
    job: Option<Name>,
    /// Exit 0 if the daemon is running and able to do its work, else 1
    #[arg(long, conflicts_with = "job")]
    health: bool,
    /// Print one JSON object a line: a line for each job, or with --health one for the daemon
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let (context, mut screen) = (Context::new(state, &args.table)?, Screen::new());
    if args.health {
        // A health check's output ends up in logs, where the page's token has no place.
        let health = Health { page: None, ..ask(&context, &Request::Health)?.unwrap_or_default().daemon };
        let _ = match args.json {
            true => print::json(&mut screen.out, &health),
            false => text::daemon(&mut screen, &health, Timestamp::now()),
        };
        return Ok(if health.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let status = snapshot(&context, args.job.as_ref())?;
    if args.json {
        status.jobs.iter().try_for_each(|job| print::json(&mut screen.out, job))?;
        let errors = status.daemon.problems.iter().filter(|problem| problem.is_error()).map(ToString::to_string);
        status.daemon.faults.iter().cloned().chain(errors).for_each(|trouble| print::complain(printable(&trouble)));
    } else {
        text::status(&mut screen, &status, args.job.is_some(), Timestamp::now())?;
    }
    screen.out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// None with no daemon.
pub fn ask(context: &Context, request: &Request) -> Result<Option<Status>> {
    let Some(daemon) = context.daemon()? else { return Ok(None) };
    let mut status = Status::default();
    daemon.ask(request, |frame| match frame {
        Frame::Message(Reply::Health(health)) => status.daemon = health,
        Frame::Message(Reply::Job(job)) => status.jobs.push(*job),
        _ => {}
    })?;
    Ok(Some(status))
}

/// The status of one job or all: from the daemon, or with none from the state folder.
pub fn snapshot(context: &Context, name: Option<&Name>) -> Result<Status> {
    if let Some(status) = ask(context, &Request::Status { job: name.cloned() })? {
        return Ok(status);
    }
    let loaded = context.load();
    if loaded.rejected {
        return Err(InvalidTable(loaded.problems).into());
    }
    let table = Arc::new(loaded.table);
    if let Some(name) = name.filter(|name| table.job(name).is_none()) {
        return Err(unknown_job(name, table.jobs.iter().map(|job| &job.name)));
    }
    let (now, (_, mut engine)) =
        (Now { wall: Timestamp::now(), uptime: uptime() }, books::open(&context.state, table.clone()));
    engine.step(now, Input::Pauses(pauses::load(&context.state)?));
    for (run, LiveRun { job, process, .. }) in tree::orphaned_runs(&context.state, &table) {
        let spec = RunSpec::on_request(run, job.name.clone(), Trigger::Schedule, process.started, None);
        engine.step(now, Input::Adopt { spec, lock: None, kin: Vec::new(), holder: Holder::of(&process) });
    }
    let jobs: Vec<_> = table.jobs.iter().filter(|job| name.is_none_or(|name| *name == job.name)).cloned().collect();
    let statuses = engine.status(now.wall, |job| name.is_none_or(|name| *name == job.name), ProcessId::is_alive);
    Ok(fleet::complete(
        &jobs,
        Status { daemon: Health { problems: loaded.problems, ..Health::default() }, jobs: statuses },
    ))
}
