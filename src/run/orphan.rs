//! Stands in for a killed runner, so that what is left of its run still gets its timeout and can still be stopped.

use std::sync::Arc;
use std::time::Duration;

use super::termination::Termination;
use super::tree::ProcessTree;
use crate::model::{Background, Job, RunId, Settings, StopMode};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc::Process;
use crate::sys::signal::Signal;

/// The processes of a run whose runner is dead. They are nobody's children here, so their end has to be polled for.
pub struct OrphanedRun {
    tree: ProcessTree,
    settings: Arc<Settings>,
    oldest: Option<Process>,
    /// The uptime at which the processes get TERM.
    terminate_at: Option<Duration>,
    kill_delay: Duration,
    termination: Option<Termination>,
}

impl OrphanedRun {
    /// How often [`Self::poll`] should be called.
    pub const POLL_INTERVAL: Duration = Duration::from_millis(100);

    /// Searches `/proc`, and so blocks. `job` is None for a job that has left the table.
    pub fn find(state: &StateDir, run: RunId, job: Option<Arc<Job>>) -> Self {
        let settings = job.as_ref().map(|job| job.settings.clone()).unwrap_or_default();
        let mut tree = ProcessTree::orphaned(state, run, job);
        let oldest = tree.find().into_iter().next();
        let mut terminate_at = oldest.as_ref().and_then(|oldest| Some(oldest.started + settings.supervision.timeout?));
        let mut kill_delay = settings.supervision.kill_delay();
        if settings.store.lock_store.is_some() {
            // Nobody renews the lease any more, so the run must end before another host can take the lock.
            terminate_at = Some(Duration::ZERO);
            kill_delay = kill_delay.min(settings.store.lease / 3);
        }
        Self { tree, settings, oldest, terminate_at, kill_delay, termination: None }
    }

    /// The oldest process that was alive at the last poll. None means that the run is over.
    pub fn oldest(&self) -> Option<&Process> {
        self.oldest.as_ref()
    }

    pub fn stop(&mut self, mode: StopMode) {
        let wait = match mode {
            StopMode::Immediate => Some(Duration::ZERO),
            StopMode::Graceful => {
                self.kill_delay = self.kill_delay.min(self.settings.supervision.kill_delay_at_shutdown());
                self.settings.supervision.shutdown_wait
            }
            StopMode::IfWaiting => None,
        };
        self.terminate_at = self.terminate_at.into_iter().chain(wait.map(|wait| uptime() + wait)).min();
    }

    /// Whether the processes have been sent TERM.
    pub fn is_terminating(&self) -> bool {
        self.termination.is_some()
    }

    /// Whether KILL has failed to end them.
    pub fn is_stuck(&self) -> bool {
        self.termination.as_ref().is_some_and(|termination| termination.is_stuck(uptime()))
    }

    /// Whether [`Self::poll`] has anything to do. Unlike that, this does not block.
    pub fn needs_poll(&self) -> bool {
        self.is_due() || !self.oldest.as_ref().is_some_and(|oldest| oldest.id.is_alive())
    }

    /// Finds out which processes are left, and signals them if it is time to. It may search `/proc`, and so blocks.
    pub fn poll(&mut self) {
        let mut remaining = self.tree.still_alive();
        let oldest_has_exited =
            remaining.first().map(|process| process.id) != self.oldest.as_ref().map(|process| process.id);
        // Under `background = "detach"` the run ends with its command, which is its oldest process.
        let has_detached =
            self.settings.supervision.background == Background::Detach && oldest_has_exited && !self.is_terminating();
        if has_detached {
            self.tree.forget();
        }
        if has_detached || remaining.is_empty() || self.is_due() {
            remaining = self.tree.find();
        }
        if self.is_due() && !remaining.is_empty() {
            let kill_at = uptime() + self.kill_delay;
            let termination =
                self.termination.get_or_insert_with(|| Termination::begin(&remaining, Signal::SIGTERM, kill_at));
            termination.advance(uptime(), || remaining.clone());
        }
        self.oldest = remaining.into_iter().next();
    }

    fn is_due(&self) -> bool {
        self.terminate_at.is_some_and(|at| uptime() >= at)
    }
}
