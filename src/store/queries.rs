//! What is asked of a store outside a run: the state of jobs, pauses, and whether it is fit for use. All of it blocks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::backend::Connection;
use super::client::Store;
use super::record::Claims;
use super::runtime::BlockingRuntime;
use super::snapshot::RecordKeys;
use crate::model::{Event, Holder, Job, Level, Name, Overlap, Pause, Trigger};
use crate::state::{StateDir, pauses};

/// Short, because a person or the daemon is waiting for the answer.
const QUERY_TIMEOUT: Duration = Duration::from_secs(3);
const JOBS_PER_READ: usize = 250;

/// What the store has on a job, from all hosts. Its times are converted to this host's clock.
pub struct JobInStore {
    /// Who holds its lock, which may be another job's run.
    pub holder: Option<(Holder, Trigger)>,
    pub pause: Option<Pause>,
    pub last_exit: Option<Event>,
    /// No slot up to this instant needs to be caught up on. None if the fleet has run no slot of the job.
    pub settled_through: Option<Timestamp>,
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
    let mut groups = BTreeMap::<_, Vec<Arc<Job>>>::new();
    for job in jobs.into_iter().filter(|job| job.store.lock_store.is_some()) {
        let url = serde_json::to_string(&job.store.lock_store).unwrap_or_default();
        groups.entry((url, &job.store.fleet)).or_default().push(job.clone());
    }
    groups.into_values().filter_map(|jobs| Some((Store::of(&jobs[0]).transpose()?, jobs))).collect()
}

/// Looks for what would keep these jobs' stores from locking. It writes nothing.
pub fn probe(jobs: &[Arc<Job>]) -> Vec<StoreProblem> {
    let mut problems = Vec::new();
    for (store, jobs) in by_store(jobs) {
        match store.and_then(|store| store.probe(&jobs)) {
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

fn keys_of(job: &Job) -> RecordKeys<'_> {
    RecordKeys { lock: (job.locking.overlap != Overlap::Allow).then_some(&job.lock), job: Some(&job.name) }
}

impl Store {
    /// What is known of each of these jobs, in their order.
    fn query(&self, jobs: &[Arc<Job>]) -> Result<Vec<JobInStore>> {
        self.with_connection(async |cached| {
            let mut all = Vec::new();
            for jobs in jobs.chunks(JOBS_PER_READ) {
                let keys: Vec<RecordKeys> = jobs.iter().map(|job| keys_of(job)).collect();
                let read = async |connection: &mut _| self.read_many(connection, &keys).await;
                for snapshot in self.query_once(cached, read).await? {
                    let records = snapshot.records;
                    all.push(JobInStore {
                        holder: records.live_lease().map(|lease| (lease.holder, lease.trigger)),
                        pause: records.pause(),
                        last_exit: records.last_exit(),
                        settled_through: records.settled_through(),
                    });
                }
            }
            Ok(all)
        })
    }

    pub fn holder_of(&self, lock: &Name) -> Result<Option<Holder>> {
        self.with_connection(async |cached| {
            let keys = RecordKeys { lock: Some(lock), job: None };
            let snapshot = self.query_once(cached, async |connection| self.read(connection, keys).await).await?;
            Ok(snapshot.records.live_lease().map(|lease| lease.holder))
        })
    }

    /// Pauses jobs for the whole fleet, or resumes them if `pause` is None.
    pub fn set_pause(&self, jobs: &[Arc<Job>], pause: Option<&Pause>) -> Result<()> {
        self.with_connection(async |cached| {
            for job in jobs {
                let keys = RecordKeys { lock: None, job: Some(&job.name) };
                let set = async |connection: &mut _, deadline| {
                    self.update(connection, keys, deadline, |records| records.set_pause(pause.cloned())).await
                };
                self.retry(cached, QUERY_TIMEOUT, set).await?;
            }
            Ok(())
        })
    }

    fn probe(&self, jobs: &[Arc<Job>]) -> Result<Vec<StoreProblem>> {
        let first = &jobs[0];
        self.with_connection(async |cached| {
            let keys = keys_of(first);
            let snapshot = self.query_once(cached, async |connection| self.read(connection, keys).await).await?;
            let mut problems = Vec::new();
            if let Some(skew) = snapshot.records.clock_skew() {
                problems.push(StoreProblem::new(first, Level::Error, format!("cannot use {}: {skew}", self.label)));
            }
            if let Some(warning) = snapshot.eviction_warning {
                problems.push(StoreProblem::new(first, Level::Warning, warning));
            }
            if snapshot.records.is_volatile {
                let message = format!(
                    "{} has no appendonly, so a crash of it ends all pauses and skips the slots that were due; turn that on",
                    self.label
                );
                problems.push(StoreProblem::new(first, Level::Warning, message));
            }
            for (job, key) in jobs.iter().filter_map(|job| Some((job, job.store.store_key.as_deref()?))) {
                if self.query_once(cached, async |connection| connection.is_held_without_expiry(key).await).await? {
                    let message = format!(
                        "the key `{key}` in {} has no expiry, so if its script dies the job never runs again; have the script use SET with NX and EX, and delete the key if the script is gone",
                        self.label
                    );
                    problems.push(StoreProblem::new(job, Level::Error, message));
                }
            }
            Ok(problems)
        })
    }

    /// Blocks on some work that may open a connection, and closes that afterwards.
    fn with_connection<T>(&self, work: impl AsyncFnOnce(&mut Option<Connection>) -> Result<T>) -> Result<T> {
        BlockingRuntime::new()?.block_on(async {
            let mut cached = None;
            let result = work(&mut cached).await;
            Connection::close(&mut cached).await;
            result
        })
    }

    /// Tries a read once, with no retry.
    async fn query_once<T>(
        &self,
        cached: &mut Option<Connection>,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let result = self.try_once(cached, QUERY_TIMEOUT, async |connection, _| work(connection).await).await;
        result.map_err(|error| self.labelled_error(&error))
    }
}

/// The jobs of one store, and its answer for each.
pub type QueryResult = (Vec<Arc<Job>>, Result<Vec<JobInStore>>);

/// Asks each store what it knows of its jobs.
pub fn query(jobs: &[Arc<Job>]) -> Vec<QueryResult> {
    let answer = |(store, jobs): (Result<Store>, Vec<_>)| {
        let in_store = store.and_then(|store| store.query(&jobs));
        (jobs, in_store)
    };
    by_store(jobs).into_iter().map(answer).collect()
}

/// None for a job with no store.
pub fn slots_of(job: &Job) -> Result<Option<SlotsInStore>> {
    let Some(store) = Store::of(job)? else { return Ok(None) };
    store.with_connection(async |cached| {
        let read = async |connection: &mut _| store.read(connection, keys_of(job)).await;
        let records = store.query_once(cached, read).await?.records;
        let (holder, last_exit) =
            (records.live_lease().map(|lease| (lease.holder, lease.trigger)), records.last_exit());
        Ok(Some(SlotsInStore { claims: records.job.claims, holder, last_exit }))
    })
}

/// Pauses or resumes jobs, and returns this host's pauses. It blocks.
///
/// The pause of a job with a store is kept there alone, so that any host can lift it.
pub fn set_pause(state: &StateDir, jobs: &[Arc<Job>], pause: Option<&Pause>) -> Result<BTreeMap<Name, Pause>> {
    for (store, jobs) in by_store(jobs) {
        store?.set_pause(&jobs, pause)?;
    }
    // A job with a store is resumed here too, since it may have been paused on this host before it had a store.
    let local_jobs = jobs.iter().filter(|job| job.store.lock_store.is_none() || pause.is_none());
    pauses::change(state, local_jobs.map(|job| &job.name), pause)
}
