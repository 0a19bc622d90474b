//! Explains the slots of a job that runs `after` others, from those jobs' history.

use anyhow::Result;
use jiff::Timestamp;

use super::answer::Cause;
use super::explainer::Explainer;
use crate::model::{Event, EventKind, Name, Skip, Upstream, run_slot_command};

impl Explainer<'_> {
    /// The jobs in its `after`.
    pub(super) fn upstreams(&self) -> &[Name] {
        self.info.timing.as_ref().map_or(&[], |timing| &timing.after)
    }

    /// The first slot from `time` on that the job itself may have no record of, since only an upstream has reached it.
    pub(super) fn upstream_slot_from(&self, time: Timestamp) -> Result<Option<Timestamp>> {
        let slots = self.chain().map(|job| self.history.slot_from(job, time));
        Ok(slots.collect::<Result<Vec<_>>>()?.into_iter().flatten().min())
    }

    pub(super) fn upstream_slot_until(&self, time: Timestamp) -> Result<Option<Timestamp>> {
        let slots = self.chain().map(|job| self.history.slot_until(job, time));
        Ok(slots.collect::<Result<Vec<_>>>()?.into_iter().flatten().max())
    }

    fn chain(&self) -> impl Iterator<Item = &Name> {
        self.upstreams().iter().chain(self.info.timing.iter().flat_map(|timing| &timing.chain_heads))
    }

    /// Explains a slot that an upstream has, and for which the job has no event.
    pub(super) fn explain_waiting_for_upstream(&mut self, slot: Timestamp) -> Result<()> {
        let (name, at) = (&self.info.name, self.format_time(slot));
        let mut pending = Vec::new();
        for upstream in self.upstreams() {
            if !self.ends_of_slot(upstream, slot)?.iter().any(Event::is_success) {
                pending.push(upstream.to_string());
            }
        }
        if let Some(first) = pending.first() {
            self.advise(format!("`solocron why {first} --at {slot:.0}` tells how that stands."));
            let pending = pending.join(" and ");
            self.add_cause(
                Cause::NotYet,
                format!("{name} is not due for the slot {at} until {pending} has succeeded for it."),
            );
            return Ok(());
        }
        let cause = match &self.info.timing {
            Some(timing) if !timing.enabled => Cause::Disabled,
            _ if self.info.daemon.pid.is_none() => Cause::DaemonDown,
            _ => Cause::Unknown,
        };
        let text = format!(
            "Every job in the `after` of {name} has succeeded for the slot {at}, but history has no run of {name} for \
             it. Only a daemon starts one, and only if the job is in its table and enabled at the time."
        );
        self.add_cause(cause, text);
        self.advise_to_run(slot);
        Ok(())
    }

    /// The reason for an `upstream` skip, as the end of a sentence. It follows the chain back to the job at fault.
    pub(super) fn describe_upstream(&mut self, skip: &Skip, event: &Event) -> Result<String> {
        let (Some(Upstream { job, paused, .. }), Some(slot)) = (&skip.upstream, event.slot) else {
            return Ok("a job in its `after` did not succeed for that slot".into());
        };
        let mut path = vec![job.clone()];
        let mut ends = self.ends_of_slot(job, slot)?;
        while let Some(Event { kind: EventKind::Skip(Skip { upstream: Some(earlier), .. }), .. }) = ends.last()
            && !path.contains(&earlier.job)
        {
            path.push(earlier.job.clone());
            ends = self.ends_of_slot(&path[path.len() - 1], slot)?;
        }
        let origin = &path[path.len() - 1];
        let mut text = format!("it runs after {job}, which had not succeeded for that slot");
        if origin != job {
            text += &format!(", since {origin} had not");
        }
        if *paused {
            text += ", owing to a pause";
        }
        if !ends.iter().any(Event::is_success) {
            self.advise(format!(
                "`solocron why {origin} --at {slot:.0}` tells why. `{}` runs that slot, and the rest of the chain follows.",
                run_slot_command(origin, slot)
            ));
        } else {
            self.advise_to_run(slot);
        }
        Ok(text)
    }

    /// The last event of each of a job's runs for a slot.
    fn ends_of_slot(&self, job: &Name, slot: Timestamp) -> Result<Vec<Event>> {
        let runs = self.history.runs_of_slot(job, slot)?;
        runs.into_iter().filter_map(|run| self.history.run(run).map(|mut events| events.pop()).transpose()).collect()
    }
}
