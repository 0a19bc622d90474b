//! `solocron stop`

use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use super::context::{Context, JobOrAll, TableArgs};
use super::{job_name, print};
use crate::control::{Frame, Reply, Request};
use crate::crontab::edits;
use crate::fleet;
use crate::model::{Name, StopMode, Table};
use crate::run::stop;
use crate::state::StateDir;
use crate::units::count;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    target: JobOrAll,
    /// Give each run on this host its `shutdown_wait` first, as a stopping daemon does; implies --local
    #[arg(long)]
    graceful: bool,
    /// Leave the runs on the fleet's other hosts alone
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, Args { target: JobOrAll { job, .. }, graceful, local, table }: Args) -> Result<ExitCode> {
    let context = Context::new(state, &table)?;
    let job = job_name::resolve_if_given(&context, job.as_deref())?;
    let (mut runs, local) = (0, local || graceful);
    // A daemon that is stopped or hangs must not keep a run from being ended.
    let is_silent = context.has_silent_daemon()?;
    let daemon = if is_silent {
        print::to_stderr("the daemon does not answer, so its runners are asked directly");
        None
    } else {
        context.daemon()?
    };
    match daemon {
        Some(daemon) => {
            daemon.ask(&Request::Stop { job, graceful, local }, |frame| {
                if let Frame::Message(Reply::Stopping(_)) = frame {
                    runs += 1;
                }
            })?;
        }
        None => {
            let mode = if graceful { StopMode::Graceful } else { StopMode::Immediate };
            let (mut table, mut here) = (context.load().table, HashSet::new());
            let earlier_names = job.as_ref().map(|job| names_before_edits(&context.state, &mut table, job));
            for name in earlier_names.iter().flatten().map(Some).chain([job.as_ref()]) {
                let stopped = stop::without_daemon(&context.state, &table, name, mode, is_silent)?;
                stopped.stuck.iter().for_each(print::to_stderr);
                here.extend(stopped.runs);
            }
            let is_chosen = |name| !local && job.as_ref().is_none_or(|job| job == name);
            let jobs: Vec<_> = table.jobs.iter().filter(|job| is_chosen(&job.name)).cloned().collect();
            runs = here.len() + fleet::stop::elsewhere(&jobs, &here)?.len();
        }
    }
    let summary =
        if runs == 0 { "nothing was running".into() } else { format!("stopped {}", count(runs as u64, "run")) };
    writeln!(std::io::stdout(), "{summary}")?;
    Ok(ExitCode::SUCCESS)
}

/// The earlier names of a crontab line under which it has runs that are running or owed.
fn names_before_edits(state: &StateDir, table: &mut Table, job: &Name) -> BTreeSet<Name> {
    let is_line = table.job(job).is_some_and(|job| job.origin.crontab);
    let Some(Ok(ledger)) = is_line.then(|| edits::restore_ledger(state, table)) else { return BTreeSet::new() };
    let running = ledger.open_runs().values().filter(|open| open.runner.is_alive()).map(|open| &open.start);
    let names = running.chain(ledger.owed()).filter(|event| event.is_about_job()).map(|event| &event.job);
    names.filter(|name| *name != job && ledger.present_name(name) == job).cloned().collect()
}
