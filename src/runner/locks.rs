//! Joins a job's locks into one: the lock on this host, the checks for other copies, and the store.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::lock::store::{Answer, Expiry, Lease, Listener, Store};
use crate::lock::{Attempt, Held, LocalLock, Obstacle, unless};
use crate::model::{Background, Event, Holder, Job, Marker, OnStoreDown, Overlap, RunSpec, StateDir};
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;
use crate::sys::user::Account;

/// The least and the most time between a waiting run's questions to the store, each of which is a new connection.
const ASK_AGAIN: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(1));

pub struct Locks {
    job: Arc<Job>,
    account: Option<Account>,
    local: LocalLock,
    /// The holder that the store last named, and the uptime until which that answer stands.
    busy_in_store: Option<(Holder, Duration)>,
}

/// Everything that a run holds.
pub struct Holds {
    local: Held,
    lease: Option<Lease>,
    pub marker: Marker,
}

impl Locks {
    pub fn of(state: &StateDir, job: &Arc<Job>, account: Option<&Account>) -> Self {
        let local = LocalLock::of(state, job, account);
        Self { job: job.clone(), account: account.cloned(), local, busy_in_store: None }
    }

    /// One try at all of them. With a store it can take seconds, and a run that is called off meanwhile finds it busy.
    pub fn try_acquire(
        &mut self,
        spec: &RunSpec,
        runner: ProcessId,
        holder: &Holder,
        listener: Listener,
    ) -> Result<Attempt<Holds, Obstacle>> {
        let now = uptime();
        let is_last_try = spec.wait_until.is_none_or(|until| now >= until);
        if let Some((holder, _)) = self.busy_in_store.as_ref().filter(|(_, until)| now < *until && !is_last_try) {
            return Ok(Attempt::Busy(Obstacle::Known(holder.clone())));
        }
        let (exclusive, detaches) = (self.job.overlap != Overlap::Allow, self.job.background == Background::Detach);
        let marker_for = |lock| Marker { lock, run: spec.run, runner, exclusive, detaches };
        let local = match self.local.try_acquire(spec, marker_for, holder)? {
            Attempt::Granted(local) => local,
            Attempt::Busy(obstacle) => return Ok(Attempt::Busy(obstacle)),
            Attempt::Claimed(holder) => return Ok(Attempt::Claimed(holder)),
            Attempt::Paused => return Ok(Attempt::Paused),
        };
        let Listener { warn, is_called_off } = listener;
        let refusal = match self.try_others(spec, holder, Listener { warn, is_called_off }) {
            Ok(Attempt::Granted(lease)) => {
                // Only a job that catches up could start the same slot again after a power cut.
                if self.job.catch_up.is_some()
                    && let Err(error) = local.sync()
                {
                    warn(format!("cannot save that this slot has started, so a power cut could repeat it: {error}"));
                }
                return Ok(Attempt::Granted(Holds { marker: local.marker, local, lease }));
            }
            Ok(Attempt::Busy(holder)) => Ok(Attempt::Busy(Obstacle::Known(holder))),
            Ok(Attempt::Claimed(holder)) => Ok(Attempt::Claimed(holder)),
            Ok(Attempt::Paused) => Ok(Attempt::Paused),
            Err(error) => Err(error),
        };
        local.abandon();
        refusal
    }

    /// These come after the local lock, so that a run of our own is named as such and not as a stray copy. The store
    /// comes last, because a slot claimed there is never given back.
    fn try_others(&mut self, spec: &RunSpec, holder: &Holder, listener: Listener) -> Result<Attempt<Option<Lease>>> {
        let job = &self.job;
        if job.overlap != Overlap::Allow
            && let Some(copy) = unless::holder(job, self.account.as_ref())?
        {
            return Ok(Attempt::Busy(copy));
        }
        let Some(store) = Store::of(job)? else { return Ok(Attempt::Granted(None)) };
        let Listener { warn, is_called_off } = listener;
        Ok(match store.acquire(job, spec, holder, Listener { warn, is_called_off })? {
            Answer::Given(Attempt::Granted(lease)) => Attempt::Granted(Some(lease)),
            Answer::Given(Attempt::Busy(holder)) => {
                let now = uptime();
                let pause = (now.saturating_sub(spec.due) / 4).clamp(ASK_AGAIN.0, ASK_AGAIN.1);
                self.busy_in_store = Some((holder.clone(), now + pause));
                Attempt::Busy(holder)
            }
            Answer::Given(Attempt::Claimed(holder)) => Attempt::Claimed(holder),
            Answer::Given(Attempt::Paused) => Attempt::Paused,
            Answer::CalledOff => Attempt::Busy(Holder::default()),
            Answer::Down(error) if job.on_store_down == OnStoreDown::Run => {
                warn(format!("running under this host's lock alone, as `on_store_down` allows: {error}"));
                Attempt::Granted(None)
            }
            Answer::Down(error) => return Err(error),
        })
    }
}

impl Holds {
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.local.descriptor()
    }

    pub fn fence(&self) -> Option<u64> {
        self.lease.as_ref().map(|lease| lease.fence)
    }

    /// Readable when [`Self::expiry`] has come nearer. Calling that clears it.
    pub fn news(&self) -> Option<BorrowedFd<'_>> {
        self.lease.as_ref().map(Lease::news)
    }

    pub fn expiry(&self) -> Option<Expiry> {
        self.lease.as_ref()?.expiry()
    }

    /// The cause to give for a `lock_lost`.
    pub fn why_lost(&self) -> Option<String> {
        self.lease.as_ref().map(Lease::why_lost)
    }

    pub fn describe(&self, holder: &Holder) {
        self.local.describe(holder);
        self.lease.iter().for_each(|lease| lease.describe(holder));
    }

    /// The store goes first, so that this host's next run does not find it busy.
    pub fn release(self, exit: &Event) {
        self.lease.into_iter().for_each(|lease| lease.release(exit));
        self.local.release();
    }
}
