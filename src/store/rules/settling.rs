//! Adds runs to a job's record, and moves them on into its history.

use std::time::Duration;

use jiff::Timestamp;

use super::request::Request;
use crate::model::{Event, EventKind, Outcome, Trigger};
use crate::schedule::Zone;
use crate::store::records::{RecentEnd, RecentSlot, Records, RunState, SettledRun, UnsettledRun};

/// How many ends and slots are remembered.
const MAX_RECENT: usize = 16;
/// More events than this wait for a daemon only in a fleet that has none.
const MAX_UNJUDGED: usize = 50;

impl Records {
    /// The position of the entry for a run or its slot. It is taken from the job's former name, or made, if need be.
    pub(super) fn entry_for(&mut self, request: &Request) -> usize {
        let slot = request.due_slot();
        if let Some(position) = self.runs.held_by(request.run).or_else(|| self.runs.of_slot(slot?)) {
            return position;
        }
        self.note_slot(request);
        let former = slot.and_then(|slot| self.former.runs.of_slot(slot));
        let former = former.filter(|position| self.former.runs.unsettled[*position].running().is_none());
        let entry = match former {
            Some(position) => self.former.runs.unsettled.remove(position),
            None => self.new_entry(request),
        };
        self.runs.unsettled.push(entry);
        self.runs.unsettled.len() - 1
    }

    pub(super) fn new_entry(&self, request: &Request) -> UnsettledRun {
        let Request { run, trigger, slot, attempt, .. } = *request;
        let state = RunState::Skipped { settle_at: self.now };
        UnsettledRun { run, trigger, slot, attempt, state, events: Vec::new(), skip: None, has_succeeded: false }
    }

    /// Notes that some host has spoken for the run's slot.
    pub(super) fn note_slot(&mut self, request: &Request) {
        let Some(slot) = request.slot else { return };
        for gap in self.runs.gaps.iter_mut().filter(|gap| gap.after < slot && slot <= gap.last) {
            if !gap.except.contains(&slot) {
                gap.except.push(slot);
            }
        }
        if matches!(request.trigger, Trigger::Schedule | Trigger::CatchUp) {
            self.runs.through = self.runs.through.map(|through| through.max(slot));
        }
    }

    pub(super) fn add_events(&mut self, position: usize, events: &[Event]) {
        for event in events {
            // A start ends a series of skips.
            if self.runs.unsettled[position].add_event(event) && matches!(event.kind, EventKind::Start { .. }) {
                self.judge_later(event);
            }
        }
    }

    /// Notes the end of a run's attempt, and returns false if that is known already.
    pub(super) fn note_end(&mut self, end: RecentEnd) -> bool {
        let is_new = !self.runs.recent_ends.contains(&end);
        if is_new {
            push_recent(&mut self.runs.recent_ends, end, MAX_RECENT);
        }
        is_new
    }

    pub(super) fn note_missed(&mut self, first: Timestamp, last: Timestamp) {
        push_recent(&mut self.runs.recent_missed, (first, last), MAX_RECENT);
    }

    /// Moves an entry into history, and has its end judged for an alert.
    pub(super) fn settle(&mut self, position: usize) {
        let entry = self.runs.unsettled.remove(position);
        let end = match (&entry.skip, entry.last_exit()) {
            (Some(skip), Some(failed)) => Some(failed.ended_by(skip, &Zone::default()).unwrap_or(Event::clone(skip))),
            (Some(skip), None) => Some(Event::clone(skip)),
            (None, exit) => exit.cloned(),
        };
        if let Some(end) = end {
            self.note_outcome(&end);
            match &end.kind {
                // Each host has its own alert for these.
                EventKind::Skip(skip) if skip.store_down => {}
                EventKind::Exit(exit) if exit.without_store && exit.outcome != Outcome::Success => {}
                _ => self.judge_later(&end),
            }
        }
        self.archive(entry);
    }

    /// Moves an entry that has been taken out of the record into history, with no alert.
    pub(super) fn archive(&mut self, UnsettledRun { slot, mut events, skip, .. }: UnsettledRun) {
        let was_stopped = skip.as_ref().is_some_and(|event| matches!(&event.kind, EventKind::Skip(it) if it.stopped));
        if let Some(slot) = slot {
            push_recent(&mut self.runs.recent_slots, RecentSlot { slot, was_stopped }, MAX_RECENT);
        }
        events.extend(skip.map(|skip| *skip));
        self.archive_events(events);
    }

    pub(super) fn archive_events(&mut self, events: Vec<Event>) {
        self.settled.push(SettledRun { number: self.runs.settled, events, output: None });
        self.runs.settled += 1;
    }

    pub(super) fn note_outcome(&mut self, end: &Event) {
        let (EventKind::Exit(exit), time) = (&end.kind, self.to_store_time(end.time)) else { return };
        // A report can be late. A time in the future is from a clock that has been corrected since.
        let is_outdated = |known: Option<Timestamp>| known.is_some_and(|known| time < known && known <= self.now);
        match exit.outcome {
            Outcome::Success if is_outdated(self.runs.last_success.map(|(_, ended)| ended)) => {}
            Outcome::Success => {
                let began = time.checked_sub(Duration::from_millis(exit.duration_ms)).unwrap_or(time);
                self.runs.last_success = Some((began, time));
            }
            Outcome::Stopped if end.trigger == Trigger::Always => {}
            _ if is_outdated(self.runs.last_failure) => {}
            _ => self.runs.last_failure = Some(time),
        }
    }

    pub(super) fn judge_later(&mut self, event: &Event) {
        let event = Event { time: self.to_store_time(event.time), ..event.clone() };
        push_recent(&mut self.runs.unjudged, event, MAX_UNJUDGED);
    }

    /// Takes the events that the rules for alerts may see now, oldest first. A skip is settled some seconds after it was
    /// logged, and the events after it wait for that, so that the rules see the order that one host would log.
    pub fn take_unjudged(&mut self) -> Vec<Event> {
        let (mut ready, held): (Vec<_>, _) = self.runs.unjudged.iter().cloned().partition(self.is_ready_to_judge());
        self.runs.unjudged = held;
        ready.sort_by_key(|event| event.time);
        ready
    }

    pub fn has_events_to_judge(&self) -> bool {
        self.runs.unjudged.iter().any(self.is_ready_to_judge())
    }

    fn is_ready_to_judge(&self) -> impl Fn(&Event) -> bool + use<> {
        let skips = self.runs.unsettled.iter().filter(|entry| matches!(entry.state, RunState::Skipped { .. }));
        let skips = skips.filter_map(|entry| Some(self.to_store_time(entry.skip.as_ref()?.time)));
        let held_from = skips.chain(self.runs.gaps.iter().map(|gap| gap.found_at)).min();
        let is_overfull = self.runs.unjudged.len() > MAX_UNJUDGED / 2;
        move |event| is_overfull || held_from.is_none_or(|from| event.time < from)
    }
}

fn push_recent<T>(list: &mut Vec<T>, item: T, limit: usize) {
    list.push(item);
    list.drain(..list.len().saturating_sub(limit));
}
