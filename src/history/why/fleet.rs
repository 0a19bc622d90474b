//! Explains what only a job's store can tell: other hosts' runs, and slots that no host has a run for.

use anyhow::Result;
use jiff::Timestamp;

use super::answer::Cause;
use super::explainer::Explainer;
use crate::history::fleet::StoredJob;
use crate::model::{Event, EventKind, Name, RunId};
use crate::store::LeasedRun;
use crate::units::{count, format_age};

impl<'a> Explainer<'a> {
    /// None if the job has no store, or that cannot be asked.
    pub(super) fn stored(&self) -> Option<&'a StoredJob> {
        self.fleet.job(&self.info.name)
    }

    pub(super) fn has_store(&self) -> bool {
        self.stored().is_some() || self.fleet.error_of(&self.info.name).is_some()
    }

    /// As ` on web-2`, or nothing for a run of this host.
    pub(super) fn place_of(&self, event: &Event) -> String {
        if self.history.is_foreign(event.run) { format!(" on {}", event.host) } else { String::new() }
    }

    /// Whether some host may still start the slot, or report on it.
    pub(super) fn is_unsettled(&self, slot: Timestamp) -> bool {
        self.fleet.under_each_name(&self.info.name).any(|(_, job)| job.records.runs.of_slot(slot).is_some())
    }

    fn leased_runs(&self) -> Vec<LeasedRun> {
        self.fleet.under_each_name(&self.info.name).flat_map(|(name, job)| job.records.leased_runs(name)).collect()
    }

    /// The runs that a slot has had under the job's other names.
    pub(super) fn runs_under_other_names(&self, slot: Timestamp) -> Result<Vec<RunId>> {
        let runs = self.fleet.other_names.iter().map(|name| self.history.runs_of_slot(name, slot));
        Ok(runs.collect::<Result<Vec<_>>>()?.concat())
    }

    pub(super) fn mention_other_names(&mut self) {
        let is_mentioned = |name: &&Name| self.answer.events.iter().any(|event| event.job == **name);
        let names: Vec<&str> = self.fleet.other_names.iter().filter(is_mentioned).map(Name::as_str).collect();
        if !names.is_empty() {
            self.add_paragraph(format!("{} is the job that was called {}.", self.info.name, names.join(" and ")));
        }
    }

    fn has_lease(&self, run: RunId) -> bool {
        self.leased_runs().iter().any(|leased| leased.run == run)
    }

    /// Whether the attempt that a `start` began is still running.
    pub(super) fn is_running(&self, start: &Event) -> bool {
        if self.history.is_foreign(start.run) {
            return self.has_lease(start.run);
        }
        start.runner().is_some_and(|runner| runner.is_alive())
    }

    /// How another host's run stands, whose last event is its start.
    pub(super) fn describe_foreign_start(&mut self, start: &Event) -> (Cause, String) {
        if !self.is_running(start) {
            let text = format!(
                "How it ended is not known: {} has stopped renewing its lease, so that host has gone or cannot reach the store.",
                start.host
            );
            return (Cause::Lost, text);
        }
        self.advise(format!("`solocron stop {}` ends it.", start.job));
        (Cause::Running, format!("It is still running there, after {}.", format_age(start.time, self.info.now)))
    }

    /// How a run stands that was owed at its last event, if the fleet owes it no more.
    pub(super) fn describe_handed_on(&mut self, last: &Event) -> Option<(Cause, String)> {
        self.stored()?;
        let is_of_slot = |slot: Option<Timestamp>| slot.is_some() && slot == last.slot && last.trigger.has_slots();
        let is_next = |event: &&Event| match &event.kind {
            _ if event.run == last.run || !is_of_slot(event.slot) => false,
            EventKind::Start { attempt, .. } => *attempt >= last.next_attempt(),
            EventKind::Exit(exit) => exit.attempt >= last.next_attempt(),
            EventKind::Skip(_) | EventKind::Missed { .. } => true,
            EventKind::Queue { .. } => false,
        };
        let mut events = self.fleet.under_each_name(&self.info.name).flat_map(|(_, job)| job.events());
        let text = match events.find(is_next) {
            Some(next) => format!("Run {} on {} took the slot over.", next.run, next.host),
            None if !self.history.is_foreign(last.run) => return None,
            None if self.has_lease(last.run) => return Some((Cause::Running, "It is starting now.".into())),
            None => "The store has nothing more on that run.".into(),
        };
        Some(match &last.kind {
            EventKind::Exit(exit) => (self.describe_exit(exit, last).0, text),
            _ => (Cause::Claimed, text),
        })
    }

    /// Explains a run that has a lease and no event yet, if there is one.
    pub(super) fn explain_unlisted_run(&mut self) -> bool {
        let Some(LeasedRun { run, holder, .. }) = self.leased_runs().pop() else { return false };
        let host = holder.host.unwrap_or_default();
        self.add_cause(Cause::Running, format!("{} is running on {host}, as run {run}.", self.info.name));
        true
    }

    /// Explains a slot that some host has started, if `events` do not have that start. Returns whether it did.
    pub(super) fn explain_start_elsewhere(&mut self, slot: Timestamp, events: &[Event]) -> bool {
        let (name, at) = (&self.info.name, self.format_time(slot));
        let is_attempt = |event: &&Event| {
            matches!(
                event.kind,
                EventKind::Start { .. } | EventKind::Exit(_) | EventKind::Missed { uncertain: true, .. }
            )
        };
        let attempts = || events.iter().filter(is_attempt);
        let is_unlisted = |it: &LeasedRun| it.slot == Some(slot) && attempts().all(|event| event.run != it.run);
        if let Some(LeasedRun { run, holder, .. }) = self.leased_runs().into_iter().find(is_unlisted) {
            let host = holder.host.unwrap_or_default();
            self.add_cause(Cause::Running, format!("{name} was due at {at}. It is running on {host}, as run {run}."));
            return true;
        }
        let Some((job, claimant)) = self.stored().and_then(|job| Some((job, job.records.claimant(slot)?))) else {
            return false;
        };
        if attempts().any(|event| claimant.is_none_or(|host| host == event.host)) {
            return false;
        }
        let (cause, text) = match claimant {
            Some(host) if self.is_unsettled(slot) => (
                Cause::Claimed,
                format!(
                    "{name} was due at {at}, and {host} claimed that slot. It has not told the store how that went."
                ),
            ),
            Some(host) if !job.has_expired(slot) => {
                self.advise(format!("`solocron why {name} --at {slot:.0}` on {host} tells how it went."));
                let text = format!(
                    "{name} was due at {at}, and {host} claimed that slot. The store has nothing on how it went, as when that host runs solocron 0.1.0."
                );
                (Cause::Claimed, text)
            }
            _ => {
                let by = claimant.map(|host| format!(" It was claimed by {host}.")).unwrap_or_default();
                (Cause::Expired, self.describe_expired(slot) + &by)
            }
        };
        self.add_cause(cause, text);
        true
    }

    fn describe_expired(&self, slot: Timestamp) -> String {
        format!(
            "{} has a slot at {}, which is older than the store's history. That has a job's latest 1,000 runs, for `keep_history`.",
            self.info.name,
            self.format_time(slot)
        )
    }

    /// Explains a slot that has a `missed` event and no claim.
    pub(super) fn explain_missed_in_fleet(&mut self, slot: Timestamp, slots: u64) {
        let (name, at) = (&self.info.name, self.format_time(slot));
        if self.stored().is_none() {
            return self.add_paragraph(format!("{name} was due at {at}, and this host did not start it."));
        }
        let total = if slots > 1 { format!(" In all, {} were missed.", count(slots, "slot")) } else { String::new() };
        self.add_cause(
            Cause::DaemonDown,
            format!("{name} was due at {at} and did not run: no host was running a daemon that could reach the store.{total}"),
        );
        self.advise_to_run(slot);
        self.advise("With `catch_up`, a job makes up its last missed slot itself.");
    }

    /// Explains a past slot that has neither an event nor a claim.
    pub(super) fn describe_absence_in_fleet(&mut self, slot: Timestamp) -> (Cause, String) {
        let (name, at) = (&self.info.name, self.format_time(slot));
        let Some(StoredJob { records, .. }) = self.stored() else {
            return (
                Cause::StoreUnavailable,
                format!("{name} was due at {at}, and this host has nothing on that slot."),
            );
        };
        if let Some(pause) = records.pause_at(name, slot) {
            self.advise_to_run(slot);
            return (
                Cause::Paused,
                format!("{name} was due at {at}, when it was {}.", pause.describe(&self.info.zone)),
            );
        }
        match records.known_since() {
            _ if records.is_claim_unknown(slot) => {
                self.advise_to_check();
                (Cause::Uncertain, format!("{name} was due at {at} and may have run: the store has lost data since."))
            }
            None => (
                Cause::Unknown,
                format!(
                    "{name} has a slot at {at}, but the store has no slot of it: no daemon has had it, or the store has been emptied."
                ),
            ),
            _ if self.fleet.under_each_name(name).any(|(_, job)| job.has_expired(slot)) => {
                (Cause::Expired, self.describe_expired(slot))
            }
            Some(since) if slot < since => {
                self.advise_to_check();
                self.advise_to_run(slot);
                let since = self.format_time(since);
                let text = format!(
                    "{name} has a slot at {at} in today's table, which is before the fleet had that job. The store has known it since {since}."
                );
                (Cause::TableChanged, text)
            }
            Some(_) if records.is_undecided(slot) => {
                self.advise_to_run(slot);
                (Cause::DaemonDown, format!("{name} was due at {at}, and no host has claimed that slot so far."))
            }
            Some(_) => (
                Cause::TableChanged,
                format!(
                    "{name} has a slot at {at} in today's table, but no host ran it, so it was disabled, paused or on another schedule then."
                ),
            ),
        }
    }

    /// With no answer from the store, only what this host has run itself is certain, and nothing is safe to advise.
    pub(super) fn admit_unavailable_store(&mut self) {
        use Cause::*;
        let Some(error) = self.fleet.error_of(&self.info.name) else { return };
        let is_certain = match self.answer.cause {
            Ran | Running | Queued | Failed | TimedOut | Stopped | LockLost | SpawnFailed | Lost | NotYet | Dst => true,
            NotDue | Disabled => self.info.timing.as_ref().is_some_and(|timing| !timing.schedules.is_empty()),
            _ => false,
        };
        if !is_certain {
            self.answer.cause = StoreUnavailable;
        }
        self.add_paragraph(format!(
            "That is only what this host knows, and another may have run it. The store cannot be asked: {error}."
        ));
        self.answer.advice = vec!["Ask again when the store can be used.".into()];
    }
}
