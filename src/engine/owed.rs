//! The runs that the log says are owed: those that were waiting when their daemon ended, and those between attempts.

use std::time::Duration;

use jiff::Timestamp;

use super::context::Context;
use crate::model::{Event, EventKind, RunSpec, Trigger, Wait, WaitingRun};

/// A run that is owed, as its latest event describes it.
pub struct Owed {
    pub spec: RunSpec,
    pub wait: Wait,
    /// The uptime before which it does not start.
    pub not_before: Duration,
    until: Timestamp,
}

impl Owed {
    /// From a `queue` event with `until`, or an `exit` with `retry_in_ms`.
    pub fn of(context: &Context, event: &Event) -> Option<Self> {
        let job = context.table.job(&event.job);
        let timeout = job.map_or(Duration::ZERO, |job| job.locking.queue_timeout);
        let attempt = event.next_attempt();
        let (wait, due, until) = match &event.kind {
            EventKind::Queue { wait, until, .. } => (wait.clone(), event.time, (*until)?),
            EventKind::Exit(exit) => {
                let at = event.time.checked_add(Duration::from_millis(exit.retry_in_ms?)).ok()?;
                (Wait::Retry { attempt, at }, at, at.checked_add(timeout).ok()?)
            }
            _ => return None,
        };
        // Should the clock have been set back, no wait is longer than it was to be when it was logged.
        let uptime_of = |at: Timestamp| context.uptime_of(at, at.duration_since(event.time).unsigned_abs());
        let not_before = match wait {
            Wait::Retry { at, .. } | Wait::Jitter { at } => uptime_of(at),
            _ => Duration::ZERO,
        };
        let spec = RunSpec {
            wait_until: Some(uptime_of(until)),
            queued: true,
            attempt,
            is_detached: event.trigger == Trigger::Manual,
            is_resumed: true,
            ..RunSpec::of(event, uptime_of(due))
        };
        Some(Self { spec, wait, not_before, until })
    }

    /// For a run that no daemon has taken up, or whose runner waits out its retry's delay.
    pub fn describe(self) -> WaitingRun {
        let Self { spec: RunSpec { run, trigger, slot, .. }, wait, until, .. } = self;
        let wait = if matches!(wait, Wait::Retry { .. }) { wait } else { Wait::Daemon };
        WaitingRun { run, trigger, slot, wait, holder: None, until: Some(until) }
    }
}
