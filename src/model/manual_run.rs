//! What `solocron run` asks for, and what it can be told about slots.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::name::Name;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ManualRun {
    pub job: Name,
    pub wait: Option<Duration>,
    pub slot: Option<SlotChoice>,
    /// The caller leaves once the run is under way.
    pub detach: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlotChoice {
    /// As it was typed. It is in the job's zone, which a caller who cannot read the table does not know.
    pub time: String,
    /// The slot is to run although it has succeeded, or may have.
    pub again: bool,
}

/// Why a slot is not run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Refusal {
    /// The time does not name one past slot of the job, or the job has none.
    BadTime(String),
    /// The slot is running, has succeeded, or may have.
    NotNeeded(String),
    /// The job's store cannot be asked.
    Store(String),
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Self::BadTime(message) | Self::NotNeeded(message) | Self::Store(message)) = self;
        f.write_str(message)
    }
}

impl std::error::Error for Refusal {}

/// The slots since some time that have not succeeded.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct MissedSlots {
    /// Oldest first, and at most [`Self::LIMIT`].
    pub slots: Vec<MissedSlot>,
    /// How many later ones the limit has left out.
    pub over_limit: u64,
    /// A sentence for each other kind of slot that was left out although it may not have succeeded.
    pub notes: Vec<String>,
}

impl MissedSlots {
    pub const LIMIT: usize = 1000;
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MissedSlot {
    pub slot: Timestamp,
    /// The slot in RFC 3339, in the job's zone.
    pub local_time: String,
    /// What became of it, as `missed` or `skipped: busy`.
    pub state: String,
}
