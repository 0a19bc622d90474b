//! Makes a run's attempts, and then releases its locks.
//!
//! After a failure the next attempt is made here, with the locks held in between. After an interruption it is only
//! logged as owed: a shutdown is under way, or the lease has gone. A daemon then gives it to a new runner.

use std::time::Duration;

use super::attempt::Attempt;
use super::context::RunContext;
use super::locks::HeldLocks;
use super::start::CommandSetup;
use super::tree::ProcessTree;
use crate::control::Report;
use crate::model::{EventKind, Exit, Outcome, Trigger};
use crate::sys::clock::uptime;

/// Returns the last exit.
pub fn make_attempts(
    context: &mut RunContext,
    command: &CommandSetup,
    tree: &mut ProcessTree,
    locks: HeldLocks,
) -> EventKind {
    let first = context.spec.attempt;
    // Whoever asks for a slot again gets all of the job's retries again.
    let earlier = if context.spec.trigger == Trigger::Manual { first - 1 } else { 0 };
    let can_be_owed = context.spec.trigger.has_slots() && context.link.is_to_daemon();
    let mut number = first;
    loop {
        let mut exit = Attempt::run(context, command, tree, &locks, number);
        exit.without_store = context.job.has_store() && locks.fence().is_none();
        let has_failed = matches!(exit.outcome, Outcome::Failure | Outcome::Timeout | Outcome::SpawnFailed);
        let was_interrupted = exit.outcome == Outcome::LockLost || exit.shutdown;
        let goes_on_here = has_failed && !context.signals.is_stopping();
        let stays_owed = |context: &RunContext| can_be_owed && context.signals.leaves_slot_owed();
        let delay = context.job.supervision.delay_before_retry(number - earlier);
        let Some(delay) = delay.filter(|_| goes_on_here || (has_failed || was_interrupted) && stays_owed(context))
        else {
            return finish(context, locks, exit);
        };
        exit.retry_in_ms = Some(delay.as_millis() as u64);
        if !goes_on_here {
            return finish(context, locks, exit);
        }
        let failed = context.record(EventKind::Exit(exit));
        // Between attempts the runner is the run's only process.
        let holder = context.holder(context.me.pid);
        locks.set_holder(context, holder);
        match wait_for_retry(context, &locks, number + 1, uptime() + delay) {
            None => number += 1,
            Some(_) if stays_owed(context) => {
                locks.release(context);
                context.report(Report::Released);
                return failed;
            }
            Some(outcome) => {
                let cancelled = Exit {
                    outcome,
                    attempt: number,
                    retry_cancelled: true,
                    shutdown: context.signals.is_shutdown(),
                    replaced: context.signals.is_replaced(),
                    error: Some("the retry was cancelled".to_owned()),
                    ..Exit::default()
                };
                return finish(context, locks, cancelled);
            }
        }
    }
}

/// Waits until the uptime given, and then until the store knows of the attempt. Returns the outcome for a run that must
/// end instead.
fn wait_for_retry(context: &mut RunContext, locks: &HeldLocks, attempt: u32, until: Duration) -> Option<Outcome> {
    loop {
        let (now, lease_end) = (uptime(), locks.expiry().map(|expiry| expiry.term));
        if context.signals.is_stopping() {
            return Some(Outcome::Stopped);
        }
        if lease_end.is_some_and(|end| now >= end) {
            return Some(Outcome::LockLost);
        }
        if now >= until && locks.announce_attempt(attempt) {
            return None;
        }
        let deadline = lease_end.into_iter().chain((now < until).then_some(until)).min();
        context.wait(deadline, [locks.expiry_changed(), None]);
    }
}

/// Logs this runner's last exit, and releases the locks.
fn finish(context: &mut RunContext, locks: HeldLocks, mut exit: Exit) -> EventKind {
    if exit.outcome == Outcome::LockLost {
        exit.error = locks.loss_reason().into_iter().chain(exit.error).reduce(|why, more| format!("{why}; {more}"));
    }
    // The exit is logged before the release, so that it precedes the next run's start in the log. It is reported after
    // the release, so that the daemon's next run finds the lock free.
    let event = context.event(EventKind::Exit(exit));
    let append = context.append(&event);
    locks.release(context);
    let exit = context.report_event(event, append);
    if !exit.is_final() {
        context.report(Report::Released);
    }
    exit
}
