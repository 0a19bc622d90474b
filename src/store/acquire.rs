//! Takes a run's lock and claims its slot in the store.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tokio::time::sleep;

use super::backend::Connection;
use super::client::Store;
use super::lease::{AcquiredLock, Lease, PreparedLease};
use super::rules::{Decision, Request};
use super::runtime::BlockingRuntime;
use crate::lock::LockResult;
use crate::model::{Holder, Job, RunSpec, Trigger};
use crate::sys::clock::uptime;
use crate::units::format_duration;

/// The longest wait for a store that does not answer, unless the lease is shorter.
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(20);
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
    native_session: Option<Connection>,
    /// The uptime from which the lease, and the native lock, count.
    since: Duration,
    eviction_warning: Option<String>,
}

impl Store {
    /// Blocks until the store has answered or has been given up on. An error is a fault of this host.
    pub fn acquire(
        &self,
        job: &Job,
        spec: &RunSpec,
        holder: &Holder,
        runner: RunnerCallbacks,
    ) -> Result<AcquireOutcome> {
        let runtime = BlockingRuntime::new()?;
        let request = Request::new(job, spec, holder);
        let lease = PreparedLease::new(job)?;
        let mut connection = None;
        let mut progress = Progress::default();
        let decision = runtime.block_on(async {
            tokio::select! {
                decision = self.decide(&mut connection, &request, &mut progress, runner.warn) => Some(decision),
                () = cancellation(runner.is_cancelled) => None,
            }
        });
        let Progress { mut native_session, since, eviction_warning } = progress;
        // For the runs that it schedules, the daemon gives this warning once.
        if let Some(warning) = eviction_warning
            && matches!(spec.trigger, Trigger::Manual | Trigger::Lock)
        {
            (runner.warn)(warning);
        }
        if let Some(Ok(Decision::Granted { fence })) = decision {
            let lock = AcquiredLock { store: self.clone(), request, fence, since, connection, native_session };
            return Ok(AcquireOutcome::Decided(LockResult::Granted(lease.start(runtime, lock))));
        }
        runtime.block_on(async {
            Connection::close(&mut connection).await;
            if native_session.is_some() {
                self.release_native(&mut native_session, &request).await;
            }
        });
        Ok(match decision {
            None => AcquireOutcome::Cancelled,
            Some(Err(error)) => AcquireOutcome::Unavailable(error),
            Some(Ok(Decision::Busy(holder))) => AcquireOutcome::Decided(LockResult::Busy(holder)),
            Some(Ok(Decision::Claimed(holder))) => AcquireOutcome::Decided(LockResult::Claimed(holder)),
            Some(Ok(Decision::Paused)) => AcquireOutcome::Decided(LockResult::Paused),
            Some(Ok(Decision::ClaimUnknown)) => AcquireOutcome::ClaimUnknown(anyhow!(
                "{} has started since this slot was due, and cannot say whether it ran; turn on its appendonly",
                self.label
            )),
            Some(Ok(Decision::ClockSkew(skew))) => bail!("cannot use {}: {skew}", self.label),
            Some(Ok(Decision::Granted { .. } | Decision::JustRestarted(_))) => unreachable!("neither gets this far"),
        })
    }

    /// Tries until there is a decision that waiting a little would not change.
    async fn decide(
        &self,
        cached: &mut Option<Connection>,
        request: &Request,
        progress: &mut Progress,
        warn: &mut dyn FnMut(String),
    ) -> Result<Decision> {
        let mut tries = 1;
        let mut has_warned = false;
        loop {
            let acquire =
                async |connection: &mut _, deadline| self.try_acquire(connection, request, progress, deadline).await;
            match self.retry(cached, ACQUIRE_TIMEOUT.min(request.lease), acquire).await? {
                Decision::JustRestarted(left) => {
                    if !has_warned {
                        has_warned = true;
                        warn(format!(
                            "{} has just started and may have forgotten who holds the lock; waiting {} for them to restore it",
                            self.label,
                            format_duration(left)
                        ));
                    }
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

    /// Takes the lock and claims the slot on an open connection, and never renews the lease. The benchmark times this.
    pub async fn acquire_without_renewal(&self, connection: &mut Connection, request: &Request) -> Result<Decision> {
        self.try_acquire(connection, request, &mut Progress::default(), uptime() + ACQUIRE_TIMEOUT).await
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
            let mut snapshot = self.read(connection, request.keys()).await?;
            progress.since = snapshot.sent_at;
            progress.eviction_warning = snapshot.eviction_warning.take();
            let decision = snapshot.records.acquire(request);
            if !matches!(decision, Decision::Granted { .. }) {
                return Ok(decision);
            }
            if let Some(lock) = request.native_lock() {
                let hold = async |session: &mut Connection, _| session.hold_native(lock).await;
                if let Some(other) = self.try_once(&mut progress.native_session, ACQUIRE_TIMEOUT, hold).await? {
                    return Ok(Decision::Busy(Holder { program: Some(other), ..Holder::default() }));
                }
            }
            let is_saved = snapshot.save(connection, deadline).await?;
            // If the store was slow, too little of the lease is left to start a run on. The next round extends it.
            if is_saved && uptime() - progress.since < request.lease / 3 {
                return Ok(decision);
            }
        }
    }
}

/// Completes [`CANCEL_GRACE`] after the run has been cancelled.
async fn cancellation(is_cancelled: &mut dyn FnMut() -> bool) {
    while !is_cancelled() {
        sleep(CANCEL_POLL_INTERVAL).await;
    }
    sleep(CANCEL_GRACE).await;
}
