//! Why a run that is owed has not started.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::holder::Holder;
use super::name::Name;
use crate::units::format_age;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "for", rename_all = "snake_case")]
pub enum Wait {
    #[default]
    Lock,
    /// A place in its job's pool.
    Pool {
        pool: Name,
    },
    /// Its store, which cannot be reached.
    Store {
        error: String,
    },
    /// The delay before this attempt.
    Retry {
        attempt: u32,
        at: Timestamp,
    },
    /// The delay before a worker is started again.
    Restart {
        at: Timestamp,
    },
    /// The end of the machine's boot. Only a run that catches up waits for that, and then for its jitter.
    Boot,
    Jitter {
        at: Timestamp,
    },
    /// Memory, processes or descriptors, as the cause says.
    Room {
        cause: String,
    },
    /// The next daemon. This one was shut down before the run could start.
    Daemon,
    /// Nothing: it is about to start.
    Launch,
}

impl Wait {
    /// Every [`Self::name`].
    pub const NAMES: [&str; 10] =
        ["lock", "pool", "store", "retry", "restart", "boot", "jitter", "room", "daemon", "launch"];

    /// As `pool` or `retry`, for metrics and scripts.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Lock => "lock",
            Self::Pool { .. } => "pool",
            Self::Store { .. } => "store",
            Self::Retry { .. } => "retry",
            Self::Restart { .. } => "restart",
            Self::Boot => "boot",
            Self::Jitter { .. } => "jitter",
            Self::Room { .. } => "room",
            Self::Daemon => "daemon",
            Self::Launch => "launch",
        }
    }

    pub fn is_lock(&self) -> bool {
        *self == Self::Lock
    }

    /// As `waiting for pool heavy, behind export` or `retry 2 in 40s`. The first retry is the second attempt.
    pub fn describe(&self, holder: Option<&Holder>, own_job: &Name, now: Timestamp) -> String {
        let when =
            |at: &Timestamp| if *at > now { format!("in {}", format_age(now, *at)) } else { "is due".to_owned() };
        match (self, holder) {
            (Self::Lock, Some(holder)) => format!("waiting for its lock, behind {}", holder.describe(own_job, now)),
            (Self::Lock, None) => "waiting for its lock".to_owned(),
            (Self::Pool { pool }, Some(Holder { job: Some(job), .. })) => {
                format!("waiting for pool {pool}, behind {job}")
            }
            (Self::Pool { pool }, _) => format!("waiting for pool {pool}"),
            (Self::Store { error }, _) => format!("waiting for its store: {error}"),
            (Self::Retry { attempt, at }, _) => format!("retry {} {}", attempt.saturating_sub(1), when(at)),
            (Self::Restart { at }, _) => format!("restart {}", when(at)),
            (Self::Boot, _) => "waiting for the boot to finish".to_owned(),
            (Self::Jitter { at }, _) => format!("start after jitter {}", when(at)),
            (Self::Room { cause }, _) => format!("waiting for room to start: {cause}"),
            (Self::Daemon, _) => "waiting for the next daemon".to_owned(),
            (Self::Launch, _) => "starting".to_owned(),
        }
    }
}
