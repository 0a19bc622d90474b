//! What is asked of a store apart from runs: the state of jobs, pauses, and whether it is fit for use. All of it blocks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::connection::Connection;
use super::view::{Facts, Subject};
use super::{Driver, Store};
use crate::model::{Event, Holder, Job, Level, Name, Overlap, Pause, Trigger};
use crate::state::{StateDir, pauses};

/// Someone is waiting for these answers.
const PATIENCE: Duration = Duration::from_secs(3);
const JOBS_PER_READ: usize = 250;

/// What the fleet knows of a job. Its times are on this host's clock.
pub struct JobInStore {
    /// Who holds its lock, which may be another job's run.
    pub holder: Option<(Holder, Trigger)>,
    pub pause: Option<Pause>,
    pub last_exit: Option<Event>,
    /// No slot up to this instant is owed. None if the fleet has run none.
    pub settled_through: Option<Timestamp>,
}

/// A fault in a job's store. The message has the cause and, after a `; `, the remedy.
pub struct StoreProblem {
    pub job: Arc<Job>,
    pub level: Level,
    pub message: String,
}

/// Groups the jobs that have a store by it, so that each is contacted once.
pub fn by_store<'a>(jobs: impl IntoIterator<Item = &'a Arc<Job>>) -> Vec<(Result<Store>, Vec<Arc<Job>>)> {
    let mut groups = BTreeMap::<_, Vec<Arc<Job>>>::new();
    for job in jobs.into_iter().filter(|job| job.store.lock_store.is_some()) {
        let place = serde_json::to_string(&job.store.lock_store).unwrap_or_default();
        groups.entry((place, &job.store.fleet)).or_default().push(job.clone());
    }
    groups.into_values().filter_map(|jobs| Some((Store::of(&jobs[0]).transpose()?, jobs))).collect()
}

/// Looks for what would keep these jobs' stores from locking. It writes nothing.
pub fn probe(jobs: &[Arc<Job>]) -> Vec<StoreProblem> {
    let probe = |(store, jobs): (Result<Store>, Vec<Arc<Job>>)| {
        store.and_then(|store| store.probe(&jobs)).unwrap_or_else(|error| {
            vec![StoreProblem { job: jobs[0].clone(), level: Level::Error, message: format!("{error:#}") }]
        })
    };
    by_store(jobs).into_iter().flat_map(probe).collect()
}

fn subject(job: &Job) -> Subject<'_> {
    ((job.locking.overlap != Overlap::Allow).then_some(&job.lock), Some(&job.name))
}

impl Store {
    /// What is known of each of these jobs, in their order.
    pub fn known(&self, jobs: &[Arc<Job>]) -> Result<Vec<JobInStore>> {
        let known = |facts: &Facts| JobInStore {
            holder: facts.tenancy().map(|tenancy| (tenancy.holder, tenancy.trigger)),
            pause: facts.pause(),
            last_exit: facts.last_exit(),
            settled_through: facts.settled_through(),
        };
        self.visit(async |open| {
            let mut all = Vec::new();
            for jobs in jobs.chunks(JOBS_PER_READ) {
                let subjects: Vec<Subject> = jobs.iter().map(|job| subject(job)).collect();
                let views = self.once(open, async |connection| self.views(connection, &subjects).await).await?;
                all.extend(views.iter().map(|view| known(&view.facts)));
            }
            Ok(all)
        })
    }

    pub fn holder_of(&self, lock: &Name) -> Result<Option<Holder>> {
        self.visit(async |open| {
            let view = self.once(open, async |connection| self.view(connection, (Some(lock), None)).await).await?;
            Ok(view.facts.tenancy().map(|tenancy| tenancy.holder))
        })
    }

    /// Pauses jobs for the whole fleet, or with no pause resumes them.
    pub fn set_pause(&self, jobs: &[Arc<Job>], pause: Option<Pause>) -> Result<()> {
        self.visit(async |open| {
            for job in jobs {
                let set = async |connection: &mut _, until| {
                    self.change(connection, (None, Some(&job.name)), until, |facts| facts.set_pause(pause)).await
                };
                self.retry(open, PATIENCE, set).await?;
            }
            Ok(())
        })
    }

    fn probe(&self, jobs: &[Arc<Job>]) -> Result<Vec<StoreProblem>> {
        let finding = |job: &Arc<Job>, level, message| StoreProblem { job: job.clone(), level, message };
        self.visit(async |open| {
            let view = self.once(open, async |connection| self.view(connection, subject(&jobs[0])).await).await?;
            let skew = view.facts.skew().map(|skew| format!("cannot use {}: {skew}", self.label));
            let mut findings = Vec::from_iter(skew.map(|skew| finding(&jobs[0], Level::Error, skew)));
            findings.extend(view.hazard.map(|hazard| finding(&jobs[0], Level::Warning, hazard)));
            if view.facts.forgetful {
                let message = format!(
                    "{} has no appendonly, so a crash of it lifts pauses and costs the slots that were due; turn that on",
                    self.label
                );
                findings.push(finding(&jobs[0], Level::Warning, message));
            }
            for (job, key) in jobs.iter().filter_map(|job| Some((job, job.store.store_key.as_deref()?))) {
                if self.once(open, async |connection| connection.is_held_for_ever(key).await).await? {
                    let message = format!(
                        "the key `{key}` in {} has no expiry, so if its script dies the job never runs again; have the script use SET with NX and EX, and delete the key if the script is gone",
                        self.label
                    );
                    findings.push(finding(job, Level::Error, message));
                }
            }
            Ok(findings)
        })
    }

    fn visit<T>(&self, work: impl AsyncFnOnce(&mut Option<Connection>) -> Result<T>) -> Result<T> {
        Driver::new()?.run(async {
            let mut open = None;
            let result = work(&mut open).await;
            Connection::close(&mut open).await;
            result
        })
    }

    async fn once<T>(
        &self,
        open: &mut Option<Connection>,
        work: impl AsyncFnOnce(&mut Connection) -> Result<T>,
    ) -> Result<T> {
        let tried = self.attempt(open, PATIENCE, async |connection, _| work(connection).await).await;
        tried.map_err(|error| self.failure(&error))
    }
}

/// The jobs of one store, and its answer for each.
pub type Answered = (Vec<Arc<Job>>, Result<Vec<JobInStore>>);

/// Asks each store what it knows of its jobs.
pub fn query(jobs: &[Arc<Job>]) -> Vec<Answered> {
    let answer = |(store, jobs): (Result<Store>, Vec<_>)| {
        let known = store.and_then(|store| store.known(&jobs));
        (jobs, known)
    };
    by_store(jobs).into_iter().map(answer).collect()
}

/// Pauses or resumes jobs, and returns this host's pauses. It blocks.
///
/// The pause of a job with a store is kept there alone, so that any host can lift it.
pub fn set_pause(state: &StateDir, jobs: &[Arc<Job>], pause: Option<Pause>) -> Result<BTreeMap<Name, Pause>> {
    for (store, jobs) in by_store(jobs) {
        store?.set_pause(&jobs, pause)?;
    }
    // A job may have been paused here before it had a store.
    let here = jobs.iter().filter(|job| job.store.lock_store.is_none() || pause.is_none());
    pauses::change(state, here.map(|job| &job.name), pause)
}
