//! One run of a job: what its runner is told, and the mark that its processes carry.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::{Event, EventKind, Trigger};
use super::name::{Name, RunId};
use crate::sys::proc::ProcessId;
use crate::sys::signal::Signal;
use crate::sys::spawn::PID_PLACEHOLDER;

/// Why and when a job is to run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunSpec {
    pub run: RunId,
    pub job: Name,
    pub trigger: Trigger,
    pub slot: Option<Timestamp>,
    /// The clock was set back over this slot, so an earlier claim on it does not count.
    pub recurs: bool,
    /// The uptime at which the run fell due.
    pub due: Duration,
    /// The uptime until which it waits for a busy lock. With None it does not wait.
    pub wait_until: Option<Duration>,
    /// Its `queue` event has been logged.
    pub queued: bool,
}

impl RunSpec {
    /// A run that someone asked for at the uptime `now`.
    pub fn on_request(run: RunId, job: Name, trigger: Trigger, now: Duration, wait: Option<Duration>) -> Self {
        let wait_until = wait.filter(|wait| !wait.is_zero()).map(|wait| now + wait);
        Self { run, job, trigger, slot: None, recurs: false, due: now, wait_until, queued: false }
    }

    /// The run that an event belongs to.
    pub fn of(event: &Event, due: Duration) -> Self {
        Self { slot: event.slot, ..Self::on_request(event.run, event.job.clone(), event.trigger, due, None) }
    }

    pub fn event(&self, time: Timestamp, host: &str, kind: EventKind) -> Event {
        Event {
            time,
            kind,
            job: self.job.clone(),
            host: host.to_owned(),
            run: self.run,
            trigger: self.trigger,
            slot: self.slot,
        }
    }
}

/// Marks a process as part of a run, through a variable that the command's descendants inherit. It still identifies
/// them after the runner has been killed and the lock file deleted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Marker {
    /// The lock's id, which is a hash of its file's path.
    pub lock: u64,
    pub run: RunId,
    pub runner: ProcessId,
    /// False under `overlap = "allow"`.
    pub exclusive: bool,
    /// Under `background = "detach"`, where only the command itself keeps the run alive.
    pub detaches: bool,
}

impl Marker {
    /// The variable that lists the markers of the runs that a process is inside.
    pub const VARIABLE: &str = "SOLOCRON_HOLDS";

    pub fn parse_list(list: &str) -> impl Iterator<Item = Self> {
        list.split(',').filter_map(Self::parse).map(|(marker, _)| marker)
    }

    /// The markers in a process's list whose runs it keeps alive.
    pub fn kept_alive_by(pid: i32, list: &str) -> impl Iterator<Item = Self> {
        let markers = list.split(',').filter_map(Self::parse);
        markers.filter(move |(marker, command)| !marker.detaches || *command == pid).map(|(marker, _)| marker)
    }

    fn parse(text: &str) -> Option<(Self, i32)> {
        let [lock, run, pid, stamp, exclusive, detaches, command] = text.split('.').collect::<Vec<_>>()[..] else {
            return None;
        };
        let marker = Self {
            lock: u64::from_str_radix(lock, 16).ok()?,
            run: run.parse().ok()?,
            runner: ProcessId { pid: pid.parse().ok()?, stamp: stamp.parse().ok()? },
            exclusive: exclusive == "1",
            detaches: detaches == "1",
        };
        Some((marker, command.parse().ok()?))
    }
}

impl fmt::Display for Marker {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { lock, run, runner: ProcessId { pid, stamp }, exclusive, detaches } = *self;
        // The command overwrites the last field with its PID as it starts.
        write!(f, "{lock:x}.{run}.{pid}.{stamp}.{}.{}.{PID_PLACEHOLDER}", u8::from(exclusive), u8::from(detaches))
    }
}

/// Which of a command's two streams some output came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// What `ps` calls a runner.
pub const RUNNER_NAME: &str = "solocron-run";

/// How a runner is asked to end its run. Each mode is a signal, so that asking needs no daemon.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopMode {
    /// End the run now.
    Immediate,
    /// End it once its `shutdown_wait` has passed.
    Graceful,
    /// Give up if it is still waiting for its lock.
    IfWaiting,
}

impl StopMode {
    pub const fn signal(self) -> Signal {
        match self {
            Self::Immediate => Signal::SIGTERM,
            Self::Graceful => Signal::SIGUSR1,
            Self::IfWaiting => Signal::SIGUSR2,
        }
    }
}
