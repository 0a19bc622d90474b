//! The run registry: the runs that have been launched, and for each lock the runs that wait for it.
//!
//! A run is launched only when the registry has no other run under its lock. The runner still has to take the lock
//! itself, which is what excludes everything that the registry does not know.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use super::context::Context;
use super::interface::Action;
use super::ledger::Ledger;
use super::lock_queue::{LockQueue, WaitingRun};
use crate::model::{EventKind, Holder, Job, Name, Overlap, Reason, RunId, RunSpec, StopMode, Trigger};

/// How long other runs wait to learn whether a runner that has just been launched gets the lock.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Registry {
    runs: HashMap<RunId, ActiveRun>,
    /// A lock has an entry only while some run has it or wants it.
    queues: HashMap<Name, LockQueue>,
    /// Each queue's timer, in order.
    timers: BTreeSet<(Duration, Name)>,
}

/// A run that has a runner.
struct ActiveRun {
    spec: RunSpec,
    /// Its own lock, and those that its job has been given since, by a new name or a new `lock`.
    locks: Vec<Name>,
    job: JobIdentity,
    phase: Phase,
}

/// What recognises a run's job after it has been renamed. See [`Job::fingerprints`].
enum JobIdentity {
    /// The job itself, whose fingerprints are worked out only if they are needed.
    Job(Arc<Job>),
    /// All that is known of the job of a run that an earlier daemon started.
    Fingerprints(Vec<u64>),
}

/// How far a launched run has come.
pub enum Phase {
    /// Its runner may yet find the lock busy. So until this uptime, no other run is skipped because of it.
    Launched { grace_until: Duration },
    /// Its runner waits for this holder, which is not in the registry.
    Waiting(Holder),
    /// It has the lock, and is named as this holder.
    Running(Holder),
}

impl Registry {
    /// The runs that have been launched.
    pub fn launched(&self) -> impl Iterator<Item = (&RunSpec, &Phase)> {
        self.runs.values().map(|run| (&run.spec, &run.phase))
    }

    /// The runs that wait for their turn at a lock.
    pub fn queued(&self) -> impl Iterator<Item = &RunSpec> {
        self.queues.values().flat_map(|queue| &queue.waiting).map(|waiting| &waiting.spec)
    }

    /// Every run, the launched ones first.
    pub fn all(&self) -> impl Iterator<Item = &RunSpec> {
        let undecided = self.queues.values().flat_map(|queue| &queue.undecided);
        self.launched().map(|(spec, _)| spec).chain(self.queued()).chain(undecided)
    }

    pub fn is_running(&self, run: RunId) -> bool {
        self.runs.get(&run).is_some_and(|run| matches!(run.phase, Phase::Running(_)))
    }

    /// Whether some runner has yet to say if its run starts.
    pub fn is_launching(&self) -> bool {
        self.runs.values().any(|run| !matches!(run.phase, Phase::Running(_)))
    }

    pub(super) fn is_free(&self, lock: &Name) -> bool {
        !self.queues.contains_key(lock)
    }

    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// Launches, queues or skips a run.
    pub(super) fn admit(&mut self, context: &mut Context, job: Arc<Job>, mut spec: RunSpec) {
        if job.locking.overlap == Overlap::Allow {
            return self.launch(context, job, spec);
        }
        if job.locking.overlap == Overlap::Queue && spec.trigger != Trigger::Manual {
            spec.wait_until = Some(spec.due + job.locking.queue_timeout);
        }
        self.queues.entry(job.lock.clone()).or_default().undecided.push_back(spec);
        self.decide(context, &job.lock);
    }

    /// Adds a run that is already running.
    pub(super) fn adopt(&mut self, spec: RunSpec, lock: Option<Name>, fingerprints: Vec<u64>, holder: Holder) {
        let (run, job) = (spec.run, JobIdentity::Fingerprints(fingerprints));
        self.runs.entry(run).or_insert(ActiveRun { spec, locks: Vec::new(), job, phase: Phase::Running(holder) });
        if let Some(lock) = lock {
            self.count_against(run, &lock);
        }
    }

    pub(super) fn set_phase(&mut self, context: &mut Context, run: RunId, phase: Phase) {
        let Some(run) = self.runs.get_mut(&run) else { return };
        run.phase = phase;
        for lock in run.locks.clone() {
            self.decide(context, &lock);
        }
    }

    /// Removes a run that is over, and launches whichever waits next.
    pub(super) fn end(&mut self, context: &mut Context, run: RunId) {
        self.expire_timers(context);
        let Some(ended) = self.runs.remove(&run) else { return };
        for lock in ended.locks {
            self.queues.entry(lock.clone()).or_default().active.retain(|other| *other != run);
            self.decide(context, &lock);
        }
    }

    pub(super) fn expire_timers(&mut self, context: &mut Context) {
        while let Some((_, lock)) = self.timers.first().filter(|(at, _)| *at <= context.now.uptime).cloned() {
            self.decide(context, &lock);
        }
    }

    /// Stops a run that has been launched, or skips one that has not.
    pub(super) fn stop(&mut self, context: &mut Context, run: RunId, mode: StopMode) {
        if self.runs.contains_key(&run) {
            context.actions.push(Action::Stop(run, mode));
        } else {
            self.cancel_waiting(context, Reason::Cancelled, |spec| spec.run == run);
        }
    }

    /// Skips the chosen runs among those that wait, here or in their runner.
    pub(super) fn cancel_waiting(
        &mut self,
        context: &mut Context,
        reason: Reason,
        is_chosen: impl Fn(&RunSpec) -> bool,
    ) {
        for spec in self.take_unlaunched(|_, spec| is_chosen(spec)) {
            context.log(&spec, EventKind::skip(reason, None));
        }
        let mode = if reason == Reason::Paused { StopMode::Pause } else { StopMode::IfWaiting };
        self.cancel_in_runners(context, mode, is_chosen);
    }

    /// Follows the context's new table, and leaves running runs alone. Returns the waiting runs that no longer belong
    /// in their queue, which the caller must admit again.
    pub(super) fn change_table(&mut self, context: &mut Context, ledger: &Ledger) -> Vec<RunSpec> {
        let table = context.table.clone();
        let mut runs: Vec<RunId> = self.runs.keys().copied().collect();
        runs.sort_unstable();
        self.follow_jobs(context, ledger, &runs);
        self.cancel_in_runners(context, StopMode::IfWaiting, |spec| table.job(&spec.job).is_none());
        let belongs =
            |lock: &Name, job: &Job| job.lock == *lock && job.timing.enabled && job.locking.overlap != Overlap::Allow;
        self.take_unlaunched(|lock, spec| !table.job(&spec.job).is_some_and(|job| belongs(lock, job)))
    }

    /// Makes each run count against the lock that its job has now. If the job's name is gone, that is the lock of any
    /// job that it may have been renamed to.
    pub(super) fn follow_jobs(&mut self, context: &Context, ledger: &Ledger, runs: &[RunId]) {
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
            let fingerprints = match &active.job {
                JobIdentity::Job(job) => job.fingerprints(),
                JobIdentity::Fingerprints(fingerprints) => fingerprints.clone(),
            };
            // A job with the same command that was in the table before the run began is another job, not a new name.
            let began = context.now.wall - context.now.uptime.saturating_sub(active.spec.due);
            for (fingerprint, job) in by_fingerprint.iter() {
                if fingerprints.contains(fingerprint)
                    && ledger.slots(&job.name).is_none_or(|slots| slots.since >= began)
                {
                    self.count_against_job(*run, job);
                }
            }
        }
    }

    fn launch(&mut self, context: &mut Context, job: Arc<Job>, spec: RunSpec) {
        let phase = Phase::Launched { grace_until: context.now.uptime + LAUNCH_TIMEOUT };
        let run = ActiveRun { spec: spec.clone(), locks: Vec::new(), job: JobIdentity::Job(job.clone()), phase };
        self.runs.insert(spec.run, run);
        self.count_against_job(spec.run, &job);
        context.actions.push(Action::Launch(job, spec));
    }

    fn count_against_job(&mut self, run: RunId, job: &Job) {
        if job.locking.overlap != Overlap::Allow {
            self.count_against(run, &job.lock);
        }
    }

    fn count_against(&mut self, run: RunId, lock: &Name) {
        if let Some(active) = self.runs.get_mut(&run).filter(|active| !active.locks.contains(lock)) {
            active.locks.push(lock.clone());
            self.queues.entry(lock.clone()).or_default().active.push(run);
        }
    }

    /// Makes every decision that a lock's queue allows now, and sets its timer for the next.
    fn decide(&mut self, context: &mut Context, lock: &Name) {
        let Some(mut queue) = self.queues.remove(lock) else { return };
        if let Some(at) = queue.timer.take() {
            self.timers.remove(&(at, lock.clone()));
        }
        if let Some(next) = queue.take_next() {
            self.queues.insert(lock.clone(), queue);
            self.launch(context, job_of(context, &next), next);
            // The runs behind it now find the lock busy.
            self.decide(context, lock);
        } else if !queue.active.is_empty() {
            self.decide_while_busy(context, &mut queue);
            if let Some(at) = queue.timer {
                self.timers.insert((at, lock.clone()));
            }
            self.queues.insert(lock.clone(), queue);
        }
    }

    fn decide_while_busy(&self, context: &mut Context, queue: &mut LockQueue) {
        let (now, holder) = (context.now.uptime, self.holder(context, queue));
        for expired in queue.take_waiting(|waiting| waiting.deadline <= now) {
            let reason = if expired.is_replacement { Reason::Busy } else { Reason::QueueTimeout };
            context.log(&expired.spec, EventKind::skip(reason, Some(holder.clone())));
        }
        let counts_as_busy_from = |run: &RunId| match self.runs[run].phase {
            Phase::Launched { grace_until } => grace_until,
            Phase::Waiting(_) | Phase::Running(_) => now,
        };
        let busy_from = queue.active.iter().map(counts_as_busy_from).min().unwrap_or(now);
        if busy_from <= now {
            while let Some(spec) = queue.undecided.pop_front() {
                self.apply_overlap(context, queue, spec, &holder);
            }
        }
        let next_decision = queue.undecided.front().map(|_| busy_from);
        queue.timer = queue.waiting.iter().map(|waiting| waiting.deadline).chain(next_decision).min();
    }

    /// Applies the job's `overlap` to a run whose lock is busy.
    fn apply_overlap(&self, context: &mut Context, queue: &mut LockQueue, mut spec: RunSpec, holder: &Holder) {
        let (job, is_manual) = (job_of(context, &spec), spec.trigger == Trigger::Manual);
        let skip = |reason| EventKind::skip(reason, Some(holder.clone()));
        if !is_manual && job.locking.overlap == Overlap::Replace && self.can_replace(context, queue, &job) {
            context.actions.extend(queue.active.iter().map(|run| Action::Stop(*run, StopMode::Replace)));
            for older in queue.take_waiting(|older| older.spec.job == job.name && older.is_replacement) {
                context.log(&older.spec, skip(Reason::Busy));
            }
            let deadline = context.now.uptime + job.supervision.kill_delay() + LAUNCH_TIMEOUT;
            return queue.waiting.push_front(WaitingRun { spec, deadline, is_replacement: true });
        }
        let Some(deadline) = spec.wait_until else { return context.log(&spec, skip(Reason::Busy)) };

        // The first in the queue waits in its runner when the holder is not in the registry.
        let in_runner =
            queue.active.iter().map(|run| &self.runs[run]).filter(|run| matches!(run.phase, Phase::Waiting(_)));
        let ahead: Vec<&RunSpec> =
            in_runner.map(|run| &run.spec).chain(queue.waiting.iter().map(|waiting| &waiting.spec)).collect();
        let own_slots = ahead.iter().filter(|other| other.job == job.name && other.trigger != Trigger::Manual).count();
        if !is_manual && own_slots >= job.locking.queue_limit as usize {
            return context.log(&spec, skip(Reason::QueueFull));
        }
        if !spec.queued {
            spec.queued = true;
            context.log(
                &spec,
                EventKind::Queue {
                    holder: holder.clone(),
                    position: ahead.len() as u32 + 1,
                    wait: Default::default(),
                    until: None,
                },
            );
        }
        queue.waiting.push_back(WaitingRun { spec, deadline, is_replacement: false });
    }

    /// Whether the lock is held only by running runs of this job, under its present name or an earlier one.
    fn can_replace(&self, context: &Context, queue: &LockQueue, job: &Job) -> bool {
        queue.active.iter().map(|run| &self.runs[run]).all(|run| {
            let was_renamed = context.table.job(&run.spec.job).is_none() && run.locks[0] != job.lock;
            (run.spec.job == job.name || was_renamed) && matches!(run.phase, Phase::Running(_))
        })
    }

    /// Whom to name to a run that finds this lock busy.
    fn holder(&self, context: &Context, queue: &LockQueue) -> Holder {
        for run in &queue.active {
            if let Phase::Running(holder) | Phase::Waiting(holder) = &self.runs[run].phase {
                return holder.clone();
            }
        }
        // No runner has reported yet, so there is no process to name.
        let Some(starting) = queue.active.first().map(|run| &self.runs[run].spec) else { return Holder::default() };
        Holder {
            host: Some(context.host.clone()),
            job: Some(starting.job.clone()),
            run: Some(starting.run),
            ..Holder::default()
        }
    }

    fn cancel_in_runners(&self, context: &mut Context, mode: StopMode, is_chosen: impl Fn(&RunSpec) -> bool) {
        let waiting = self.launched().filter(|(spec, phase)| matches!(phase, Phase::Waiting(_)) && is_chosen(spec));
        // Sorted, so that a simulation replays the same way.
        let runs: BTreeSet<RunId> = waiting.map(|(spec, _)| spec.run).collect();
        context.actions.extend(runs.into_iter().map(|run| Action::Stop(run, mode)));
    }

    /// Removes the chosen runs from every queue, and returns them oldest first. `is_chosen` is given the lock's name too.
    fn take_unlaunched(&mut self, is_chosen: impl Fn(&Name, &RunSpec) -> bool) -> Vec<RunSpec> {
        let mut taken = Vec::new();
        for (lock, queue) in &mut self.queues {
            taken.extend(queue.take_unlaunched(|spec| is_chosen(lock, spec)));
        }
        taken.sort_unstable_by_key(|spec| (spec.due, spec.run));
        taken
    }
}

fn job_of(context: &Context, spec: &RunSpec) -> Arc<Job> {
    context.table.job(&spec.job).expect("a change of table takes the runs of removed jobs out of the queues").clone()
}
