//! Explains slots that no run was made for, from the daemon's own log.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::answer::Cause;
use super::explainer::Explainer;
use super::job_info::JobInfo;
use crate::history::query::Selection;
use crate::history::row::Class;
use crate::model::Milestone::{DaemonStarted, DaemonStopped, TableLoaded, TableRejected};
use crate::model::{Event, EventKind, Notice, Trigger};
use crate::units::{count, format_duration};

impl Explainer<'_> {
    /// Explains a slot that is one of `slots` missed ones, which the daemon noticed at `noticed`.
    pub(super) fn explain_missed(&mut self, slot: Timestamp, slots: u64, noticed: Timestamp) -> Result<()> {
        let name = &self.info.name;
        if self.has_store() {
            self.explain_missed_in_fleet(slot, slots);
            return Ok(());
        }
        let mut text = format!("{name} was due at {} and did not run: ", self.format_time(slot));
        let restart = self.history.milestone_after(DaemonStarted, slot)?.filter(|start| start.time <= noticed);
        let cause = match (restart, self.downtime(slot)?) {
            (None, _) => {
                text += &format!(
                    "the daemon came to it too late, at {}, because the machine was asleep or frozen, or its clock was \
                     set forward.",
                    self.format_time(noticed)
                );
                Cause::ClockJumped
            }
            (Some(restart), downtime) => {
                let ended = "the daemon ended before it could start the run.".into();
                text += &format!(
                    "{} It was started again at {}.",
                    downtime.unwrap_or(ended),
                    self.format_time(restart.time)
                );
                Cause::DaemonDown
            }
        };
        if slots > 1 {
            text += &format!(" In all, {} were missed.", count(slots, "slot"));
        }
        self.add_cause(cause, text);
        self.advise_to_run(slot);
        self.advise("With `catch_up`, a job makes up its last missed slot itself.");
        Ok(())
    }

    /// Explains a slot that is one of `slots` whose events may have been lost.
    pub(super) fn explain_uncertain(&mut self, slot: Timestamp, slots: u64) {
        let name = &self.info.name;
        let mut text = format!(
            "{name} was due at {} and may have run: history has no start for it, but the machine went down or the log \
             could not be written, so a start may have been lost.",
            self.format_time(slot)
        );
        if slots > 1 {
            text += &format!(" In all, that goes for {}.", count(slots, "slot"));
        }
        self.add_cause(Cause::Uncertain, text);
        self.advise_to_check();
        self.advise_to_run(slot);
    }

    /// Explains a slot of the present schedule that history has nothing on.
    pub(super) fn explain_no_record(&mut self, slot: Timestamp) -> Result<()> {
        let JobInfo { name, now, timing, horizon, daemon, .. } = self.info;
        let (enabled, jitter) =
            timing.as_ref().map_or((true, Default::default()), |timing| (timing.enabled, timing.jitter));
        if !self.runs_under_other_names(slot)?.is_empty() {
            return self.explain_slot(slot, &[]);
        }
        if self.explain_start_elsewhere(slot, &[]) {
            return Ok(());
        }
        let at = self.format_time(slot);
        let may_have_daemon = daemon.pid.is_some() || self.stored().is_some();
        let (cause, text) = if let Some(waiting) = self.present_wait(|waiting| waiting.run.slot == Some(slot)) {
            (Cause::Queued, format!("{name} was due at {at}. {}", self.describe_present_wait(&waiting)))
        } else if !enabled {
            (Cause::Disabled, format!("{name} has a slot at {at}, but it is disabled, so nothing starts then."))
        } else if slot + jitter > *now || may_have_daemon && slot + jitter + SignedDuration::from_secs(2) > *now {
            let jitter_note = format!(", and `jitter` delays it by {} on this host", format_duration(jitter));
            (
                Cause::NotYet,
                format!(
                    "{name} has not started yet: it is due at {at}{}.",
                    if jitter.is_zero() { "" } else { &jitter_note }
                ),
            )
        } else if self.was_left_to_cron(slot) {
            let text = format!(
                "{name} has a slot at {at}, when solocron did not have the host's crontabs. That slot was left to cron, so solocron cannot know whether it ran; cron's own log may say."
            );
            (Cause::LeftToCron, text)
        } else if self.has_store() {
            self.describe_absence_in_fleet(slot)
        } else if let Some(horizon) = horizon.filter(|horizon| slot <= *horizon) {
            self.advise("Raise `keep_history` or `max_state_size` to keep more.");
            let horizon = self.format_time(horizon);
            (
                Cause::Expired,
                format!(
                    "{name} has a slot at {at}, but history up to {horizon} has been removed, except for each job's last ten runs."
                ),
            )
        } else if let Some(downtime) = self.downtime(slot + jitter)? {
            if self.info.uncertain_until.is_some_and(|until| slot <= until) {
                self.explain_uncertain(slot, 1);
                return Ok(());
            }
            self.advise_to_run(slot);
            (Cause::DaemonDown, format!("{name} was due at {at} and did not run: {downtime}"))
        } else if let Some(rejection) = self.rejection_at(slot)? {
            self.advise_to_run(slot);
            (Cause::TableRejected, format!("{name} has a slot at {at} and did not run. {rejection}"))
        } else if let Some(change) = self.change_after(slot)? {
            let text = format!(
                "{name} has a slot at {at} in today's table, but the daemon did not run it, so it was new, disabled or on another schedule then. {change}"
            );
            (Cause::TableChanged, text)
        } else {
            self.advise("`solocron status` shows whether the daemon runs this table and can write its log.");
            let text = format!(
                "{name} was due at {at} and the daemon was running, but history has nothing on that slot. The disk may have been full, or the log deleted."
            );
            (Cause::Unknown, text)
        };
        self.add_cause(cause, text);
        Ok(())
    }

    /// Whether neither this host nor its fleet had the job's crontab at a slot that history would still have.
    fn was_left_to_cron(&self, slot: Timestamp) -> bool {
        let fleet_may_know = match self.stored() {
            Some(stored) => stored.records.known_since().is_some_and(|since| since < slot),
            None => self.has_store(),
        };
        let has_expired = self.info.horizon.is_some_and(|horizon| slot <= horizon);
        self.info.left_to_cron_until.is_some_and(|until| slot <= until) && !fleet_may_know && !has_expired
    }

    /// If no daemon was running at an instant, the text that says how that is known.
    fn downtime(&self, time: Timestamp) -> Result<Option<String>> {
        let history = self.history;
        if self.info.daemon.since.is_some_and(|since| since <= time) {
            return Ok(None);
        }
        let started = history.milestone_until(DaemonStarted, time)?.map(|start| start.time);
        if let Some(stop) = history.milestone_until(DaemonStopped, time)?.filter(|stop| Some(stop.time) > started) {
            return Ok(Some(format!(
                "the daemon was not running. It was {} at {}.",
                stop.message,
                self.format_time(stop.time)
            )));
        }
        // A daemon that is killed logs no stop. So it counts as running at `time` only if it logged something later,
        // before the next daemon started: its stop, or the first start or skip of a slot.
        let next_start = history.milestone_after(DaemonStarted, time)?.map_or(Timestamp::MAX, |start| start.time);
        let decisions = Selection::of(None, &[Class::Start, Class::Skipped]);
        let (later, _) = history.earliest(decisions.between(time + SignedDuration::from_secs(1), next_start), 200)?;
        let is_from_daemon = |event: &Event| {
            event.slot.is_some()
                && event.trigger != Trigger::Manual
                && !matches!(event.kind, EventKind::Start { attempt: 2.., .. })
        };
        if later.iter().any(is_from_daemon)
            || history.milestone_after(DaemonStopped, time)?.is_some_and(|stop| stop.time < next_start)
        {
            return Ok(None);
        }
        Ok(Some(match started {
            None => "no daemon had been started with this state folder yet.".into(),
            Some(started) => format!(
                "the daemon was not running. The one started at {} was killed, or went down with the machine.",
                self.format_time(started)
            ),
        }))
    }

    /// If the table had been rejected as of an instant, the sentence that says so.
    pub(super) fn rejection_at(&self, time: Timestamp) -> Result<Option<String>> {
        let until = |milestone| self.history.milestone_until(milestone, time);
        let accepted = [until(TableLoaded)?, until(DaemonStarted)?, until(DaemonStopped)?];
        let accepted = accepted.into_iter().flatten().map(|notice| notice.time).max();
        Ok(until(TableRejected)?.filter(|rejected| Some(rejected.time) >= accepted).map(|rejected| {
            let at = self.format_time(rejected.time);
            format!(
                "An edit had been rejected at {at}, so the daemon was running without it: {}.",
                self.quote(&rejected)
            )
        }))
    }

    fn quote<'a>(&self, notice: &'a Notice) -> &'a str {
        if self.info.is_for_other_user { "only root can see the details" } else { &notice.message }
    }

    /// The sentence that says when the table was next loaded after an instant, if it has been.
    fn change_after(&self, time: Timestamp) -> Result<Option<String>> {
        let after = |milestone| self.history.milestone_after(milestone, time);
        let next = [after(TableLoaded)?, after(DaemonStarted)?].into_iter().flatten().min_by_key(|notice| notice.time);
        Ok(next.map(|notice| {
            format!("The table was next read at {} ({}).", self.format_time(notice.time), self.quote(&notice))
        }))
    }
}
