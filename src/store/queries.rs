//! What is asked of a store outside a run: the state of jobs, and whether it is fit for use. All of it blocks.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::client::Store;
use super::records::{Keys, Records, RunState, UnsettledRun};
use super::session::Session;
use crate::model::{Event, EventKind, Holder, Job, Level, Name, Pause, RunId, Settings, Trigger, Wait, WaitingRun};

/// A run of the job, on any host, whose lease is in force.
pub struct LeasedRun {
    pub run: RunId,
    pub trigger: Trigger,
    pub slot: Option<Timestamp>,
    /// Its age is on this host's clock.
    pub holder: Holder,
}

impl Records {
    /// None if the slot is not claimed. Otherwise the host that claimed it, if that is still listed.
    pub fn claimant(&self, slot: Timestamp) -> Option<Option<&str>> {
        self.job.claims.on(slot.as_second()).map(|claim| claim.host)
    }

    pub fn latest_claim(&self) -> Option<Timestamp> {
        Timestamp::from_second(self.job.claims.latest()?).ok()
    }

    /// Since when the fleet is known to have had the job.
    pub fn known_since(&self) -> Option<Timestamp> {
        let claimed = self.job.claims.earliest().and_then(|second| Timestamp::from_second(second).ok());
        claimed.into_iter().chain(self.runs.since).min()
    }

    /// Whether the fleet has yet to decide that no host ran a slot.
    pub fn is_undecided(&self, slot: Timestamp) -> bool {
        Some(slot) > self.runs.through || self.runs.gaps.iter().any(|gap| gap.after < slot && slot <= gap.last)
    }

    /// The pause that a slot fell in, if that is the job's latest or the fleet's.
    pub fn pause_at(&self, job: &Name, slot: Timestamp) -> Option<&Pause> {
        let mut pauses = self.job.pause.iter().chain(self.fleet.pause.as_ref().and_then(|fleet| fleet.of(job)));
        pauses.find(|pause| pause.since <= slot && pause.until.is_none_or(|until| slot < until))
    }

    /// The runs whose commands are running, as far as their leases tell.
    pub fn leased_runs(&self, job: &Name) -> Vec<LeasedRun> {
        let leased = |entry: &UnsettledRun| {
            let running = entry.running().filter(|it| self.now < it.expires && delay_of(entry).is_none())?;
            let since = running.holder.since.map(|since| self.to_local_time(since));
            let holder = Holder { since, ..running.holder.clone() };
            Some(LeasedRun { run: entry.run, trigger: entry.trigger, slot: entry.slot, holder })
        };
        self.runs.unsettled.iter().filter_map(leased).chain(self.unlisted_run(job)).collect()
    }

    /// A host of 0.1.0 has only a lease, which does not name its slot. If a slot that fell due took it, that is the
    /// job's latest claim.
    fn unlisted_run(&self, job: &Name) -> Option<LeasedRun> {
        let lease =
            self.live_lease().filter(|it| it.holder.job.as_ref() == Some(job) && it.trigger != Trigger::Lock)?;
        let is_listed = self.runs.unsettled.iter().any(|entry| entry.run == lease.run)
            || self.runs.recent_ends.iter().any(|end| end.run == lease.run)
            || self.last_exit().is_some_and(|exit| exit.run == lease.run && exit.kind.is_final());
        let is_its_own = |slot: &Timestamp| self.claimant(*slot) == Some(lease.holder.host.as_deref());
        let slot = self.latest_claim().filter(is_its_own).filter(|_| lease.trigger.has_slots());
        (!is_listed).then_some(LeasedRun { run: lease.run, trigger: lease.trigger, slot, holder: lease.holder })
    }

    /// The exit that an attempt whose lease has run out will be given, unless its host reports first.
    pub fn lapsed_exit(&self, job: &Name) -> Option<Event> {
        self.runs.unsettled.iter().rev().find_map(|entry| {
            let running = entry.running().filter(|it| it.expires <= self.now && delay_of(entry).is_none())?;
            Some(Event { time: self.to_local_time(running.expires), ..self.lost_exit(entry, running, job) })
        })
    }

    /// The runs that are owed in the fleet, with their times on this host's clock.
    pub fn owed_runs(&self) -> Vec<WaitingRun> {
        let owed = |entry: &UnsettledRun| {
            let (wait, holder, until) = match &entry.state {
                RunState::Running(running) => (delay_of(entry).filter(|_| self.now < running.expires)?, None, None),
                RunState::Owed { not_before, until, .. } => {
                    let (wait, holder) = match entry.events.last().map(|event| &event.kind) {
                        _ if entry.attempt > 1 => {
                            (Wait::Retry { attempt: entry.attempt, at: self.to_local_time(*not_before) }, None)
                        }
                        Some(EventKind::Queue { wait, holder, .. }) => {
                            (wait.clone(), Some(holder.clone()).filter(|holder| *holder != Holder::default()))
                        }
                        _ => (Wait::Launch, None),
                    };
                    (wait, holder, Some(self.to_local_time(*until)))
                }
                RunState::Skipped { .. } => return None,
            };
            Some(WaitingRun { run: entry.run, trigger: entry.trigger, slot: entry.slot, wait, holder, until })
        };
        self.runs.unsettled.iter().filter_map(owed).collect()
    }
}

/// The wait of a run that keeps its lease between two attempts.
fn delay_of(entry: &UnsettledRun) -> Option<Wait> {
    let Event { time, kind: EventKind::Exit(exit), .. } = entry.events.last()? else { return None };
    let at = time.checked_add(Duration::from_millis(exit.retry_in_ms?)).ok()?;
    (exit.attempt >= entry.attempt).then_some(Wait::Retry { attempt: exit.attempt + 1, at })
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
