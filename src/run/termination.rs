//! Ends a set of processes: a signal, a grace period, and KILL until none is left.

use std::time::Duration;

use crate::sys::proc::Process;
use crate::sys::signal::Signal;

/// How long after KILL a process counts as one that cannot be ended.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub struct Termination {
    /// The uptime from which KILL is sent.
    kill_at: Duration,
}

impl Termination {
    pub fn begin(processes: &[Process], signal: Signal, kill_at: Duration) -> Self {
        for process in processes {
            process.id.signal(signal);
            // A stopped process acts on no signal but KILL until it is continued.
            process.id.signal(Signal::SIGCONT);
        }
        Self { kill_at }
    }

    pub fn kill_no_later_than(&mut self, kill_at: Duration) {
        self.kill_at = self.kill_at.min(kill_at);
    }

    /// Kills the remaining processes if it is time to, and returns the uptime at which to call again. KILL is repeated
    /// because a process can fork between being listed and being killed.
    pub fn advance(&self, now: Duration, find_remaining: impl FnOnce() -> Vec<Process>) -> Duration {
        if now < self.kill_at {
            return self.kill_at;
        }
        for process in find_remaining() {
            process.id.signal(Signal::SIGKILL);
        }
        now + if self.is_stuck(now) { STUCK_AFTER } else { Duration::from_millis(20) }
    }

    pub fn is_stuck(&self, now: Duration) -> bool {
        now >= self.kill_at + STUCK_AFTER
    }
}
