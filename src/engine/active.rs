//! The runs that have been launched, and the locks and places in pools that they take up.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::ledger::Ledger;
use crate::model::{Holder, Job, Name, Overlap, RunId, RunSpec, Wait};

#[derive(Default)]
pub struct ActiveRuns {
    runs: HashMap<RunId, ActiveRun>,
    /// The runs that count against each lock. A reload can make them more than one.
    by_lock: HashMap<Name, Vec<RunId>>,
    /// The runs in each pool, the earliest first.
    by_pool: HashMap<Name, Vec<RunId>>,
}

pub struct ActiveRun {
    pub spec: RunSpec,
    pub phase: Phase,
    /// Its own lock, and those that its job has been given since, by a new name or a new `lock`.
    pub locks: Vec<Name>,
    /// The same for pools.
    pub pools: Vec<Name>,
    /// What it had as a [`super::wait_list::Waiter`], in case it becomes one again.
    pub order: i64,
    pub returns: u32,
    /// The uptime since which it has been running.
    pub started: Option<Duration>,
    job: JobIdentity,
}

/// What recognises a run's job after it has been renamed. See [`Job::fingerprints`].
pub enum JobIdentity {
    /// The job itself, whose fingerprints are worked out only if they are needed.
    Job(Arc<Job>),
    /// All that is known of the job of a run that an earlier daemon started.
    Fingerprints(Vec<u64>),
}

/// How far a launched run has come.
pub enum Phase {
    /// Its runner may yet find the lock busy. So until this uptime, no other run is skipped because of it.
    Launched { grace_until: Duration },
    /// It waits for a runner, or in its runner for a holder that is not in the registry.
    Waiting(Wait, Holder),
    /// It has the lock, and is named as this holder.
    Running(Holder),
}

impl ActiveRun {
    pub fn new(spec: RunSpec, job: JobIdentity, phase: Phase) -> Self {
        let started = matches!(phase, Phase::Running(_)).then_some(spec.due);
        Self { spec, phase, locks: Vec::new(), pools: Vec::new(), order: 0, returns: 0, started, job }
    }

    fn name(&self, context: &Context) -> Holder {
        let (host, job, run) = (Some(context.host.clone()), Some(self.spec.job.clone()), Some(self.spec.run));
        match &self.phase {
            Phase::Running(holder) => Holder { job, ..holder.clone() },
            // There is no process to name yet.
            Phase::Waiting(..) | Phase::Launched { .. } => Holder { host, job, run, ..Holder::default() },
        }
    }
}

impl ActiveRuns {
    pub fn get(&self, run: RunId) -> Option<&ActiveRun> {
        self.runs.get(&run)
    }

    pub fn get_mut(&mut self, run: RunId) -> Option<&mut ActiveRun> {
        self.runs.get_mut(&run)
    }

    pub fn iter(&self) -> impl Iterator<Item = &ActiveRun> {
        self.runs.values()
    }

    /// The ids of the chosen runs. They are sorted, so that a simulation replays the same way.
    pub fn ids(&self, is_chosen: impl Fn(&ActiveRun) -> bool) -> Vec<RunId> {
        let mut ids: Vec<RunId> = self.iter().filter(|run| is_chosen(run)).map(|run| run.spec.run).collect();
        ids.sort_unstable();
        ids
    }

    pub fn under_lock(&self, lock: &Name) -> impl Iterator<Item = &ActiveRun> {
        self.by_lock.get(lock).into_iter().flatten().map(|run| &self.runs[run])
    }

    pub fn is_locked(&self, lock: &Name) -> bool {
        self.by_lock.contains_key(lock)
    }

    pub fn is_full(&self, context: &Context, pool: &Name) -> bool {
        let size = context.table.pools.get(pool).copied().unwrap_or(u32::MAX);
        self.places_taken(pool) >= size as usize
    }

    pub fn places_taken(&self, pool: &Name) -> usize {
        self.by_pool.get(pool).map_or(0, Vec::len)
    }

    pub fn insert(&mut self, run: ActiveRun) {
        self.runs.entry(run.spec.run).or_insert(run);
    }

    pub fn remove(&mut self, run: RunId) -> Option<ActiveRun> {
        let removed = self.runs.remove(&run)?;
        for (by_name, names) in [(&mut self.by_lock, &removed.locks), (&mut self.by_pool, &removed.pools)] {
            for name in names {
                let others = by_name.get_mut(name).expect("a run is listed under each of its names");
                others.retain(|other| *other != run);
                if others.is_empty() {
                    by_name.remove(name);
                }
            }
        }
        Some(removed)
    }

    /// Makes each run count against the lock and pool that its job has now. If the job's name is gone, that is its edited
    /// line, and any other job that it may have been renamed to.
    pub fn follow_jobs(&mut self, context: &Context, ledger: &Ledger, runs: &[RunId]) {
        let table = &context.table;
        let by_fingerprint = std::cell::LazyCell::new(|| {
            let pairs = table.jobs.iter().flat_map(|job| job.fingerprints().into_iter().map(move |hash| (hash, job)));
            pairs.collect::<Vec<_>>()
        });
        for run in runs {
            let active = &self.runs[run];
            if let Some(job) = table.job(&active.spec.job) {
                self.count_against_job(*run, job);
                continue;
            }
            let edited = table.job(ledger.present_name(&active.spec.job));
            let fingerprints = match &active.job {
                JobIdentity::Job(job) => job.fingerprints(),
                JobIdentity::Fingerprints(fingerprints) => fingerprints.clone(),
            };
            // A job with the same command that was in the table before the run began is another job, not a new name.
            let began = context.now.wall - context.now.uptime.saturating_sub(active.spec.due);
            // So is the edit of another line, once the run's own line is known.
            let is_new = |job: &Job| {
                if table.earlier_names.contains_key(&job.name) {
                    return edited.is_none();
                }
                ledger.slots(&job.name).is_none_or(|it| it.since >= began)
            };
            let similar = by_fingerprint.iter().filter(|(hash, job)| fingerprints.contains(hash) && is_new(job));
            for job in edited.into_iter().chain(similar.map(|(_, job)| *job)) {
                self.count_against_job(*run, job);
            }
        }
    }

    pub fn count_against_job(&mut self, run: RunId, job: &Job) {
        if job.locking.overlap != Overlap::Allow {
            self.count_against_lock(run, &job.lock);
        }
        if let Some(pool) = &job.locking.pool {
            self.count_against_pool(run, pool);
        }
    }

    pub fn count_against_pool(&mut self, run: RunId, pool: &Name) {
        if let Some(active) = self.runs.get_mut(&run).filter(|active| !active.pools.contains(pool)) {
            active.pools.push(pool.clone());
            self.by_pool.entry(pool.clone()).or_default().push(run);
        }
    }

    pub fn count_against_lock(&mut self, run: RunId, lock: &Name) {
        if let Some(active) = self.runs.get_mut(&run).filter(|active| !active.locks.contains(lock)) {
            active.locks.push(lock.clone());
            self.by_lock.entry(lock.clone()).or_default().push(run);
        }
    }

    /// Whom to name to a run that finds this lock busy.
    pub fn lock_holder(&self, context: &Context, lock: &Name) -> Holder {
        let reported = self.under_lock(lock).find_map(|run| match &run.phase {
            Phase::Running(holder) | Phase::Waiting(Wait::Lock, holder) => Some(holder.clone()),
            Phase::Waiting(..) | Phase::Launched { .. } => None,
        });
        reported.or_else(|| self.under_lock(lock).next().map(|run| run.name(context))).unwrap_or_default()
    }

    /// The run that has been in a pool for longest.
    pub fn pool_holder(&self, context: &Context, pool: &Name) -> Holder {
        self.by_pool.get(pool).and_then(|runs| runs.first()).map(|run| self.runs[run].name(context)).unwrap_or_default()
    }
}
