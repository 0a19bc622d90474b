//! The runner's side of a lease: by when the run must end, and releasing the lock when it has.
//!
//! A thread renews the lease, but the runner enforces the deadline itself. So a thread that hangs can only end a run,
//! never prolong it. The deadline counts from when the last successful renewal was sent, which is before the store
//! began to count.

use std::cell::RefCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{oneshot, watch};

use super::backend::Connection;
use super::client::Store;
use super::lease_state::{Expiry, LeaseState, SharedLease};
use super::renewal::Renewer;
use super::rules::Request;
use super::runtime::BlockingRuntime;
use crate::model::{Event, Holder, Settings};

/// What a run has in the store: its lease on the lock, its claim on the slot, and its native lock.
pub struct Lease {
    /// The fencing token: a number that is greater for each later acquisition.
    pub fence: u64,
    shared: Arc<SharedLease>,
    holder: watch::Sender<Holder>,
    exit: oneshot::Sender<Event>,
    thread: JoinHandle<()>,
}

/// A lease's thread and descriptor. They are made before the lock is taken, so that nothing can fail once a slot is
/// claimed.
pub(super) struct PreparedLease {
    shared: Arc<SharedLease>,
    start: oneshot::Sender<RenewalTask>,
    thread: JoinHandle<()>,
}

/// What the store has granted, and the connections over which it did.
pub(super) struct AcquiredLock {
    pub store: Store,
    pub request: Request,
    pub fence: u64,
    /// The uptime from which the lease and the native lock count.
    pub since: Duration,
    pub connection: Option<Connection>,
    pub native_session: Option<Connection>,
}

/// What the thread waits for before it starts to renew.
struct RenewalTask {
    /// The runtime on which the connections were opened. They work on no other.
    runtime: BlockingRuntime,
    renewer: Renewer,
    native_session: Option<Connection>,
    exit: oneshot::Receiver<Event>,
}

impl PreparedLease {
    pub fn new(job: &Settings) -> Result<Self> {
        const FAILED: &str = "cannot prepare to renew the lease";
        let shared = Arc::new(SharedLease::new(job).context(FAILED)?);
        let (start, task) = oneshot::channel();
        let thread = std::thread::Builder::new().spawn(move || {
            if let Ok(RenewalTask { runtime, renewer, native_session, exit }) = task.blocking_recv() {
                runtime.block_on(renewer.run(native_session, exit));
            }
        });
        Ok(Self { shared, start, thread: thread.context(FAILED)? })
    }

    /// Starts renewing.
    pub fn start(self, runtime: BlockingRuntime, lock: AcquiredLock) -> Lease {
        let Self { shared, start, thread } = self;
        let AcquiredLock { store, request, fence, since, connection, native_session } = lock;
        *shared.state() = LeaseState {
            renewed_at: request.is_exclusive().then_some(since),
            native_held_at: request.native_lock().map(|_| since),
            ..LeaseState::default()
        };
        let (holder_sender, holder) = watch::channel(request.holder.clone());
        let (exit_sender, exit) = oneshot::channel();
        let first_connection = RefCell::new(connection);
        let renewer = Renewer { store, request, fence, shared: shared.clone(), first_connection, holder };
        let _ = start.send(RenewalTask { runtime, renewer, native_session, exit });
        Lease { fence, shared, holder: holder_sender, exit: exit_sender, thread }
    }
}

impl Lease {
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

    /// Changes who the store names as the lock's holder.
    pub fn set_holder(&self, holder: &Holder) {
        self.holder.send_replace(holder.clone());
    }

    /// Blocks until the store has the run's outcome and the lock is free, but for a few seconds at most.
    pub fn release(self, exit: &Event) {
        let _ = self.exit.send(exit.clone());
        let _ = self.thread.join();
    }
}
