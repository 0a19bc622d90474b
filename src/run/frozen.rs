//! Tells a runner that is frozen from one that is only slow, and enforces its deadline in its place.
//!
//! A runner that has been stopped is continued. One in a frozen cgroup or under a debugger cannot be, and would keep
//! neither its timeout nor its lease.

use std::time::Duration;

use crate::sys::proc::{Process, ProcessId};
use crate::sys::signal::Signal;

/// How many looks in a row must find that a runner has not taken the SIGCONT that it was sent.
const LOOKS: u32 = 3;

/// Call [`Self::is_frozen`] every [`Self::INTERVAL`].
pub struct FreezeProbe {
    runner: ProcessId,
    misses: u32,
}

impl FreezeProbe {
    pub const INTERVAL: Duration = Duration::from_millis(25);

    pub fn new(runner: ProcessId) -> Self {
        runner.signal(Signal::SIGCONT);
        Self { runner, misses: 0 }
    }

    /// None until that is known.
    pub fn is_frozen(&mut self) -> Option<bool> {
        self.misses = if self.runner.sleeps_through(Signal::SIGCONT) { self.misses + 1 } else { 0 };
        self.runner.signal(Signal::SIGCONT);
        match self.misses {
            0 => Some(false),
            LOOKS.. => Some(true),
            _ => None,
        }
    }

    /// Kills the run's processes. Returns whether any may have been left to kill.
    pub fn kill_run(&self) -> bool {
        let Ok(processes) = Process::try_descendants(self.runner.pid, &[]) else { return true };
        // Otherwise they could be the children of another process with its PID.
        let is_same_runner = matches!(self.runner.try_find(), Ok(Some(_)));
        for process in processes.iter().filter(|_| is_same_runner) {
            process.id.signal(Signal::SIGKILL);
        }
        !processes.is_empty()
    }
}
