//! `solocron stop`

use std::collections::BTreeMap;
use std::io::Write;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::context::{Context, TableArgs, Which};
use super::print;
use crate::control::{Frame, Reply, Request};
use crate::daemon::books;
use crate::model::{Halt, Name, RunId, StateDir, Trigger, unknown_job};
use crate::process::Ending;
use crate::process::tree::{self, LiveRun, ProcessTree};
use crate::sys::clock::uptime;
use crate::sys::signal::Signal;
use crate::units::count;

const LOOK: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: Which,
    /// Give each run its `shutdown_wait` first, as a stopping daemon does
    #[arg(long)]
    graceful: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let (context, job) = (Context::new(state, &args.table)?, args.which.job);
    let stopped = match context.daemon()? {
        Some(daemon) => {
            let mut stopped = 0;
            daemon.ask(&Request::Stop { job, graceful: args.graceful }, |frame| {
                stopped += usize::from(matches!(frame, Frame::Message(Reply::Stopping(_))))
            })?;
            stopped
        }
        None => without_daemon(&context, job.as_ref(), if args.graceful { Halt::Shutdown } else { Halt::Stop })?,
    };
    writeln!(
        std::io::stdout(),
        "{}",
        if stopped == 0 { "nothing was running".into() } else { format!("stopped {}", count(stopped as u64, "run")) }
    )?;
    Ok(ExitCode::SUCCESS)
}

/// Works from the event log as well as the table, so neither a broken table nor a lost log hides a run.
fn without_daemon(context: &Context, name: Option<&Name>, halt: Halt) -> Result<usize> {
    let (table, meant) = (Arc::new(context.load().table), |job: &Name| name.is_none_or(|name| name == job));
    let open_runs = || books::open(&context.state, table.clone()).1.ledger.open_runs().clone();
    let (logged, asked) = (open_runs(), uptime());
    let is_guard = |run: &RunId| logged.get(run).is_some_and(|open| open.start.trigger == Trigger::Lock);
    let mut orphans = tree::live_runs(&context.state, &table);
    orphans.retain(|run, live| meant(&live.job.name) && !is_guard(run));
    let found = orphans.iter().map(|(run, live)| (*run, (live.job.name.clone(), live.marker.runner)));
    let mut runs: BTreeMap<_, _> =
        logged.iter().map(|(run, open)| (*run, (open.start.job.clone(), open.runner))).chain(found).collect();
    runs.retain(|run, (job, runner)| meant(job) && !is_guard(run) && runner.signal(halt.signal()));
    orphans.retain(|run, _| !runs.contains_key(run));
    let stopped = runs.len() + orphans.len();
    if let Some(name) = name.filter(|name| stopped == 0 && table.job(name).is_none()) {
        return Err(unknown_job(name, table.jobs.iter().map(|job| &job.name)));
    }
    for (run, LiveRun { job, .. }) in orphans {
        let mut tree = ProcessTree::orphaned(&context.state, run, Some(job.clone()));
        let ending = Ending::begin(&tree.find(), Signal::SIGTERM, uptime() + job.grace(halt == Halt::Shutdown));
        while let Some(process) = tree.find().first() {
            if ending.is_stuck(uptime()) {
                print::complain(format_args!("pid {} of job {} cannot be ended", process.id.pid, job.name));
                break;
            }
            ending.advance(uptime(), || tree.find());
            std::thread::sleep(LOOK);
        }
    }
    let allowed = |job: &Name| {
        let settings = table.job(job).map(|job| job.settings.clone()).unwrap_or_default();
        let wait = if halt == Halt::Shutdown { settings.shutdown_wait? } else { Duration::ZERO };
        Some(wait + settings.grace(false) + Duration::from_secs(5))
    };
    while !runs.is_empty() {
        let waited = uptime() - asked;
        let overdue = |(job, _): &(Name, _)| allowed(job).is_some_and(|allowed| waited > allowed);
        ensure!(
            !runs.values().all(overdue),
            "{} cannot be ended; `solocron status` names the processes",
            count(runs.len() as u64, "run")
        );
        std::thread::sleep(LOOK);
        let open = open_runs();
        runs.retain(|run, (_, runner)| runner.is_alive() && (open.contains_key(run) || !logged.contains_key(run)));
    }
    Ok(stopped)
}
