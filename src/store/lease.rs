//! The runner's side of a lease: by when the run must end, and releasing the lock when it has.
//!
//! The daemon renews the lease, or else a thread of the runner does. The runner enforces the deadline itself, so either of
//! them that hangs can only end a run, never prolong it. The deadline counts from when the last successful renewal was
//! sent, which is before the store began to count.

use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::client::Connected;
use super::lease_state::{Expiry, SharedLease};
use super::output::StoredOutput;
use super::records::Records;
use super::renewal::Renewer;
use super::rules::Grant;
use super::session::Session;
use crate::model::{EventKind, Outcome};
use crate::state::StateDir;

const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// For a daemon that is stopping, which has only seconds, and for a lost lease, which is about to run out anyway.
const SHORT_RELEASE_TIMEOUT: Duration = Duration::from_millis(1500);

/// A lease that is being kept, with the native lock if the run has one.
pub struct Lease {
    pub shared: Arc<SharedLease>,
    end: oneshot::Sender<()>,
    thread: JoinHandle<Option<Session>>,
}

/// A lease's thread. It is made before the lock is taken, so that nothing can fail once a slot is claimed.
pub(super) struct PreparedLease {
    start: oneshot::Sender<RenewalTask>,
    thread: JoinHandle<Option<Session>>,
}

/// What the thread waits for before it starts to renew.
struct RenewalTask {
    /// The connections were opened on its runtime, and work on no other.
    session: Session,
    shared: Arc<SharedLease>,
    native_session: Option<Connected>,
    end: oneshot::Receiver<()>,
}

impl PreparedLease {
    pub fn new() -> Result<Self> {
        let (start, task) = oneshot::channel();
        let thread = std::thread::Builder::new().spawn(move || {
            let RenewalTask { mut session, shared, native_session, end } = task.blocking_recv().ok()?;
            let first_connection = RefCell::new(session.connection.take());
            let renewer = Renewer { store: session.store.clone(), shared, first_connection };
            session.connection = session.runtime.block_on(renewer.run(native_session, end));
            Some(session)
        });
        Ok(Self { start, thread: thread.context("cannot prepare to renew the lease")? })
    }

    /// Starts renewing.
    pub fn start(self, session: Session, shared: Arc<SharedLease>, native_session: Option<Connected>) -> Lease {
        let (end, has_ended) = oneshot::channel();
        let _ = self.start.send(RenewalTask { session, shared: shared.clone(), native_session, end: has_ended });
        Lease { shared, end, thread: self.thread }
    }
}

impl Lease {
    pub fn fence(&self) -> u64 {
        self.shared.state().grant.fence
    }

    /// A descriptor that becomes readable when [`Self::expiry`] has changed. Calling that clears it.
    pub fn changed_fd(&self) -> BorrowedFd<'_> {
        self.shared.changed.as_fd()
    }

    /// When the run must end, as things stand. None if nothing in the store limits it.
    pub fn expiry(&self) -> Option<Expiry> {
        let _ = self.shared.changed.read();
        self.shared.expiry()
    }

    /// The error for a run that was terminated at its [`Self::expiry`].
    pub fn loss_reason(&self) -> String {
        let state = self.shared.state();
        match (&state.lost, &state.last_error) {
            (Some(lost), _) => lost.reason.clone(),
            (None, Some(error)) => format!("the lease was not renewed in time: {error}"),
            (None, None) => "the lease was not renewed in time".to_owned(),
        }
    }

    /// Stops renewing and frees the native lock, which takes a second at most. The lease is still to be released.
    pub fn stop(self) -> Option<Session> {
        let _ = self.end.send(());
        self.thread.join().ok()?
    }
}

impl Session {
    /// Tells the store what has become of a run, and frees its lock. A run with no final event is given back. It blocks
    /// for a few seconds at most, and the write does no harm however late it arrives.
    pub fn release(mut self, state: &StateDir, grant: &Grant) {
        let last = grant.events.last().map(|event| &event.kind);
        let is_urgent =
            matches!(last, Some(EventKind::Exit(exit)) if exit.shutdown || exit.outcome == Outcome::LockLost);
        let time_limit = grant.request.lease.min(if is_urgent { SHORT_RELEASE_TIMEOUT } else { RELEASE_TIMEOUT });
        let (store, keys) = (&self.store, [grant.request.keys()]);
        let output = StoredOutput::encode(state, &grant.request);
        let release = async |connection: &mut _, deadline| {
            let rule = |_, records: &mut Records| match last {
                Some(_) => records.release(grant, output.as_deref()),
                None => records.give_back_grant(grant),
            };
            store.update(connection, &keys, deadline, rule).await
        };
        let tries = store.retry(&mut self.connection, time_limit, release);
        let _ = self.runtime.block_on(async { timeout(time_limit, tries).await });
    }
}
