//! What is asked of a store outside a run: the state of jobs, and whether it is fit for use. All of it blocks.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::client::Store;
use super::records::{Claims, Keys};
use super::session::Session;
use crate::model::{Event, Holder, Job, Level, Name, Pause, Settings, Trigger};

/// What the store has on a job, from all hosts. Its times are converted to this host's clock.
pub struct JobInStore {
    /// Who holds its lock, which may be another job's run.
    pub holder: Option<(Holder, Trigger)>,
    pub pause: Option<Pause>,
    pub last_exit: Option<Event>,
}

/// What the store has on a job's slots, from all hosts.
pub struct SlotsInStore {
    claims: Claims,
    /// Who holds its lock, which may be another job's run.
    pub holder: Option<(Holder, Trigger)>,
    pub last_exit: Option<Event>,
}

impl SlotsInStore {
    /// None if the slot is not claimed. Otherwise the host that claimed it, if that is still listed.
    pub fn claim(&self, slot: Timestamp) -> Option<Option<&str>> {
        self.claims.on(slot.as_second()).map(|claim| claim.host)
    }

    pub fn earliest_claim(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.claims.earliest()?).ok()
    }

    pub fn latest_claim(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.claims.latest()?).ok()
    }
}

/// A fault in a job's store. The message has the cause and, after a `; `, the remedy.
pub struct StoreProblem {
    pub job: Arc<Job>,
    pub level: Level,
    pub message: String,
}

/// Groups jobs by their store and fleet, so that each is contacted once. Jobs with no store are left out.
pub fn by_store<'a>(jobs: impl IntoIterator<Item = &'a Arc<Job>>) -> Vec<(Result<Store>, Vec<Arc<Job>>)> {
    group_by_store(jobs).into_values().filter_map(|jobs| Some((Store::of(&jobs[0]).transpose()?, jobs))).collect()
}

/// The same with no secret read, by [`key_of`].
pub fn group_by_store<'a>(jobs: impl IntoIterator<Item = &'a Arc<Job>>) -> BTreeMap<String, Vec<Arc<Job>>> {
    let mut groups = BTreeMap::<_, Vec<Arc<Job>>>::new();
    for (key, job) in jobs.into_iter().filter_map(|job| Some((key_of(job)?, job))) {
        groups.entry(key).or_default().push(job.clone());
    }
    groups
}

/// What is equal for settings that name the same store and fleet. It may have a password, so it must not be shown.
pub fn key_of(settings: &Settings) -> Option<String> {
    serde_json::to_string(&(settings.store.lock_store.as_ref()?, &settings.store.fleet)).ok()
}

/// Looks for what would keep these jobs' stores from locking. It writes nothing.
pub fn probe(jobs: &[Arc<Job>]) -> Vec<StoreProblem> {
    let mut problems = Vec::new();
    for (store, jobs) in by_store(jobs) {
        match store.and_then(Session::new).and_then(|mut session| session.probe(&jobs)) {
            Ok(found) => problems.extend(found),
            Err(error) => problems.push(StoreProblem::new(&jobs[0], Level::Error, format!("{error:#}"))),
        }
    }
    problems
}

impl StoreProblem {
    fn new(job: &Arc<Job>, level: Level, message: String) -> Self {
        Self { job: job.clone(), level, message }
    }
}

impl Session {
    /// What is known of each of these jobs, in their order.
    fn query(&mut self, jobs: &[Arc<Job>]) -> Result<Vec<JobInStore>> {
        let keys: Vec<Keys> = jobs.iter().map(|job| Keys::of_job(job)).collect();
        let mut all = Vec::new();
        for (job, records) in jobs.iter().zip(self.read_each(&keys)?) {
            let records = records?;
            all.push(JobInStore {
                holder: records.live_lease().map(|lease| (lease.holder, lease.trigger)),
                pause: records.pause(&job.name),
                last_exit: records.last_exit(),
            });
        }
        Ok(all)
    }

    pub fn holder_of(&mut self, lock: &Name) -> Result<Option<Holder>> {
        let records = self.read(Keys { lock: Some(lock.clone()), ..Keys::default() })?;
        Ok(records.live_lease().map(|lease| lease.holder))
    }

    pub fn probe(&mut self, jobs: &[Arc<Job>]) -> Result<Vec<StoreProblem>> {
        let (first, label) = (&jobs[0], self.store.label.clone());
        let snapshot = self.snapshots(&[Keys::of_job(first)])?.remove(0)?;
        let mut problems = Vec::new();
        if let Some(skew) = snapshot.records.clock_skew() {
            problems.push(StoreProblem::new(first, Level::Error, format!("cannot use {label}: {skew}")));
        }
        if let Some(warning) = snapshot.eviction_warning {
            problems.push(StoreProblem::new(first, Level::Warning, warning));
        }
        if snapshot.records.server.is_volatile {
            let message = format!(
                "{label} has no appendonly, so a crash of it ends all pauses and skips the slots that were due; turn that on"
            );
            problems.push(StoreProblem::new(first, Level::Warning, message));
        }
        for (job, key) in jobs.iter().filter_map(|job| Some((job, job.store.store_key.as_deref()?))) {
            if self.run(async |_, connection, _| connection.is_held_without_expiry(key).await)? {
                let message = format!(
                    "the key `{key}` in {label} has no expiry, so if its script dies the job never runs again; have the script use SET with NX and EX, and delete the key if the script is gone"
                );
                problems.push(StoreProblem::new(job, Level::Error, message));
            }
        }
        Ok(problems)
    }
}

/// The jobs of one store, and its answer for each.
pub type QueryResult = (Vec<Arc<Job>>, Result<Vec<JobInStore>>);

/// Asks each store what it knows of its jobs.
pub fn query(jobs: &[Arc<Job>]) -> Vec<QueryResult> {
    let answer = |(store, jobs): (Result<Store>, Vec<_>)| {
        let in_store = store.and_then(Session::new).and_then(|mut session| session.query(&jobs));
        (jobs, in_store)
    };
    by_store(jobs).into_iter().map(answer).collect()
}

/// None for a job with no store.
pub fn slots_of(job: &Job) -> Result<Option<SlotsInStore>> {
    let Some(store) = Store::of(job)? else { return Ok(None) };
    let records = Session::new(store)?.read(Keys::of_job(job))?;
    let (holder, last_exit) = (records.live_lease().map(|lease| (lease.holder, lease.trigger)), records.last_exit());
    Ok(Some(SlotsInStore { claims: records.job.claims, holder, last_exit }))
}
