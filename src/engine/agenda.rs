//! When slots fall due, and what becomes of those that are noticed late.
//!
//! Each job has one mark, `through`: every slot up to it has fallen due, and none after it. Slots are handed out only
//! by moving that mark forward, so none repeats and none is passed over.

use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::ledger::{Rewound, SlotAccount};
use super::{Action, Engine, Stage};
use crate::model::{Job, Name, Reason, RunSpec, Table, Trigger, What};
use crate::schedule::{Slots, Timetable};
use crate::sys::stable_hash;

/// A slot noticed less late than this still runs, and a step back no longer than this repeats nothing.
const MINUTE: SignedDuration = SignedDuration::from_mins(1);
/// A larger step is a correction of the clock, to which fixed-time jobs owe nothing.
const THREE_HOURS: SignedDuration = SignedDuration::from_hours(3);

fn timetable<'a>(job: &'a Job, account: &SlotAccount) -> Timetable<'a> {
    match &account.rewound {
        Some(rewound) if !rewound.far => job.timetable().fixed_after(rewound.high),
        _ => job.timetable(),
    }
}

fn schedule_hash(job: &Job) -> u32 {
    let schedules = job.schedules.iter().filter(|_| job.enabled).map(|schedule| schedule.as_str());
    stable_hash(schedules.chain([job.timezone.name()])) as u32
}

impl Engine {
    pub(super) fn slots(&self, job: &Name) -> Option<&SlotAccount> {
        self.ledger.accounts.get(job)?.slots.as_ref()
    }

    fn slots_mut(&mut self, job: &Name) -> &mut SlotAccount {
        let account = self.ledger.accounts.get_mut(job).and_then(|account| account.slots.as_mut());
        account.expect("every job in the table has an account")
    }

    /// The latest slot of a job that can be due at an instant, given its jitter.
    fn horizon(&self, job: &Job, at: Timestamp) -> Timestamp {
        at - job.delay_on(&self.host)
    }

    /// Accounts for the time since the ledger was saved, and starts scheduling.
    pub(super) fn recover(&mut self, boot: u32) {
        let table = self.table.clone();
        let mut replayed = std::mem::take(&mut self.ledger.replayed);
        for job in &table.jobs {
            let seen = replayed.remove(&job.name).unwrap_or_default();
            self.replay(job, seen);
        }
        (self.ledger.recovered, self.stage) = (true, Stage::Running);
        for (job, slot) in std::mem::take(&mut self.ledger.unsettled) {
            self.missed(&job, Slots { count: 1, first: slot, last: slot });
        }
        self.open_accounts(&table);
        self.rewind();
        self.ledger.clock = self.now.wall;
        let logs = std::mem::take(&mut self.actions);
        for job in &table.jobs {
            self.fall_due(job, true);
        }
        if self.ledger.boot.replace(boot) != Some(boot) {
            for job in table
                .jobs
                .iter()
                .filter(|job| job.enabled && !job.booted && job.schedules.iter().any(|schedule| schedule.is_reboot()))
            {
                self.dispatch(job, Trigger::Boot, self.now.wall);
            }
        }
        // The ledger is saved after what it has given up for missed is logged, and before anything starts: a crash in
        // between then loses no slot, and runs no `@reboot` twice.
        let (missed, rest): (Vec<_>, Vec<_>) = std::mem::take(&mut self.actions)
            .into_iter()
            .partition(|action| matches!(action, Action::Log(event) if matches!(event.what, What::Missed { .. })));
        self.actions = [logs, missed, vec![Action::Checkpoint], rest].concat();
        self.replan();
    }

    /// Moves a job's mark over the slots that the log has seen since the ledger was saved. Those in between were
    /// with a daemon that died before they got an event.
    fn replay(&mut self, job: &Job, mut seen: Vec<(Timestamp, Timestamp)>) {
        seen.sort_unstable();
        let Some(mut account) = self.slots(&job.name).cloned() else { return };
        if account.schedule != schedule_hash(job) {
            // The schedule was edited while the daemon was down, so it says nothing about the time before.
            account.through = account.through.max(self.ledger.clock);
        }
        for (first, last) in seen {
            if let Some(gap) = timetable(job, &account).between(account.through, first - SignedDuration::from_nanos(1))
            {
                self.missed(&job.name, gap);
            }
            account.through = account.through.max(last);
        }
        *self.slots_mut(&job.name) = account;
    }

    /// Gives each job in the table an account, and drops the others. A new job owes no earlier slots.
    ///
    /// A job that has been absent since the daemon started keeps its account while some file cannot be read, since it
    /// may be in that file. One of the host's crontabs does not come back with it: cron may have run it meanwhile.
    fn open_accounts(&mut self, earlier: &Table) {
        let (table, now) = (&self.table, self.now.wall);
        self.ledger
            .accounts
            .retain(|name, _| table.position(name).is_some() || table.incomplete && earlier.position(name).is_none());
        for job in &table.jobs {
            let slots = &mut self.ledger.accounts.entry(job.name.clone()).or_default().slots;
            slots.take_if(|slots| {
                (job.fresh_env || slots.schedule != schedule_hash(job)) && earlier.position(&job.name).is_none()
            });
            slots.get_or_insert(SlotAccount { since: now, through: now, schedule: 0, rewound: None }).schedule =
                schedule_hash(job);
        }
    }

    /// Brings every mark up to the last look for slots. Marks otherwise move only when their job fires, which is
    /// enough until a schedule changes.
    pub fn seal(&mut self) {
        for job in self.table.clone().jobs.iter().filter(|_| self.stage == Stage::Running).collect::<Vec<_>>() {
            let horizon = self.horizon(job, self.ledger.clock);
            let account = self.slots_mut(&job.name);
            account.through = account.through.max(horizon);
        }
    }

    pub(super) fn change_table(&mut self, table: Arc<Table>) {
        self.fire();
        self.seal();
        let earlier = std::mem::replace(&mut self.table, table);
        if self.stage == Stage::Running {
            self.open_accounts(&earlier);
            self.replan();
            self.actions.push(Action::Checkpoint);
        }
        self.follow_table();
    }

    /// Lets jobs follow a clock that has been set back, and says whether any had to.
    fn rewind(&mut self) -> bool {
        let mut any = false;
        for job in &self.table.clone().jobs {
            let (now, horizon) = (self.now.wall, self.horizon(job, self.now.wall));
            let account = self.slots_mut(&job.name);
            if account.through.duration_since(now) > MINUTE {
                let high = account
                    .rewound
                    .as_ref()
                    .filter(|earlier| !earlier.far)
                    .map_or(account.through, |earlier| earlier.high.max(account.through));
                account.rewound = Some(Box::new(Rewound { high, far: high.duration_since(now) > THREE_HOURS }));
                (account.through, account.since, any) = (horizon, account.since.min(now), true);
            }
        }
        any
    }

    pub(super) fn fire(&mut self) {
        if self.stage != Stage::Running {
            return;
        }
        if self.now.wall < self.ledger.clock {
            self.seal();
            if self.rewind() {
                self.replan();
                self.actions.push(Action::Checkpoint);
            }
        }
        self.plan();
        self.ledger.clock = self.now.wall;
        let table = self.table.clone();
        while let Some(due) = self.agenda.first_entry().filter(|due| *due.key() <= self.now.wall) {
            let (at, jobs) = due.remove_entry();
            // Slots are whole seconds, so within a second no other can have come.
            let on_time = self.now.wall.duration_since(at).as_secs() < 1;
            for job in jobs.iter().map(|index| &table.jobs[*index as usize]) {
                if on_time {
                    let slot = self.horizon(job, at);
                    self.slots_mut(&job.name).through = slot;
                    self.dispatch(job, Trigger::Schedule, slot);
                } else {
                    self.fall_due(job, false);
                }
            }
            self.unplanned.extend(jobs);
        }
    }

    /// Deals with all of a job's slots up to now: the latest may run, and the rest are missed.
    fn fall_due(&mut self, job: &Arc<Job>, after_downtime: bool) {
        let horizon = self.horizon(job, self.now.wall);
        let account = self.slots_mut(&job.name);
        // A clock that was wrong for a while and has been put right owes nothing for the time that it had passed before.
        if let Some(rewound) = account.rewound.take_if(|rewound| rewound.high <= horizon) {
            account.through = account.through.max(rewound.high);
        }
        let (timetable, after) = (timetable(job, account), account.through);
        let Some(slots) =
            Some(after).filter(|after| *after < horizon).and_then(|after| timetable.between(after, horizon))
        else {
            return;
        };
        account.through = slots.last;
        let late = horizon.duration_since(slots.last);
        let still_runs = match after_downtime {
            true => late < MINUTE && late.unsigned_abs() <= self.now.uptime,
            false => late < MINUTE || late < THREE_HOURS && timetable.is_fixed_time(slots.last),
        };
        let catches_up = job.catch_up.is_some_and(|age| late.unsigned_abs() <= age);
        let trigger = if still_runs { Some(Trigger::Schedule) } else { catches_up.then_some(Trigger::CatchUp) };
        let missed = if trigger.is_some() {
            timetable.between(after, slots.last - SignedDuration::from_nanos(1))
        } else {
            Some(slots)
        };
        if let Some(missed) = missed {
            self.missed(&job.name, missed);
        }
        if let Some(trigger) = trigger {
            self.dispatch(job, trigger, slots.last);
        }
    }

    /// A host with no past of its own catches up on the latest slot that the fleet has not run.
    pub(super) fn catch_up_with_fleet(&mut self, name: &Name, last_run: Timestamp) {
        let (Some(job), Some(account), Stage::Running) = (self.table.job(name).cloned(), self.slots(name), self.stage)
        else {
            return;
        };
        let Some(age) = job.catch_up else { return };
        let owed = job.timetable().between(last_run.max(self.now.wall - age), self.horizon(&job, self.now.wall));
        if let Some(owed) = owed.filter(|owed| owed.last <= account.since) {
            self.dispatch(&job, Trigger::CatchUp, owed.last);
        }
    }

    fn dispatch(&mut self, job: &Arc<Job>, trigger: Trigger, slot: Timestamp) {
        let recurs = self
            .slots(&job.name)
            .and_then(|account| account.rewound.as_ref())
            .is_some_and(|rewound| slot <= rewound.high);
        let spec = RunSpec {
            slot: Some(slot),
            recurs,
            ..RunSpec::on_request(self.new_run(), job.name.clone(), trigger, self.now.uptime, None)
        };
        self.ledger.unsettled.insert((job.name.clone(), slot));
        if self.is_paused(&job.name) { self.log(&spec, What::skip(Reason::Paused, None)) } else { self.admit(spec) }
    }

    fn missed(&mut self, job: &Name, Slots { count, first, last }: Slots) {
        let spec = RunSpec {
            slot: Some(last),
            ..RunSpec::on_request(self.new_run(), job.clone(), Trigger::Schedule, Duration::ZERO, None)
        };
        self.log(&spec, What::Missed { count, first, last });
    }

    fn replan(&mut self) {
        self.agenda.clear();
        self.unplanned = (0..self.table.jobs.len() as u32).collect();
    }

    /// Puts the jobs that have no place in the agenda at their next slot.
    pub(super) fn plan(&mut self) {
        let mut searches = crate::schedule::Searches::default();
        for index in std::mem::take(&mut self.unplanned) {
            let job = &self.table.jobs[index as usize];
            let next =
                self.slots(&job.name).and_then(|account| searches.next(timetable(job, account), account.through));
            if let Some(at) = next.and_then(|slot| slot.checked_add(job.delay_on(&self.host)).ok()) {
                self.agenda.entry(at).or_default().push(index);
            }
        }
    }

    /// The jobs that are due next after an instant, with the instant they are due at.
    pub fn due_after(&self, after: Timestamp) -> Option<(Timestamp, impl ExactSizeIterator<Item = &Arc<Job>>)> {
        let (at, jobs) = self.agenda.range((std::ops::Bound::Excluded(after), std::ops::Bound::Unbounded)).next()?;
        Some((*at, jobs.iter().map(|index| &self.table.jobs[*index as usize])))
    }
}
