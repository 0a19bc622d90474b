//! Events: the one record of what happened, which feeds the log, history, metrics and alerts.

use std::fmt::{self, Write};
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::holder::Holder;
use super::name::{Name, RunId};
use super::text::printable;
use crate::schedule::Zone;
use crate::sys::proc::ProcessId;
use crate::units::{count, format_duration};

/// One line of the event log. `time` comes first, and the log's reader relies on that to step over a torn line.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    #[serde(flatten)]
    pub kind: EventKind,
    pub job: Name,
    pub host: String,
    pub run: RunId,
    pub trigger: Trigger,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slot: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum EventKind {
    Start { pid: i32, attempt: u32, waited_ms: u64, runner: ProcessId },
    Queue { holder: Holder, position: u32 },
    Skip(Skip),
    Exit(Exit),
    Missed { count: u64, first: Timestamp, last: Timestamp },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Skip {
    pub reason: Reason,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder: Option<Holder>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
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
    /// How many processes were left running.
    pub detached: u32,
    pub output_bytes: u64,
    /// Set when another attempt follows, so that this exit does not end the run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_in_ms: Option<u64>,
    /// A shutdown cut the run short.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub shutdown: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

/// Declares an enum whose variants have one spelling in JSON, text, SQL and metrics.
macro_rules! string_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $variant:ident = $spelling:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub enum $name {
            $($(#[$attribute])* #[serde(rename = $spelling)] $variant,)*
        }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $spelling,)*
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

string_enum!(Trigger {
    Schedule = "schedule",
    Manual = "manual",
    CatchUp = "catch_up",
    Boot = "boot",
    Lock = "lock",
});

string_enum!(Reason {
    Busy = "busy",
    QueueFull = "queue_full",
    QueueTimeout = "queue_timeout",
    Claimed = "claimed",
    Paused = "paused",
    Shutdown = "shutdown",
    LockError = "lock_error",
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

impl Reason {
    /// Whether the run was turned away because something held its lock.
    pub fn is_busy(self) -> bool {
        matches!(self, Self::Busy | Self::QueueFull | Self::QueueTimeout)
    }
}

impl EventKind {
    pub fn skip(reason: Reason, holder: Option<Holder>) -> Self {
        Self::Skip(Skip { reason, holder, error: None })
    }

    pub fn lock_error(error: String) -> Self {
        Self::Skip(Skip { reason: Reason::LockError, holder: None, error: Some(error) })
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

    /// The status that `run` and `lock` exit with after this event; `busy` is the one for a skip.
    pub fn exit_status(&self, busy: u8) -> u8 {
        match self {
            Self::Skip(Skip { reason: Reason::LockError, .. }) => 125,
            Self::Exit(exit) => match (exit.outcome, exit.code, exit.signal) {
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
    /// `solocron lock backup` is no run of a job `backup`, and a refused manual run is no sign of trouble.
    pub fn is_about_job(&self) -> bool {
        !(self.trigger == Trigger::Lock || self.trigger == Trigger::Manual && matches!(self.kind, EventKind::Skip(_)))
    }

    /// The readable form: one line with the same facts as the JSON.
    pub fn line(&self, zone: &Zone) -> String {
        format!("{} {:<6} {}  {}", zone.wall_time(self.time), self.kind.name(), self.job, self.detail(zone))
    }

    /// The part of the line after the job's name.
    pub fn detail(&self, zone: &Zone) -> String {
        let millis = |millis: u64| format_duration(Duration::from_millis(millis));
        let held = |holder: &Holder| holder.describe(&self.job, self.time);
        let mut text = match &self.kind {
            EventKind::Start { pid, attempt, waited_ms, .. } => {
                let attempt = if *attempt > 1 { format!(" attempt={attempt}") } else { String::new() };
                let waited = if *waited_ms >= 100 { format!(" waited={}", millis(*waited_ms)) } else { String::new() };
                format!("pid={pid} run={}{attempt}{waited}", self.run)
            }
            EventKind::Queue { holder, position } => {
                format!("run={} position={position} behind {}", self.run, held(holder))
            }
            EventKind::Skip(skip) => skip.sentence(skip.holder.as_ref().map(held)),
            EventKind::Exit(exit) => {
                let mut text = exit.outcome.to_string();
                let _ = match (exit.code, exit.signal) {
                    (Some(code), _) => write!(text, " code={code}"),
                    (_, Some(signal)) => write!(text, " signal={signal}"),
                    _ => Ok(()),
                };
                let _ = write!(text, " after {} run={}", millis(exit.duration_ms), self.run);
                text.extend((exit.detached > 0).then(|| format!(" detached={}", exit.detached)));
                text.extend(exit.shutdown.then_some(" at shutdown"));
                text.extend(exit.error.as_ref().map(|error| format!(": {error}")));
                text.extend(exit.retry_in_ms.map(|delay| format!("; retrying in {}", millis(delay))));
                text
            }
            EventKind::Missed { count: 1, first, .. } => format!("1 slot, {}", zone.wall_time(*first)),
            EventKind::Missed { count: slots, first, last } => {
                format!("{}, {} to {}", count(*slots, "slot"), zone.wall_time(*first), zone.wall_time(*last))
            }
        };
        if matches!(self.kind, EventKind::Start { .. }) && self.trigger != Trigger::Schedule {
            let _ = write!(text, " trigger={}", self.trigger);
        }
        printable(&text).into_owned()
    }
}

impl Skip {
    fn sentence(&self, holder: Option<String>) -> String {
        let cause = match self.reason {
            Reason::Busy if self.holder.as_ref().is_some_and(|holder| holder.run.is_some()) => "still running",
            Reason::Busy => "busy, held by",
            Reason::QueueFull => "queue full, held by",
            Reason::QueueTimeout => "waited too long, held by",
            Reason::Claimed => "this slot already ran",
            Reason::Paused => "paused",
            Reason::Shutdown => "stopped before it could start",
            Reason::LockError => "lock error",
        };
        match holder.as_ref().or(self.error.as_ref()) {
            Some(more) if cause.ends_with("held by") => format!("{cause} {more}"),
            Some(more) => format!("{cause}: {more}"),
            None => cause.trim_end_matches(", held by").to_owned(),
        }
    }
}

/// Something the daemon or a runner has to say that is not an event of a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pub time: Timestamp,
    #[serde(rename = "event")]
    pub level: Level,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<Name>,
    /// Set on the notices that explain later why nothing ran. Those go to the event log too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub milestone: Option<Milestone>,
    pub message: String,
}

string_enum!(Level {
    Info = "info",
    Warning = "warning",
    Error = "error",
});

string_enum!(Milestone {
    DaemonStarted = "daemon_started",
    DaemonStopped = "daemon_stopped",
    TableLoaded = "table_loaded",
    TableRejected = "table_rejected",
});

impl Notice {
    pub fn new(time: Timestamp, level: Level, job: Option<&Name>, message: impl Into<String>) -> Self {
        Self { time, level, job: job.cloned(), milestone: None, message: message.into() }
    }

    pub fn line(&self, zone: &Zone) -> String {
        let job = self.job.as_ref().map(|job| format!("{job}  ")).unwrap_or_default();
        format!("{} {:<6} {job}{}", zone.wall_time(self.time), self.level, printable(&self.message))
    }
}
