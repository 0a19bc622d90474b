//! What becomes of a slot in the fleet when one host reports its own run: that it waits, is skipped or has ended.
//!
//! Only an exit speaks for the fleet at once. Another host may still run a slot that this one has skipped.

use std::time::Duration;

use jiff::Timestamp;

use super::request::{Grant, Request, settle_delay};
use crate::model::{Event, EventKind, Exit, Outcome, Reason, Skip, Trigger};
use crate::store::records::{RecentEnd, Records, RunState, SettledRun};

impl Records {
    /// Frees the lock of a run that has no process left, and records how it went. `output` is what is to be kept of that.
    pub fn release(&mut self, grant: &Grant, output: Option<&[u8]>) {
        let Grant { request, events, .. } = grant;
        if self.is_outdated(grant) {
            return;
        }
        match events.last() {
            Some(last) if matches!(last.kind, EventKind::Exit(_)) => self.finish(request, events),
            Some(last) => self.report(request, last),
            None => {}
        }
        self.free_lock(request);
        let is_own = |settled: &&mut SettledRun| settled.events.iter().any(|event| event.run == request.run);
        if let Some(settled) = self.settled.iter_mut().find(is_own) {
            settled.output = output.map(<[u8]>::to_vec);
        }
    }

    /// [`Self::give_back`] for a runner, whose write may arrive after its daemon has had the run granted again.
    pub fn give_back_grant(&mut self, grant: &Grant) {
        if !self.is_outdated(grant) {
            self.give_back(&grant.request);
        }
    }

    /// Takes back the lease and the claim of a run that has not started. Its slot is owed, on any host.
    pub fn give_back(&mut self, request: &Request) {
        let Some(position) = self.withdraw(request) else { return };
        if self.runs.unsettled[position].running().is_some_and(|running| running.must_stop) {
            return self.settle_stopped(position, &request.job, request.holder.host.as_deref().unwrap_or_default());
        }
        let soon = self.now + settle_delay(request.lease);
        let until = request.owed_until.map_or(soon, |until| self.to_store_time(until));
        self.runs.unsettled[position].state = owed(self.now, until, request.lease);
    }

    /// Records one event of a run. A lost attempt keeps its lock, since processes may be left of it.
    pub fn report(&mut self, request: &Request, event: &Event) {
        match &event.kind {
            EventKind::Start { .. } | EventKind::Queue { until: None, .. } => {}
            EventKind::Queue { until: Some(until), .. } => self.offer(request, event, *until),
            EventKind::Skip(skip) if skip.reason == Reason::Claimed => self.drop_claimed(request),
            EventKind::Skip(skip) => self.skip(request, event, skip),
            EventKind::Missed { .. } if self.runs.held_by(request.run).is_some() => {
                // It may have started, so its claim stays.
                let position = self.entry_for(request);
                self.runs.unsettled[position].skip = Some(Box::new(event.clone()));
                self.settle(position);
                self.free_lock(request);
            }
            EventKind::Missed { .. } => self.skip(request, event, &Skip::because(Reason::QueueTimeout)),
            EventKind::Exit(exit) => {
                self.finish(request, std::slice::from_ref(event));
                if exit.outcome != Outcome::Lost {
                    self.free_lock(request);
                }
            }
        }
    }

    /// Undoes a grant. Returns the position of the run's entry, if it had one and its slot is still due.
    fn withdraw(&mut self, request: &Request) -> Option<usize> {
        let held = self.runs.held_by(request.run);
        // Its host has lost the log of that start. The lease runs out, and the attempt counts as lost.
        if held.is_some_and(|position| self.runs.unsettled[position].has_started()) {
            return None;
        }
        self.free_lock(request);
        let position = held?;
        if let Some(slot) = request.slot.filter(|_| self.runs.unsettled[position].attempt == 1) {
            self.job.claims.withdraw(slot.as_second(), request.run);
            self.former.job.claims.withdraw(slot.as_second(), request.run);
        }
        if request.due_slot().is_none() {
            self.runs.unsettled.remove(position);
            return None;
        }
        Some(position)
    }

    /// For a run that its own host has found to have started already.
    fn drop_claimed(&mut self, request: &Request) {
        self.free_lock(request);
        if let Some(position) = self.runs.held_by(request.run) {
            self.runs.unsettled.remove(position);
        }
    }

    /// Makes a slot that waits on one host owed on all, so that it outlasts that host.
    fn offer(&mut self, request: &Request, event: &Event, until: Timestamp) {
        let Some(slot) = request.due_slot().filter(|_| self.slot_refusal(request).is_none()) else { return };
        let entry = self.runs.of_slot(slot).map(|position| &self.runs.unsettled[position]);
        let is_over = self.to_store_time(until) <= self.now;
        if entry.map_or(request.is_repeat() || is_over, |entry| entry.running().is_some() || entry.attempt > 1) {
            return;
        }
        let (position, until) = (self.entry_for(request), self.to_store_time(until));
        let entry = &mut self.runs.unsettled[position];
        // Each host reports about the same time, and the first will do.
        let is_known = matches!(entry.state, RunState::Owed { settle_at, .. } if settle_at >= until);
        if !is_known {
            entry.state = owed(self.now, until, request.lease);
        }
        if entry.events.is_empty() {
            entry.add_event(event);
        }
    }

    fn skip(&mut self, request: &Request, event: &Event, skip: &Skip) {
        let held = self.withdraw(request);
        let Some(slot) = request.due_slot() else {
            let end = RecentEnd { run: request.run, attempt: 0, is_lost: false };
            if request.trigger == Trigger::Boot && self.note_end(end) {
                let position = self.entry_for(request);
                self.runs.unsettled[position].skip = Some(Box::new(event.clone()));
                self.settle(position);
            }
            return;
        };
        let delay = settle_delay(request.lease);
        let soon = self.now.max(slot + request.jitter) + delay;
        let position = match (held, self.runs.of_slot(slot)) {
            (Some(position), _) => position,
            (None, Some(position)) if self.runs.unsettled[position].running().is_none() => position,
            (None, None) if self.is_unaccounted(request, slot) => self.entry_for(request),
            (None, _) => return,
        };
        let owed_until = request.owed_until.map_or(soon, |until| self.to_store_time(until));
        let entry = &mut self.runs.unsettled[position];
        let is_first_skip = entry.skip.is_none();
        if skip.is_intended() {
            entry.skip = Some(Box::new(event.clone()));
            return self.settle(position);
        }
        match &mut entry.state {
            // A retry is owed until its own time is up, whatever one host makes of it.
            RunState::Running(_) if entry.attempt > 1 => entry.state = owed(self.now, owed_until, request.lease),
            // What stood in its way is on this host alone, so the others get a turn.
            RunState::Running(_) if is_first_skip => entry.state = owed(self.now, soon, request.lease),
            RunState::Owed { .. } if entry.attempt > 1 => return,
            // Another host waits with it, behind whatever has made this one skip it.
            RunState::Owed { .. } if matches!(skip.reason, Reason::Busy | Reason::QueueFull) => return,
            RunState::Owed { settle_at, .. } => *settle_at = soon.min(*settle_at),
            RunState::Skipped { .. } if !is_first_skip => {}
            RunState::Running(_) | RunState::Skipped { .. } => entry.state = RunState::Skipped { settle_at: soon },
        }
        entry.skip.get_or_insert_with(|| Box::new(event.clone()));
    }

    /// Whether no host has spoken for a slot that has no entry.
    fn is_unaccounted(&self, request: &Request, slot: Timestamp) -> bool {
        let is_in_gap =
            self.runs.gaps.iter().any(|it| it.after < slot && slot <= it.last && !it.except.contains(&slot));
        let is_passed = request.trigger != Trigger::After && Some(slot) <= self.runs.through && !is_in_gap;
        !is_passed && !self.is_claimed(slot) && !self.runs.recent_slots.iter().any(|recent| recent.slot == slot)
    }

    pub(super) fn is_claimed(&self, slot: Timestamp) -> bool {
        [&self.job.claims, &self.former.job.claims].iter().any(|claims| claims.on(slot.as_second()).is_some())
    }

    /// Records the events of a run, of which the last is an exit after which its runner does nothing more.
    fn finish(&mut self, request: &Request, events: &[Event]) {
        let Some(last @ Event { kind: EventKind::Exit(exit), .. }) = events.last() else { return };
        let is_same_attempt = |end: &RecentEnd| end.run == last.run && end.attempt >= exit.attempt;
        let was_declared_lost = self.runs.recent_ends.iter().any(|end| is_same_attempt(end) && end.is_lost);
        let end = RecentEnd { run: last.run, attempt: exit.attempt, is_lost: exit.outcome == Outcome::Lost };
        if !request.is_of_job() || !self.note_end(end) {
            return;
        }
        let has_no_entry = request.due_slot().is_some_and(|slot| self.runs.of_slot(slot).is_none());
        let is_settled = has_no_entry && self.claim_of_another(request).is_some();
        // The store may have lost the claim, or have been away when the run began.
        if request.slot.is_some_and(|slot| !self.is_claimed(slot)) {
            self.claim_slot(request);
        }
        let has_succeeded = exit.outcome == Outcome::Success;
        let others = request.due_slot().and_then(|slot| self.runs.of_slot(slot)).filter(|position| {
            let entry = &self.runs.unsettled[*position];
            entry.running().map_or(entry.attempt > exit.attempt && !has_succeeded, |_| entry.run != request.run)
        });
        // The slot has moved on while this host could not reach the store.
        if others.is_some() || (was_declared_lost || is_settled) && !has_succeeded {
            if has_succeeded {
                self.note_outcome(last);
            }
            return self.archive_events(events.to_vec());
        }
        let position = self.entry_for(request);
        self.add_events(position, events);
        self.conclude(position, last, exit, request.queue_timeout);
    }

    /// Settles an entry by its latest exit, or leaves it owed for `timeout` if that exit has a retry.
    pub(super) fn conclude(&mut self, position: usize, last: &Event, exit: &Exit, timeout: Duration) {
        let time = self.to_store_time(last.time);
        self.job.last_exit = serde_json::to_value(Event { time, ..last.clone() }).ok();
        let entry = &mut self.runs.unsettled[position];
        let (slot, is_due) = (entry.slot, entry.slot.is_some() && entry.trigger.has_slots() && !exit.without_store);
        entry.skip = None;
        let (run, must_stop) = (entry.run, entry.running().is_some_and(|running| running.must_stop));
        if !exit.without_store {
            // From now on only the entry says whether another attempt is owed.
            self.job.claims.disown(run);
        }
        match exit.retry_in_ms.filter(|_| is_due) {
            Some(_) if must_stop => self.settle_stopped(position, &last.job, &last.host),
            Some(delay) => {
                let lease = entry.running().map_or(Duration::MAX, |running| running.lease);
                let not_before = time + Duration::from_millis(delay);
                entry.state = owed(not_before, not_before + timeout, lease);
                entry.attempt = exit.attempt + 1;
            }
            // Its own host goes on with it, and reports its end.
            None if exit.retry_in_ms.is_some() => {
                let entry = self.runs.unsettled.remove(position);
                self.archive_events(entry.events);
            }
            None => self.settle(position),
        }
        // A success by hand leaves nothing owed.
        if let Some(position) = slot.filter(|_| exit.outcome == Outcome::Success).and_then(|it| self.runs.of_slot(it))
            && self.runs.unsettled[position].running().is_none()
        {
            self.drop_overtaken(position);
        }
    }

    /// Removes the entry of a slot that some other run has dealt with, and keeps any earlier attempts in history.
    pub(super) fn drop_overtaken(&mut self, position: usize) {
        let entry = self.runs.unsettled.remove(position);
        if entry.last_exit().is_some() {
            self.archive_events(entry.events);
        }
    }
}

fn owed(not_before: Timestamp, until: Timestamp, lease: Duration) -> RunState {
    RunState::Owed { not_before, until, settle_at: until + settle_delay(lease) }
}
