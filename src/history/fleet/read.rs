//! Reads jobs' runs from their stores, newest first, until a query has what it needs.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};

use super::stores::{Group, JobStores};
use crate::history::row::Class;
use crate::model::{Event, Name, RunId, Table};
use crate::state::output::Piece;
use crate::store::{Keys, Records, RunState, Session, Store};

/// How many settled runs are read at first: of all jobs together, and at least of each.
const FIRST_BATCH: u64 = 64;
const MIN_BATCH: u64 = 4;
const BATCH_GROWTH: u64 = 4;
/// Bounds the memory of one query, and its load on a store.
const MAX_RUNS_READ: u64 = 100_000;
/// For how long after its last run a job that has left the table is listed without being named.
const REMOVED_JOBS_LISTED_FOR: SignedDuration = SignedDuration::from_hours(90 * 24);

/// How far back a query looks.
#[derive(Clone, Copy, PartialEq)]
pub struct Wanted {
    pub since: Timestamp,
    /// Only runs that have an event of these classes.
    pub classes: &'static [Class],
    /// Only so many of the latest events of these classes.
    pub latest: Option<(u32, &'static [Class])>,
    /// Only until this run has been found.
    pub run: Option<RunId>,
}

impl Wanted {
    pub const ALL: Self = Self { since: Timestamp::MIN, classes: Class::ALL, latest: None, run: None };
}

/// What the stores have on some jobs. It is empty for jobs with no store.
#[derive(Default)]
pub struct FleetHistory {
    /// Each job's runs, or why its store cannot be asked.
    jobs: BTreeMap<Name, Result<StoredJob, String>>,
    /// Each reason why it is incomplete, once.
    pub errors: Vec<String>,
    /// See [`Self::read_for_slots`].
    pub other_names: Vec<Name>,
}

pub struct StoredJob {
    pub records: Records,
    store: Store,
    /// The events of the settled runs that have been read, by number.
    settled: BTreeMap<u64, Vec<Event>>,
    /// The numbers that have been asked for.
    asked: Range<u64>,
    /// With `since` as late as the other conditions allow.
    wanted: Wanted,
}

impl FleetHistory {
    /// Blocks. It has one connection at a time.
    pub fn read(stores: &JobStores, wanted: Wanted) -> Self {
        Self::default().read_again(stores, wanted)
    }

    /// Reads all runs, and with them those that `job` has had under other names. A name that the table has is another job.
    pub fn read_for_slots(stores: &JobStores, table: &Table, job: &Name) -> Self {
        let fleet = Self::read(stores, Wanted::ALL);
        let linked = fleet.job(job).into_iter().flat_map(|job| &job.records.runs.other_names);
        let other_names: Vec<Name> = linked.filter(|name| table.job(name).is_none()).cloned().collect();
        if other_names.is_empty() {
            return fleet;
        }
        let mut stores = stores.clone();
        stores.add_beside(job, &other_names);
        Self { other_names, ..fleet.read_again(&stores, Wanted::ALL) }
    }

    /// The other names of the job that was read for, and last its own.
    pub fn names_of<'a>(&'a self, job: &'a Name) -> impl Iterator<Item = &'a Name> {
        self.other_names.iter().chain([job])
    }

    /// What the store has under each of [`Self::names_of`].
    pub fn under_each_name<'a>(&'a self, job: &'a Name) -> impl Iterator<Item = (&'a Name, &'a StoredJob)> {
        self.names_of(job).filter_map(|name| Some((name, self.job(name)?)))
    }

    /// As [`Self::read`], without fetching the settled runs that it already has, since those never change.
    pub fn read_again(mut self, stores: &JobStores, wanted: Wanted) -> Self {
        let mut fleet = Self::default();
        for group in stores.groups.values() {
            if let Err(error) = fleet.read_group(stores, group, wanted, &mut self) {
                let error = format!("{error:#}");
                fleet.jobs.extend(group.jobs.iter().map(|(name, _)| (name.clone(), Err(error.clone()))));
                fleet.errors.push(error);
            }
        }
        fleet.errors.dedup();
        fleet
    }

    fn read_group(&mut self, stores: &JobStores, group: &Group, wanted: Wanted, earlier: &mut Self) -> Result<()> {
        let (mut session, mut to_read) = (group.open()?, group.jobs.clone());
        if stores.with_removed_jobs {
            let (known, since) = (stores.names(), wanted.since.max(Timestamp::now() - REMOVED_JOBS_LISTED_FOR));
            let removed = session.jobs_used_since(since)?.into_iter().filter(|name| !known.contains(name));
            to_read.extend(removed.map(|name| (name.clone(), Keys::of_slots(&name))));
        }
        let keys: Vec<Keys> = to_read.iter().map(|(_, keys)| keys.clone()).collect();
        let mut jobs = Vec::new();
        for ((name, _), records) in to_read.iter().zip(session.read_each(&keys)?) {
            match records {
                Ok(records) => {
                    let earlier = earlier.jobs.remove(name).and_then(Result::ok);
                    jobs.push((name.clone(), StoredJob::new(records, &session.store, earlier)));
                }
                Err(error) => {
                    self.errors.push(format!("{error:#}"));
                    self.jobs.insert(name.clone(), Err(format!("{error:#}")));
                }
            }
        }
        if !read_settled(&mut session, &mut jobs, wanted)? {
            self.errors.push(format!("one query reads at most {MAX_RUNS_READ} runs from a store; name a job"));
        }
        self.jobs.extend(jobs.into_iter().map(|(name, job)| (name, Ok(job))));
        Ok(())
    }

    /// None for a job that has no store, or whose store cannot be asked.
    pub fn job(&self, name: &Name) -> Option<&StoredJob> {
        self.jobs.get(name)?.as_ref().ok()
    }

    /// Why a job's store cannot be asked, if it cannot.
    pub fn error_of(&self, name: &Name) -> Option<&str> {
        self.jobs.get(name)?.as_ref().err().map(String::as_str)
    }

    pub fn job_of(&self, run: RunId) -> Option<&Name> {
        self.stored().find(|(_, job)| job.events().any(|event| event.run == run)).map(|(name, _)| name)
    }

    pub fn count_events(&self) -> usize {
        self.stored().map(|(_, job)| job.events().count()).sum()
    }

    pub(super) fn stored(&self) -> impl Iterator<Item = (&Name, &StoredJob)> {
        self.jobs.iter().filter_map(|(name, job)| Some((name, job.as_ref().ok()?)))
    }
}

/// Reads ever larger batches of each job's runs, until one has nothing that is wanted. Runs are numbered as they are
/// settled, which is only roughly the order of their times, so a single old run does not end the search.
///
/// Returns false if it stopped at the limit.
fn read_settled(session: &mut Session, jobs: &mut [(Name, StoredJob)], wanted: Wanted) -> Result<bool> {
    // For each job that has more to read: its position, and the number that the next batch ends before.
    let mut open: Vec<(usize, u64)> = jobs.iter().map(|(_, job)| job.records.runs.settled).enumerate().collect();
    let (mut size, mut budget) = (MIN_BATCH.max(FIRST_BATCH / jobs.len().max(1) as u64), MAX_RUNS_READ);
    while !open.is_empty() {
        size = size.min(budget / open.len() as u64);
        if size == 0 {
            return Ok(false);
        }
        let oldest = |position: usize| jobs[position].1.records.runs.kept_numbers().start;
        let batch = |&(position, end): &(usize, u64)| (position, end.saturating_sub(size).max(oldest(position))..end);
        let batches: Vec<(usize, Range<u64>)> = open.iter().map(batch).collect();
        budget -= batches.iter().map(|(_, numbers)| numbers.end - numbers.start).sum::<u64>();
        fetch(session, jobs, &batches)?;
        let events = || jobs.iter().flat_map(|(_, job)| job.events());
        if wanted.run.is_some_and(|run| events().any(|event| event.run == run)) {
            break;
        }
        let from = earliest_wanted(events(), wanted);
        open.clear();
        for (position, numbers) in batches {
            let job = &mut jobs[position].1;
            job.wanted = Wanted { since: from, ..wanted };
            let is_wanted = job.settled.range(numbers.clone()).flat_map(|(_, run)| run).any(|it| it.time >= from);
            if is_wanted && numbers.start > job.records.runs.kept_numbers().start {
                open.push((position, numbers.start));
            } else {
                job.forget_before(numbers.start);
            }
        }
        size *= BATCH_GROWTH;
    }
    Ok(true)
}

/// Fetches the parts of these batches that an earlier reading has not.
fn fetch(session: &mut Session, jobs: &mut [(Name, StoredJob)], batches: &[(usize, Range<u64>)]) -> Result<()> {
    let (mut positions, mut missing) = (Vec::new(), Vec::new());
    for (position, numbers) in batches {
        let (name, StoredJob { asked, .. }) = &jobs[*position];
        for part in [numbers.start..numbers.end.min(asked.start), numbers.start.max(asked.end)..numbers.end] {
            positions.push(*position);
            missing.push((name.clone(), part));
        }
    }
    for (position, runs) in positions.into_iter().zip(session.settled_runs(&missing)?) {
        jobs[position].1.settled.extend(runs.into_iter().map(|run| (run.number, run.events)));
    }
    Ok(())
}

/// The time before which no event is wanted, given those that have been read.
fn earliest_wanted<'a>(events: impl Iterator<Item = &'a Event>, wanted: Wanted) -> Timestamp {
    let Some((count, classes)) = wanted.latest else { return wanted.since };
    let mut times: Vec<_> = events.filter(|it| classes.contains(&Class::of(&it.kind))).map(|it| it.time).collect();
    times.sort_unstable();
    // One more than the count, which tells a listing that it is cut short.
    times.into_iter().nth_back(count as usize).map_or(wanted.since, |time| time.max(wanted.since))
}

impl StoredJob {
    fn new(records: Records, store: &Store, earlier: Option<Self>) -> Self {
        // A store that has lost data uses the same numbers again.
        let is_same = |earlier: &Self| {
            (earlier.records.fleet.epoch, earlier.records.runs.since) == (records.fleet.epoch, records.runs.since)
                && earlier.records.runs.settled <= records.runs.settled
        };
        let (settled, asked) = earlier.filter(is_same).map(|it| (it.settled, it.asked)).unwrap_or_default();
        Self { records, store: store.clone(), settled, asked, wanted: Wanted::ALL }
    }

    /// Whether the query needs this event's run. Batches bring many that it does not.
    pub(super) fn is_wanted(&self, event: &Event) -> bool {
        event.time >= self.wanted.since && self.wanted.classes.contains(&Class::of(&event.kind))
    }

    /// Ends a reading that has gone back as far as this number.
    fn forget_before(&mut self, number: u64) {
        self.settled = self.settled.split_off(&number);
        self.asked = number..self.records.runs.settled;
    }

    /// The events of the settled runs in the order of their settling, and then those of the others.
    pub fn events(&self) -> impl Iterator<Item = &Event> {
        let unsettled = self.records.runs.unsettled.iter().flat_map(|entry| {
            let skip = entry.skip.as_deref().filter(|_| matches!(entry.state, RunState::Skipped { .. }));
            entry.events.iter().chain(skip)
        });
        self.settled.values().flatten().chain(unsettled)
    }

    /// Whether the store may have dropped the runs of a slot. All of the job's runs must have been read.
    pub fn has_expired(&self, slot: Timestamp) -> bool {
        match self.settled.first_key_value() {
            _ if self.records.known_since().is_some_and(|since| slot < since) => false,
            Some((0, _)) => false,
            Some((_, oldest)) => oldest.first().is_some_and(|event| slot < event.time),
            None => self.records.runs.settled > 0 && !self.records.is_undecided(slot),
        }
    }

    /// What `store_output` has kept of a run. This asks the store.
    pub fn output(&self, job: &Name, run: RunId) -> Result<Option<Vec<Piece>>> {
        let mut session = Session::new(self.store.clone())?;
        for (number, _) in self.settled.iter().rev().filter(|(_, events)| events.iter().any(|it| it.run == run)) {
            if let Some(output) = session.output(job, *number)?.filter(|output| output.run == run) {
                return Ok(Some(output.pieces));
            }
        }
        Ok(None)
    }
}
