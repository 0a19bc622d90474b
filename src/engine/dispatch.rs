//! Turns what is due, by the agenda, a chain or the log, into runs for the registry.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use jiff::Timestamp;

use super::agenda::Due;
use super::chains::Pending;
use super::context::Context;
use super::interface::{Action, OwedSlot};
use super::ledger::Ledger;
use super::owed::Owed;
use super::registry::Registry;
use crate::model::{Event, EventKind, Job, Name, Overlap, Reason, RunId, RunSpec, Skip, Table, Trigger, Wait};
use crate::schedule::{SlotCache, Slots};

/// A slot gives the holder of its lock this long to finish, or this share of the job's interval if that is less.
const NEAR_MISS: Duration = Duration::from_secs(2);
const NEAR_MISS_SHARE: u32 = 20;

pub struct Dispatch<'a> {
    pub context: &'a mut Context,
    pub ledger: &'a Ledger,
    pub registry: &'a mut Registry,
    pub random: &'a mut fastrand::Rng,
}

impl Dispatch<'_> {
    /// Acts on what the agenda has found. `is_recovering` is set for what a daemon finds as it starts.
    pub fn due(&mut self, found: Vec<Due>, is_recovering: bool) {
        let job_and_slot = |spec: &RunSpec| Some((self.ledger.present_name(&spec.job).clone(), spec.slot?));
        // A run of the last daemon can be running while its `start` still waits for the disk.
        let running: BTreeSet<(Name, Timestamp)> = match is_recovering {
            true => self.registry.launched().filter_map(|(spec, _)| job_and_slot(spec)).collect(),
            false => BTreeSet::new(),
        };
        let (table, mut slot_cache) = (self.context.table.clone(), SlotCache::default());
        for due in found {
            match due {
                Due::Slot { job, slot, .. } if running.contains(&(job.clone(), slot)) => {}
                Due::Slot { job, trigger, slot, recurs } => {
                    let mut spec = RunSpec { recurs, ..self.spec_for(job, trigger, slot) };
                    if let Some(job) = table.job(&spec.job) {
                        let after = slot.max(self.context.latest_due(job, self.context.now.wall));
                        self.set_patience(&mut spec, job, slot_cache.next(job.timetable(), after));
                    }
                    self.registry.admit(self.context, self.ledger, spec);
                }
                Due::Missed { job, slots, uncertain } if table.job(&job).is_some_and(|job| job.has_store()) => {
                    self.context.actions.push(Action::PassedOver { job, slots, uncertain });
                }
                Due::Missed { job, slots: Slots { count, first, last }, uncertain } => {
                    let uncertain =
                        uncertain || running.range((job.clone(), first)..=(job.clone(), last)).next().is_some();
                    let spec = self.spec_for(job, Trigger::Schedule, last);
                    self.context.log(&spec, EventKind::Missed { count, first, last, uncertain });
                }
                Due::Checkpoint => self.context.actions.push(Action::Checkpoint),
            }
        }
    }

    /// Acts on the slots of jobs with `after` whose upstream jobs have been settled.
    pub fn chained(&mut self, found: Vec<(Name, Timestamp, Pending)>, is_recovering: bool) {
        let table = self.context.table.clone();
        for (name, slot, Pending { due, upstream }) in found {
            let mut spec = RunSpec { is_resumed: is_recovering, ..self.spec_for(name, Trigger::After, slot) };
            let job = table.job(&spec.job);
            let age = Duration::try_from(self.context.now.wall.duration_since(due)).unwrap_or_default();
            if job.is_none() && table.incomplete {
                // It stays pending until its file can be read.
            } else if upstream.is_some() {
                self.context.log(&spec, EventKind::Skip(Skip { upstream, ..Skip::because(Reason::Upstream) }));
            } else if is_recovering && job.is_some_and(|job| age >= job.locking.queue_timeout) {
                let uncertain = due <= self.ledger.uncertain_until;
                self.context.log(&spec, EventKind::Missed { count: 1, first: slot, last: slot, uncertain });
            } else {
                if let Some(job) = job {
                    self.set_patience(&mut spec, job, None);
                }
                self.registry.admit(self.context, self.ledger, spec);
            }
        }
    }

    /// Takes up the runs that were waiting when the last daemon ended. Those between attempts come by
    /// [`super::Input::Retry`], once their runner is known to have gone.
    pub fn resume_queued(&mut self) {
        self.resume_chosen(|_| true);
    }

    /// The same for the runs of jobs that the `previous` table lacked.
    pub fn resume_returned(&mut self, previous: &Table) {
        self.resume_chosen(|event| previous.job(&event.job).is_none());
    }

    /// Takes up the run that an event leaves owed.
    pub fn resume(&mut self, event: &Event) {
        let successor = self.ledger.successor(&self.context.table, &event.job);
        let event = &Event { job: successor.unwrap_or(&event.job).clone(), ..event.clone() };
        let Some(Owed { spec, wait, not_before, .. }) = Owed::of(self.context, event) else { return };
        // Only its claim would show that it has started just before a crash, and that is under the earlier name.
        let may_have_run = successor.is_some() && event.time <= self.ledger.uncertain_until;
        let booted = self.context.now.wall - self.context.now.uptime;
        if self.ledger.overtaken.contains(&spec.run) {
            self.context.log(&spec, EventKind::skip(Reason::Claimed, None));
        } else if spec.trigger == Trigger::Boot && event.time < booted {
            // This boot has a run of its own.
            self.context.log(&spec, EventKind::skip(Reason::Cancelled, None));
        } else if let Some(slot) = spec.slot.filter(|_| may_have_run) {
            self.context.log(&spec, EventKind::Missed { count: 1, first: slot, last: slot, uncertain: true });
        } else {
            self.registry.resume(self.context, self.ledger, spec, wait, not_before);
        }
    }

    /// Takes up slots that are owed in the fleet. Each gets a run of its own here, and the store grants one host's.
    pub fn take_up(&mut self, slots: Vec<OwedSlot>) {
        let in_registry = self.registry.all().map(|spec| (&spec.job, spec.slot, spec.attempt));
        let in_log = self.ledger.owed().map(|event| (&event.job, event.slot, event.next_attempt()));
        let mut own_attempts = HashMap::new();
        for (job, slot, attempt) in in_registry.chain(in_log) {
            let highest = own_attempts.entry((job.clone(), slot)).or_default();
            *highest = attempt.max(*highest);
        }
        for OwedSlot { job, trigger, slot, attempt, not_before, until } in slots {
            let is_enabled = self.context.table.job(&job).is_some_and(|job| job.timing.enabled);
            let is_coming = self.ledger.accounted_for(&job).is_some_and(|(_, through)| through < slot);
            let is_own = own_attempts.get(&(job.clone(), Some(slot))).is_some_and(|own| *own >= attempt);
            if !is_enabled || is_own || is_coming && attempt == 1 && trigger != Trigger::After {
                continue;
            }
            let wait_until = Some(self.context.uptime_of(until, Duration::MAX));
            let spec = RunSpec { attempt, wait_until, ..self.spec_for(job, trigger, slot) };
            let (wait, not_before) = match attempt {
                1 => (Wait::Launch, Duration::ZERO),
                _ => (Wait::Retry { attempt, at: not_before }, self.context.uptime_of(not_before, Duration::MAX)),
            };
            self.registry.resume(self.context, self.ledger, spec, wait, not_before);
        }
    }

    fn resume_chosen(&mut self, is_chosen: impl Fn(&Event) -> bool) {
        let is_queued =
            |event: &&Event| matches!(event.kind, EventKind::Queue { .. }) && !self.registry.contains(event.run);
        let mut queued: Vec<&Event> = self.ledger.owed().filter(is_queued).filter(|event| is_chosen(event)).collect();
        // Runs that began to wait in the same instant are told apart by their position.
        queued.sort_by_key(|event| {
            (event.time, if let EventKind::Queue { position, .. } = event.kind { position } else { 0 })
        });
        for event in queued {
            self.resume(event);
        }
    }

    fn spec_for(&mut self, job: Name, trigger: Trigger, slot: Timestamp) -> RunSpec {
        let spec = RunSpec::on_request(RunId::random(self.random), job, trigger, self.context.now.uptime, None);
        RunSpec { slot: Some(slot), ..spec }
    }

    /// Sets how long a slot that has just fallen due waits for its lock and its store. `next` is the job's next slot.
    fn set_patience(&self, spec: &mut RunSpec, job: &Job, next: Option<Timestamp>) {
        let until_next = |from: Timestamp| next.map_or(Duration::MAX, |next| next.duration_since(from).unsigned_abs());
        match job.locking.overlap {
            Overlap::Queue => spec.wait_until = Some(spec.due + job.locking.queue_timeout),
            Overlap::Skip => {
                let interval = spec.slot.map_or(Duration::MAX, until_next);
                spec.grace_until = Some(spec.due + NEAR_MISS.min(interval / NEAR_MISS_SHARE));
            }
            Overlap::Replace | Overlap::Allow => {}
        }
        if job.store.lock_store.is_some() {
            let longest = job.locking.queue_timeout.max(job.timing.catch_up.unwrap_or_default());
            spec.store_until =
                Some(spec.due + longest.min(until_next(self.context.latest_due(job, self.context.now.wall))));
        }
    }
}
