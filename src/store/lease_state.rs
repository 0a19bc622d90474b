//! What a lease's renewal thread shares with the runner, and the deadline for the run that follows from it.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::Notify;

use super::rules::Grant;
use crate::model::{Event, Holder, OnStoreDown, Settings};
use crate::sys::clock::uptime;

/// The uptimes at which a run must be sent TERM and KILL, unless its lease is renewed first.
#[derive(Clone, Copy)]
pub struct Expiry {
    pub term: Duration,
    pub kill: Duration,
}

pub struct SharedLease {
    pub(super) length: Duration,
    /// The time between TERM and KILL.
    pub(super) grace: Duration,
    /// Under `on_store_down = "run"` or with nothing to exclude, a lease that lapses does not end the run.
    pub(super) may_lapse: bool,
    /// Wakes the runner when [`Self::expiry`] has changed.
    pub(super) changed: EventFd,
    /// Wakes the thread when the store should be told of a new holder.
    pub(super) has_news: Notify,
    /// A daemon has taken it, and will release it.
    pub is_from_daemon: bool,
    state: Mutex<LeaseState>,
}

pub struct LeaseState {
    pub grant: Grant,
    /// False once there is no lease to renew.
    pub is_held: bool,
    /// The daemon has made the latest renewal, and can be expected to make the next.
    pub is_renewed_by_daemon: bool,
    /// The uptime from which the native lock counts.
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
    pub fn new(job: &Settings, grant: Grant, is_from_daemon: bool) -> nix::Result<Self> {
        let request = &grant.request;
        Ok(Self {
            length: job.store.lease,
            grace: job.supervision.kill_delay().min(job.store.lease / 3),
            may_lapse: job.store.on_store_down == OnStoreDown::Run || !request.depends_on_lease(),
            changed: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?,
            has_news: Notify::new(),
            is_from_daemon,
            state: Mutex::new(LeaseState {
                is_held: request.is_exclusive() || request.is_of_job(),
                is_renewed_by_daemon: is_from_daemon,
                native_held_at: None,
                lost: None,
                last_error: None,
                grant,
            }),
        })
    }

    pub(super) fn state(&self) -> MutexGuard<'_, LeaseState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn grant(&self) -> Grant {
        self.state().grant.clone()
    }

    pub fn add_event(&self, event: &Event) {
        self.state().grant.add_event(event);
    }

    /// Changes who the store names as the lock's holder.
    pub fn set_holder(&self, holder: &Holder) {
        self.state().grant.request.holder = holder.clone();
        self.has_news.notify_one();
    }

    /// The daemon has renewed the lease, so that it counts from this uptime.
    pub fn note_renewal_by_daemon(&self, at: Duration) {
        self.note_renewal(|state| {
            state.grant.renewed_at = at.max(state.grant.renewed_at);
            state.is_renewed_by_daemon = true;
        });
    }

    /// The earliest of the deadlines that the lease, the native lock and a lost lock set.
    pub(super) fn expiry(&self) -> Option<Expiry> {
        let state = self.state();
        let oldest_renewal =
            state.is_held.then_some(state.grant.renewed_at).into_iter().chain(state.native_held_at).min();
        let lapse = oldest_renewal.filter(|_| !self.may_lapse).map(|since| self.expiry_from(since));
        let loss = state.lost.as_ref().map(|lost| lost.expiry);
        match (lapse, loss) {
            (Some(a), Some(b)) => Some(Expiry { term: a.term.min(b.term), kill: a.kill.min(b.kill) }),
            _ => lapse.or(loss),
        }
    }

    /// KILL comes a tenth of the lease early, so that the run is gone before another host can take the lock.
    pub(super) fn expiry_from(&self, since: Duration) -> Expiry {
        let kill = since + self.length * 9 / 10;
        Expiry { term: kill - self.grace, kill }
    }

    /// Has the runner send TERM now and KILL after `grace`. Only the first call counts.
    pub(super) fn set_lost(&self, grace: Duration, reason: String) {
        let now = uptime();
        self.state().lost.get_or_insert(LockLost { expiry: Expiry { term: now, kill: now + grace }, reason });
        let _ = self.changed.write(1);
    }

    pub(super) fn note_renewal(&self, change: impl FnOnce(&mut LeaseState)) {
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
            let grant = crate::store::rules::example_grant();
            let expiry = SharedLease::new(&settings, grant, false).unwrap().expiry_from(Duration::from_secs(100));
            assert_eq!((expiry.term, expiry.kill), (Duration::from_secs(term), Duration::from_secs(127)));
        }
    }
}
