//! One run of a job: why it starts, and how it is stopped.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::{Event, EventKind, Reason, Trigger};
use super::holder::Holder;
use super::name::{Name, RunId};
use super::settings::Supervision;
use super::wait::Wait;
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
    /// It has been taken up from the log, which a crash may have cost the `start` of this very attempt.
    #[serde(default)]
    pub is_resumed: bool,
    /// The uptime until which even a run that does not wait gives the lock's holder time to finish.
    #[serde(default)]
    pub grace_until: Option<Duration>,
    /// The uptime until which it waits for a store that cannot be reached.
    #[serde(default)]
    pub store_until: Option<Duration>,
    /// The pool in which it was launched. It keeps that place under a later daemon, whatever the table says by then.
    #[serde(default)]
    pub pool: Option<Name>,
    #[serde(default)]
    pub former: Option<FormerName>,
}

/// What other hosts of the fleet call a job that has been renamed. Its runs take that lock and claim too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FormerName {
    pub job: Name,
    /// None under `overlap = "allow"`.
    pub lock: Option<Name>,
}

/// What a run does that finds its lock busy. Each time is an uptime.
pub enum OnBusy {
    Skip(Reason),
    /// It gives the holder a moment to finish, and logs nothing.
    TryUntil(Duration),
    WaitUntil(Duration),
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
            is_resumed: false,
            grace_until: None,
            store_until: None,
            pool: None,
            former: None,
        }
    }

    /// The run that an event belongs to.
    pub fn of(event: &Event, due: Duration) -> Self {
        Self { slot: event.slot, ..Self::on_request(event.run, event.job.clone(), event.trigger, due, None) }
    }

    /// Whether the run stays due through a restart once it waits. Any other has a caller, or is a worker.
    pub fn is_owed(&self) -> bool {
        self.is_detached || self.trigger.has_slots()
    }

    pub fn on_busy(&self, now: Duration) -> OnBusy {
        match (self.wait_until, self.grace_until) {
            (None, Some(grace)) if now < grace => OnBusy::TryUntil(grace),
            (None, _) => OnBusy::Skip(Reason::Busy),
            (Some(deadline), _) if now >= deadline => OnBusy::Skip(Reason::QueueTimeout),
            (Some(deadline), _) => OnBusy::WaitUntil(deadline),
        }
    }

    /// The `queue` event to log for a wait. Only a run's first wait has one, and a worker's never does. `now` is the wall
    /// time and the uptime.
    pub fn begin_wait(
        &mut self,
        holder: Holder,
        position: u32,
        wait: Wait,
        now: (Timestamp, Duration),
    ) -> Option<EventKind> {
        if self.trigger == Trigger::Always || std::mem::replace(&mut self.queued, true) {
            return None;
        }
        let until = self.wait_until.filter(|_| self.is_owed()).map(|until| wall_time_of(until, now));
        Some(EventKind::Queue {
            holder,
            position,
            wait,
            until,
            attempt: Some(self.attempt).filter(|attempt| *attempt > 1),
        })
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

/// The wall time at which the uptime will be `at`.
pub fn wall_time_of(at: Duration, (wall, uptime): (Timestamp, Duration)) -> Timestamp {
    wall.checked_add(at.saturating_sub(uptime)).unwrap_or(Timestamp::MAX)
}

/// Which of a command's two streams some output came from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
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
    /// The same without the wait. It is still a shutdown, so a retry stays owed.
    Hurried,
    /// Give up if it is still waiting for its lock.
    IfWaiting,
    /// The same, because its job has been paused.
    Pause,
    /// The same, but its slot stays owed, for the next daemon.
    Leave,
}

impl StopMode {
    pub const ALL: [Self; 7] =
        [Self::Immediate, Self::Replace, Self::Graceful, Self::Hurried, Self::IfWaiting, Self::Pause, Self::Leave];

    /// The signal, and the number that is sent with it. kill(1) sends 0.
    pub const fn signal(self) -> (Signal, u8) {
        match self {
            Self::Immediate => (Signal::SIGTERM, 0),
            Self::Replace => (Signal::SIGTERM, 1),
            Self::Graceful => (Signal::SIGUSR1, 0),
            Self::Hurried => (Signal::SIGTERM, 2),
            Self::IfWaiting => (Signal::SIGUSR2, 0),
            Self::Pause => (Signal::SIGUSR2, 1),
            Self::Leave => (Signal::SIGUSR2, 2),
        }
    }

    /// How long from now the run's processes get TERM, and how long after that KILL. None if they need never end.
    pub fn delays(self, supervision: &Supervision) -> Option<(Duration, Duration)> {
        match self {
            Self::Immediate | Self::Replace => Some((Duration::ZERO, supervision.kill_delay())),
            Self::Graceful => Some((supervision.shutdown_wait?, supervision.kill_delay_at_shutdown())),
            Self::Hurried => Some((Duration::ZERO, supervision.kill_delay_at_shutdown())),
            Self::IfWaiting | Self::Pause | Self::Leave => None,
        }
    }
}
