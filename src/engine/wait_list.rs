//! The runs that wait in the engine, where they cost no process.
//!
//! Each waits at one place and has at most one timer, so that whatever happens, only those that it concerns are looked at.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use crate::model::{Holder, Name, RunId, RunSpec, Wait};

/// A run that has yet to be launched.
pub struct Waiter {
    pub spec: RunSpec,
    /// The lower goes first. A run keeps its number from one place to the next.
    pub order: i64,
    pub standing: Standing,
    /// Why it waits, or last did.
    pub wait: Wait,
    /// The holder outside of the registry that its runner last found.
    pub outside_holder: Option<Holder>,
    /// The uptime before which it does not start, for the reason in `wait`.
    pub not_before: Duration,
    /// How often a runner has given it back.
    pub returns: u32,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    /// Its job's `overlap` has yet to say whether it may wait.
    New,
    /// It waits, up to this uptime, for a run that `overlap = "replace"` is stopping. That logs no `queue` event.
    Replacement(Duration),
    /// It waits until its spec's `wait_until`.
    Queued,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Place {
    Lock(Name),
    /// The lock's run has been launched, and has yet to say whether it got the lock.
    Undecided(Name),
    Pool(Name),
    Boot,
    /// Only workers wait for a pause to end.
    Pause,
    Timer,
}

#[derive(Default)]
pub struct WaitList {
    entries: HashMap<RunId, Entry>,
    by_place: HashMap<Place, BTreeMap<i64, RunId>>,
    by_job: HashMap<Name, BTreeSet<RunId>>,
    timers: BTreeSet<(Duration, i64, RunId)>,
}

struct Entry {
    waiter: Waiter,
    place: Place,
    timer: Option<Duration>,
}

impl WaitList {
    /// `timer` is the uptime at which it needs a new decision, wherever it waits.
    pub fn insert(&mut self, waiter: Waiter, place: Place, timer: Option<Duration>) {
        let run = waiter.spec.run;
        self.by_place.entry(place.clone()).or_default().insert(waiter.order, run);
        self.by_job.entry(waiter.spec.job.clone()).or_default().insert(run);
        self.timers.extend(timer.map(|at| (at, waiter.order, run)));
        self.entries.insert(run, Entry { waiter, place, timer });
    }

    pub fn remove(&mut self, run: RunId) -> Option<Waiter> {
        let Entry { waiter, place, timer } = self.entries.remove(&run)?;
        if self.by_place.get_mut(&place).is_some_and(|runs| runs.remove(&waiter.order).is_some() && runs.is_empty()) {
            self.by_place.remove(&place);
        }
        if let Some(runs) = self.by_job.get_mut(&waiter.spec.job) {
            runs.remove(&run);
            if runs.is_empty() {
                self.by_job.remove(&waiter.spec.job);
            }
        }
        if let Some(at) = timer {
            self.timers.remove(&(at, waiter.order, run));
        }
        Some(waiter)
    }

    /// Removes the chosen runs, and returns them in order.
    pub fn take(&mut self, is_chosen: impl Fn(&Waiter) -> bool) -> Vec<Waiter> {
        let mut runs: Vec<_> =
            self.iter().filter(|(it, _)| is_chosen(it)).map(|(it, _)| (it.order, it.spec.run)).collect();
        runs.sort_unstable();
        runs.into_iter().filter_map(|(_, run)| self.remove(run)).collect()
    }

    /// Removes all that wait at a place, and returns them in order.
    pub fn take_at(&mut self, place: &Place) -> Vec<Waiter> {
        let runs: Vec<RunId> = self.by_place.get(place).into_iter().flat_map(BTreeMap::values).copied().collect();
        runs.into_iter().filter_map(|run| self.remove(run)).collect()
    }

    /// Removes the next run whose timer has expired.
    pub fn take_expired(&mut self, now: Duration) -> Option<Waiter> {
        let (_, _, run) = self.timers.first().filter(|(at, ..)| *at <= now)?;
        self.remove(*run)
    }

    pub fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(at, ..)| *at)
    }

    /// The order and id of the first run at a place.
    pub fn first_at(&self, place: &Place) -> Option<(i64, RunId)> {
        self.by_place.get(place)?.first_key_value().map(|(order, run)| (*order, *run))
    }

    pub fn count_at(&self, place: &Place) -> usize {
        self.by_place.get(place).map_or(0, BTreeMap::len)
    }

    pub fn of_job(&self, job: &Name) -> impl Iterator<Item = &Waiter> {
        self.by_job.get(job).into_iter().flatten().map(|run| &self.entries[run].waiter)
    }

    pub fn contains(&self, run: RunId) -> bool {
        self.entries.contains_key(&run)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Waiter, &Place)> {
        self.entries.values().map(|entry| (&entry.waiter, &entry.place))
    }
}
