//! What a lease's renewal thread shares with the runner, and the deadline for the run that follows from it.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::model::{OnStoreDown, Settings};
use crate::sys::clock::uptime;

/// The uptimes at which a run must be sent TERM and KILL, unless its lease is renewed first.
#[derive(Clone, Copy)]
pub struct Expiry {
    pub term: Duration,
    pub kill: Duration,
}

pub struct SharedLease {
    pub length: Duration,
    /// The time between TERM and KILL.
    pub grace: Duration,
    /// Under `on_store_down = "run"`, a lease that lapses does not end the run.
    pub may_lapse: bool,
    /// Wakes the runner when [`Self::expiry`] has changed.
    pub changed: EventFd,
    state: Mutex<LeaseState>,
}

#[derive(Default)]
pub struct LeaseState {
    /// The uptime from which the lease counts. None if the run has no lease to renew.
    pub renewed_at: Option<Duration>,
    /// The same for the native lock.
    pub native_held_at: Option<Duration>,
    /// Set once someone else has the lock.
    pub lost: Option<LockLost>,
    /// Why the latest failed try at the store failed.
    pub last_error: Option<String>,
}

pub struct LockLost {
    expiry: Expiry,
    pub reason: String,
}

impl SharedLease {
    pub fn new(job: &Settings) -> nix::Result<Self> {
        Ok(Self {
            length: job.store.lease,
            grace: job.supervision.kill_delay().min(job.store.lease / 3),
            may_lapse: job.store.on_store_down == OnStoreDown::Run,
            changed: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            state: Mutex::default(),
        })
    }

    pub fn state(&self) -> MutexGuard<'_, LeaseState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The earliest of the deadlines that the lease, the native lock and a lost lock set.
    pub fn expiry(&self) -> Option<Expiry> {
        let state = self.state();
        let oldest_renewal = state.renewed_at.into_iter().chain(state.native_held_at).min();
        let lapse = oldest_renewal.filter(|_| !self.may_lapse).map(|since| self.expiry_from(since));
        let loss = state.lost.as_ref().map(|lost| lost.expiry);
        match (lapse, loss) {
            (Some(a), Some(b)) => Some(Expiry { term: a.term.min(b.term), kill: a.kill.min(b.kill) }),
            _ => lapse.or(loss),
        }
    }

    /// KILL comes a tenth of the lease early, so that the run is gone before another host can take the lock.
    pub fn expiry_from(&self, since: Duration) -> Expiry {
        let kill = since + self.length * 9 / 10;
        Expiry { term: kill - self.grace, kill }
    }

    /// Has the runner send TERM now and KILL after `grace`. Only the first call counts.
    pub fn set_lost(&self, grace: Duration, reason: String) {
        let now = uptime();
        self.state().lost.get_or_insert(LockLost { expiry: Expiry { term: now, kill: now + grace }, reason });
        let _ = self.changed.write(1);
    }

    pub fn note_renewal(&self, change: impl FnOnce(&mut LeaseState)) {
        change(&mut self.state());
        let _ = self.changed.write(1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kill_comes_at_nine_tenths_of_the_lease_and_term_earlier_by_the_lesser_grace() {
        for (kill_after, term) in [(None, 117), (Some(2), 125), (Some(60), 117)] {
            let mut settings = Settings::default();
            settings.supervision.kill_after = kill_after.map(Duration::from_secs);
            let expiry = SharedLease::new(&settings).unwrap().expiry_from(Duration::from_secs(100));
            assert_eq!((expiry.term, expiry.kill), (Duration::from_secs(term), Duration::from_secs(127)));
        }
    }
}
