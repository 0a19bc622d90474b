//! Takes all of a job's locks as one: the lock on this host, the checks for other copies, and the lease in the store.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::lock::{Conflict, HeldLock, LocalLock, LockResult, external_copy};
use crate::model::{Background, Event, Holder, Job, Marker, OnStoreDown, Overlap, RunSpec};
use crate::state::StateDir;
use crate::store::{AcquireOutcome, Expiry, Lease, RunnerCallbacks, Store};
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;
use crate::sys::user::Account;

/// The least and the most time between a waiting run's tries at the store, each of which is a new connection.
const STORE_RETRY_INTERVAL: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));

pub struct Locks {
    job: Arc<Job>,
    account: Option<Account>,
    local: LocalLock,
    /// The holder that the store last named, and the uptime until which the store is not asked again.
    busy_in_store: Option<(Holder, Duration)>,
}

/// Everything that a run holds.
pub struct HeldLocks {
    local: HeldLock,
    lease: Option<Lease>,
}

impl Locks {
    pub fn of(state: &StateDir, job: &Arc<Job>, account: Option<&Account>) -> Self {
        let local = LocalLock::of(state, job, account);
        Self { job: job.clone(), account: account.cloned(), local, busy_in_store: None }
    }

    /// One try at all of them. With a store it can take seconds, and a run that is cancelled meanwhile gets `Busy`.
    pub fn try_acquire(
        &mut self,
        spec: &RunSpec,
        runner: ProcessId,
        holder: &Holder,
        callbacks: RunnerCallbacks,
    ) -> Result<LockResult<HeldLocks, Conflict>> {
        let now = uptime();
        let is_last_try = spec.wait_until.is_none_or(|until| now >= until);
        if let Some((holder, _)) = self.busy_in_store.as_ref().filter(|(_, until)| now < *until && !is_last_try) {
            return Ok(LockResult::Busy(Conflict::Known(holder.clone())));
        }
        let (exclusive, detaches) =
            (self.job.locking.overlap != Overlap::Allow, self.job.supervision.background == Background::Detach);
        let marker_for = |lock| Marker { lock, run: spec.run, runner, exclusive, detaches };
        let local = match self.local.try_acquire(spec, marker_for, holder)? {
            LockResult::Granted(local) => local,
            LockResult::Busy(obstacle) => return Ok(LockResult::Busy(obstacle)),
            LockResult::Claimed(holder) => return Ok(LockResult::Claimed(holder)),
            LockResult::Paused => return Ok(LockResult::Paused),
        };
        let RunnerCallbacks { warn, is_cancelled } = callbacks;
        let refusal = match self.try_copies_and_store(spec, holder, RunnerCallbacks { warn, is_cancelled }) {
            Ok(LockResult::Granted(lease)) => {
                // Only a job that catches up could start the same slot again after a power cut.
                if self.job.timing.catch_up.is_some()
                    && let Err(error) = local.sync()
                {
                    warn(format!("cannot save that this slot has started, so a power cut could repeat it: {error}"));
                }
                return Ok(LockResult::Granted(HeldLocks { local, lease }));
            }
            Ok(LockResult::Busy(holder)) => Ok(LockResult::Busy(Conflict::Known(holder))),
            Ok(LockResult::Claimed(holder)) => Ok(LockResult::Claimed(holder)),
            Ok(LockResult::Paused) => Ok(LockResult::Paused),
            Err(error) => Err(error),
        };
        local.abandon();
        refusal
    }

    /// These come after the local lock, so that a run of our own is named as such and not as a stray copy. The store
    /// comes last, because a slot claimed there is never given back.
    fn try_copies_and_store(
        &mut self,
        spec: &RunSpec,
        holder: &Holder,
        callbacks: RunnerCallbacks,
    ) -> Result<LockResult<Option<Lease>>> {
        let job = &self.job;
        if job.locking.overlap != Overlap::Allow
            && let Some(copy) = external_copy::holder(job, self.account.as_ref())?
        {
            return Ok(LockResult::Busy(copy));
        }
        let Some(store) = Store::of(job)? else { return Ok(LockResult::Granted(None)) };
        let RunnerCallbacks { warn, is_cancelled } = callbacks;
        Ok(match store.acquire(job, spec, holder, RunnerCallbacks { warn, is_cancelled })? {
            AcquireOutcome::Decided(LockResult::Granted(lease)) => LockResult::Granted(Some(lease)),
            AcquireOutcome::Decided(LockResult::Busy(holder)) => {
                let now = uptime();
                let interval = (now.saturating_sub(spec.due) / 4).clamp(STORE_RETRY_INTERVAL.0, STORE_RETRY_INTERVAL.1);
                self.busy_in_store = Some((holder.clone(), now + interval));
                LockResult::Busy(holder)
            }
            AcquireOutcome::Decided(LockResult::Claimed(holder)) => LockResult::Claimed(holder),
            AcquireOutcome::Decided(LockResult::Paused) => LockResult::Paused,
            AcquireOutcome::Cancelled => LockResult::Busy(Holder::default()),
            AcquireOutcome::Unavailable(error) if job.store.on_store_down == OnStoreDown::Run => {
                warn(format!("running under this host's lock alone, as `on_store_down` allows: {error}"));
                LockResult::Granted(None)
            }
            AcquireOutcome::Unavailable(error) => return Err(error),
        })
    }
}

impl HeldLocks {
    pub fn marker(&self) -> Marker {
        self.local.marker
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.local.descriptor()
    }

    pub fn fence(&self) -> Option<u64> {
        self.lease.as_ref().map(|lease| lease.fence)
    }

    /// A descriptor that is readable when [`Self::expiry`] has come nearer, until that is next called.
    pub fn expiry_changed(&self) -> Option<BorrowedFd<'_>> {
        self.lease.as_ref().map(Lease::lost_fd)
    }

    /// By when the run must end, unless its lease is renewed.
    pub fn expiry(&self) -> Option<Expiry> {
        self.lease.as_ref()?.expiry()
    }

    /// The cause to give for a `lock_lost`.
    pub fn loss_reason(&self) -> Option<String> {
        self.lease.as_ref().map(Lease::loss_reason)
    }

    pub fn set_holder(&self, holder: &Holder) {
        self.local.set_holder(holder);
        if let Some(lease) = &self.lease {
            lease.set_holder(holder);
        }
    }

    /// The store goes first, so that this host's next run does not find it busy.
    pub fn release(self, exit: &Event) {
        if let Some(lease) = self.lease {
            lease.release(exit);
        }
        self.local.release();
    }
}

/// Whether this process is inside a run that holds the lock. A run with another state folder, as a job of another
/// user has, shares only the lock in the store.
pub fn is_held_by_caller(state: &StateDir, job: &Job) -> bool {
    let Ok(markers) = std::env::var(Marker::VARIABLE) else { return false };
    let in_store = || Store::of(job).ok()??.holder_of(&job.lock).ok()??.run;
    LocalLock::of(state, job, None).is_held_by_caller()
        || in_store().is_some_and(|run| Marker::parse_list(&markers).any(|marker| marker.run == run))
}
