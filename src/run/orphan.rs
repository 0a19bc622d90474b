//! Stands in for a killed runner, so that what is left of its run still gets its timeout and can still be stopped.

use std::sync::Arc;
use std::time::Duration;

use super::live::uid_of;
use super::termination::{Termination, ask_to_end};
use super::tree::ProcessTree;
use crate::lock::LocalLock;
use crate::lock::proc_scan::Scan;
use crate::model::{Job, RunId, Settings, StopMode};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc::Process;
use crate::sys::signal::Signal;
use crate::sys::worker::unless_stalled;

/// The processes of a run whose runner is dead. They are nobody's children here, so their end has to be polled for.
///
/// Nor can the command's exit status be had. So it counts as killed, and detaches nothing whatever `background` says.
///
/// It never scans `/proc` itself. It says when it wants a scan, so that one can serve many runs.
pub struct OrphanedRun {
    tree: ProcessTree,
    settings: Arc<Settings>,
    /// Oldest first, as of the last look.
    processes: Vec<Process>,
    wants_scan: bool,
    /// The uptime at which the processes get TERM.
    terminate_at: Option<Duration>,
    kill_delay: Duration,
    termination: Option<Termination>,
}

impl OrphanedRun {
    /// How often [`Self::poll`] should be called.
    pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

    /// Reads the lock's record and looks up the job's user, and so blocks briefly. `job` is None for a job that has
    /// left the table.
    pub fn new(state: &StateDir, run: RunId, job: Option<Arc<Job>>) -> Self {
        let settings = job.as_ref().map(|job| job.settings.clone()).unwrap_or_default();
        let lock = job.as_ref().map(|job| LocalLock::of(state, job, None));
        let recorded = lock.and_then(|lock| unless_stalled(move || lock.recorded_holder(run))?.ok()?);
        let mut tree = ProcessTree::orphaned(run, recorded, job.as_ref().and_then(uid_of));
        let (mut terminate_at, mut kill_delay) = (None, settings.supervision.kill_delay());
        if settings.store.lock_store.is_some() {
            // Nobody renews the lease any more, so the run must end before another host can take the lock.
            terminate_at = Some(Duration::ZERO);
            kill_delay = kill_delay.min(settings.store.lease / 3);
        }
        // A lease does not wait for the first scan, which can take seconds.
        let processes = tree.find_without_scan().unwrap_or_default();
        Self { tree, settings, processes, wants_scan: true, terminate_at, kill_delay, termination: None }
    }

    /// The oldest process that was alive at the last look.
    pub fn oldest(&self) -> Option<&Process> {
        self.processes.first()
    }

    pub fn is_over(&self) -> bool {
        self.processes.is_empty() && !self.wants_scan
    }

    pub fn stop(&mut self, mode: StopMode) {
        if let Some((wait, kill_delay)) = mode.delays(&self.settings.supervision) {
            self.kill_delay = self.kill_delay.min(kill_delay);
            self.terminate_by(uptime() + wait);
        }
    }

    /// Whether the processes have been sent TERM.
    pub fn is_terminating(&self) -> bool {
        self.termination.is_some()
    }

    /// Whether KILL has failed to end them.
    pub fn is_stuck(&self) -> bool {
        !self.processes.is_empty()
            && self.termination.as_ref().is_some_and(|termination| termination.is_stuck(uptime()))
    }

    pub fn wants_scan(&self) -> bool {
        self.wants_scan
    }

    /// Takes in a scan that began after it was wanted.
    pub fn apply(&mut self, scan: &Scan) {
        let Ok(found) = self.tree.find_in(scan) else { return };
        if self.is_terminating() {
            let is_new = |process: &&Process| !self.processes.iter().any(|known| known.id == process.id);
            ask_to_end(&found.iter().filter(is_new).cloned().collect::<Vec<_>>(), Signal::SIGTERM);
        }
        if let (Some(oldest), Some(timeout)) = (found.first(), self.settings.supervision.timeout) {
            self.terminate_by(oldest.started + timeout);
        }
        if found.is_empty() {
            self.tree.remove_empty_cgroups();
        }
        (self.processes, self.wants_scan) = (found, false);
    }

    /// Finds out which processes are left, and signals them if it is time to. It does not block.
    pub fn poll(&mut self) {
        let Some(oldest) = self.oldest().map(|process| process.id) else { return };
        let (now, has_exited) = (uptime(), !oldest.is_alive());
        let is_due = self.terminate_at.is_some_and(|at| now >= at);
        if let Some(Ok(found)) = (has_exited || is_due).then(|| self.tree.find_without_scan()) {
            self.wants_scan |= found.is_empty();
            self.processes = found;
        }
        if is_due && !self.processes.is_empty() {
            // The signal does not wait for a scan, but one follows, for processes that nothing known leads to.
            self.wants_scan |= !self.is_terminating();
            let begin = || Termination::begin(&self.processes, Signal::SIGTERM, now + self.kill_delay);
            self.termination.get_or_insert_with(begin).advance(now, || self.tree.kill());
        }
    }

    fn terminate_by(&mut self, at: Duration) {
        self.terminate_at = Some(self.terminate_at.map_or(at, |earlier| earlier.min(at)));
    }
}
