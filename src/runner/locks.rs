//! Joins a job's locks into one: the lock on this host, the checks for other copies, and the store.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lock::{Attempt, Held, LocalLock, Obstacle, unless};
use crate::model::{Background, Event, Holder, Job, Marker, Overlap, RunSpec, StateDir};
use crate::sys::proc::ProcessId;
use crate::sys::user::Account;

pub struct Locks {
    job: Arc<Job>,
    account: Option<Account>,
    local: LocalLock,
}

/// Everything that a run holds.
pub struct Holds {
    local: Held,
    pub marker: Marker,
}

/// The uptimes at which a run must be told to end and be killed, unless its hold on the store is renewed first.
#[derive(Clone, Copy)]
pub struct Expiry {
    pub term: Duration,
    pub kill: Duration,
}

impl Locks {
    pub fn of(state: &StateDir, job: &Arc<Job>, account: Option<&Account>) -> Self {
        Self { job: job.clone(), account: account.cloned(), local: LocalLock::of(state, job, account) }
    }

    /// Does ahead of time what would make the first try slow.
    pub fn prepare(&self) {
        if self.job.overlap != Overlap::Allow {
            self.local.prepare();
        }
    }

    /// One try at all of them. `warn` takes what the user should hear although the run goes ahead.
    pub fn try_acquire(
        &self,
        spec: &RunSpec,
        runner: ProcessId,
        holder: &Holder,
        _warn: &mut dyn FnMut(String),
    ) -> Result<Attempt<Holds, Obstacle>> {
        let job = &self.job;
        ensure!(job.lock_store.is_none(), "this build has no stores");
        let (exclusive, detaches) = (job.overlap != Overlap::Allow, job.background == Background::Detach);
        let marker = Marker { lock: self.local.id, run: spec.run, runner, exclusive, detaches };
        let local = match self.local.try_acquire(spec, marker, holder)? {
            Attempt::Granted(local) => local,
            Attempt::Busy(obstacle) => return Ok(Attempt::Busy(obstacle)),
            Attempt::Claimed(holder) => return Ok(Attempt::Claimed(holder)),
            Attempt::Paused => return Ok(Attempt::Paused),
        };
        // Asked second, so that a run of our own is named as such and not as a stray copy.
        if let Some(copy) = exclusive.then(|| unless::holder(job, self.account.as_ref()).transpose()).flatten() {
            local.abandon();
            return Ok(Attempt::Busy(Obstacle::Known(copy?)));
        }
        if job.catch_up.is_some() {
            // Only a job that catches up could start the same slot again after a power cut.
            local.sync();
        }
        Ok(Attempt::Granted(Holds { local, marker }))
    }

    pub fn holder(&self, obstacle: Obstacle) -> Holder {
        self.local.holder(obstacle)
    }
}

impl Holds {
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.local.descriptor()
    }

    pub fn fence(&self) -> Option<u64> {
        None
    }

    /// Readable when [`Self::expiry`] has come nearer. Calling that clears it.
    pub fn news(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    pub fn expiry(&self) -> Option<Expiry> {
        None
    }

    pub fn describe(&self, holder: &Holder) {
        self.local.describe(holder);
    }

    pub fn release(self, _exit: &Event) {
        self.local.release();
    }
}
