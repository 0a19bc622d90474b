//! Asks runners to stop, and stops the runs that no daemon is following.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;

use super::frozen::FreezeProbe;
use super::live::{LiveRun, live_runs};
use super::orphan::OrphanedRun;
use super::signals::address_of;
use crate::engine::{Ledger, OpenRun};
use crate::lock::proc_scan::Scan;
use crate::model::{
    Event, EventKind, Name, Outcome, RunId, RunSpec, StopMode, Supervision, Table, Trigger, unknown_job,
};
use crate::state::{StateDir, checkpoint, log};
use crate::sys::clock::uptime;
use crate::sys::hostname;
use crate::sys::proc::{Process, ProcessId};
use crate::sys::signal::Signal;
use crate::units::count;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a run gets to end, on top of the time that its job's settings allow.
const END_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a runner gets to log its exit once its processes have gone. The disk may have stalled.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const CANNOT_LOOK: &str = "cannot look for the runs' processes";

/// A run whose runner has been asked to stop.
pub struct Signalled {
    job: Name,
    runner: ProcessId,
    /// The uptime since which it has had no processes.
    empty_since: Option<Duration>,
    probe: Option<FreezeProbe>,
}

pub struct Stopped {
    pub runs: HashSet<RunId>,
    /// A message for each process that KILL did not end.
    pub stuck: Vec<String>,
}

/// Asks a runner to stop a run, and says whether it was alive. It ignores this if it has gone on to another run.
pub fn signal(runner: ProcessId, run: RunId, mode: StopMode) -> bool {
    let (signal, number) = mode.signal();
    let was_sent = runner.signal_with_value(signal, address_of(run) | usize::from(number));
    // It may have been stopped.
    runner.signal(Signal::SIGCONT);
    was_sent
}

/// By how long after it was asked to stop a runner should have killed its run. None if it need never.
pub fn time_to_kill(mode: StopMode, supervision: &Supervision) -> Option<Duration> {
    mode.delays(supervision).map(|(wait, kill_delay)| wait + kill_delay)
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
        if start.trigger != Trigger::Lock && is_chosen(*run, &start.job) && signal(*runner, *run, mode) {
            signalled.insert(*run, Signalled::new(&start.job, *runner));
        }
    }
    signalled
}

/// Stops the runs of one job, or of all, and waits until they have ended.
///
/// It finds them in the event log and among the processes, so neither a broken table nor a lost log hides a run.
/// `has_daemon` is set if one is there and does not answer. The runs that wait in it are then out of reach.
pub fn without_daemon(
    state: &StateDir,
    table: &Table,
    name: Option<&Name>,
    mode: StopMode,
    has_daemon: bool,
) -> Result<Stopped> {
    let is_chosen = |job: &Name| name.is_none_or(|name| name == job);
    let restored = checkpoint::restore(state).ok();
    let (mut ledger, mut follower) =
        restored.map(|restored| (restored.ledger, Some(restored.follower))).unwrap_or_default();
    ledger.follow_renames(table);
    let mut signalled = signal_runners(&ledger, mode, |_, job| is_chosen(job));
    let (mut orphans, mut runs) = (Vec::new(), HashSet::new());
    for (run, LiveRun { marker, job, .. }) in
        live_runs(state, table, ledger.later_names(), |_| true).context(CANNOT_LOOK)?
    {
        let is_lock_command = ledger.open_runs().get(&run).is_some_and(|open| open.start.trigger == Trigger::Lock);
        if !is_chosen(ledger.present_name(&job.name)) || is_lock_command || signalled.contains_key(&run) {
            continue;
        }
        if signal(marker.runner, run, mode) {
            signalled.insert(run, Signalled::new(&job.name, marker.runner));
        } else {
            let mut orphan = OrphanedRun::new(state, run, Some(job.clone()));
            orphan.stop(mode);
            runs.insert(run);
            orphans.push((job.name.clone(), orphan));
        }
    }
    // A graceful stop is a shutdown's, after which what is owed stays owed.
    let is_called_off =
        |event: &&Event| mode != StopMode::Graceful && is_chosen(&event.job) && !signalled.contains_key(&event.run);
    let owed: Vec<&Event> = ledger.owed().filter(is_called_off).collect();
    for event in owed.iter().filter(|_| !has_daemon) {
        let skip = EventKind::stopped();
        log::append(state, &RunSpec::of(event, Duration::ZERO).event(Timestamp::now(), hostname(), skip))?;
    }
    // Otherwise the next daemon would find these lost, and retry them.
    let lost = ledger.open_runs().values().filter(|open| open.retry_after.is_none() && !open.runner.is_alive());
    for OpenRun { start, .. } in
        lost.filter(|open| !has_daemon && open.start.trigger.has_slots() && is_called_off(&&open.start))
    {
        let exit = EventKind::failed(Outcome::Lost, "its runner had died when it was stopped".into());
        log::append(state, &RunSpec::of(start, Duration::ZERO).event(Timestamp::now(), hostname(), exit))?;
    }
    runs.extend(signalled.keys().copied().chain(owed.iter().filter(|_| !has_daemon).map(|event| event.run)));
    if let Some(name) = name.filter(|name| runs.is_empty() && table.job(name).is_none()) {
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
        if let Some(follower) = &mut follower {
            // After an error the next round reads the same events.
            let _ = follower.read(|event| {
                if event.kind.is_final() {
                    signalled.remove(&event.run);
                }
            });
        }
        signalled.retain(|_, run| run.runner.is_alive() && !run.has_no_processes_left());
        let mut are_all_overdue = !signalled.is_empty() && orphans.is_empty();
        for run in signalled.values_mut() {
            let supervision = table.job(&run.job).map(|job| job.supervision.clone()).unwrap_or_default();
            let overdue = time_to_kill(mode, &supervision).and_then(|time| uptime().checked_sub(began + time));
            if overdue.is_some() {
                run.kill_if_frozen();
            }
            are_all_overdue &= overdue > Some(END_TIMEOUT);
        }
        let left = count(signalled.len() as u64, "run");
        ensure!(!are_all_overdue, "{left} cannot be ended; `solocron status` names the processes");
    }
    Ok(Stopped { runs, stuck })
}

impl Signalled {
    fn new(job: &Name, runner: ProcessId) -> Self {
        Self { job: job.clone(), runner, empty_since: None, probe: None }
    }

    /// Whether that has been so for as long as its runner should need to log the exit.
    fn has_no_processes_left(&mut self) -> bool {
        let (now, is_empty) = (uptime(), Process::try_descendants(self.runner.pid, &[]).is_ok_and(|it| it.is_empty()));
        self.empty_since = is_empty.then(|| self.empty_since.unwrap_or(now));
        self.empty_since.is_some_and(|since| now - since >= EXIT_TIMEOUT)
    }

    fn kill_if_frozen(&mut self) {
        match &mut self.probe {
            None => self.probe = Some(FreezeProbe::new(self.runner)),
            Some(probe) => {
                if probe.is_frozen() == Some(true) {
                    probe.kill_run();
                }
            }
        }
    }
}

fn cannot_be_ended(process: &Process, job: &Name) -> String {
    format!("pid {} of job {job} cannot be ended", process.id.pid)
}
