//! When slots fall due, and what happens to those that are noticed late.
//!
//! Each job has one mark, `through`: every slot up to it has fallen due, and none after it. Slots are handed out only
//! by moving that mark forward, so none repeats and none is passed over.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use super::context::Context;
use super::ledger::{Ledger, Rewound, SlotAccount, THREE_HOURS};
use crate::model::{Job, Name, Table, Trigger};
use crate::schedule::{SlotCache, Slots, Timetable};
use crate::units::NANOSECOND;

/// A slot noticed less late than this still runs, and a step back no longer than this repeats nothing.
const MINUTE: SignedDuration = SignedDuration::from_mins(1);

/// Something that the agenda has found, for the engine to act on in order.
pub enum Due {
    /// For `recurs`, see [`crate::model::RunSpec::recurs`].
    Slot { job: Name, trigger: Trigger, slot: Timestamp, recurs: bool },
    /// For `uncertain`, see [`crate::model::EventKind::Missed`].
    Missed { job: Name, slots: Slots, uncertain: bool },
    /// The ledger has changed in a way that the log would not show, and must be saved.
    Checkpoint,
}

/// Why slots are noticed late.
#[derive(Clone, Copy, PartialEq)]
enum Lateness {
    /// A step of the clock, a suspend, or a daemon that was held up.
    Clock,
    Downtime {
        may_catch_up: bool,
    },
}

pub struct Agenda {
    pub ledger: Ledger,
    /// When each job is next due, and its position in the table.
    planned: BTreeSet<(Timestamp, u32)>,
    /// Jobs whose next slot has yet to be worked out. That waits until the runs that are due have been launched.
    unplanned: Vec<u32>,
}

impl Agenda {
    pub fn new(ledger: Ledger) -> Self {
        Self { ledger, planned: BTreeSet::new(), unplanned: Vec::new() }
    }

    /// Accounts for the time since the ledger was saved, and starts scheduling.
    pub fn recover(&mut self, context: &Context, boot: u32) -> Vec<Due> {
        let (table, now) = (&context.table, context.now.wall);
        let mut found = Vec::new();
        let is_new_boot = self.ledger.enter_boot(boot, context.now);
        for (name, (since, through)) in std::mem::take(&mut self.ledger.logged_slots) {
            let Some(job) = table.job(&name) else { continue };
            let slots = SlotAccount { since, through, schedule: job.schedule_hash(), rewound: None };
            self.ledger.accounts.entry(name).or_default().slots = Some(slots);
        }
        let mut replayed = std::mem::take(&mut self.ledger.replayed);
        for job in &table.jobs {
            self.skip_logged_slots(job, replayed.remove(&job.name).unwrap_or_default(), &mut found);
        }
        self.ledger.recovered = true;
        for (job, slot) in std::mem::take(&mut self.ledger.unsettled) {
            let uncertain = slot <= self.ledger.uncertain_until;
            // It was about to start, and is no later than any slot that still runs.
            let is_fresh = |job: &&Arc<Job>| {
                let lateness = context.latest_due(job, now).duration_since(slot);
                !uncertain
                    && !is_new_boot
                    && !lateness.is_negative()
                    && lateness < MINUTE
                    && job.timetable().next(slot - NANOSECOND) == Some(slot)
            };
            found.push(match table.job(&job).filter(is_fresh) {
                Some(job) => self.hand_out(job, Trigger::Schedule, slot),
                None => Due::Missed { job, slots: Slots { count: 1, first: slot, last: slot }, uncertain },
            });
        }
        // It is not known when such a schedule took effect, so its slots may never have been due.
        let has_changed =
            |job: &&Arc<Job>| self.ledger.slots(&job.name).is_some_and(|it| it.schedule != job.schedule_hash());
        let rescheduled: BTreeSet<&Name> = table.jobs.iter().filter(has_changed).map(|job| &job.name).collect();
        self.update_accounts(context, table);
        self.follow_step_back(context);
        self.ledger.clock = now;
        for job in &table.jobs {
            let cause = Lateness::Downtime { may_catch_up: !rescheduled.contains(&job.name) };
            self.take_late_slots(context, job, cause, &mut found);
        }
        if is_new_boot {
            for job in table.jobs.iter().filter(|job| is_due_at_boot(job)) {
                found.push(self.hand_out(job, Trigger::Boot, now));
            }
        }
        self.replan(table);
        self.ledger.chains.follow(table);
        self.ledger.chains.refresh(|_| true);
        // The ledger is saved after the missed slots are logged, and before anything starts. A crash in between then
        // loses no slot, and runs no `@reboot` twice.
        let (mut ordered, slots): (Vec<_>, Vec<_>) =
            found.into_iter().partition(|due| matches!(due, Due::Missed { .. }));
        ordered.push(Due::Checkpoint);
        ordered.extend(slots);
        ordered
    }

    /// Hands out the slots that have fallen due since the last call.
    pub fn take_due(&mut self, context: &Context) -> Vec<Due> {
        let (table, now) = (&context.table, context.now.wall);
        let mut found = Vec::new();
        self.ledger.update_uncertainty(context.now);
        if now < self.ledger.clock {
            self.advance_marks(context);
            if self.follow_step_back(context) {
                self.replan(table);
                found.push(Due::Checkpoint);
            }
        }
        self.plan(context);
        self.ledger.clock = now;
        while let Some(&(at, position)) = self.planned.first().filter(|(at, _)| *at <= now) {
            self.planned.pop_first();
            let job = &table.jobs[position as usize];
            // Slots are whole seconds, so within a second no later one can have come.
            if now.duration_since(at).as_secs() < 1 {
                let slot = context.latest_due(job, at);
                self.ledger.slots_mut(&job.name).through = slot;
                found.push(self.hand_out(job, Trigger::Schedule, slot));
            } else {
                self.take_late_slots(context, job, Lateness::Clock, &mut found);
            }
            self.unplanned.push(position);
        }
        found
    }

    /// On a host that is new to a job, hands out the latest slot that the fleet has not dealt with, if a host that had
    /// been down would still run it.
    pub fn catch_up_with_fleet(&mut self, context: &Context, name: &Name, dealt_with: Timestamp) -> Vec<Due> {
        let (Some(job), Some(account)) = (context.table.job(name), self.ledger.slots(name)) else { return Vec::new() };
        let now = context.now.wall;
        let Some(slot) = job.timetable().last_until(now).filter(|slot| dealt_with < *slot && *slot <= account.since)
        else {
            return Vec::new();
        };
        let lateness = context.latest_due(job, now).duration_since(slot);
        let trigger = match job.timing.catch_up {
            _ if lateness < MINUTE => Trigger::Schedule,
            Some(max_age) if lateness.unsigned_abs() <= max_age => Trigger::CatchUp,
            _ => return Vec::new(),
        };
        vec![self.hand_out(job, trigger, slot)]
    }

    /// Follows the context's new table. The marks must have been advanced under the `previous` one.
    pub fn change_table(&mut self, context: &Context, previous: &Table) {
        self.update_accounts(context, previous);
        self.replan(&context.table);
        self.ledger.chains.follow(&context.table);
    }

    /// Brings every mark up to the last tick. A mark otherwise moves only when its job is due, which is enough until
    /// the job's schedule changes.
    pub fn advance_marks(&mut self, context: &Context) {
        for job in &context.table.jobs {
            let latest = context.latest_due(job, self.ledger.clock);
            let account = self.ledger.slots_mut(&job.name);
            account.through = account.through.max(latest);
        }
    }

    /// Plans no more slots. The plan holds positions in the table, which may still be replaced during a shutdown.
    pub fn clear(&mut self) {
        self.planned.clear();
        self.unplanned.clear();
    }

    pub fn next_due(&mut self, context: &Context) -> Option<Timestamp> {
        self.plan(context);
        self.planned.first().map(|(at, _)| *at)
    }

    pub fn due_after<'a>(
        &'a self,
        table: &'a Table,
        after: Timestamp,
    ) -> Option<(Timestamp, impl Iterator<Item = &'a Arc<Job>>)> {
        let mut later = self.planned.range((after, u32::MAX)..).peekable();
        let first = later.peek()?.0;
        let due_then = later.take_while(move |(at, _)| *at == first);
        Some((first, due_then.map(|(_, position)| &table.jobs[*position as usize])))
    }

    /// Moves a job's mark over the slots that were logged after the ledger was saved, given as first and last slots.
    /// A slot in between has no event because its daemon died first, and so is missed.
    fn skip_logged_slots(&mut self, job: &Job, mut logged: Vec<(Timestamp, Timestamp)>, found: &mut Vec<Due>) {
        if self.ledger.slots(&job.name).is_none() {
            return;
        }
        logged.sort_unstable();
        let (last_tick, uncertain_until) = (self.ledger.clock, self.ledger.uncertain_until);
        let account = self.ledger.slots_mut(&job.name);
        if account.schedule != job.schedule_hash() {
            // The schedule was edited while the daemon was down, so it says nothing about the time before.
            account.through = account.through.max(last_tick);
        }
        for (first, last) in logged {
            account.end_rewind_if_passed(first - NANOSECOND);
            found.extend(missed(job, timetable(job, account), account.through, first - NANOSECOND, uncertain_until));
            account.through = account.through.max(last);
        }
    }

    /// Gives each job in the table an account, and drops the others. A new job owes no earlier slots.
    fn update_accounts(&mut self, context: &Context, previous: &Table) {
        let (table, now) = (&context.table, context.now.wall);
        // A job that has been absent since the daemon started may be in a file that cannot be read.
        let may_return = |name: &Name| table.incomplete && previous.position(name).is_none();
        let (mut earlier, mut accounts) = (std::mem::take(&mut self.ledger.accounts), Vec::new());
        for job in &table.jobs {
            let (schedule, mut account) = (job.schedule_hash(), earlier.remove(&job.name).unwrap_or_default());
            let slots = &mut account.slots;
            // A job that returns owes the slots of its absence, unless its schedule has changed or cron may have run it.
            let was_in_table = |name: &Name| previous.position(name).is_some();
            if !was_in_table(&job.name) && !table.earlier_names.get(&job.name).is_some_and(was_in_table) {
                slots.take_if(|slots| previous.left_to_cron && job.is_of_host || slots.schedule != schedule);
            }
            slots.get_or_insert(SlotAccount { since: now, through: now, schedule, rewound: None }).schedule = schedule;
            accounts.push((job.name.clone(), account));
        }
        // A map that is built in one go takes half the memory of one that is filled in order.
        self.ledger.accounts =
            accounts.into_iter().chain(earlier.into_iter().filter(|(name, _)| may_return(name))).collect();
        self.ledger.follow_host_crontabs(table);
    }

    /// Moves back the marks that are over a minute ahead of the clock. Returns whether there were any.
    fn follow_step_back(&mut self, context: &Context) -> bool {
        let now = context.now.wall;
        let mut has_moved = false;
        for job in &context.table.jobs {
            let account = self.ledger.slots_mut(&job.name);
            if account.through.duration_since(now) <= MINUTE {
                continue;
            }
            let high = match &account.rewound {
                Some(earlier) if !earlier.far => earlier.high.max(account.through),
                _ => account.through,
            };
            account.rewound = Some(Box::new(Rewound { high, far: high.duration_since(now) > THREE_HOURS }));
            account.through = context.latest_due(job, now);
            account.since = account.since.min(now);
            has_moved = true;
        }
        if has_moved {
            self.ledger.chains.follow_step_back(now);
        }
        has_moved
    }

    /// Deals with all of a job's slots up to now: the latest may run, and the rest are missed.
    fn take_late_slots(&mut self, context: &Context, job: &Job, cause: Lateness, found: &mut Vec<Due>) {
        let (latest, uncertain_until) = (context.latest_due(job, context.now.wall), self.ledger.uncertain_until);
        let account = self.ledger.slots_mut(&job.name);
        account.end_rewind_if_passed(latest);
        let (timetable, after) = (timetable(job, account), account.through);
        if after >= latest {
            return;
        }
        let Some(slots) = timetable.between(after, latest) else { return };
        account.through = slots.last;

        let lateness = latest.duration_since(slots.last);
        let still_runs = if cause != Lateness::Clock {
            // A slot from before this boot may have started, and its event been lost in a power cut. So may one that is
            // uncertain, and its claim been lost with its runner.
            lateness < MINUTE && lateness.unsigned_abs() <= context.now.uptime && slots.last > uncertain_until
        } else {
            lateness < MINUTE || lateness < THREE_HOURS && timetable.is_fixed_time(slots.last)
        };
        // Only its claim would show that an uncertain slot has started, and that is under the line's earlier name.
        let may_have_run = slots.last <= uncertain_until && context.table.earlier_names.contains_key(&job.name);
        let catches_up = cause != Lateness::Downtime { may_catch_up: false }
            && !may_have_run
            && job.timing.catch_up.is_some_and(|max_age| lateness.unsigned_abs() <= max_age);
        if !still_runs && !catches_up {
            found.extend(missed(job, timetable, after, slots.last, uncertain_until));
            return;
        }
        found.extend(missed(job, timetable, after, slots.last - NANOSECOND, uncertain_until));
        found.push(self.hand_out(job, if still_runs { Trigger::Schedule } else { Trigger::CatchUp }, slots.last));
    }

    /// Notes that a slot is due and has no event yet.
    fn hand_out(&mut self, job: &Job, trigger: Trigger, slot: Timestamp) -> Due {
        let rewound = self.ledger.slots(&job.name).and_then(|account| account.rewound.as_ref());
        let recurs = rewound.is_some_and(|rewound| slot <= rewound.high);
        self.ledger.unsettled.insert((job.name.clone(), slot));
        Due::Slot { job: job.name.clone(), trigger, slot, recurs }
    }

    fn replan(&mut self, table: &Table) {
        self.planned.clear();
        self.unplanned = (0..table.jobs.len() as u32).collect();
    }

    /// Works out the next slot of each unplanned job.
    fn plan(&mut self, context: &Context) {
        let mut slot_cache = SlotCache::default();
        for position in std::mem::take(&mut self.unplanned) {
            let job = &context.table.jobs[position as usize];
            let account = self.ledger.slots(&job.name);
            let next = account.and_then(|account| slot_cache.next(timetable(job, account), account.through));
            if let Some(at) = next.and_then(|slot| slot.checked_add(job.jitter_on(&context.host)).ok()) {
                self.planned.insert((at, position));
            }
        }
    }
}

/// A job's slots after `after` and up to `until` as missed: first those that may have started, and then the others.
fn missed(
    job: &Job,
    timetable: Timetable,
    after: Timestamp,
    until: Timestamp,
    uncertain_until: Timestamp,
) -> impl Iterator<Item = Due> {
    let split = uncertain_until.min(until).max(after);
    let parts = [(after, split, true), (split, until, false)].into_iter().filter(|(after, until, _)| after < until);
    parts.filter_map(move |(after, until, uncertain)| {
        Some(Due::Missed { job: job.name.clone(), slots: timetable.between(after, until)?, uncertain })
    })
}

/// A job's slots, without the fixed-time ones that were handed out before a small step back of the clock.
fn timetable<'a>(job: &'a Job, account: &SlotAccount) -> Timetable<'a> {
    match &account.rewound {
        Some(rewound) if !rewound.far => job.timetable().fixed_after(rewound.high),
        _ => job.timetable(),
    }
}

fn is_due_at_boot(job: &Job) -> bool {
    let cron_has_run_it = job.handover.as_ref().is_some_and(|handover| handover.ran_at_boot);
    job.timing.enabled && !cron_has_run_it && job.schedules.iter().any(|schedule| schedule.is_reboot())
}
