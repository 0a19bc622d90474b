//! Gets a run its locks, waiting for them if it may.

use std::time::Duration;

use jiff::Timestamp;

use super::context::RunContext;
use super::locks::{HeldLocks, Locks};
use super::waiting::{Interrupted, Step};
use crate::control::Report;
use crate::lock::{Conflict, LockResult};
use crate::model::{EventKind, Holder, OnBusy, Outcome, Reason, Trigger, Wait};
use crate::sys::clock::uptime;

/// A wait is a series of tries, since a PID file or a store has nothing to block on. The interval grows between these.
const FIRST_RETRY_INTERVAL: Duration = Duration::from_millis(5);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// What becomes of a run that does not get its locks from this runner.
pub enum NotStarted {
    /// It is over, and this is the event to log.
    Settled(Box<EventKind>),
    /// It goes on waiting in the daemon, or in the log until there is one.
    Returned(Wait, Option<Box<Holder>>),
}

pub fn acquire(context: &mut RunContext, locks: &mut Locks) -> Result<HeldLocks, NotStarted> {
    let skip = |reason, holder| Err(NotStarted::Settled(EventKind::skip(reason, holder).into()));
    let (mut interval, mut has_reported_waiting) = (FIRST_RETRY_INTERVAL, false);
    loop {
        context.signals.read();
        if let Some(reason) = context.signals.cancel_reason() {
            return Err(not_started(context, Interrupted::Cancelled(reason)));
        }
        let conflict = match locks.try_acquire(context) {
            Ok(LockResult::Granted(held)) => return Ok(held),
            Ok(LockResult::Busy(_)) if context.signals.cancel_reason().is_some() => continue,
            Ok(LockResult::Busy(conflict)) => conflict,
            Ok(LockResult::Claimed(holder)) => return skip(Reason::Claimed, holder),
            Ok(LockResult::CalledOff(skip)) => return Err(NotStarted::Settled(skip)),
            Ok(LockResult::Paused) => return Err(not_started(context, Interrupted::Cancelled(Reason::Paused))),
            Err(interrupted) => return Err(not_started(context, interrupted)),
        };
        let now = uptime();
        let deadline = match context.spec.on_busy(now) {
            OnBusy::TryUntil(deadline) => deadline,
            OnBusy::Skip(reason) => return skip(reason, Some(name_holder(context, conflict))),
            // While it waits it must keep neither its claim in the store nor its place in the pool.
            OnBusy::WaitUntil(_)
                if context.lease.is_some() || context.job.locking.pool.is_some() && context.link.has_daemon() =>
            {
                return Err(NotStarted::Returned(Wait::Lock, Some(name_holder(context, conflict).into())));
            }
            OnBusy::WaitUntil(deadline) => {
                if !std::mem::replace(&mut has_reported_waiting, true) {
                    let holder = name_holder(context, conflict);
                    log_wait(context, Wait::Lock, holder.clone());
                    context.report(Report::Waiting(holder));
                }
                deadline
            }
        };
        let next_try = deadline.min(now + interval);
        while uptime() < next_try && context.signals.cancel_reason().is_none() && !context.link.has_lost_daemon() {
            context.wait(Some(next_try), [None, None]);
        }
        interval = (interval * 3 / 2).min(MAX_RETRY_INTERVAL);
        if context.link.has_lost_daemon() {
            return Err(not_started(context, Interrupted::Cancelled(Reason::Cancelled)));
        }
    }
}

pub fn not_started(context: &RunContext, interrupted: Interrupted) -> NotStarted {
    let spec = &context.spec;
    let stays_owed = spec.is_owed() && context.link.is_to_daemon() && context.signals.leaves_slot_owed();
    let event = match interrupted {
        // A worker is never skipped. The daemon tries it again for as long as it wants it.
        Interrupted::Cancelled(Reason::Paused) if spec.trigger == Trigger::Always => {
            return NotStarted::Returned(Wait::Launch, None);
        }
        Interrupted::Cancelled(_) if spec.trigger == Trigger::Always => {
            return NotStarted::Returned(Wait::Daemon, None);
        }
        Interrupted::Cancelled(Reason::Cancelled) if stays_owed => return NotStarted::Returned(Wait::Daemon, None),
        Interrupted::Cancelled(Reason::Cancelled) if context.signals.was_stopped() => EventKind::stopped(),
        Interrupted::Cancelled(reason) => EventKind::skip(reason, None),
        Interrupted::StoreDown(error) if spec.store_until.is_some_and(|until| uptime() < until) => {
            return NotStarted::Returned(Wait::Store { error: format!("{error:#}") }, None);
        }
        Interrupted::StoreDown(error) => EventKind::store_down(format!("{error:#}")),
        Interrupted::Failed(error) => EventKind::lock_error(format!("{error:#}")),
        Interrupted::MayHaveRun => match spec.slot {
            Some(slot) => EventKind::Missed { count: 1, first: slot, last: slot, uncertain: true },
            None => EventKind::failed(Outcome::Lost, "it may have started just before the machine went down".into()),
        },
    };
    NotStarted::Settled(event.into())
}

/// Gives a run back. If no daemon is there to log that it waits, this does.
pub fn give_back(context: &mut RunContext, wait: Wait, holder: Option<Holder>) {
    if wait == Wait::Daemon || !context.link.has_daemon() {
        let until = context.spec.store_until.filter(|_| matches!(wait, Wait::Store { .. })).or(context.spec.wait_until);
        context.spec.wait_until = until.or(Some(context.spec.due + context.job.locking.queue_timeout));
        log_wait(context, wait.clone(), holder.clone().unwrap_or_default());
    }
    context.report(Report::Blocked { wait, holder, queued: context.spec.queued });
}

fn name_holder(context: &mut RunContext, conflict: Conflict) -> Holder {
    match conflict {
        Conflict::Known(holder) => holder,
        conflict => {
            let mut step = Step::new(&context.job, "cannot name the lock's holder");
            step.run_aside(context, || conflict.holder(), |_| {}).unwrap_or_default()
        }
    }
}

fn log_wait(context: &mut RunContext, wait: Wait, holder: Holder) {
    if let Some(event) = context.spec.begin_wait(holder, 1, wait, (Timestamp::now(), uptime())) {
        context.record(event);
    }
}
