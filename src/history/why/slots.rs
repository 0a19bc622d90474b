//! Works out which slot or run a question is about, and explains a time at which the job was not due.

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::answer::{Answer, Cause};
use super::explainer::Explainer;
use super::job_info::JobInfo;
use crate::history::database::History;
use crate::history::fleet::FleetHistory;
use crate::history::query::Selection;
use crate::history::row::Class;
use crate::history::time_span::{Shift, TimeSpan};
use crate::model::{EventKind, Name, Problem, RunId};
use crate::schedule::{Schedule, Timetable};
use crate::units::{NANOSECOND, count};

/// Explains a span of time, or with none the job's latest slot or run.
pub fn explain(history: &History, fleet: &FleetHistory, info: &JobInfo, span: Option<TimeSpan>) -> Result<Answer> {
    let mut explainer = Explainer { history, fleet, info, answer: Answer::default() };
    match span {
        Some(span) => explainer.explain_typed_span(span)?,
        None => explainer.explain_latest()?,
    }
    explainer.mention_other_names();
    explainer.admit_unavailable_store();
    explainer.explain_current_state();
    Ok(explainer.answer)
}

impl Explainer<'_> {
    fn explain_latest(&mut self) -> Result<()> {
        let JobInfo { name, now, timing, .. } = self.info;
        // A slot from the last two seconds, or still within its jitter, may have no event yet.
        let settled =
            *now - timing.as_ref().map(|timing| timing.jitter).unwrap_or_default() - SignedDuration::from_secs(2);
        let recorded = self.history.slot_until(name, *now)?;
        let slot = recorded.max(self.last_slot_until(settled)).max(self.upstream_slot_until(*now)?);
        let manual_run = self.history.last(self.all_events())?.filter(|event| event.slot.is_none());
        if let Some(slot) = slot {
            self.explain_span(TimeSpan::lasting(slot, NANOSECOND))?;
        }
        // If history has nothing on the latest slot, the last one that it does have is explained too.
        if let Some(recorded) = recorded
            && Some(recorded) != slot
        {
            self.explain_span(TimeSpan::lasting(recorded, NANOSECOND))?;
        }
        match manual_run {
            Some(event) if Some(event.time) > recorded => self.explain_run(event.run, None)?,
            None if slot.is_none() => {
                if self.explain_unlisted_run() {
                    return Ok(());
                }
                let is_broken = timing.is_none() && self.info.daemon.problems.iter().any(Problem::is_error);
                let cause = if is_broken { Cause::TableRejected } else { Cause::NotDue };
                self.add_cause(cause, format!("History has no run of {name}. {}", self.describe_schedule()));
                if timing.is_some() {
                    self.advise(format!("`solocron run {name}` runs it now."));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// Explains a span that the user typed, starting with what daylight saving did to it.
    fn explain_typed_span(&mut self, span: TimeSpan) -> Result<()> {
        let name = &self.info.name;
        let zone = self.info.zone.name();
        match span.shift {
            None => self.explain_span(span),
            Some(Shift::Gap(typed)) => {
                let rule = if self.timetable().is_fixed_time(span.from) {
                    "A job with a fixed time in the gap runs once, at its end."
                } else {
                    "A schedule with a wildcard follows the clock, and has no slots in the gap."
                };
                let time = typed.strftime("%H:%M");
                let day = typed.date();
                let end = self.format_time(span.from);
                self.add_cause(
                    Cause::Dst,
                    format!("There was no {time} on {day} in {zone}: the clocks went forward to {end}. {rule}"),
                );
                self.explain_span(span)
            }
            Some(Shift::Fold(again)) => {
                let first = self.format_time(span.from);
                let second = self.format_time(again);
                self.add_paragraph(format!(
                    "The clocks went back in {zone}, so that time came twice: {first} and {second}."
                ));
                self.explain_span(span)?;
                let again = TimeSpan::lasting(again, span.until.duration_since(span.from));
                if self.first_slot_in(span).is_some() && self.first_slot_in(again).is_none() {
                    self.add_paragraph(format!("{name} has a fixed time, so it was not due again at {second}."));
                    return Ok(());
                }
                self.explain_span(again)
            }
        }
    }

    /// Explains the first slot or run in a span.
    fn explain_span(&mut self, span: TimeSpan) -> Result<()> {
        let name = &self.info.name;
        let due = self.first_slot_in(span);
        let recorded = self.first_recorded_slot(span, due)?;
        if recorded.is_none()
            && let Some(slot) = self.upstream_slot_from(span.from)?.filter(|slot| *slot < span.until)
        {
            return if self.explain_start_elsewhere(slot, &[]) {
                Ok(())
            } else {
                self.explain_waiting_for_upstream(slot)
            };
        }
        let slot = match recorded {
            // If an earlier slot was due and has no record, that is the one to explain. The exception is a recorded
            // slot that is not on today's schedule, which shows that the schedule has changed.
            Some((slot, runs))
                if due.is_none_or(|due| slot <= due || self.timetable().next(slot - NANOSECOND) != Some(slot)) =>
            {
                self.explain_slot(slot, &runs)?;
                Some(slot)
            }
            _ => {
                let within = self.all_events().between(span.from, span.until - NANOSECOND);
                let other = self.history.earliest(within, 1)?.0.pop();
                match (due, other) {
                    (Some(due), _) => self.explain_no_record(due)?,
                    (None, Some(event)) => self.explain_run(event.run, None)?,
                    (None, None) if self.is_worker() => self.explain_worker_at(span.from)?,
                    (None, None) => self.explain_not_due(span)?,
                }
                due
            }
        };
        if let Some(more) = slot.and_then(|slot| self.timetable().between(slot, span.until - NANOSECOND)) {
            let more = count(more.count, "more slot");
            self.add_paragraph(format!("That was the first slot in the time asked about, which has {more}."));
            self.advise(format!("`solocron history {name} --failed --skipped` lists all that went wrong."));
        }
        Ok(())
    }

    /// The first slot in a span that history has, and its runs. `due` is the first slot by the schedule.
    fn first_recorded_slot(&self, span: TimeSpan, due: Option<Timestamp>) -> Result<Option<(Timestamp, Vec<RunId>)>> {
        let name = &self.info.name;
        let Some(mut slot) = self.history.slot_from(name, span.from)? else { return Ok(None) };
        // One `missed` event stands for a range of slots, and is indexed under the last of them. Others in the range
        // may have been run by hand since.
        let mut missed_run = None;
        if let Some(event) = self.history.first_scheduled_event_from(name, span.from)?
            && let EventKind::Missed { first, last, .. } = event.kind
        {
            let first_asked = if first >= span.from { first } else { due.map_or(last, |due| due.min(last)) };
            if first_asked <= slot {
                (slot, missed_run) = (first_asked, Some(event.run));
            }
        }
        let others = self.history.runs_of_slot(name, slot)?.into_iter().filter(|run| Some(*run) != missed_run);
        Ok((slot < span.until).then(|| (slot, missed_run.into_iter().chain(others).collect())))
    }

    fn is_worker(&self) -> bool {
        self.info.timing.as_ref().is_some_and(|timing| timing.schedules.iter().any(Schedule::is_always))
    }

    /// A worker has no slots, so a time is explained by the last run that began before it.
    fn explain_worker_at(&mut self, time: Timestamp) -> Result<()> {
        let before = self.history.last(self.all_events().between(Timestamp::MIN, time))?;
        let Some(event) = before.filter(|_| time <= self.info.now) else {
            let (name, at) = (&self.info.name, self.format_time(time));
            self.add_cause(
                Cause::NotDue,
                format!("History has no run of {name} at {at}. {}", self.describe_schedule()),
            );
            return Ok(());
        };
        let state = if event.kind.is_final() { "not running" } else { "running" };
        self.add_paragraph(format!("By its history, {} was {state} at {}.", event.job, self.format_time(time)));
        self.explain_run(event.run, None)
    }

    fn explain_not_due(&mut self, span: TimeSpan) -> Result<()> {
        let JobInfo { name, zone, now, timing, .. } = self.info;
        let when = match span.until.duration_since(span.from).as_hours() {
            0 => format!("at {}", self.format_time(span.from)),
            _ => format!("on {}", zone.rules().to_datetime(span.from).date()),
        };
        let schedule = self.describe_schedule();
        if let Some(rejection) = self.rejection_at(span.from)?.filter(|_| !self.has_store()) {
            let fact = format!("{name} did not run {when}, and history has no slot of it then. {schedule}");
            self.add_cause(Cause::TableRejected, fact);
            self.add_paragraph(rejection);
        } else if timing.is_none() {
            self.add_paragraph(format!("History has nothing on {name} {when}. {schedule}"));
        } else {
            let verb = if span.from > *now { "is" } else { "was" };
            self.add_cause(Cause::NotDue, format!("{name} {verb} not due {when}. {schedule}"));
        }
        let before = self.last_slot_until(span.from);
        let after = self.timetable().next(span.from);
        if let (Some(before), Some(after)) = (before, after) {
            self.add_paragraph(format!(
                "The slots on either side are {} and {}.",
                self.format_time(before),
                self.format_time(after)
            ));
        }
        let earlier = self.history.slot_until(name, span.from)?.filter(|_| span.from <= *now);
        if let Some(slot) = earlier.filter(|slot| before.is_none_or(|before| *slot >= before)) {
            self.explain_slot(slot, &self.history.runs_of_slot(name, slot)?)?;
        }
        Ok(())
    }

    fn describe_schedule(&self) -> String {
        let Some(timing) = &self.info.timing else { return "It is in no table that can be read now.".into() };
        let quoted: Vec<String> = timing.schedules.iter().map(|schedule| format!("`{schedule}`")).collect();
        if self.is_worker() {
            return "It is a worker (`@always`), which a daemon keeps running.".into();
        }
        if !timing.after.is_empty() {
            let names: Vec<&str> = timing.after.iter().map(Name::as_str).collect();
            return format!("It runs after {}, for the same slot.", names.join(" and "));
        }
        if quoted.is_empty() {
            return "It has no schedule, and runs only on request.".into();
        }
        format!("Its schedule is {}, in {}.", quoted.join(" and "), self.info.zone.name())
    }

    /// The slots of the schedule as it is now, even if the job is disabled.
    fn timetable(&self) -> Timetable<'_> {
        Timetable::new(self.info.timing.as_ref().map_or(&[], |timing| &timing.schedules), &self.info.zone)
    }

    fn first_slot_in(&self, span: TimeSpan) -> Option<Timestamp> {
        self.timetable().next(span.from - NANOSECOND).filter(|slot| *slot < span.until)
    }

    fn last_slot_until(&self, time: Timestamp) -> Option<Timestamp> {
        self.timetable().last_until(time)
    }

    fn all_events(&self) -> Selection<'_> {
        Selection::of(Some(&self.info.name), Class::ALL)
    }
}
