//! The thread of a lease: it renews the lease and the native lock while the run lasts, and then releases both.

use std::cell::RefCell;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

use super::backend::Connection;
use super::client::{Store, with_jitter};
use super::lease_state::SharedLease;
use super::rules::Request;
use super::snapshot::RecordKeys;
use crate::model::{Event, EventKind, Holder, Outcome};
use crate::sys::clock::uptime;

/// How often the native lock is checked, and so how long its loss can go unnoticed.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long after the holder changes, as from the runner to its command, the store is updated. A run that is shorter
/// than this saves that write.
const HOLDER_UPDATE_DELAY: Duration = Duration::from_millis(100);
const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
/// For a daemon that is stopping, which has only seconds, and for a lost lease, which is about to run out anyway.
const SHORT_RELEASE_TIMEOUT: Duration = Duration::from_millis(1500);
const NATIVE_RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Renewer {
    pub store: Store,
    pub request: Request,
    pub fence: u64,
    pub shared: Arc<SharedLease>,
    /// The connection that took the lock. It also serves the first renewal, or a short run's release. Each later one
    /// opens its own, since a server may allow fewer connections than there are running jobs.
    pub first_connection: RefCell<Option<Connection>>,
    pub holder: watch::Receiver<Holder>,
}

impl Renewer {
    /// Renews until the run's `exit` event arrives, and then releases.
    pub async fn run(self, mut native_session: Option<Connection>, exit: oneshot::Receiver<Event>) {
        let renew = async {
            tokio::join!(self.renew_lease(), self.renew_native(&mut native_session));
            pending().await
        };
        let exit = tokio::select! {
            exit = exit => exit,
            never = renew => never,
        };
        if let Ok(exit) = exit {
            self.release(&mut native_session, &exit).await;
        }
    }

    async fn release(&self, native_session: &mut Option<Connection>, exit: &Event) {
        let is_urgent =
            matches!(&exit.kind, EventKind::Exit(exit) if exit.shutdown || exit.outcome == Outcome::LockLost);
        let time_limit = self.shared.length.min(if is_urgent { SHORT_RELEASE_TIMEOUT } else { RELEASE_TIMEOUT });
        let mut cached = self.first_connection.take();
        let release = async |connection: &mut _, _| self.store.release(connection, &self.request, exit).await;
        let _ = timeout(time_limit, async {
            // The native lock is freed first. A run that found it held with no lease would think that a script had it.
            self.store.release_native(native_session, &self.request).await;
            self.store.retry(&mut cached, time_limit, release).await
        })
        .await;
        Connection::close(&mut cached).await;
    }

    /// Renews six times per lease, and when the holder changes. It continues while the run is being terminated, so that a
    /// process which cannot be killed keeps the lock.
    async fn renew_lease(&self) {
        let mut holder = self.holder.clone();
        let mut request = self.request.clone();
        loop {
            let Some(since) = self.shared.state().renewed_at else {
                // There is nothing to renew. The connection stays open just long enough for a short run's release.
                sleep(HOLDER_UPDATE_DELAY).await;
                return Connection::close(&mut self.first_connection.take()).await;
            };
            let holder_changed = async {
                let _ = holder.changed().await;
                sleep(HOLDER_UPDATE_DELAY).await;
            };
            let _ = timeout((since + self.shared.length / 6).saturating_sub(uptime()), holder_changed).await;
            request.holder = holder.borrow_and_update().clone();
            let renew = async |connection: &mut _, deadline| {
                let keys = RecordKeys { job: None, ..request.keys() };
                self.store.update(connection, keys, deadline, |records| records.renew(&request, self.fence)).await
            };
            let ((renewal, sent_at), mut connection) =
                self.retry_renewal(since, self.first_connection.take(), renew).await;
            match renewal {
                Ok(()) => self.shared.note_renewal(|state| state.renewed_at = Some(sent_at)),
                Err(_) if self.shared.may_lapse => self.shared.state().renewed_at = None,
                Err(new_holder) => {
                    let who = match (new_holder, &request.holder.job) {
                        (Some(new_holder), Some(job)) => new_holder.describe(job, Timestamp::now()),
                        _ => "another run".to_owned(),
                    };
                    // The other run has begun, so this one is killed at once.
                    self.shared.set_lost(Duration::ZERO, format!("the lock was taken by {who}"));
                    self.shared.state().renewed_at = None;
                }
            }
            Connection::close(&mut connection).await;
        }
    }

    async fn renew_native(&self, session: &mut Option<Connection>) {
        let Some(lock) = self.request.native_lock() else { return };
        loop {
            sleep(HEARTBEAT_INTERVAL.min(self.shared.length / 6)).await;
            let hold = async |session: &mut Connection, _| Ok((uptime(), session.hold_native(lock).await?));
            let since = self.shared.state().native_held_at.unwrap_or_default();
            let ((sent_at, other_holder), connection) = self.retry_renewal(since, session.take(), hold).await;
            *session = connection;
            if let Some(other_holder) = other_holder {
                return self.shared.set_lost(self.shared.grace, format!("the lock was taken by {other_holder}"));
            }
            self.shared.note_renewal(|state| state.native_held_at = Some(sent_at));
        }
    }

    /// Repeats a renewal until the store answers, and returns the answer and the connection that got it. `since` is the
    /// uptime of the previous renewal.
    ///
    /// A slow store needs a long timeout. But a connection that died silently looks the same, and after an outage of a
    /// third of the lease, only a fifteenth of it is left before TERM. So shortly before then, a second series of tries
    /// runs alongside, with short timeouts and on new connections.
    async fn retry_renewal<T>(
        &self,
        since: Duration,
        cached: Option<Connection>,
        renew: impl AsyncFn(&mut Connection, Duration) -> Result<T>,
    ) -> (T, Option<Connection>) {
        let length = self.shared.length;
        let keep_trying = async |mut cached, time_limit, stop_at| {
            while uptime() < stop_at {
                match self.store.try_once(&mut cached, time_limit, &renew).await {
                    Ok(answer) => return (answer, cached),
                    Err(error) => self.shared.state().last_error = Some(self.store.labelled_error(&error).to_string()),
                }
                sleep(with_jitter((length / 100).min(HEARTBEAT_INTERVAL))).await;
            }
            pending().await
        };
        let short_tries = async {
            sleep((since + length * 2 / 5).saturating_sub(uptime())).await;
            keep_trying(None, length / 30, self.shared.expiry_from(since).term).await
        };
        tokio::select! {
            done = keep_trying(cached, length / 2, Duration::MAX) => done,
            done = short_tries => done,
        }
    }
}

impl Store {
    /// Ends a run's lease and records its exit. The write does no harm however late it arrives.
    pub async fn release(&self, connection: &mut Connection, request: &Request, exit: &Event) -> Result<()> {
        let deadline = uptime() + request.lease;
        self.update(connection, request.keys(), deadline, |records| records.release(request, exit)).await?;
        Ok(())
    }

    /// Frees the native lock and closes its session. Should that fail, the server frees it within a lease.
    pub(super) async fn release_native(&self, session: &mut Option<Connection>, request: &Request) {
        if let Some(lock) = request.native_lock() {
            let release = async |session: &mut Connection, _| session.release_native(lock).await;
            let _ = self.try_once(session, NATIVE_RELEASE_TIMEOUT, release).await;
            Connection::close(session).await;
        }
    }
}
