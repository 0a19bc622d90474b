//! Says in plain sentences why a job did or did not run, and what to do.
//!
//! What history has on a slot comes first, since the schedule may have been another then. The schedule and the
//! daemon's own log explain the slots that history has nothing on.

mod absence;
mod run;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

use super::History;
use super::moment::{Shift, TimeSpan};
use super::query::Selection;
use super::row::Class;
use crate::model::text::printable;
use crate::model::{Event, EventKind, Health, JobStatus, Name, Problem, RunId};
use crate::schedule::{Schedule, Timetable, Zone};
use crate::units::{count, format_age};

const TICK: SignedDuration = SignedDuration::from_nanos(1);

/// A job, and all that is known of it apart from history.
pub struct Subject {
    pub name: Name,
    pub zone: Zone,
    /// None when no table that can be read has the job.
    pub plan: Option<Plan>,
    pub status: Option<JobStatus>,
    pub daemon: Health,
    /// Up to here, history has only each job's last runs.
    pub horizon: Option<Timestamp>,
    pub now: Timestamp,
}

pub struct Plan {
    pub schedules: Vec<Schedule>,
    pub enabled: bool,
    /// The job's share of its `jitter` on this host.
    pub delay: std::time::Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Ran,
    Running,
    Queued,
    Failed,
    TimedOut,
    Stopped,
    LockLost,
    SpawnFailed,
    Lost,
    Busy,
    Claimed,
    Paused,
    Shutdown,
    LockError,
    DaemonDown,
    ClockJumped,
    TableRejected,
    TableChanged,
    Disabled,
    NotDue,
    NotYet,
    Dst,
    Expired,
    #[default]
    Unknown,
}

#[derive(Debug, Default, Serialize)]
pub struct Answer {
    /// The first thing found: of a stretch with several slots, what became of the first.
    pub cause: Cause,
    /// Paragraphs.
    pub explanation: Vec<String>,
    pub advice: Vec<String>,
    /// The events that the answer rests on.
    pub events: Vec<Event>,
}

struct Inquiry<'a> {
    history: &'a History,
    subject: &'a Subject,
    answer: Answer,
}

/// Explains a moment, or with none the job's latest slot or run.
pub fn explain(history: &History, subject: &Subject, moment: Option<TimeSpan>) -> Result<Answer> {
    let mut inquiry = Inquiry { history, subject, answer: Answer::default() };
    match moment {
        Some(moment) => inquiry.typed(moment)?,
        None => inquiry.latest()?,
    }
    inquiry.present();
    Ok(inquiry.answer)
}

/// Explains one run.
pub fn explain_run(history: &History, subject: &Subject, run: RunId) -> Result<Answer> {
    let mut inquiry = Inquiry { history, subject, answer: Answer::default() };
    inquiry.run(run, None)?;
    Ok(inquiry.answer)
}

impl Inquiry<'_> {
    fn find(&mut self, cause: Cause, text: String) {
        if self.answer.cause == Cause::Unknown {
            self.answer.cause = cause;
        }
        self.say(text);
    }

    /// A quoted error may end in a question, which needs no full stop.
    fn say(&mut self, text: String) {
        self.answer.explanation.push(printable(&text).replace("?.", "?"));
    }

    fn advise(&mut self, text: impl Into<String>) {
        let text = text.into();
        if !self.answer.advice.contains(&text) {
            self.answer.advice.push(text);
        }
    }

    /// As `2027-01-02 03:00:00 CET`.
    fn time(&self, time: Timestamp) -> String {
        let zone = &self.subject.zone;
        format!("{} {}", zone.wall_time(time), zone.rules().to_offset_info(time).abbreviation())
    }

    /// The slots of the schedule as it is now, even if the job is disabled.
    fn timetable(&self) -> Timetable<'_> {
        Timetable::new(self.subject.plan.as_ref().map_or(&[], |plan| &plan.schedules), &self.subject.zone)
    }

    fn due_in(&self, moment: TimeSpan) -> Option<Timestamp> {
        self.timetable().next(moment.from - TICK).filter(|slot| *slot < moment.until)
    }

    fn due_until(&self, time: Timestamp) -> Option<Timestamp> {
        // The last reach covers 29 February.
        let reaches = [1, 24, 32 * 24, 367 * 24, 9 * 366 * 24].map(SignedDuration::from_hours);
        reaches.iter().find_map(|reach| self.timetable().between(time - *reach, time)).map(|slots| slots.last)
    }

    fn events(&self) -> Selection<'_> {
        Selection::of(Some(&self.subject.name), Class::ALL)
    }

    fn latest(&mut self) -> Result<()> {
        let Subject { name, now, plan, .. } = self.subject;
        // A slot that has only just come has no event yet.
        let settled = *now - plan.as_ref().map(|plan| plan.delay).unwrap_or_default() - SignedDuration::from_secs(2);
        let recorded = self.history.slot_until(name, *now)?;
        let slot = recorded.max(self.due_until(settled));
        let asked_for = self.history.last(self.events())?.filter(|event| event.slot.is_none());
        for slot in slot.into_iter().chain(recorded.filter(|_| recorded != slot)) {
            self.moment(TimeSpan::lasting(slot, TICK))?;
        }
        match asked_for {
            Some(event) if Some(event.time) > recorded => self.run(event.run, None)?,
            None if slot.is_none() => {
                let is_broken = plan.is_none() && self.subject.daemon.problems.iter().any(Problem::is_error);
                let cause = if is_broken { Cause::TableRejected } else { Cause::NotDue };
                self.find(cause, format!("History has no run of {name}. {}", self.schedule()));
                plan.iter().for_each(|_| self.advise(format!("`solocron run {name}` runs it now.")));
            }
            _ => {}
        }
        Ok(())
    }

    fn typed(&mut self, moment: TimeSpan) -> Result<()> {
        let (name, zone) = (&self.subject.name, self.subject.zone.name());
        match moment.shift {
            None => self.moment(moment),
            Some(Shift::Gap(typed)) => {
                let rule = if self.timetable().is_fixed_time(moment.from) {
                    "A job with a fixed time in the gap runs once, at its end."
                } else {
                    "A schedule with a wildcard follows the clock, and has no slots in the gap."
                };
                let (time, day, end) = (typed.strftime("%H:%M"), typed.date(), self.time(moment.from));
                self.find(
                    Cause::Dst,
                    format!("There was no {time} on {day} in {zone}: the clocks went forward to {end}. {rule}"),
                );
                self.moment(moment)
            }
            Some(Shift::Fold(again)) => {
                let (first, second) = (self.time(moment.from), self.time(again));
                self.say(format!("The clocks went back in {zone}, so that time came twice: {first} and {second}."));
                self.moment(moment)?;
                let again = TimeSpan::lasting(again, moment.until.duration_since(moment.from));
                if self.due_in(moment).is_some() && self.due_in(again).is_none() {
                    self.say(format!("{name} has a fixed time, so it was not due again at {second}."));
                    return Ok(());
                }
                self.moment(again)
            }
        }
    }

    fn moment(&mut self, moment: TimeSpan) -> Result<()> {
        let (due, name) = (self.due_in(moment), &self.subject.name);
        let slot = match self.on_record(moment, due)? {
            // An earlier slot with no record is the stranger thing, unless the schedule was another then.
            Some((slot, runs))
                if due.is_none_or(|due| slot <= due || self.timetable().next(slot - TICK) != Some(slot)) =>
            {
                runs.into_iter().try_for_each(|run| self.run(run, Some(slot)))?;
                Some(slot)
            }
            _ => {
                let within = self.events().between(moment.from, moment.until - TICK);
                let other = self.history.earliest(within, 1)?.0.pop();
                match (due, other) {
                    (Some(due), _) => self.no_record(due)?,
                    (None, Some(event)) => self.run(event.run, None)?,
                    (None, None) => self.not_due(moment)?,
                }
                due
            }
        };
        if let Some(more) = slot.and_then(|slot| self.timetable().between(slot, moment.until - TICK)) {
            let more = count(more.count, "more slot");
            self.say(format!("That was the first slot in the time asked about, which has {more}."));
            self.advise(format!("`solocron history {name} --failed --skipped` lists all that went wrong."));
        }
        Ok(())
    }

    /// The first slot in a moment that history has, and its runs. `due` is the first by the schedule.
    fn on_record(&self, moment: TimeSpan, due: Option<Timestamp>) -> Result<Option<(Timestamp, Vec<RunId>)>> {
        let name = &self.subject.name;
        let Some(last) = self.history.slot_from(name, moment.from)? else { return Ok(None) };
        let runs = self.history.runs_of_slot(name, last)?;
        let events = runs.last().map(|run| self.history.run(*run)).transpose()?.unwrap_or_default();
        let slot = match events.first().map(|event| &event.kind) {
            Some(EventKind::Missed { first, .. }) if *first >= moment.from => *first,
            Some(EventKind::Missed { .. }) => due.map_or(last, |due| due.min(last)),
            _ => last,
        };
        Ok((slot < moment.until).then_some((slot, runs)))
    }

    fn not_due(&mut self, moment: TimeSpan) -> Result<()> {
        let Subject { name, zone, now, plan, .. } = self.subject;
        let when = match moment.until.duration_since(moment.from).as_hours() {
            0 => format!("at {}", self.time(moment.from)),
            _ => format!("on {}", zone.rules().to_datetime(moment.from).date()),
        };
        let schedule = self.schedule();
        if let Some(rejection) = self.rejection_at(moment.from)? {
            let fact = format!("{name} did not run {when}, and history has no slot of it then. {schedule}");
            self.find(Cause::TableRejected, fact);
            self.say(rejection);
        } else if plan.is_none() {
            self.say(format!("History has nothing on {name} {when}. {schedule}"));
        } else {
            let verb = if moment.from > *now { "is" } else { "was" };
            self.find(Cause::NotDue, format!("{name} {verb} not due {when}. {schedule}"));
        }
        let (before, after) = (self.due_until(moment.from), self.timetable().next(moment.from));
        if let (Some(before), Some(after)) = (before, after) {
            self.say(format!("The slots on either side are {} and {}.", self.time(before), self.time(after)));
        }
        let earlier = self.history.slot_until(name, moment.from)?.filter(|_| moment.from <= *now);
        if let Some(slot) = earlier.filter(|slot| before.is_none_or(|before| *slot >= before)) {
            self.history.runs_of_slot(name, slot)?.into_iter().try_for_each(|run| self.run(run, Some(slot)))?;
        }
        Ok(())
    }

    fn schedule(&self) -> String {
        let Some(plan) = &self.subject.plan else { return "It is in no table that can be read now.".into() };
        let quoted: Vec<String> = plan.schedules.iter().map(|schedule| format!("`{schedule}`")).collect();
        match quoted.is_empty() {
            true => "It has no schedule, and runs only when it is asked to.".into(),
            false => format!("Its schedule is {}, in {}.", quoted.join(" and "), self.subject.zone.name()),
        }
    }

    /// What stands in the job's way now, and when it runs next.
    fn present(&mut self) {
        let Subject { name, daemon, status, now, plan, .. } = self.subject;
        let mut facts = Vec::from_iter(daemon.faults.iter().map(|fault| format!("There is trouble now: {fault}.")));
        if let Some(error) = daemon.problems.iter().find(|problem| problem.is_error()) {
            let force = if daemon.pid.is_some() { ", so its last good version is in force" } else { "" };
            facts.push(format!("The table has an error now{force}: {error}."));
            self.advise("`solocron check` shows each error in its place. Fix them and save the file.");
        }
        if let Some(blocked) =
            status.as_ref().and_then(|status| status.blocked.as_ref()).filter(|blocked| blocked.skips > 1)
        {
            facts.push(format!(
                "It has been skipped {} times in a row, since {}.",
                blocked.skips,
                self.time(blocked.since)
            ));
        }
        let pause = status.as_ref().and_then(|status| status.pause);
        if let Some(pause) = pause {
            let until = pause.until.map_or("it is resumed".into(), |until| self.time(until));
            facts.push(format!("It has been paused since {}, until {until}.", self.time(pause.since)));
            self.advise(format!("`solocron resume {name}` lets it run again."));
        }
        if plan.as_ref().is_some_and(|plan| !plan.enabled) {
            facts.push("It is disabled now.".into());
            self.advise("Take `enabled = false` out of the table to have it run on schedule.");
        } else if daemon.pid.is_none()
            && daemon.faults.is_empty()
            && plan.as_ref().is_some_and(|plan| !plan.schedules.is_empty())
        {
            facts.push("No daemon is running now, so nothing starts on schedule.".into());
            self.advise("Start the daemon: `systemctl start solocron`, or `solocron daemon`.");
        } else if let Some(next) = status.as_ref().and_then(|status| status.next) {
            facts.push(format!("Its next slot is {}, in {}.", self.time(next), format_age(*now, next)));
        }
        if !facts.is_empty() {
            self.say(facts.join(" "));
        }
    }
}
