//! Ends a set of processes: a signal, a grace period, and KILL until none is left.

use std::time::Duration;

use crate::sys::clock::uptime;
use crate::sys::proc::Process;
use crate::sys::signal::Signal;

/// How long after KILL a process counts as one that cannot be ended.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub struct Termination {
    /// The uptime from which KILL is sent.
    kill_at: Duration,
    /// When it was first sent, which is later if this process was stopped meanwhile.
    first_kill: Option<Duration>,
}

impl Termination {
    pub fn begin(processes: &[Process], signal: Signal, kill_at: Duration) -> Self {
        ask_to_end(processes, signal);
        Self { kill_at, first_kill: None }
    }

    pub fn kill_at(&self) -> Duration {
        self.kill_at
    }

    pub fn kill_no_later_than(&mut self, kill_at: Duration) {
        self.kill_at = self.kill_at.min(kill_at);
    }

    /// Kills the remaining processes if it is time to, and returns the uptime at which to call again. KILL is repeated
    /// because a process can fork between being listed and being killed.
    pub fn advance(&mut self, now: Duration, kill_remaining: impl FnOnce()) -> Duration {
        if now < self.kill_at {
            return self.kill_at;
        }
        kill_remaining();
        self.first_kill.get_or_insert_with(uptime);
        now + if self.is_stuck(now) { STUCK_AFTER } else { Duration::from_millis(20) }
    }

    pub fn is_stuck(&self, now: Duration) -> bool {
        self.first_kill.is_some_and(|at| now >= at + STUCK_AFTER)
    }
}

pub fn ask_to_end(processes: &[Process], signal: Signal) {
    for process in processes {
        process.id.signal(signal);
        // A stopped process acts on no signal but KILL until it is continued.
        process.id.signal(Signal::SIGCONT);
    }
}
