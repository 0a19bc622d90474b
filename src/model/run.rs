//! One run of a job: why it starts, and how it is stopped.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::{Event, EventKind, Trigger};
use super::name::{Name, RunId};
use super::settings::Supervision;
use crate::sys::signal::Signal;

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
    /// The number of its next attempt. Above 1, the slot has started before, and that claim does not count.
    #[serde(default = "first_attempt")]
    pub attempt: u32,
    /// A manual run that goes on without its caller, and so waits through a restart as a slot does.
    #[serde(default)]
    pub is_detached: bool,
}

fn first_attempt() -> u32 {
    1
}

impl RunSpec {
    /// A run that someone asked for at the uptime `now`.
    pub fn on_request(run: RunId, job: Name, trigger: Trigger, now: Duration, wait: Option<Duration>) -> Self {
        let wait_until = wait.filter(|wait| !wait.is_zero()).map(|wait| now + wait);
        Self {
            run,
            job,
            trigger,
            slot: None,
            recurs: false,
            due: now,
            wait_until,
            queued: false,
            attempt: 1,
            is_detached: false,
        }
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

/// Which of a command's two streams some output came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// What `ps` calls a runner, and the process that forks runners.
pub const RUNNER_NAME: &str = "solocron-run";
pub const FORK_SERVER_NAME: &str = "solocron-fork";

/// How a runner is asked to end its run. Each mode is a signal, so that asking needs no daemon.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StopMode {
    /// End the run now.
    Immediate,
    /// The same, because a newer run takes its place.
    Replace,
    /// End it once its `shutdown_wait` has passed.
    Graceful,
    /// Give up if it is still waiting for its lock.
    IfWaiting,
    /// The same, because its job has been paused.
    Pause,
}

impl StopMode {
    pub const ALL: [Self; 5] = [Self::Immediate, Self::Replace, Self::Graceful, Self::IfWaiting, Self::Pause];

    /// The signal, and the value that is sent with it. kill(1) sends the value 0.
    pub const fn signal(self) -> (Signal, usize) {
        match self {
            Self::Immediate => (Signal::SIGTERM, 0),
            Self::Replace => (Signal::SIGTERM, 1),
            Self::Graceful => (Signal::SIGUSR1, 0),
            Self::IfWaiting => (Signal::SIGUSR2, 0),
            Self::Pause => (Signal::SIGUSR2, 1),
        }
    }

    /// How long from now the run's processes get TERM, and how long after that KILL. None if they need never end.
    pub fn delays(self, supervision: &Supervision) -> Option<(Duration, Duration)> {
        match self {
            Self::Immediate | Self::Replace => Some((Duration::ZERO, supervision.kill_delay())),
            Self::Graceful => Some((supervision.shutdown_wait?, supervision.kill_delay_at_shutdown())),
            Self::IfWaiting | Self::Pause => None,
        }
    }
}
