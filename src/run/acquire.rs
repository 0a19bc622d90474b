//! Gets a run its locks, waiting for them if it may.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::context::RunContext;
use super::locks::{HeldLocks, Locks};
use crate::control::Report;
use crate::lock::{Conflict, LockResult};
use crate::model::{EventKind, Holder, Level, Reason, Trigger};
use crate::state::pauses;
use crate::store::RunnerCallbacks;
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
        if context.signals.cancels_waiting() {
            return skip(cancel_reason(context), None);
        }
        let conflict = match try_once(context, locks) {
            Ok(LockResult::Granted(held)) => return Acquired::Granted(Box::new(held)),
            Ok(LockResult::Busy(_)) if context.signals.cancels_waiting() => return skip(cancel_reason(context), None),
            Ok(LockResult::Busy(conflict)) => conflict,
            Ok(LockResult::Claimed(holder)) => return skip(Reason::Claimed, holder),
            Ok(LockResult::Paused) => return skip(Reason::Paused, None),
            Err(error) => return Acquired::Skipped(EventKind::lock_error(format!("{error:#}"))),
        };
        let now = uptime();
        let deadline = match context.spec.wait_until {
            None => return skip(Reason::Busy, Some(conflict.holder())),
            Some(deadline) if now >= deadline => return skip(Reason::QueueTimeout, Some(conflict.holder())),
            Some(deadline) => deadline,
        };
        if !has_reported_waiting {
            has_reported_waiting = true;
            report_waiting(context, conflict.holder());
        }
        context.wait(Some(deadline.min(now + interval)), None);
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

/// The daemon sends the same signal for a job that is paused and for one that is removed, so this looks at the pauses.
fn cancel_reason(context: &RunContext) -> Reason {
    let pause = || pauses::load(&context.state).ok()?.remove(&context.spec.job);
    if !context.signals.is_stopping() && pause().is_some_and(|pause| pause.is_active_at(Timestamp::now())) {
        Reason::Paused
    } else {
        Reason::Cancelled
    }
}

fn try_once(context: &mut RunContext, locks: &mut Locks) -> Result<LockResult<HeldLocks, Conflict>> {
    let holder = context.holder(context.me.pid);
    let RunContext { spec, me, signals, link, .. } = context;
    let callbacks = RunnerCallbacks {
        warn: &mut |message| link.notice(Level::Warning, &spec.job, message),
        is_cancelled: &mut || {
            signals.read();
            signals.cancels_waiting()
        },
    };
    locks.try_acquire(spec, *me, &holder, callbacks)
}

fn report_waiting(context: &mut RunContext, holder: Holder) {
    if !context.spec.queued {
        context.record(EventKind::Queue { holder: holder.clone(), position: 1 });
    }
    context.link.report(Report::Waiting(holder));
}
