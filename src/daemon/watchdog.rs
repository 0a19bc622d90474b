//! Enforces a run's deadline in place of a runner that is frozen.
//!
//! The deadline that the daemon knows may be out of date, or a guess from a table that has since been edited. So it
//! only says when to start looking. Nothing is killed under a runner that still answers.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::scheduler::Scheduler;
use crate::model::RunId;
use crate::run::FreezeProbe;
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;
use crate::sys::signal::Signal;

/// How often a runner that answers is looked at again, while it is past its deadline.
const RECHECK_INTERVAL: Duration = Duration::from_millis(250);
/// How long a frozen runner gets to thaw and log its exit. It is then killed too, which frees its lock.
const RUNNER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long after that the run counts as one that cannot be ended.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub struct Watchdog {
    pub scheduler: Rc<Scheduler>,
    pub run: RunId,
    pub runner: ProcessId,
    /// See [`crate::control::Report::KillAt`]. It is closed when the run has ended.
    pub kill_at: watch::Receiver<Option<Duration>>,
    pub has_killed_runner: Rc<Cell<bool>>,
}

impl Watchdog {
    /// The task, which ends with the run.
    pub async fn run(mut self) {
        while self.kill_at.has_changed().is_ok() {
            let kill_at = *self.kill_at.borrow_and_update();
            match kill_at.map(|at| at.saturating_sub(uptime())) {
                None => drop(self.kill_at.changed().await),
                Some(Duration::ZERO) => {
                    self.enforce_while_frozen().await;
                    let _ = timeout(RECHECK_INTERVAL, self.kill_at.changed()).await;
                }
                Some(remaining) => drop(timeout(remaining, self.kill_at.changed()).await),
            }
        }
    }

    async fn enforce_while_frozen(&self) {
        let (mut probe, began) = (FreezeProbe::new(self.runner), uptime());
        loop {
            sleep(FreezeProbe::INTERVAL).await;
            match probe.is_frozen() {
                // A runner outlives its run while it reads the output of detached processes.
                _ if self.kill_at.has_changed().is_err() => return,
                Some(false) => return,
                Some(true) => {}
                None => continue,
            }
            let (has_processes, frozen_for) = (probe.kill_run(), uptime() - began);
            if frozen_for >= RUNNER_TIMEOUT && !has_processes && self.runner.signal(Signal::SIGKILL) {
                self.has_killed_runner.set(true);
            }
            if frozen_for >= RUNNER_TIMEOUT + STUCK_AFTER {
                self.scheduler.mark_stuck(self.run);
                sleep(STUCK_AFTER).await;
            }
        }
    }
}
