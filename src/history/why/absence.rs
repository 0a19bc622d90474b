//! Explains slots that no run was made for, from the daemon's own log.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::{Cause, Inquiry, Subject};
use crate::history::query::Selection;
use crate::history::row::Class;
use crate::model::Milestone::{DaemonStarted, DaemonStopped, TableLoaded, TableRejected};
use crate::model::{Event, EventKind};
use crate::units::{count, format_duration};

impl Inquiry<'_> {
    /// A slot that is one of `slots` missed ones, which were noticed at `noticed`.
    pub(super) fn missed(&mut self, slot: Timestamp, slots: u64, noticed: Timestamp) -> Result<()> {
        let name = &self.subject.name;
        let mut text = format!("{name} was due at {} and did not run: ", self.time(slot));
        let restart = self.history.milestone_after(DaemonStarted, slot)?.filter(|start| start.time <= noticed);
        let cause = match (restart, self.downtime(slot)?) {
            (None, _) => {
                text += &format!(
                    "the daemon came to it too late, at {}, because the machine was asleep or frozen, or its clock was \
                     set forward.",
                    self.time(noticed)
                );
                Cause::ClockJumped
            }
            (Some(restart), downtime) => {
                let ended = "the daemon ended before it could start the run.".into();
                text += &format!("{} It was started again at {}.", downtime.unwrap_or(ended), self.time(restart.time));
                Cause::DaemonDown
            }
        };
        text.extend((slots > 1).then(|| format!(" In all, {} were missed.", count(slots, "slot"))));
        self.find(cause, text);
        self.advise(format!(
            "`solocron run {name}` runs it now. With `catch_up`, it makes up its last missed slot itself."
        ));
        Ok(())
    }

    /// A slot of today's schedule that history has nothing on.
    pub(super) fn no_record(&mut self, slot: Timestamp) -> Result<()> {
        let Subject { name, now, plan, horizon, daemon, .. } = self.subject;
        let (enabled, delay) = plan.as_ref().map_or((true, Default::default()), |plan| (plan.enabled, plan.delay));
        let at = self.time(slot);
        let (cause, text) = if !enabled {
            (Cause::Disabled, format!("{name} has a slot at {at}, but it is disabled, so nothing starts then."))
        } else if slot + delay > *now || daemon.pid.is_some() && slot + delay + SignedDuration::from_secs(2) > *now {
            let jitter = format!(", and `jitter` delays it by {} on this host", format_duration(delay));
            (
                Cause::NotYet,
                format!("{name} has not started yet: it is due at {at}{}.", if delay.is_zero() { "" } else { &jitter }),
            )
        } else if let Some(horizon) = horizon.filter(|horizon| slot <= *horizon) {
            self.advise("Raise `keep_history` or `max_state_size` to keep more.");
            let horizon = self.time(horizon);
            (
                Cause::Expired,
                format!(
                    "{name} has a slot at {at}, but history up to {horizon} has been removed, except for each job's last ten runs."
                ),
            )
        } else if let Some(downtime) = self.downtime(slot + delay)? {
            self.advise(format!("`solocron run {name}` runs it now."));
            (Cause::DaemonDown, format!("{name} was due at {at} and did not run: {downtime}"))
        } else if let Some(rejection) = self.rejection_at(slot)? {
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
        self.find(cause, text);
        Ok(())
    }

    /// Says how it is known that no daemon was running at an instant.
    fn downtime(&self, time: Timestamp) -> Result<Option<String>> {
        let (history, running_since) = (self.history, self.subject.daemon.since);
        if running_since.is_some_and(|since| since <= time) {
            return Ok(None);
        }
        let started = history.milestone_until(DaemonStarted, time)?.map(|start| start.time);
        if let Some(stop) = history.milestone_until(DaemonStopped, time)?.filter(|stop| Some(stop.time) > started) {
            return Ok(Some(format!(
                "the daemon was not running. It was {} at {}.",
                stop.message,
                self.time(stop.time)
            )));
        }
        // A daemon that is killed leaves no word, so it counts as running only up to its last sign of life.
        let next_start = history.milestone_after(DaemonStarted, time)?.map_or(Timestamp::MAX, |start| start.time);
        let decisions = Selection::of(None, &[Class::Start, Class::Skipped]);
        let (later, _) = history.earliest(decisions.between(time + SignedDuration::from_secs(1), next_start), 200)?;
        let is_first_try =
            |event: &Event| event.slot.is_some() && !matches!(event.kind, EventKind::Start { attempt: 2.., .. });
        if later.iter().any(is_first_try)
            || history.milestone_after(DaemonStopped, time)?.is_some_and(|stop| stop.time < next_start)
        {
            return Ok(None);
        }
        Ok(Some(match started {
            None => "no daemon had been started with this state folder yet.".into(),
            Some(started) => format!(
                "the daemon was not running. The one started at {} was killed, or went down with the machine.",
                self.time(started)
            ),
        }))
    }

    /// Tells of an edit that was being kept out at an instant.
    pub(super) fn rejection_at(&self, time: Timestamp) -> Result<Option<String>> {
        let until = |milestone| self.history.milestone_until(milestone, time);
        let accepted = [until(TableLoaded)?, until(DaemonStarted)?, until(DaemonStopped)?];
        let accepted = accepted.into_iter().flatten().map(|notice| notice.time).max();
        Ok(until(TableRejected)?.filter(|rejected| Some(rejected.time) >= accepted).map(|rejected| {
            let at = self.time(rejected.time);
            format!("An edit had been rejected at {at}, so the daemon was running without it: {}.", rejected.message)
        }))
    }

    fn change_after(&self, time: Timestamp) -> Result<Option<String>> {
        let after = |milestone| self.history.milestone_after(milestone, time);
        let next = [after(TableLoaded)?, after(DaemonStarted)?].into_iter().flatten().min_by_key(|notice| notice.time);
        Ok(next.map(|notice| format!("The table was next read at {} ({}).", self.time(notice.time), notice.message)))
    }
}
