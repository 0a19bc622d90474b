//! Explains what a run waited for, and what it still waits for.

use jiff::Timestamp;

use super::answer::Cause;
use super::explainer::Explainer;
use crate::model::{Event, EventKind, Holder, Trigger, Wait, Waiting};

impl Explainer<'_> {
    /// The sentence for a `queue` event.
    pub(super) fn describe_wait(&self, wait: &Wait, holder: &Holder, event: &Event) -> String {
        let what = match (wait, &holder.job) {
            (Wait::Lock, _) => format!("its lock, held by {}", self.describe_holder(holder, event)),
            (Wait::Pool { pool }, Some(job)) => format!("pool {pool}, behind {job}"),
            (Wait::Pool { pool }, None) => format!("pool {pool}"),
            (Wait::Store { error }, _) => format!("its store: {error}"),
            (Wait::Retry { at, .. } | Wait::Restart { at }, _) => format!("its delay, until {}", self.format_time(*at)),
            (Wait::Boot, _) => "the boot to finish".into(),
            (Wait::Jitter { at }, _) => format!("its `jitter`, until {}", self.format_time(*at)),
            (Wait::Room { cause }, _) => format!("room to start: {cause}"),
            (Wait::Daemon, _) => "the next daemon".into(),
            (Wait::Launch, _) => "its runner".into(),
        };
        format!("It had to wait for {what}.")
    }

    /// The present wait of the first of the job's runs that `is_wanted`.
    pub(super) fn present_wait(&self, is_wanted: impl Fn(&Waiting) -> bool) -> Option<Waiting> {
        let in_status = self.info.status.iter().flat_map(|status| status.waiting.iter().cloned());
        let in_store = self.stored().into_iter().flat_map(|job| job.records.owed_runs());
        let describe = |run| Waiting::of(run, &self.info.name, self.info.now);
        in_status.chain(in_store.map(describe)).find(is_wanted)
    }

    /// How a run stands whose last event is a `queue`, or an exit with a retry.
    pub(super) fn describe_owed(&mut self, events: &[Event], last: &Event) -> (Cause, String) {
        if let Some(waiting) = self.present_wait(|waiting| waiting.run.run == last.run) {
            return (Cause::Queued, self.describe_present_wait(&waiting));
        }
        if let Some(handed_on) = self.describe_handed_on(last) {
            return handed_on;
        }
        let daemon = &self.info.daemon;
        let has_runner =
            events.iter().any(|it| matches!(it.kind, EventKind::Start { runner, .. } if runner.is_alive()));
        let text = match last.kind {
            // Its wait lasts only as long as its caller or its daemon.
            EventKind::Queue { until: None, .. } if !has_runner => {
                if last.slot.is_some()
                    && last.trigger != Trigger::Manual
                    && daemon.since.is_none_or(|since| since > last.time)
                {
                    return (Cause::DaemonDown, "It was still waiting when the daemon ended.".into());
                }
                "It is still waiting.".into()
            }
            EventKind::Queue { until, .. } if daemon.pid.is_none() => self.describe_wait_for_daemon(until),
            EventKind::Queue { .. } => "It is still waiting.".into(),
            _ if has_runner || daemon.pid.is_some() => "It is waiting for that attempt.".into(),
            _ if last.trigger == Trigger::Manual => {
                return (Cause::Lost, "Its runner ended before that attempt, which never started.".into());
            }
            _ => self.describe_wait_for_daemon(None),
        };
        (Cause::Queued, text)
    }

    pub(super) fn describe_present_wait(&self, Waiting { run, reason }: &Waiting) -> String {
        match run.until {
            until if self.info.daemon.pid.is_none() && !matches!(run.wait, Wait::Retry { .. }) => {
                self.describe_wait_for_daemon(until)
            }
            Some(until) => format!("It is still owed: {reason}. It gives up at {}.", self.format_time(until)),
            None => format!("It is still owed: {reason}."),
        }
    }

    fn describe_wait_for_daemon(&self, until: Option<Timestamp>) -> String {
        match until.map(|until| (until > self.info.now, self.format_time(until))) {
            Some((true, until)) => {
                format!("It is still owed, and the next daemon takes it up if it starts by {until}.")
            }
            Some((false, until)) => format!("Its time to wait ran out at {until}, so the next daemon will skip it."),
            None => "It is still owed, and the next daemon takes it up unless its `queue_timeout` has passed.".into(),
        }
    }
}
