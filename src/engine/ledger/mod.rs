//! What the daemon must remember across a restart: how far each job's slots are accounted for, which runs are
//! owed, and which have started without an exit.
//!
//! The ledger is saved only now and then. Applying the events logged since brings it up to date, so a tick costs no
//! write beyond its events, and no crash can make the ledger disagree with the log.

mod renames;

use std::collections::{BTreeMap, BTreeSet};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::chains::Chains;
use super::interface::Now;
use crate::model::{Blocked, Event, EventKind, Job, Name, Outcome, RunId, Table, Trigger};
use crate::sys::proc::ProcessId;

/// A larger step is taken for a correction of the clock, after which fixed-time jobs simply follow the new time.
pub(super) const THREE_HOURS: SignedDuration = SignedDuration::from_hours(3);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// The boot for which `@reboot` jobs have run.
    pub(super) boot: Option<u32>,
    /// The wall time of the last tick.
    pub(super) clock: Timestamp,
    pub(super) accounts: BTreeMap<Name, Account>,
    /// Slots that fell due and have no event yet.
    pub(super) unsettled: BTreeSet<(Name, Timestamp)>,
    open: BTreeMap<RunId, OpenRun>,
    /// The `queue` event of each run that waits for its first attempt, and is owed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    queued: BTreeMap<RunId, Event>,
    /// The runs that are owed although someone has started their slot by hand. The engine skips them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(super) overtaken: BTreeSet<RunId>,
    #[serde(default, skip_serializing_if = "Chains::is_empty")]
    pub(super) chains: Chains,
    /// The last daemon was shut down, and saved this after the log. Otherwise a reboot may have cost the log its end.
    #[serde(default)]
    pub(super) stopped_cleanly: bool,
    /// The log may have lost its end just before the boot in `boot`.
    #[serde(default)]
    boot_follows_crash: bool,
    /// A slot up to this instant may have started although the log has nothing on it.
    #[serde(default)]
    pub(super) uncertain_until: Timestamp,
    /// For a ledger that is being rebuilt, the earliest and latest slot of each job in the log. Recovery empties it.
    #[serde(skip)]
    pub(super) logged_slots: BTreeMap<Name, (Timestamp, Timestamp)>,
    /// The first and last slots of events that the saved ledger had not reached. Recovery empties it.
    #[serde(skip)]
    pub(super) replayed: BTreeMap<Name, Vec<(Timestamp, Timestamp)>>,
    /// The runs that were closed ahead of the log, before recovery. Their events must not count as new when they are read.
    #[serde(skip)]
    closed_early: BTreeSet<RunId>,
    /// What the jobs of edited crontab lines are called now. A run keeps the name under which it began.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    later_names: BTreeMap<Name, Name>,
    /// Since when the host's crontabs have been solocron's to run, and not cron's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    host_crontabs_since: Option<Timestamp>,
    /// The daemon has started, and has accounted for the time that it was down.
    #[serde(skip)]
    pub(super) recovered: bool,
}

/// What the ledger knows of one job.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Account {
    /// None for a job that no daemon has scheduled yet.
    pub slots: Option<SlotAccount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_exit: Option<Box<Event>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<Box<Blocked>>,
    /// When its latest attempt that succeeded began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_success: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct SlotAccount {
    /// When the job entered the table.
    pub since: Timestamp,
    /// Every slot up to this instant has fallen due.
    pub through: Timestamp,
    /// A hash of the schedules and their zone.
    pub schedule: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewound: Option<Box<Rewound>>,
}

/// The clock was set back by over a minute, from `high`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Rewound {
    pub high: Timestamp,
    /// The step was so large that fixed-time slots come again too.
    pub far: bool,
}

/// A run whose last event has not been logged.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OpenRun {
    /// The start of its latest attempt, or its exit if the command could not be started.
    pub start: Event,
    pub pid: i32,
    pub runner: ProcessId,
    /// The exit of that attempt, if it has ended and another is owed. Its command is then not running.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<Box<Event>>,
}

impl SlotAccount {
    /// For a clock that was set back, and has been corrected to `now`. The slots in between were handed out before the
    /// step back.
    pub fn end_rewind_if_passed(&mut self, now: Timestamp) {
        if let Some(rewound) = self.rewound.take_if(|rewound| rewound.high <= now) {
            self.through = self.through.max(rewound.high);
        }
    }
}

impl Account {
    fn note_success(&mut self, event: &Event) {
        if let EventKind::Exit(exit) = &event.kind
            && exit.outcome == Outcome::Success
        {
            self.last_success = event.time.checked_sub(SignedDuration::from_millis(exit.duration_ms as i64)).ok();
        }
    }
}

impl Ledger {
    /// Updates the ledger with a logged event. For a skip, returns the series of skips that it extends.
    pub fn apply(&mut self, event: &Event) -> Option<&Blocked> {
        let (as_logged, event) = (event, &*self.under_present_name(event));
        self.settle_slot(event);
        self.follow_run(as_logged);
        self.chains.apply(as_logged);
        if !event.is_about_job() {
            return None;
        }
        // Until recovery it is not known which jobs the table has, so each job in the log gets an account.
        let account = if self.recovered {
            self.accounts.get_mut(&event.job)?
        } else {
            self.accounts.entry(event.job.clone()).or_default()
        };
        if let EventKind::Exit(_) = event.kind {
            account.last_exit = Some(Box::new(event.clone()));
            account.note_success(event);
        }
        Blocked::follow(&mut account.blocked, event)
    }

    /// Updates the chains with what the fleet has settled. A job owes nothing for what was settled before it existed:
    /// in the fleet, as `since` says, or else on this host.
    pub(super) fn apply_from_fleet(&mut self, events: &[Event], since: &BTreeMap<Name, Timestamp>) {
        let Self { chains, accounts, .. } = self;
        let since = |job: &Name| since.get(job).copied().or_else(|| Some(accounts.get(job)?.slots.as_ref()?.since));
        for event in events {
            chains.apply_from_fleet(event, |job| since(job).is_some_and(|since| since <= event.time));
        }
    }

    /// Notes whether an event's run is now owed, running or over.
    fn follow_run(&mut self, event: &Event) {
        let run = event.run;
        match &event.kind {
            EventKind::Queue { until: Some(_), .. } if !self.open.contains_key(&run) => {
                self.queued.insert(run, event.clone());
            }
            EventKind::Queue { .. } => {}
            EventKind::Start { pid, runner, .. } => {
                self.queued.remove(&run);
                self.overtaken.remove(&run);
                self.open.insert(run, OpenRun { start: event.clone(), pid: *pid, runner: *runner, retry_after: None });
                if event.trigger == Trigger::Manual && event.slot.is_some() {
                    let is_same_job = |owed: &Event| self.present_name(&owed.job) == self.present_name(&event.job);
                    let is_overtaken =
                        |owed: &&Event| is_same_job(owed) && owed.slot == event.slot && owed.trigger.has_slots();
                    let overtaken: Vec<RunId> = self.owed().filter(is_overtaken).map(|owed| owed.run).collect();
                    self.overtaken.extend(overtaken);
                }
            }
            _ if event.kind.is_final() => {
                self.queued.remove(&run);
                self.overtaken.remove(&run);
                self.open.remove(&run);
            }
            _ if !self.open.contains_key(&run) && !event.trigger.has_slots() => drop(self.queued.remove(&run)),
            _ => {
                self.queued.remove(&run);
                let unknown = ProcessId { pid: 0, stamp: 0 };
                let unstarted = || OpenRun { start: event.clone(), pid: 0, runner: unknown, retry_after: None };
                self.open.entry(run).or_insert_with(unstarted).retry_after = Some(Box::new(event.clone()));
            }
        }
    }

    /// Notes that an event accounts for its slot. The `queue` of 0.1.0, which has no `until`, does not.
    fn settle_slot(&mut self, event: &Event) {
        let (first, last) = match (&event.kind, event.slot) {
            (EventKind::Missed { first, last, .. }, _) => (*first, *last),
            (_, Some(slot)) => (slot, slot),
            (_, None) => return,
        };
        match (event.trigger, &event.kind) {
            // A slot that was run by hand while no daemon was running has not been missed. One that is ahead of the
            // clock is from before that was set back.
            (Trigger::Manual, EventKind::Start { .. }) if !self.recovered && first <= event.time => {
                return self.replayed.entry(event.job.clone()).or_default().push((first, last));
            }
            (Trigger::Manual | Trigger::After, _) => return,
            _ => {}
        }
        let was_unsettled = match event.kind {
            EventKind::Queue { until: None, .. } => !self.unsettled.insert((event.job.clone(), first)),
            _ => self.unsettled.remove(&(event.job.clone(), first)),
        };
        // Only a slot that the saved ledger did not know may move a mark. One that it knew may be from before the
        // clock was set back, and would move the mark forward again.
        let is_known =
            |run| self.open.contains_key(run) || self.queued.contains_key(run) || self.closed_early.contains(run);
        let is_new = !was_unsettled && !is_known(&event.run);
        if !self.recovered && is_new && event.trigger != Trigger::Boot {
            self.replayed.entry(event.job.clone()).or_default().push((first, last));
            self.clock = self.clock.max(last);
            // A later daemon has run, and could not save the ledger.
            self.stopped_cleanly = false;
        }
    }

    /// Takes the place of [`Self::apply`] when the saved ledger is lost, for each event of the whole log. Each job is
    /// then accounted for up to its latest slot there.
    pub fn rebuild_with(&mut self, event: &Event) {
        self.apply(event);
        for (first, last) in self.replayed.remove(&event.job).unwrap_or_default() {
            self.note_logged_slots(&event.job, first, last);
        }
    }

    fn note_logged_slots(&mut self, job: &Name, first: Timestamp, last: Timestamp) {
        let (earliest, latest) = self.logged_slots.entry(job.clone()).or_insert((first, last));
        (*earliest, *latest) = (first.min(*earliest), last.max(*latest));
    }

    /// For a ledger that has just been loaded. 0.1.0 saved a run between two attempts as if the first were running,
    /// and only its job's last exit shows that it has ended.
    pub fn mark_runs_between_attempts(&mut self) {
        for (run, open) in self.open.iter_mut().filter(|(_, open)| open.retry_after.is_none()) {
            if let Some(last) = self.accounts.get(&open.start.job).and_then(|account| account.last_exit.as_ref())
                && let (EventKind::Start { attempt, .. }, EventKind::Exit(exit)) = (&open.start.kind, &last.kind)
                && last.run == *run
                && exit.attempt >= *attempt
                && exit.retry_in_ms.is_some()
            {
                open.retry_after = Some(last.clone());
            }
        }
    }

    /// For a ledger that is being rebuilt: the log shows that the `@reboot` jobs have run in this boot.
    pub fn note_boot_jobs_ran(&mut self, boot: u32) {
        self.boot = Some(boot);
    }

    /// A run started at this instant, and its event could not be logged.
    pub fn note_unlogged_start(&mut self, time: Timestamp) {
        self.uncertain_until = self.uncertain_until.max(time);
    }

    /// Up to when a slot that the log has nothing on may have started, as a daemon would judge if it started now.
    pub fn uncertain_until(mut self, boot: u32, now: Now) -> Timestamp {
        self.enter_boot(boot, now);
        self.uncertain_until
    }

    /// Notes that a daemon is live in a boot, and returns whether it is the first.
    pub(super) fn enter_boot(&mut self, boot: u32, now: Now) -> bool {
        let has_had_daemon = self.boot.is_some() || !self.logged_slots.is_empty();
        let is_new = self.boot.replace(boot) != Some(boot);
        // A runner that outlives its daemon may start a slot that was unsettled at a clean stop.
        let was_clean = std::mem::take(&mut self.stopped_cleanly) && self.unsettled.is_empty();
        if is_new {
            self.boot_follows_crash = has_had_daemon && !was_clean;
        }
        self.update_uncertainty(now);
        is_new
    }

    /// After a crash, slots are uncertain up to the kernel's boot. A container that is restarted loses nothing from
    /// the log, and its slots are all later than that. The boot's time is worked out anew at each tick, because a
    /// machine often starts with its clock behind.
    pub(super) fn update_uncertainty(&mut self, now: Now) {
        if self.boot_follows_crash {
            self.uncertain_until = self.uncertain_until.max(now.wall - now.uptime);
        }
        // A clock that was far ahead must not leave every slot uncertain until that time comes.
        self.uncertain_until = self.uncertain_until.min(now.wall + THREE_HOURS);
    }

    pub(super) fn slots(&self, job: &Name) -> Option<&SlotAccount> {
        self.accounts.get(job)?.slots.as_ref()
    }

    pub(super) fn slots_mut(&mut self, job: &Name) -> &mut SlotAccount {
        let account = self.accounts.get_mut(job).and_then(|account| account.slots.as_mut());
        account.expect("every job in the table has an account")
    }

    /// When the job entered the table, and the instant up to which its slots have fallen due.
    pub fn accounted_for(&self, job: &Name) -> Option<(Timestamp, Timestamp)> {
        self.slots(job).map(|slots| (slots.since, slots.through))
    }

    /// For a job of the host's crontabs, the instant up to which those were left to cron. That is for ever if no daemon
    /// has had them yet.
    pub fn left_to_cron_until(&self, table: &Table, job: &Job) -> Option<Timestamp> {
        job.is_of_host.then(|| self.host_crontabs_since(table).unwrap_or(Timestamp::MAX))
    }

    fn host_crontabs_since(&self, table: &Table) -> Option<Timestamp> {
        let accounts = table.jobs.iter().filter(|job| job.is_of_host).filter_map(|job| self.slots(&job.name));
        self.host_crontabs_since.or_else(|| accounts.map(|slots| slots.since).min())
    }

    /// Notes whether a table that has come into force has the host's crontabs, or would if they could be read.
    pub(super) fn follow_host_crontabs(&mut self, table: &Table) {
        let has_them = !table.left_to_cron && (table.incomplete || table.jobs.iter().any(|job| job.is_of_host));
        self.host_crontabs_since = self.host_crontabs_since(table).filter(|_| has_them);
    }

    pub fn last_exit(&self, job: &Name) -> Option<&Event> {
        self.accounts.get(job)?.last_exit.as_deref()
    }

    /// The job's present series of skips.
    pub fn blocked(&self, job: &Name) -> Option<&Blocked> {
        self.accounts.get(job)?.blocked.as_deref()
    }

    pub fn open_runs(&self) -> &BTreeMap<RunId, OpenRun> {
        &self.open
    }

    pub(super) fn last_success(&self, job: &Name) -> Option<Timestamp> {
        self.accounts.get(job)?.last_success
    }

    /// The latest event of each run that is owed: its `queue`, or the `exit` that another attempt is to follow.
    pub fn owed(&self) -> impl Iterator<Item = &Event> {
        self.queued.values().chain(self.open.values().filter_map(|open| open.retry_after.as_deref()))
    }

    pub fn owed_run(&self, run: RunId) -> Option<&Event> {
        self.queued.get(&run).or_else(|| self.open.get(&run)?.retry_after.as_deref())
    }

    /// Notes the end of a run or an attempt as it was reported, ahead of the log. The log's file may have been deleted
    /// before it is read.
    pub fn close(&mut self, last: &Event) {
        let (as_logged, last) = (last, &*self.under_present_name(last));
        self.settle_slot(last);
        self.follow_run(as_logged);
        if !self.recovered {
            self.closed_early.insert(last.run);
        }
        if let Some(account) = self.accounts.get_mut(&last.job).filter(|_| last.is_about_job()) {
            account.note_success(last);
        }
    }
}
