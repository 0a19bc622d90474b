//! Asks runners to stop, and stops the runs that no daemon is following.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result};

use super::live::{LiveRun, live_runs};
use super::orphan::OrphanedRun;
use crate::engine::{Ledger, OpenRun};
use crate::lock::proc_scan::Scan;
use crate::model::{Name, RunId, StopMode, Table, Trigger, unknown_job};
use crate::state::{StateDir, checkpoint};
use crate::sys::clock::uptime;
use crate::sys::proc::{Process, ProcessId};
use crate::sys::signal::Signal;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How late a runner may be with KILL before it is done in its place.
pub const KILL_MARGIN: Duration = Duration::from_secs(1);
/// How long a runner gets to log its exit once its processes have gone. The disk may have stalled.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const CANNOT_LOOK: &str = "cannot look for the runs' processes";

/// A run whose runner has been asked to stop.
pub struct Signalled {
    job: Name,
    runner: ProcessId,
    /// The uptime since which it has had no processes.
    empty_since: Option<Duration>,
}

pub struct Stopped {
    pub runs: usize,
    /// A message for each process that KILL did not end.
    pub stuck: Vec<String>,
}

/// Asks a runner to stop its run, and says whether it was alive.
pub fn signal(runner: ProcessId, mode: StopMode) -> bool {
    let was_sent = match mode.signal() {
        (signal, 0) => runner.signal(signal),
        (signal, value) => runner.signal_with_value(signal, value),
    };
    // It may have been stopped.
    runner.signal(Signal::SIGCONT);
    was_sent
}

/// Kills the processes of a run whose runner does not. Returns whether any may have been left to kill.
pub fn kill_in_place_of(runner: ProcessId) -> bool {
    runner.signal(Signal::SIGCONT);
    let Ok(processes) = Process::try_descendants(runner.pid, &[]) else { return true };
    // Otherwise they could be the children of another process with its PID.
    let is_same_runner = matches!(runner.try_find(), Ok(Some(_)));
    for process in processes.iter().filter(|_| is_same_runner) {
        process.id.signal(Signal::SIGKILL);
    }
    !processes.is_empty()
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
        if start.trigger != Trigger::Lock && is_chosen(*run, &start.job) && signal(*runner, mode) {
            signalled.insert(*run, Signalled { job: start.job.clone(), runner: *runner, empty_since: None });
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
    for (run, LiveRun { marker, job, .. }) in live_runs(state, table, |_| true).context(CANNOT_LOOK)? {
        let is_lock_command = ledger.open_runs().get(&run).is_some_and(|open| open.start.trigger == Trigger::Lock);
        if !is_chosen(&job.name) || is_lock_command || signalled.contains_key(&run) {
            continue;
        }
        if signal(marker.runner, mode) {
            signalled.insert(run, Signalled { job: job.name.clone(), runner: marker.runner, empty_since: None });
        } else {
            let mut orphan = OrphanedRun::new(state, run, Some(job.clone()));
            orphan.stop(mode);
            orphans.push((job.name.clone(), orphan));
        }
    }
    let runs = signalled.len() + orphans.len();
    if let Some(name) = name.filter(|name| runs == 0 && table.job(name).is_none()) {
        return Err(unknown_job(name, table.jobs.iter().map(|job| &job.name)));
    }

    let (began, mut stuck) = (uptime(), Vec::new());
    while !signalled.is_empty() || !orphans.is_empty() {
        let wants_scan = orphans.iter().any(|(_, orphan)| orphan.wants_scan());
        let scan = wants_scan.then(Scan::for_runs).transpose().context(CANNOT_LOOK)?;
        orphans.retain_mut(|(job, orphan)| {
            if let Some(scan) = scan.as_ref().filter(|_| orphan.wants_scan()) {
                orphan.apply(scan);
            }
            orphan.poll();
            stuck.extend(orphan.oldest().filter(|_| orphan.is_stuck()).map(|process| cannot_be_ended(process, job)));
            !orphan.is_over() && !orphan.is_stuck()
        });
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
        signalled.retain(|_, run| run.runner.is_alive() && run.is_worth_waiting_for(table, mode, began, &mut stuck));
    }
    Ok(Stopped { runs, stuck })
}

impl Signalled {
    /// Kills the run's processes if its runner is late with that. `began` is the uptime at which it was signalled.
    fn is_worth_waiting_for(
        &mut self,
        table: &Table,
        mode: StopMode,
        began: Duration,
        stuck: &mut Vec<String>,
    ) -> bool {
        let now = uptime();
        let Ok(processes) = Process::try_descendants(self.runner.pid, &[]) else { return true };
        let Some(oldest) = processes.first() else { return now - *self.empty_since.get_or_insert(now) < EXIT_TIMEOUT };
        self.empty_since = None;
        let supervision = table.job(&self.job).map(|job| job.supervision.clone()).unwrap_or_default();
        let Some((wait, kill_delay)) = mode.delays(&supervision) else { return true };
        let Some(overdue) = now.checked_sub(began + wait + kill_delay + KILL_MARGIN) else { return true };
        kill_in_place_of(self.runner);
        if overdue >= EXIT_TIMEOUT {
            stuck.push(cannot_be_ended(oldest, &self.job));
        }
        overdue < EXIT_TIMEOUT
    }
}

fn cannot_be_ended(process: &Process, job: &Name) -> String {
    format!("pid {} of job {job} cannot be ended", process.id.pid)
}
