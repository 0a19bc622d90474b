//! Events: the one record of what happened, which feeds the log, history, metrics and alerts.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::holder::Holder;
use super::name::{Name, RunId};
use super::pause::Pause;
use super::string_enum::string_enum;
use super::wait::Wait;
use crate::sys::proc::ProcessId;

/// One line of the event log. `time` comes first, and the log's reader relies on that to skip a line that was cut short.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    #[serde(flatten)]
    pub kind: EventKind,
    pub job: Name,
    pub host: String,
    pub run: RunId,
    /// What started the run.
    pub trigger: Trigger,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum EventKind {
    Start {
        pid: i32,
        attempt: u32,
        waited_ms: u64,
        runner: ProcessId,
        /// The job's `user`, who may read the run's output.
        #[serde(skip_serializing_if = "Option::is_none")]
        user: Option<Box<str>>,
    },
    Queue {
        holder: Holder,
        position: u32,
        #[serde(default, skip_serializing_if = "Wait::is_lock")]
        wait: Wait,
        /// Up to when the run is owed, through any restart. None for a run that waits only as long as its caller does.
        #[serde(skip_serializing_if = "Option::is_none")]
        until: Option<Timestamp>,
        /// The attempt that it waits to make, unless that is the first.
        #[serde(skip_serializing_if = "Option::is_none")]
        attempt: Option<u32>,
    },
    Skip(Skip),
    Exit(Exit),
    Missed {
        count: u64,
        first: Timestamp,
        last: Timestamp,
        /// The slots may have started, and their events been lost to a power cut or a full disk.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        uncertain: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skip {
    pub reason: Reason,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// For the reason `upstream`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Upstream>,
    /// For the reason `paused`, if the pause is this host's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<Box<Pause>>,
    /// For the reason `shutdown`: a person stopped the run, and no edit or shutdown dropped it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stopped: bool,
    /// The cause is that the job's store could not be used.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub store_down: bool,
}

/// The job in `after` that did not succeed for the slot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Upstream {
    pub job: Name,
    /// The cause is a pause of that job, or of one before it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
    /// If that job was itself skipped for one before it: those jobs, the nearest first and the cause last.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Name>,
}

impl Upstream {
    /// The jobs through which the skip came, nearest first. The last is the one whose slot went wrong.
    pub fn causes(&self) -> impl Iterator<Item = &Name> {
        std::iter::once(&self.job).chain(&self.earlier)
    }
}

impl Skip {
    pub fn because(reason: Reason) -> Self {
        Self { reason, holder: None, error: None, upstream: None, pause: None, stopped: false, store_down: false }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exit {
    pub outcome: Outcome,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub signal: Option<i32>,
    pub attempt: u32,
    pub duration_ms: u64,
    pub cpu_ms: u64,
    pub max_rss_kb: u64,
    /// The most memory that all of the attempt's processes used at once, where its cgroup knows that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_peak_kb: Option<u64>,
    /// The attempt failed, and the kernel had killed one of its processes for lack of memory.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub oom_killed: bool,
    /// How many processes were left running.
    pub detached: u32,
    /// Several earlier runs have each left the same program running. This is one of those processes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub piled_up: Option<Box<Holder>>,
    pub output_bytes: u64,
    /// Set when another attempt is owed, so that this exit does not end the run. If that attempt never starts, the run
    /// ends with a skip, or with an exit that has `retry_cancelled`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_in_ms: Option<u64>,
    /// The run was ended while it waited to retry. Its last attempt, which failed, has the exit before this one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retry_cancelled: bool,
    /// A newer run took its place, under `overlap = "replace"`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub replaced: bool,
    /// A shutdown cut the run short.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shutdown: bool,
    /// It ran under this host's lock alone, as `on_store_down = "run"` allows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub without_store: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

string_enum!(Trigger {
    Schedule = "schedule",
    Manual = "manual",
    CatchUp = "catch_up",
    Boot = "boot",
    Lock = "lock",
    // The jobs in `after` have succeeded.
    After = "after",
    // A worker, under `@always`.
    Always = "always",
});

string_enum!(Reason {
    Busy = "busy",
    QueueFull = "queue_full",
    QueueTimeout = "queue_timeout",
    Claimed = "claimed",
    Paused = "paused",
    // By a shutdown, by `stop`, or by an edit that removed or disabled the job.
    Cancelled = "shutdown",
    LockError = "lock_error",
    // A job in `after` did not succeed.
    Upstream = "upstream",
    // A slot that was to be caught up on, of a job that has succeeded since.
    Superseded = "superseded",
});

string_enum!(
    #[derive(Default)]
    Outcome {
        #[default]
        Success = "success",
        Failure = "failure",
        Timeout = "timeout",
        Stopped = "stopped",
        LockLost = "lock_lost",
        SpawnFailed = "spawn_failed",
        Lost = "lost",
    }
);

impl Trigger {
    /// Whether its runs are those of slots that fell due by themselves.
    pub fn has_slots(self) -> bool {
        matches!(self, Self::Schedule | Self::CatchUp | Self::Boot | Self::After)
    }
}

impl Reason {
    /// Whether the run was skipped because something held its lock.
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Busy | Self::QueueFull | Self::QueueTimeout)
    }
}

impl EventKind {
    pub fn skip(reason: Reason, holder: Option<Holder>) -> Self {
        Self::Skip(Skip { holder, ..Skip::because(reason) })
    }

    /// The end of a run that `solocron stop` found waiting.
    pub fn stopped() -> Self {
        Self::Skip(Skip { stopped: true, ..Skip::because(Reason::Cancelled) })
    }

    pub fn lock_error(error: String) -> Self {
        Self::Skip(Skip { error: Some(error), ..Skip::because(Reason::LockError) })
    }

    pub fn store_down(error: String) -> Self {
        Self::Skip(Skip { error: Some(error), store_down: true, ..Skip::because(Reason::LockError) })
    }

    /// The end of a run that has no exit status to give.
    pub fn failed(outcome: Outcome, error: String) -> Self {
        Self::Exit(Exit { outcome, error: Some(error), ..Exit::default() })
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Start { .. } => "start",
            Self::Queue { .. } => "queue",
            Self::Skip(_) => "skip",
            Self::Exit(_) => "exit",
            Self::Missed { .. } => "missed",
        }
    }

    /// Whether no further event of this run will follow.
    pub fn is_final(&self) -> bool {
        match self {
            Self::Start { .. } | Self::Queue { .. } => false,
            Self::Exit(exit) => exit.retry_in_ms.is_none(),
            Self::Skip(_) | Self::Missed { .. } => true,
        }
    }

    pub fn is_lost(&self) -> bool {
        matches!(self, Self::Exit(exit) if exit.outcome == Outcome::Lost)
    }

    /// The status that `run` and `lock` exit with after this event; `busy` is the one for a skip.
    pub fn exit_status(&self, busy: u8) -> u8 {
        match self {
            Self::Skip(Skip { reason: Reason::LockError, .. }) => 125,
            Self::Exit(exit) => match (exit.outcome, exit.code, exit.signal) {
                (Outcome::Success, ..) => 0,
                (Outcome::Timeout, ..) => 124,
                (Outcome::LockLost | Outcome::Lost, ..) => 125,
                (_, Some(code), _) => code as u8,
                (_, _, Some(signal)) => 128 + signal as u8,
                _ => 126,
            },
            _ => busy,
        }
    }
}

impl Event {
    /// The runner that a `start` names.
    pub fn runner(&self) -> Option<ProcessId> {
        if let EventKind::Start { runner, .. } = self.kind { Some(runner) } else { None }
    }

    pub fn is_success(&self) -> bool {
        matches!(&self.kind, EventKind::Exit(exit) if exit.outcome == Outcome::Success)
    }

    /// Whether it is the end of a run that has not succeeded. Stopping a worker is no failure.
    pub fn is_failure(&self) -> bool {
        let EventKind::Exit(exit) = &self.kind else { return false };
        let is_stopped_worker = self.trigger == Trigger::Always && exit.outcome == Outcome::Stopped;
        self.kind.is_final() && exit.outcome != Outcome::Success && !is_stopped_worker
    }

    /// Whether a shutdown, a crash or a killed runner has ended its slot's last attempt. An `@reboot` job is left out,
    /// since the next boot starts it again.
    pub fn is_interrupted_slot(&self) -> bool {
        let is_cut_short =
            matches!(&self.kind, EventKind::Exit(exit) if exit.outcome == Outcome::Stopped && exit.shutdown);
        let has_slot = self.slot.is_some() && !matches!(self.trigger, Trigger::Boot | Trigger::Always);
        has_slot && self.kind.is_final() && (is_cut_short || self.kind.is_lost())
    }

    /// The number of the attempt that a `queue` waits for, or that would follow an `exit`.
    pub fn next_attempt(&self) -> u32 {
        match &self.kind {
            EventKind::Queue { attempt: Some(attempt), .. } => *attempt,
            EventKind::Exit(exit) => exit.attempt + 1,
            _ => 1,
        }
    }

    /// Whether its run is from `run --slot`.
    pub fn is_slot_run_by_hand(&self) -> bool {
        self.trigger == Trigger::Manual && self.slot.is_some()
    }

    /// Whether the event counts towards its job's status, metrics and alerts. `solocron lock backup` is no run of a job
    /// named `backup`, and a manual run that is skipped is no sign of trouble.
    pub fn is_about_job(&self) -> bool {
        !(self.trigger == Trigger::Lock || self.trigger == Trigger::Manual && matches!(self.kind, EventKind::Skip(_)))
    }
}
