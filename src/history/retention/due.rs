//! When the state folder was last tidied, in `tidy.json`, and whether it is due again.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{log_files, space};
use crate::history::index::MAX_UNINDEXED_BYTES;
use crate::model::{Event, Retention};
use crate::state::{LastTable, StateDir, log};

/// The contents of `tidy.json`: when the last tidying was, and how things stood then.
#[derive(Serialize, Deserialize)]
pub struct TidyRecord {
    pub version: u32,
    pub time: Timestamp,
    pub retention: Retention,
    /// The size that the folder is kept under, which the file system may make smaller than `max_state_size`.
    pub limit: u64,
    /// The length of the day's event log.
    pub logged: u64,
    /// Up to here, only each job's last runs are left.
    pub horizon: Option<Timestamp>,
}

impl TidyRecord {
    const FILE: &str = "tidy.json";
    const VERSION: u32 = 1;

    pub fn load(state: &StateDir) -> Option<Self> {
        state.load::<Self>(Self::FILE).ok().flatten().filter(|record| record.version == Self::VERSION)
    }

    pub fn new(state: &StateDir, retention: Retention, horizon: Option<Timestamp>) -> Self {
        let time = Timestamp::now();
        let limit = space::limit(state, retention);
        Self {
            version: Self::VERSION,
            time,
            retention,
            limit,
            logged: log_files::event_log_bytes(state, time),
            horizon,
        }
    }

    /// The saved record, or a fresh one for a folder so new that nothing in it can have expired. None means that
    /// tidying is due.
    pub fn current(state: &StateDir, retention: impl Fn() -> Retention) -> Option<Self> {
        Self::load(state).or_else(|| {
            let record = Self { logged: 0, ..Self::new(state, retention(), None) };
            let is_new = log::files::<Event>(state)
                .is_ok_and(|files| files.keys().all(|name| *name == log::file_name::<Event>(record.time)));
            is_new.then_some(record)
        })
    }

    pub fn save(&self, state: &StateDir) -> anyhow::Result<()> {
        state.save(Self::FILE, self)
    }

    /// Whether tidying is due, given that since then the event log has grown by `logged` bytes and output by `printed`.
    pub fn is_due(&self, logged: u64, printed: u64) -> bool {
        let interval = (self.retention.keep_history / 10).clamp(Duration::from_secs(1), Duration::from_secs(3600));
        // With its row in the database, an event takes about three times its length in the log.
        logged >= MAX_UNINDEXED_BYTES
            || logged * 3 + printed >= space::headroom(self.limit) / 2
            || Timestamp::now().duration_since(self.time).unsigned_abs() >= interval
    }
}

/// The instant up to which only each job's last runs are left, once anything has been removed.
pub fn horizon(state: &StateDir) -> Option<Timestamp> {
    TidyRecord::load(state)?.horizon
}

/// The limits of the last table that a daemon ran here.
pub fn limits(state: &StateDir) -> Retention {
    LastTable::load(state).map(|last| last.retention).unwrap_or_default()
}
