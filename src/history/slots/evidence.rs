//! What history, the ledger and the store have on a job's slots in a stretch of time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::Timestamp;

use crate::engine::Now;
use crate::history::database::History;
use crate::history::fleet::{FleetHistory, StoredJob};
use crate::history::retention;
use crate::model::{Event, EventKind, Job, Name, Outcome, Reason, RunId, Table, Trigger};
use crate::state::{StateDir, checkpoint};
use crate::sys::clock::uptime;
use crate::sys::proc::{ProcessId, container_boot_id};

pub struct Evidence<'a> {
    pub logged: Logged,
    /// Under each name that the job has had, with its present one last. Empty for a job with no store.
    pub in_store: Vec<(&'a Name, &'a StoredJob)>,
    /// Up to here, history has only each job's last runs.
    pub horizon: Option<Timestamp>,
    /// Up to here, a slot that history has nothing on may have started.
    pub uncertain_until: Timestamp,
    /// From when this host first had the job, to the last instant that a daemon has dealt with. Each slot that was due
    /// in that time has had an event. None if no daemon has had the job.
    pub accounted_for: Option<RangeInclusive<Timestamp>>,
    /// Up to here, a slot that history has nothing on was cron's to run.
    pub left_to_cron_until: Option<Timestamp>,
}

/// What the events say, of all hosts.
#[derive(Default)]
pub struct Logged {
    pub slots: BTreeMap<Timestamp, SlotLog>,
    /// The stretches of missed slots, by their last slot.
    missed: BTreeMap<Timestamp, MissedStretch>,
    /// This host's runs that have started and not ended, with their slot and runner.
    open: HashMap<RunId, (Timestamp, ProcessId)>,
    /// The job's first and last slots that fell due, in all of history.
    due: Option<(Timestamp, Timestamp)>,
}

pub struct MissedStretch {
    first: Timestamp,
    pub is_uncertain: bool,
}

/// What the events of all its runs say of one slot.
#[derive(Default)]
pub struct SlotLog {
    /// The highest attempt, or 0.
    pub attempts: u32,
    /// History still has the first attempt, and so every later one.
    pub has_first_attempt: bool,
    /// The hosts that have made attempts, and the one that made the latest if that is another.
    pub hosts: HashSet<String>,
    pub other_host: Option<String>,
    /// The runs that have made attempts on this host.
    pub own_runs: HashSet<RunId>,
    /// The run, and its host.
    pub succeeded: Option<(RunId, String)>,
    /// A run whose runner is alive.
    pub running: Option<RunId>,
    /// A run found that another had claimed the slot.
    pub was_claimed: bool,
    pub is_uncertain: bool,
    /// A run of the slot has come to an end.
    pub has_ended: bool,
    /// How the latest attempt ended, if that was logged.
    pub outcome: Option<Outcome>,
    /// Why the latest run that was no manual one was skipped.
    pub skipped: Option<Reason>,
    pub was_queued: bool,
}

impl<'a> Evidence<'a> {
    /// `fleet` must have been read before this call, so that history has the start of each claim made by this host.
    pub fn gather(
        state: &StateDir,
        table: &Table,
        job: &'a Job,
        slots: RangeInclusive<Timestamp>,
        fleet: &'a FleetHistory,
    ) -> Result<Self> {
        let ledger = checkpoint::restore(state)?.ledger;
        let logged = Logged::read_settled(state, fleet, job, &slots)?;
        let accounted_for = match (ledger.accounted_for(&job.name), logged.due) {
            (Some((since, through)), Some((first, last))) => Some(since.min(first)..=through.max(last)),
            (Some((first, last)), None) | (None, Some((first, last))) => Some(first..=last),
            (None, None) => None,
        };
        let in_store: Vec<_> = fleet.under_each_name(&job.name).collect();
        let left_to_cron_until = ledger
            .left_to_cron_until(table, job)
            .map(|until| in_store.iter().filter_map(|(_, job)| job.records.known_since()).fold(until, Timestamp::min));
        let now = Now { wall: Timestamp::now(), uptime: uptime() };
        let uncertain_until = ledger.uncertain_until(container_boot_id(), now);
        Ok(Self {
            logged,
            in_store,
            horizon: retention::horizon(state),
            uncertain_until,
            accounted_for,
            left_to_cron_until,
        })
    }

    pub fn has_expired(&self, slot: Timestamp) -> bool {
        self.horizon.is_some_and(|horizon| slot <= horizon)
    }
}

impl Logged {
    /// A runner that is found dead may have logged a success just after history was read, so history is read again
    /// until each dead runner was already dead before the reading.
    fn read_settled(
        state: &StateDir,
        fleet: &FleetHistory,
        job: &Job,
        slots: &RangeInclusive<Timestamp>,
    ) -> Result<Self> {
        let mut known_dead = HashSet::new();
        loop {
            let mut logged = fleet.query(state, |history| Self::read(history, fleet.names_of(&job.name), slots))?;
            let mut has_new_death = false;
            for (run, (slot, runner)) in &logged.open {
                if runner.is_alive() {
                    logged.slots.entry(*slot).or_default().running = Some(*run);
                } else {
                    has_new_death |= known_dead.insert(*run);
                }
            }
            if !has_new_death {
                return Ok(logged);
            }
        }
    }

    fn read<'a>(
        history: &History,
        names: impl Iterator<Item = &'a Name>,
        slots: &RangeInclusive<Timestamp>,
    ) -> Result<Self> {
        let (mut logged, mut due) = (Self::default(), Vec::new());
        for name in names {
            due.extend(history.due_slot_from(name, Timestamp::MIN)?.into_iter().chain(history.last_due_slot(name)?));
            // A stretch of missed slots is indexed under its last one, which may be after those that are wanted.
            let until = history.due_slot_from(name, *slots.end())?.unwrap_or(*slots.end());
            history.for_events_of_slots(name, *slots.start(), until, |event| {
                logged.add(&event, history.is_foreign(event.run))
            })?;
        }
        logged.due = due.iter().copied().min().zip(due.iter().copied().max());
        logged.slots.retain(|slot, _| slots.contains(slot));
        logged.open.retain(|_, (slot, _)| slots.contains(slot));
        Ok(logged)
    }

    fn add(&mut self, event: &Event, is_foreign: bool) {
        let Some(slot) = event.slot.filter(|_| event.trigger != Trigger::Boot) else { return };
        let log = self.slots.entry(slot).or_default();
        if event.kind.is_final() {
            self.open.remove(&event.run);
        }
        match &event.kind {
            EventKind::Start { attempt, runner, .. } => {
                log.note_attempt(*attempt, &event.host, is_foreign);
                log.outcome = None;
                if !is_foreign {
                    log.own_runs.insert(event.run);
                    self.open.insert(event.run, (slot, *runner));
                }
            }
            EventKind::Exit(exit) => {
                log.note_attempt(exit.attempt.max(1), &event.host, is_foreign);
                (log.outcome, log.has_ended) = (Some(exit.outcome), true);
                if exit.outcome == Outcome::Success {
                    log.succeeded = Some((event.run, event.host.clone()));
                }
            }
            EventKind::Skip(skip) => {
                log.was_claimed |= skip.reason == Reason::Claimed;
                if event.trigger != Trigger::Manual {
                    (log.skipped, log.has_ended) = (Some(skip.reason), true);
                }
            }
            EventKind::Queue { .. } => log.was_queued |= event.trigger != Trigger::Manual,
            EventKind::Missed { first, last, uncertain, .. } => {
                log.is_uncertain |= uncertain;
                let stretch = self.missed.entry(*last).or_insert(MissedStretch { first: *first, is_uncertain: false });
                (stretch.first, stretch.is_uncertain) = (stretch.first.min(*first), stretch.is_uncertain || *uncertain);
            }
        }
    }

    /// The stretch of missed slots that an instant is in.
    pub fn missed_at(&self, slot: Timestamp) -> Option<&MissedStretch> {
        self.missed.range(slot..).next().map(|(_, stretch)| stretch).filter(|stretch| stretch.first <= slot)
    }
}

impl SlotLog {
    fn note_attempt(&mut self, attempt: u32, host: &str, is_foreign: bool) {
        self.hosts.insert(host.to_owned());
        self.other_host = is_foreign.then(|| host.to_owned());
        self.attempts = self.attempts.max(attempt);
        self.has_first_attempt |= attempt == 1;
    }
}
