//! Takes a run's lock and claims its slot in the store, for a runner that no daemon has done that for.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::sleep;

use super::backend::Connection;
use super::client::{Connected, Store};
use super::lease::{Lease, PreparedLease};
use super::lease_state::SharedLease;
use super::permit::Priority;
use super::rules::{Decision, Grant, Request};
use super::session::Session;
use crate::lock::LockResult;
use crate::model::{Holder, Settings};
use crate::sys::clock::uptime;
use crate::units::format_duration;

/// The longest wait for a store that does not answer, unless the lease is shorter.
pub const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(20);
/// How many times to try a lock whose holder is no known run. Another solocron takes the native lock just before it
/// writes its lease, and until then it looks like a script.
const MAX_TRIES_ON_UNKNOWN_HOLDER: u32 = 4;
const CANCEL_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long a cancelled run still waits for the store. A write may be on its way, and a slot that it claims should run.
const CANCEL_GRACE: Duration = Duration::from_millis(500);

/// How the store calls back into the runner that is waiting for it.
pub struct RunnerCallbacks<'a> {
    pub warn: &'a mut dyn FnMut(String),
    /// Whether the run is no longer wanted.
    pub is_cancelled: &'a mut dyn FnMut() -> bool,
}

/// The outcome of [`Store::acquire`].
pub enum AcquireOutcome {
    Decided(LockResult<Lease>),
    /// The store cannot be used just now.
    Unavailable(anyhow::Error),
    /// The store cannot say whether the slot has run, and never will.
    ClaimUnknown(anyhow::Error),
    /// The run was cancelled before the store answered.
    Cancelled,
}

/// What one acquisition keeps from each try to the next.
#[derive(Default)]
struct Progress {
    /// The session that has the native lock.
    native_session: Option<Connected>,
    /// The uptime from which the lease, and the native lock, count.
    since: Duration,
    eviction_warning: Option<String>,
    /// Set if the daemon has taken the lease.
    fence: Option<u64>,
}

impl Store {
    /// Blocks until the store has answered or has been given up on. An error is a fault of this host.
    ///
    /// With a lease that the daemon has `granted`, only the native lock is left to take.
    pub fn acquire(
        &self,
        job: &Settings,
        request: Request,
        granted: Option<Arc<SharedLease>>,
        runner: RunnerCallbacks,
    ) -> Result<AcquireOutcome> {
        let (mut session, lease) = (Session::new(self.clone())?, PreparedLease::new()?);
        let mut progress =
            Progress { fence: granted.as_ref().map(|shared| shared.grant().fence), ..Progress::default() };
        let shared = match granted {
            Some(shared) => shared,
            None => Arc::new(
                SharedLease::new(job, Grant::none(request.clone()), false)
                    .context("cannot prepare to renew the lease")?,
            ),
        };
        let decision = session.runtime.block_on(async {
            tokio::select! {
                biased;
                decision = self.decide(&mut session.connection, &request, &mut progress, runner.warn) => Some(decision),
                () = cancellation(runner.is_cancelled) => None,
            }
        });
        let Progress { mut native_session, since, eviction_warning, fence: given_fence } = progress;
        eviction_warning.into_iter().for_each(&mut *runner.warn);
        if let Some(Ok(Decision::Granted { fence })) = decision {
            let mut state = shared.state();
            state.native_held_at = request.native_lock().map(|_| since);
            if given_fence.is_none() {
                state.grant = self.grant(request, fence, since);
            }
            drop(state);
            return Ok(AcquireOutcome::Decided(LockResult::Granted(lease.start(session, shared, native_session))));
        }
        if native_session.is_some() {
            session.runtime.block_on(self.release_native(&mut native_session, &request));
        }
        Ok(match decision {
            None => AcquireOutcome::Cancelled,
            Some(Err(error)) => AcquireOutcome::Unavailable(error),
            Some(Ok(Decision::Busy(holder))) => AcquireOutcome::Decided(LockResult::Busy(holder)),
            Some(Ok(Decision::Claimed(holder))) => AcquireOutcome::Decided(LockResult::Claimed(holder)),
            Some(Ok(Decision::Paused)) => AcquireOutcome::Decided(LockResult::Paused),
            Some(Ok(Decision::ClaimUnknown)) => AcquireOutcome::ClaimUnknown(anyhow!(claim_unknown(&self.label))),
            Some(Ok(Decision::ClockSkew(skew))) => bail!("cannot use {}: {skew}", self.label),
            Some(Ok(Decision::CalledOff(skip))) => AcquireOutcome::Decided(LockResult::CalledOff(skip)),
            Some(Ok(Decision::Granted { .. } | Decision::JustRestarted(_))) => unreachable!("neither gets this far"),
        })
    }

    /// What this store has just granted, counted from the uptime given.
    pub fn grant(&self, request: Request, fence: u64, renewed_at: Duration) -> Grant {
        Grant { request, fence, renewed_at, store: self.label.clone(), epoch: self.epoch(), events: Vec::new() }
    }

    /// Tries until there is a decision that waiting a little would not change.
    async fn decide(
        &self,
        cached: &mut Option<Connected>,
        request: &Request,
        progress: &mut Progress,
        warn: &mut dyn FnMut(String),
    ) -> Result<Decision> {
        let mut tries = 1;
        let (mut has_warned, given_fence) = (false, progress.fence);
        loop {
            let acquire =
                async |connection: &mut _, deadline| self.try_acquire(connection, request, progress, deadline).await;
            let decision = match given_fence {
                Some(fence) => {
                    let busy = self.take_native_alone(request, progress).await?;
                    busy.map_or(Decision::Granted { fence }, Decision::Busy)
                }
                None => self.retry(cached, ACQUIRE_TIMEOUT.min(request.lease), acquire).await?,
            };
            match decision {
                Decision::JustRestarted(left) => {
                    if !has_warned {
                        has_warned = true;
                        warn(just_restarted(&self.label, left));
                    }
                    // Holders need the host's connections to restore their leases.
                    Connected::close(cached).await;
                    sleep(left.min(Duration::from_secs(1))).await;
                }
                Decision::Busy(holder) if holder.run.is_none() && tries < MAX_TRIES_ON_UNKNOWN_HOLDER => {
                    sleep(Duration::from_millis(50) * tries).await;
                    tries += 1;
                }
                decision => return Ok(decision),
            }
        }
    }

    /// Returns who has the native lock, if someone else does.
    async fn take_native_alone(&self, request: &Request, progress: &mut Progress) -> Result<Option<Holder>> {
        let Some(lock) = request.native_lock() else { return Ok(None) };
        let hold = async |session: &mut Connection, _| Ok((uptime(), session.hold_native(lock).await?));
        let (store, time_limit) = (self.with_priority(Priority::Exempt), ACQUIRE_TIMEOUT.min(request.lease));
        let (since, other) = store.retry(&mut progress.native_session, time_limit, hold).await?;
        progress.since = since;
        Ok(other.map(|other| Holder { program: Some(other), ..Holder::default() }))
    }

    /// Reads the records, and if the rules allow the run, takes the native lock and then writes them.
    async fn try_acquire(
        &self,
        connection: &mut Connection,
        request: &Request,
        progress: &mut Progress,
        deadline: Duration,
    ) -> Result<Decision> {
        loop {
            let mut snapshot = self.read(connection, &[&request.keys()], Some(deadline)).await?.remove(0)?;
            progress.since = snapshot.sent_at;
            progress.eviction_warning = snapshot.eviction_warning.take();
            let decision = snapshot.records.acquire(request);
            if !matches!(decision, Decision::Granted { .. }) {
                return Ok(decision);
            }
            if let Some(lock) = request.native_lock() {
                let hold = async |session: &mut Connection, _| session.hold_native(lock).await;
                let store = self.with_priority(Priority::Exempt);
                if let Some(other) = store.try_once(&mut progress.native_session, ACQUIRE_TIMEOUT, hold).await? {
                    return Ok(Decision::Busy(Holder { program: Some(other), ..Holder::default() }));
                }
            }
            let is_saved = self.save(connection, vec![snapshot], deadline).await?[0];
            // If the store was slow, too little of the lease is left to start a run on. The next round extends it.
            if is_saved && uptime() - progress.since < request.lease / 3 {
                return Ok(decision);
            }
        }
    }
}

/// The message for [`Decision::JustRestarted`].
pub fn just_restarted(store: &str, left: Duration) -> String {
    let left = format_duration(left);
    format!(
        "{store} is new or has just started, and may have forgotten who holds the lock; waiting {left} for them to restore it"
    )
}

/// The message for [`Decision::ClaimUnknown`].
pub fn claim_unknown(store: &str) -> String {
    format!(
        "{store} has lost data since this slot was due, and cannot say whether it ran; turn on a Redis's appendonly, and keep migrations from dropping solocron_locks"
    )
}

/// Completes [`CANCEL_GRACE`] after the run has been cancelled.
async fn cancellation(is_cancelled: &mut dyn FnMut() -> bool) {
    while !is_cancelled() {
        sleep(CANCEL_POLL_INTERVAL).await;
    }
    sleep(CANCEL_GRACE).await;
}
