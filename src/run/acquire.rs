//! Gets a run its locks, waiting for them if it may.

use std::time::Duration;

use super::context::RunContext;
use super::locks::{HeldLocks, Locks};
use super::waiting::{Interrupted, Step};
use crate::control::Report;
use crate::lock::{Conflict, LockResult};
use crate::model::{EventKind, Holder, Reason, Trigger};
use crate::sys::clock::uptime;

/// A wait is a series of tries, since a PID file or a store has nothing to block on. The interval grows between these.
const FIRST_RETRY_INTERVAL: Duration = Duration::from_millis(5);
const MAX_RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub enum Acquired {
    Granted(Box<HeldLocks>),
    /// The run does not start, and this is the event to log.
    Skipped(EventKind),
    /// The daemon that queued the run has gone. Nothing is logged, since the next daemon counts the slot as missed.
    Abandoned,
}

pub fn acquire(context: &mut RunContext, locks: &mut Locks) -> Acquired {
    let skip = |reason, holder| Acquired::Skipped(EventKind::skip(reason, holder));
    let mut interval = FIRST_RETRY_INTERVAL;
    let mut has_reported_waiting = false;
    loop {
        context.signals.read();
        if let Some(reason) = context.signals.cancel_reason() {
            return skip(reason, None);
        }
        let conflict = match locks.try_acquire(context) {
            Ok(LockResult::Granted(held)) => return Acquired::Granted(Box::new(held)),
            Ok(LockResult::Busy(_)) if context.signals.cancel_reason().is_some() => continue,
            Ok(LockResult::Busy(conflict)) => conflict,
            Ok(LockResult::Claimed(holder)) => return skip(Reason::Claimed, holder),
            Ok(LockResult::Paused) => return skip(Reason::Paused, None),
            Err(Interrupted::Cancelled(reason)) => return skip(reason, None),
            Err(Interrupted::Failed(error)) => return Acquired::Skipped(EventKind::lock_error(format!("{error:#}"))),
        };
        let now = uptime();
        let deadline = match context.spec.wait_until {
            None => return skip(Reason::Busy, Some(name_holder(context, conflict))),
            Some(deadline) if now >= deadline => {
                return skip(Reason::QueueTimeout, Some(name_holder(context, conflict)));
            }
            Some(deadline) => deadline,
        };
        if !has_reported_waiting {
            has_reported_waiting = true;
            let holder = name_holder(context, conflict);
            report_waiting(context, holder);
        }
        let next_try = deadline.min(now + interval);
        while uptime() < next_try && context.signals.cancel_reason().is_none() && !context.link.has_lost_daemon() {
            context.wait(Some(next_try), [None, None]);
        }
        interval = (interval * 3 / 2).min(MAX_RETRY_INTERVAL);
        if context.link.has_lost_daemon() {
            // A manual run has no slot for the next daemon to account for.
            return if context.spec.trigger == Trigger::Manual {
                skip(Reason::Cancelled, None)
            } else {
                Acquired::Abandoned
            };
        }
    }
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

fn report_waiting(context: &mut RunContext, holder: Holder) {
    if !context.spec.queued {
        context.record(EventKind::Queue { holder: holder.clone(), position: 1, wait: Default::default(), until: None });
    }
    context.report(Report::Waiting(holder));
}
