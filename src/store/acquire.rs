//! One run's try at its lock and slot in the store.

use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use tokio::time::sleep;

use super::connection::Connection;
use super::lease::{Grant, Lease};
use super::rules::{Decision, Request};
use super::{Driver, Store};
use crate::lock::LockResult;
use crate::model::{Holder, Job, RunSpec, Trigger};
use crate::sys::clock::uptime;
use crate::units::format_duration;

/// The longest wait for a store that does not answer, unless the lease is shorter.
const PATIENCE: Duration = Duration::from_secs(20);
/// Another solocron takes the native lock a moment before it writes its lease. Until it has, it looks like a script.
const LOOKS_AT_STRANGER: u32 = 4;

/// The runner, while it waits for the store.
pub struct RunnerCallbacks<'a> {
    pub warn: &'a mut dyn FnMut(String),
    /// Whether the run is no longer wanted.
    pub is_cancelled: &'a mut dyn FnMut() -> bool,
}

pub enum Answer {
    Given(LockResult<Lease>),
    /// The store cannot be used just now.
    Down(anyhow::Error),
    CalledOff,
}

/// What a try has gathered so far.
#[derive(Default)]
pub(super) struct Progress {
    /// The session that has the native lock.
    pub session: Option<Connection>,
    /// The uptime from which the lease, and the native lock, count.
    pub since: Duration,
    hazard: Option<String>,
}

impl Store {
    /// Blocks until the store has answered or has been given up on. An error is a fault of this host.
    pub fn acquire(&self, job: &Job, spec: &RunSpec, holder: &Holder, listener: RunnerCallbacks) -> Result<Answer> {
        let (driver, request) = (Driver::new()?, Request::new(job, spec, holder));
        let keeper = Lease::prepare(job)?;
        let (mut open, mut progress) = (None, Progress::default());
        let called_off = async {
            while !(listener.is_cancelled)() {
                sleep(Duration::from_millis(50)).await;
            }
            // A write may be on its way, and a slot that it claims should run.
            sleep(Duration::from_millis(500)).await;
        };
        let decided = driver.run(async {
            tokio::select! {
                decided = self.decide(&mut open, &request, &mut progress, listener.warn) => Some(decided),
                () = called_off => None,
            }
        });
        // The daemon says this once for all its runs.
        if let Some(hazard) = progress.hazard.take().filter(|_| matches!(spec.trigger, Trigger::Manual | Trigger::Lock))
        {
            (listener.warn)(hazard);
        }
        if let Some(Ok(Decision::Granted { fence })) = decided {
            let grant = Grant { store: self.clone(), request, fence, open, progress };
            return Ok(Answer::Given(LockResult::Granted(keeper.keep(driver, grant))));
        }
        driver.run(async {
            Connection::close(&mut open).await;
            if progress.session.is_some() {
                self.let_go(&mut progress.session, &request).await;
            }
        });
        Ok(match decided {
            None => Answer::CalledOff,
            Some(Err(error)) => Answer::Down(error),
            Some(Ok(Decision::Busy(holder))) => Answer::Given(LockResult::Busy(holder)),
            Some(Ok(Decision::Claimed(holder))) => Answer::Given(LockResult::Claimed(holder)),
            Some(Ok(Decision::Paused)) => Answer::Given(LockResult::Paused),
            Some(Ok(Decision::Forgotten)) => Answer::Down(anyhow!(
                "{} has started since this slot was due, and cannot say whether it ran; turn on its appendonly",
                self.label
            )),
            Some(Ok(Decision::Skewed(skew))) => bail!("cannot use {}: {skew}", self.label),
            Some(Ok(Decision::Granted { .. } | Decision::TooSoon(_))) => unreachable!("neither gets this far"),
        })
    }

    /// Asks until there is an answer that waiting a little would not change.
    async fn decide(
        &self,
        open: &mut Option<Connection>,
        request: &Request,
        progress: &mut Progress,
        warn: &mut dyn FnMut(String),
    ) -> Result<Decision> {
        let (mut looks, mut has_warned) = (1, false);
        loop {
            let step = async |connection: &mut _, until| self.step(connection, request, progress, until).await;
            match self.retry(open, PATIENCE.min(request.lease), step).await? {
                Decision::TooSoon(left) => {
                    if !std::mem::replace(&mut has_warned, true) {
                        warn(format!(
                            "{} has just started and may have forgotten who holds the lock; waiting {} for them to restore it",
                            self.label,
                            format_duration(left)
                        ));
                    }
                    sleep(left.min(Duration::from_secs(1))).await;
                }
                Decision::Busy(holder) if holder.run.is_none() && looks < LOOKS_AT_STRANGER => {
                    sleep(Duration::from_millis(50) * looks).await;
                    looks += 1;
                }
                decision => return Ok(decision),
            }
        }
    }

    /// Takes the lock and claims the slot on an open connection, and keeps neither alive. The benchmark times this.
    pub async fn take(&self, connection: &mut Connection, request: &Request) -> Result<Decision> {
        self.step(connection, request, &mut Progress::default(), uptime() + PATIENCE).await
    }

    async fn step(
        &self,
        connection: &mut Connection,
        request: &Request,
        progress: &mut Progress,
        until: Duration,
    ) -> Result<Decision> {
        loop {
            let mut view = self.view(connection, request.subject()).await?;
            (progress.since, progress.hazard) = (view.asked, view.hazard.take());
            let decision = view.facts.take(request);
            if !matches!(decision, Decision::Granted { .. }) {
                return Ok(decision);
            }
            if let Some(lock) = request.native() {
                let hold = async |session: &mut Connection, _| session.hold(lock).await;
                if let Some(stranger) = self.attempt(&mut progress.session, PATIENCE, hold).await? {
                    return Ok(Decision::Busy(Holder { program: Some(stranger), ..Holder::default() }));
                }
            }
            // A lease that was slow in coming is too far spent to start on, and the next round extends it.
            if view.save(connection, until).await? && uptime() - progress.since < request.lease / 3 {
                return Ok(decision);
            }
        }
    }

    /// Frees the native lock and closes its session. Should that fail, the server frees it within a lease.
    pub(super) async fn let_go(&self, session: &mut Option<Connection>, request: &Request) {
        if let Some(lock) = request.native() {
            let let_go = async |session: &mut Connection, _| session.let_go(lock).await;
            let _ = self.attempt(session, Duration::from_secs(1), let_go).await;
            Connection::close(session).await;
        }
    }
}
