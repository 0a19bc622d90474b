//! `solocron status`

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, TableArgs};
use super::print;
use crate::control::{Frame, Reply, Request};
use crate::daemon::{InvalidTable, books, fleet, survivors};
use crate::engine::{Input, Now};
use crate::journal::pauses;
use crate::model::text::printable;
use crate::model::units::show_age;
use crate::model::{Health, Holder, JobState, JobStatus, Name, RunSpec, StateDir, Status, Trigger, What, unknown_job};
use crate::schedule::Zone;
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
    let (context, mut out) = (Context::new(state, &args.table)?, print::stdout());
    if args.health {
        let health = ask(&context, &Request::Health)?.unwrap_or_default().daemon;
        let _ =
            if args.json { print::json(&mut out, &health) } else { daemon_lines(&mut out, &health, Timestamp::now()) };
        return Ok(if health.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let status = snapshot(&context, args.job.as_ref())?;
    if args.json {
        status.jobs.iter().try_for_each(|job| print::json(&mut out, job))?;
        let errors = status.daemon.problems.iter().filter(|problem| problem.is_error()).map(ToString::to_string);
        status.daemon.faults.iter().cloned().chain(errors).for_each(|trouble| print::complain(printable(&trouble)));
    } else {
        text(&mut out, &status, &print::zone(), Timestamp::now())?;
    }
    out.flush()?;
    Ok(ExitCode::SUCCESS)
}

fn ask(context: &Context, request: &Request) -> Result<Option<Status>> {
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
    for (run, (_, job, oldest)) in survivors::of_table(&context.state, &table) {
        let spec = RunSpec::on_request(run, job.name.clone(), Trigger::Schedule, oldest.started, None);
        engine.step(now, Input::Adopt { spec, lock: None, kin: Vec::new(), holder: Holder::of(&oldest) });
    }
    let jobs: Vec<_> = table.jobs.iter().filter(|job| name.is_none_or(|name| *name == job.name)).cloned().collect();
    let statuses = engine.status(now.wall, |job| name.is_none_or(|name| *name == job.name), ProcessId::is_alive);
    Ok(fleet::complete(
        &jobs,
        Status { daemon: Health { problems: loaded.problems, ..Health::default() }, jobs: statuses },
    ))
}

fn daemon_lines(out: &mut impl Write, health: &Health, now: Timestamp) -> io::Result<()> {
    match (health.pid, health.since) {
        (Some(pid), Some(since)) => writeln!(out, "daemon: running, pid {pid}, up {}", show_age(since, now))?,
        _ => writeln!(out, "daemon: not running, so no job starts on schedule")?,
    }
    health.faults.iter().try_for_each(|fault| writeln!(out, "error: {}", printable(fault)))?;
    health
        .problems
        .iter()
        .try_for_each(|problem| writeln!(out, "{}: {}", problem.level, printable(&problem.to_string())))
}

fn text(out: &mut impl Write, status: &Status, zone: &Zone, now: Timestamp) -> io::Result<()> {
    daemon_lines(out, &status.daemon, now)?;
    status.daemon.page.iter().try_for_each(|page| writeln!(out, "page: {page}"))?;
    let head = ["JOB", "STATE", "LAST RUN", "NEXT RUN"].map(str::to_owned);
    let rows: Vec<_> = [head].into_iter().chain(status.jobs.iter().map(|job| row(job, now))).collect();
    writeln!(out)?;
    print::columns(out, &rows)?;
    for job in &status.jobs {
        if let Some(blocked) = &job.blocked {
            let series = if blocked.skips > 1 {
                format!("skipped {} times in a row since", blocked.skips)
            } else {
                "skipped at".into()
            };
            writeln!(
                out,
                "\nerror: {}: {series} {}\n  {}",
                job.job,
                zone.wall_time(blocked.since),
                blocked.latest.detail(zone)
            )?;
        }
    }
    Ok(())
}

fn row(job: &JobStatus, now: Timestamp) -> [String; 4] {
    let mut state: Vec<String> = match &job.running[..] {
        [] => Vec::new(),
        [run] => vec![format!("running {}, pid {}", show_age(run.since, now), run.pid)],
        runs => vec![format!("{} running", runs.len())],
    };
    state.extend((job.queued > 0).then(|| format!("{} queued", job.queued)));
    state.extend(
        job.pause
            .map(|pause| pause.until.map_or("paused".into(), |until| format!("paused for {}", show_age(now, until)))),
    );
    state.extend((job.state == JobState::Disabled).then(|| "disabled".into()));
    let last = job.last_exit.as_ref().and_then(|event| match &event.what {
        What::Exit(exit) => Some(format!("{} {} ago", exit.outcome, show_age(event.time, now))),
        _ => None,
    });
    let state = if state.is_empty() { "idle".into() } else { state.join(", ") };
    [
        job.job.to_string(),
        state,
        last.unwrap_or("-".into()),
        job.next.map_or("-".into(), |next| format!("in {}", show_age(now, next))),
    ]
}
