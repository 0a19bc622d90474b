//! Stops the runs that no daemon is following. A daemon uses [`signal_runners`] for those too.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::orphan::OrphanedRun;
use super::tree::{self, LiveRun};
use crate::engine::{Ledger, OpenRun};
use crate::model::{Name, RunId, StopMode, Table, Trigger, unknown_job};
use crate::state::{StateDir, checkpoint};
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;
use crate::units::count;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a runner gets to log its exit, on top of the time that its job's settings allow.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// A run whose runner has been asked to stop.
pub struct Signalled {
    job: Name,
    runner: ProcessId,
}

pub struct Stopped {
    pub runs: usize,
    /// A message for each process that KILL did not end.
    pub stuck: Vec<String>,
}

/// Signals the runner of each open run that `is_chosen` picks, and returns those that were alive. A run of
/// `solocron lock` is no run of a job, even under a job's name, and is left alone.
pub fn signal_runners(
    ledger: &Ledger,
    mode: StopMode,
    is_chosen: impl Fn(RunId, &Name) -> bool,
) -> BTreeMap<RunId, Signalled> {
    let mut signalled = BTreeMap::new();
    for (run, OpenRun { start, runner, .. }) in ledger.open_runs() {
        if start.trigger != Trigger::Lock && is_chosen(*run, &start.job) && runner.signal(mode.signal()) {
            signalled.insert(*run, Signalled { job: start.job.clone(), runner: *runner });
        }
    }
    signalled
}

/// Stops the runs of one job, or of all, and waits until they have ended.
///
/// It finds them in the event log and among the processes, so neither a broken table nor a lost log hides a run.
pub fn without_daemon(state: &StateDir, table: &Table, name: Option<&Name>, mode: StopMode) -> Result<Stopped> {
    let is_chosen = |job: &Name| name.is_none_or(|name| name == job);
    let restored = checkpoint::restore(state).ok();
    let (ledger, mut log) = restored.map(|restored| (restored.ledger, Some(restored.follower))).unwrap_or_default();
    let mut signalled = signal_runners(&ledger, mode, |_, job| is_chosen(job));
    let mut orphans = Vec::new();
    for (run, LiveRun { marker, job, .. }) in tree::live_runs(state, table) {
        let is_lock_command = ledger.open_runs().get(&run).is_some_and(|open| open.start.trigger == Trigger::Lock);
        if !is_chosen(&job.name) || is_lock_command || signalled.contains_key(&run) {
            continue;
        }
        if marker.runner.signal(mode.signal()) {
            signalled.insert(run, Signalled { job: job.name.clone(), runner: marker.runner });
        } else {
            let mut orphan = OrphanedRun::find(state, run, Some(job.clone()));
            orphan.stop(mode);
            orphans.push((job.name.clone(), orphan));
        }
    }
    let runs = signalled.len() + orphans.len();
    if let Some(name) = name.filter(|name| runs == 0 && table.job(name).is_none()) {
        return Err(unknown_job(name, table.jobs.iter().map(|job| &job.name)));
    }

    let began = uptime();
    let stuck = terminate(orphans);
    while !signalled.is_empty() {
        let is_overdue =
            |run: &Signalled| time_allowed(table, &run.job, mode).is_some_and(|limit| uptime() - began > limit);
        ensure!(
            !signalled.values().all(is_overdue),
            "{} cannot be ended; `solocron status` names the processes",
            count(signalled.len() as u64, "run")
        );
        std::thread::sleep(POLL_INTERVAL);
        // A runner outlives its run while it reads the output of detached processes.
        if let Some(log) = &mut log {
            // After an error the next round reads the same events.
            let _ = log.read(|event| {
                if event.kind.is_final() {
                    signalled.remove(&event.run);
                }
            });
        }
        signalled.retain(|_, run| run.runner.is_alive());
    }
    Ok(Stopped { runs, stuck })
}

/// Waits until each orphaned run has ended or is stuck, and returns a message for each that is stuck.
fn terminate(mut orphans: Vec<(Name, OrphanedRun)>) -> Vec<String> {
    let mut stuck = Vec::new();
    while !orphans.is_empty() {
        orphans.retain_mut(|(job, orphan)| {
            orphan.poll();
            let Some(process) = orphan.oldest() else { return false };
            let is_stuck = orphan.is_stuck();
            if is_stuck {
                stuck.push(format!("pid {} of job {job} cannot be ended", process.id.pid));
            }
            !is_stuck
        });
        std::thread::sleep(POLL_INTERVAL);
    }
    stuck
}

/// How long a runner may take to stop its run. None means for ever.
fn time_allowed(table: &Table, job: &Name, mode: StopMode) -> Option<Duration> {
    let supervision = table.job(job).map(|job| job.supervision.clone()).unwrap_or_default();
    let wait = if mode == StopMode::Graceful { supervision.shutdown_wait? } else { Duration::ZERO };
    Some(wait + supervision.kill_delay() + EXIT_TIMEOUT)
}
