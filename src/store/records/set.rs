//! The records that one rule works on.

use jiff::{SignedDuration, Timestamp};

use super::command::CommandRecord;
use super::fleet::{FleetRecord, Server};
use super::job::JobRecord;
use super::lock::LockRecord;
use super::runs::{RunsRecord, SettledRun};
use crate::model::{FormerName, Job, Name};

/// Which records are read, and written back if a rule changes them.
#[derive(Clone, Default, PartialEq)]
pub struct Keys {
    pub lock: Option<Name>,
    pub job: Option<Name>,
    pub runs: Option<Name>,
    /// See [`Job::identity`].
    pub command: Option<u64>,
    /// Under its names, the same kinds of record as under the present ones.
    pub former: Option<FormerName>,
    /// The fleet's record is always read, and written only with this.
    pub changes_fleet: bool,
}

/// Records with all else that the rules decide on. One that was not read is empty.
#[derive(Clone, Default)]
pub struct Records {
    /// The store's clock.
    pub now: Timestamp,
    /// How far the store's clock is ahead of this host's.
    pub clock_offset: SignedDuration,
    pub server: Server,
    pub fleet: FleetRecord,
    pub lock: LockRecord,
    pub job: JobRecord,
    pub runs: RunsRecord,
    pub command: CommandRecord,
    pub former: FormerRecords,
    /// The runs that a rule has just settled, which are written with the rest.
    pub settled: Vec<SettledRun>,
}

/// Those of a job's former name.
#[derive(Clone, Default)]
pub struct FormerRecords {
    pub lock: LockRecord,
    pub job: JobRecord,
    pub runs: RunsRecord,
}

impl Keys {
    pub fn of_runs(job: &Name) -> Self {
        Self { runs: Some(job.clone()), ..Self::default() }
    }

    /// A job's runs and claims.
    pub fn of_slots(job: &Name) -> Self {
        Self { job: Some(job.clone()), ..Self::of_runs(job) }
    }

    /// All that there is on a job.
    pub fn of_job(job: &Job) -> Self {
        Self { lock: job.exclusive_lock().cloned(), ..Self::of_slots(&job.name) }
    }
}

impl Records {
    /// A time on this host's clock, on the store's.
    pub fn to_store_time(&self, time: Timestamp) -> Timestamp {
        time.checked_add(self.clock_offset).unwrap_or(time)
    }

    pub fn to_local_time(&self, time: Timestamp) -> Timestamp {
        time.checked_sub(self.clock_offset).unwrap_or(time)
    }
}
