//! The record of a lock. Hosts of 0.1.0 write it too, and drop any field that they do not know.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::format::{Record, days_after};
use crate::model::{Holder, RunId, Trigger};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct LockRecord {
    /// The fencing token of the latest acquisition.
    pub fence: u64,
    pub lease: Option<LeaseRecord>,
}

/// Who has a lock, and until when.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct LeaseRecord {
    pub run: RunId,
    pub trigger: Trigger,
    pub expires: Timestamp,
    pub holder: Holder,
}

impl Record for LockRecord {
    const KIND: &str = "lock";

    fn keep_until(&self, now: Timestamp) -> i64 {
        days_after(self.lease.as_ref().map_or(now, |lease| lease.expires).as_second())
    }
}
