//! The thread of a lease: it renews the native lock while the run lasts, and the lease whenever the daemon does not.

use std::cell::RefCell;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::backend::Connection;
use super::client::{Connected, Store};
use super::lease_state::SharedLease;
use super::permit::Priority;
use super::rules::{Renewal, Request};
use super::runtime::with_jitter;
use crate::model::StopMode;
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;

/// How often the native lock is checked, and so how long its loss can go unnoticed.
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);
/// How long after the holder changes, as from the runner to its command, the store is updated. A run that is shorter
/// than this saves that write.
pub const HOLDER_UPDATE_DELAY: Duration = Duration::from_millis(100);
const NATIVE_RELEASE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Renewer {
    pub store: Store,
    pub shared: Arc<SharedLease>,
    /// The connection that took the lock, if this process did. It also serves the first renewal, or a short run's
    /// release. Each later one opens its own, since a host has fewer connections than it may have runs.
    pub first_connection: RefCell<Option<Connected>>,
}

impl Renewer {
    /// Renews until the run has ended, and then frees the native lock. Returns the connection, if one is open.
    pub async fn run(self, mut native_session: Option<Connected>, end: oneshot::Receiver<()>) -> Option<Connected> {
        let request = self.shared.grant().request;
        let renew = async {
            tokio::join!(self.renew_lease(), self.renew_native(&request, &mut native_session));
            pending().await
        };
        tokio::select! {
            _ = end => {}
            () = renew => {}
        }
        // It is freed before the lease. A run that found it held with no lease would think that a script had it.
        self.store.release_native(&mut native_session, &request).await;
        self.first_connection.take()
    }

    /// It continues while the run is being terminated, so that a process which cannot be killed keeps the lock.
    async fn renew_lease(&self) {
        while self.shared.state().is_held {
            let since = self.wait_until_due().await;
            let grant = self.shared.grant();
            let renew = async |connection: &mut _, deadline| {
                let keys = [grant.request.keys_to_renew()];
                self.store.update(connection, &keys, deadline, |_, records| records.renew(&grant)).await?.remove(0)
            };
            let renewed_by_daemon = async {
                while self.shared.state().grant.renewed_at == since {
                    sleep(HEARTBEAT_INTERVAL).await;
                }
            };
            let ((renewal, sent_at), mut connection) = tokio::select! {
                done = self.retry_renewal(&self.store, since, self.first_connection.take(), renew) => done,
                () = renewed_by_daemon => continue,
            };
            self.apply(renewal, sent_at, &grant.request);
            Connected::close(&mut connection).await;
        }
        // The connection stays open just long enough for a short run's release.
        sleep(HOLDER_UPDATE_DELAY).await;
        Connected::close(&mut self.first_connection.take()).await;
    }

    /// A renewal is due six times per lease and when the holder changes, or once the daemon is late with its own. Returns
    /// the uptime of the previous one.
    async fn wait_until_due(&self) -> Duration {
        loop {
            let (since, has_daemon) = {
                let state = self.shared.state();
                (state.grant.renewed_at, state.is_renewed_by_daemon)
            };
            let due = since + self.shared.length / if has_daemon { 5 } else { 6 };
            let holder_changed = async {
                if has_daemon {
                    pending::<()>().await;
                }
                self.shared.has_news.notified().await;
                sleep(HOLDER_UPDATE_DELAY).await;
            };
            let _ = timeout(due.saturating_sub(uptime()), holder_changed).await;
            if self.shared.state().grant.renewed_at == since {
                return since;
            }
        }
    }

    fn apply(&self, renewal: Renewal, sent_at: Duration, request: &Request) {
        match renewal {
            Renewal::Renewed { must_stop } => {
                self.shared.note_renewal(|state| {
                    state.grant.renewed_at = sent_at.max(state.grant.renewed_at);
                    state.is_renewed_by_daemon = false;
                });
                if let Some(runner) = must_stop.then(ProcessId::me).and_then(Result::ok) {
                    runner.signal(StopMode::Immediate.signal().0);
                }
            }
            Renewal::Lost(new_holder) => {
                if !self.shared.may_lapse {
                    let who = new_holder.map_or("another run".into(), |it| it.describe(&request.job, Timestamp::now()));
                    // The other run has begun, so this one is killed at once.
                    self.shared.set_lost(Duration::ZERO, format!("the lock was taken by {who}"));
                }
                self.shared.state().is_held = false;
            }
        }
    }

    async fn renew_native(&self, request: &Request, session: &mut Option<Connected>) {
        let Some(lock) = request.native_lock() else { return };
        let store = self.store.with_priority(Priority::Exempt);
        loop {
            sleep(HEARTBEAT_INTERVAL.min(self.shared.length / 6)).await;
            let hold = async |session: &mut Connection, _| Ok((uptime(), session.hold_native(lock).await?));
            let since = self.shared.state().native_held_at.unwrap_or_default();
            let ((sent_at, other_holder), connection) = self.retry_renewal(&store, since, session.take(), hold).await;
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
        store: &Store,
        since: Duration,
        cached: Option<Connected>,
        renew: impl AsyncFn(&mut Connection, Duration) -> Result<T>,
    ) -> (T, Option<Connected>) {
        let length = self.shared.length;
        let keep_trying = async |store: &Store, mut cached, time_limit, stop_at| {
            while uptime() < stop_at {
                match store.try_once(&mut cached, time_limit, &renew).await {
                    Ok(answer) => return (answer, cached),
                    Err(error) => self.shared.state().last_error = Some(self.store.labelled_error(&error).to_string()),
                }
                sleep(with_jitter((length / 100).min(HEARTBEAT_INTERVAL))).await;
            }
            pending().await
        };
        let short_tries = async {
            sleep((since + length * 2 / 5).saturating_sub(uptime())).await;
            keep_trying(&store.urgent(), None, length / 30, self.shared.expiry_from(since).term).await
        };
        tokio::select! {
            done = keep_trying(store, cached, length / 2, Duration::MAX) => done,
            done = short_tries => done,
        }
    }
}

impl Store {
    /// Frees the native lock and closes its session. Should that fail, the server frees it within a lease.
    pub(super) async fn release_native(&self, session: &mut Option<Connected>, request: &Request) {
        if let Some(lock) = request.native_lock() {
            let release = async |session: &mut Connection, _| session.release_native(lock).await;
            let _ = self.with_priority(Priority::Exempt).try_once(session, NATIVE_RELEASE_TIMEOUT, release).await;
            Connected::close(session).await;
        }
    }
}
