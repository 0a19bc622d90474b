//! The run registry: the runs that have been launched, and those that wait. It carries out what [`Admission`] decides.
//!
//! A run is launched only when the registry has no other run under its lock. The runner still has to take the lock
//! itself, which is what excludes everything that the registry does not know. No run waits for a lock that is free or a
//! pool that has room, so a new run never passes one that waits.

use std::sync::Arc;
use std::time::Duration;

use super::active::{ActiveRun, ActiveRuns, JobIdentity, Phase};
use super::admission::{Admission, Decision, LAUNCH_TIMEOUT};
use super::context::Context;
use super::interface::Action;
use super::ledger::Ledger;
use super::wait_list::{Place, Standing, WaitList, Waiter};
use crate::model::{EventKind, Holder, Job, Name, Reason, RunId, RunSpec, StopMode, Trigger, Wait, WaitingRun};

/// A run that its runner gives back is launched again after a delay, which doubles between these.
const RETURN_DELAY: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(5));

#[derive(Default)]
pub struct Registry {
    pub(super) active: ActiveRuns,
    waiting: WaitList,
    last_order: i64,
}

impl Registry {
    /// The runs that have been launched.
    pub fn launched(&self) -> impl Iterator<Item = (&RunSpec, &Phase)> {
        self.active.iter().map(|run| (&run.spec, &run.phase))
    }

    /// Every run, the launched ones first. A worker that waits to be started is left out, since it is no run to stop.
    pub fn all(&self) -> impl Iterator<Item = &RunSpec> {
        self.launched().map(|(spec, _)| spec).chain(self.waiting().filter(|spec| spec.trigger != Trigger::Always))
    }

    /// The runs that have not been launched.
    pub fn waiting(&self) -> impl Iterator<Item = &RunSpec> {
        self.waiting.iter().map(|(run, _)| &run.spec)
    }

    pub fn contains(&self, run: RunId) -> bool {
        self.active.get(run).is_some() || self.waiting.contains(run)
    }

    /// A launched run as it now stands.
    pub fn spec(&self, run: RunId) -> Option<&RunSpec> {
        self.active.get(run).map(|run| &run.spec)
    }

    /// How many of a pool's places are taken.
    pub fn places_taken(&self, pool: &Name) -> usize {
        self.active.places_taken(pool)
    }

    pub fn is_running(&self, run: RunId) -> bool {
        self.active.get(run).is_some_and(|run| matches!(run.phase, Phase::Running(_)))
    }

    /// Whether the run has been launched, and has said that it waits.
    pub fn is_waiting_in_runner(&self, run: RunId) -> bool {
        self.active.get(run).is_some_and(|run| matches!(run.phase, Phase::Waiting(..)))
    }

    /// Whether some runner has yet to say if its run starts.
    pub fn is_launching(&self) -> bool {
        self.active.iter().any(|run| !matches!(run.phase, Phase::Running(_)))
    }

    pub(super) fn has_room_for(&self, context: &Context, job: &Job) -> bool {
        !self.active.is_locked(&job.lock)
            && !job.locking.pool.as_ref().is_some_and(|pool| self.active.is_full(context, pool))
    }

    pub(super) fn has_waiting_worker(&self, job: &Name) -> bool {
        self.waiting.of_job(job).any(|run| run.spec.trigger == Trigger::Always)
    }

    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.waiting.next_timer()
    }

    /// The runs that have not started, each with its place in the order.
    pub(super) fn unstarted(&self, context: &Context, ledger: &Ledger) -> Vec<(i64, Name, WaitingRun)> {
        let describe = |order, spec: &RunSpec, wait, holder| {
            let until = spec.wait_until.filter(|_| spec.trigger != Trigger::Always).map(|at| context.wall_time_of(at));
            (
                order,
                spec.job.clone(),
                WaitingRun { run: spec.run, trigger: spec.trigger, slot: spec.slot, wait, holder, until },
            )
        };
        let admission = self.admission(context, ledger);
        let here = self.waiting.iter().filter(|(_, place)| **place != Place::Pause);
        let here = here.map(|(run, _)| describe(run.order, &run.spec, run.wait.clone(), admission.holder(run)));
        // The log can show a start before the runner has reported it.
        let has_started = |run: RunId| ledger.open_runs().get(&run).is_some_and(|open| open.retry_after.is_none());
        let launched = self.active.iter().filter(|run| !has_started(run.spec.run)).filter_map(|run| match &run.phase {
            Phase::Launched { .. } => Some(describe(run.order, &run.spec, Wait::Launch, None)),
            Phase::Waiting(wait, holder) => {
                Some(describe(run.order, &run.spec, wait.clone(), Some(holder.clone()).filter(|_| wait.is_lock())))
            }
            Phase::Running(_) => None,
        });
        here.chain(launched).collect()
    }

    /// Takes in a run that has just fallen due, or been asked for.
    pub(super) fn admit(&mut self, context: &mut Context, ledger: &Ledger, spec: RunSpec) {
        let run = self.waiter(spec, Standing::New);
        self.decide(context, ledger, run);
    }

    /// Takes in a run that is waiting already, for this reason. It does not start before the uptime `not_before`.
    pub(super) fn resume(
        &mut self,
        context: &mut Context,
        ledger: &Ledger,
        spec: RunSpec,
        wait: Wait,
        not_before: Duration,
    ) {
        let run = Waiter { wait, not_before, ..self.waiter(spec, Standing::Queued) };
        self.decide(context, ledger, run);
    }

    /// Adds a run that is already running.
    pub(super) fn adopt(&mut self, spec: RunSpec, lock: Option<Name>, fingerprints: Vec<u64>, holder: Holder) {
        let (run, pool) = (spec.run, spec.pool.clone());
        // Its runner has attached late, after the run had been taken up from the log.
        self.waiting.remove(run);
        self.active.insert(ActiveRun::new(spec, JobIdentity::Fingerprints(fingerprints), Phase::Running(holder)));
        if let Some(lock) = lock {
            self.active.count_against_lock(run, &lock);
        }
        if let Some(pool) = pool {
            self.active.count_against_pool(run, &pool);
        }
    }

    /// For a run whose runner has logged its `queue` event.
    pub(super) fn note_queue_logged(&mut self, run: RunId) {
        if let Some(active) = self.active.get_mut(run) {
            active.spec.queued = true;
        }
    }

    pub(super) fn set_phase(&mut self, context: &mut Context, ledger: &Ledger, run: RunId, phase: Phase) {
        let Some(active) = self.active.get_mut(run) else { return };
        match &phase {
            Phase::Running(_) => active.started = active.started.or(Some(context.now.uptime)),
            Phase::Waiting(wait, holder) => {
                let timeout = context.table.job(&active.spec.job).map(|job| job.locking.queue_timeout);
                if let Some(timeout) = timeout.filter(|_| active.spec.is_owed()) {
                    active.spec.wait_until.get_or_insert(active.spec.due + timeout);
                    // Having waited, it waits for its store for as long as for anything else.
                    active.spec.store_until = active.spec.store_until.max(active.spec.wait_until);
                }
                log_queue(context, &mut active.spec, wait, holder.clone(), 1);
            }
            Phase::Launched { .. } => {}
        }
        active.phase = phase;
        for lock in active.locks.clone() {
            self.decide_at(context, ledger, &Place::Undecided(lock));
        }
    }

    /// Removes a run that is over, launches whatever waited for it, and returns it.
    pub(super) fn end(&mut self, context: &mut Context, ledger: &Ledger, run: RunId) -> Option<ActiveRun> {
        self.expire_timers(context, ledger);
        let ended = self.active.remove(run)?;
        self.fill_places_of(context, ledger, &ended);
        Some(ended)
    }

    /// See [`super::Input::Blocked`].
    pub(super) fn take_back(
        &mut self,
        context: &mut Context,
        ledger: &Ledger,
        run: RunId,
        cause: (Wait, Option<Holder>),
        queued: bool,
    ) {
        let Some(mut active) = self.active.remove(run) else { return };
        let ((wait, outside_holder), mut spec) = (cause, active.spec.clone());
        spec.queued |= queued;
        if let Wait::Store { .. } = wait {
            spec.wait_until = spec.store_until.or(spec.wait_until);
        }
        let standing = if spec.queued || spec.trigger == Trigger::Always { Standing::Queued } else { Standing::New };
        let delay = RETURN_DELAY.0.saturating_mul(1 << active.returns.min(16)).min(RETURN_DELAY.1);
        let not_before = if wait == Wait::Daemon { Duration::ZERO } else { context.now.uptime + delay };
        active.returns += 1;
        let run =
            Waiter { spec, order: active.order, standing, wait, outside_holder, not_before, returns: active.returns };
        self.decide(context, ledger, run);
        self.fill_places_of(context, ledger, &active);
    }

    pub(super) fn expire_timers(&mut self, context: &mut Context, ledger: &Ledger) {
        while let Some(run) = self.waiting.take_expired(context.now.uptime) {
            self.decide(context, ledger, run);
        }
    }

    /// Skips a run that has not been launched, and says whether there was one.
    pub(super) fn skip_waiting(&mut self, context: &mut Context, run: RunId, skip: EventKind) -> bool {
        let Some(waiter) = self.waiting.remove(run) else { return false };
        context.log(&waiter.spec, skip);
        true
    }

    /// Decides again on the chosen runs that wait here, and signals those that wait in their runner and no longer should.
    pub(super) fn reconsider(
        &mut self,
        context: &mut Context,
        ledger: &Ledger,
        is_chosen: impl Fn(&RunSpec) -> bool,
        in_runner: impl Fn(&Context, &RunSpec) -> Option<StopMode>,
    ) {
        for run in self.waiting.take(|run| is_chosen(&run.spec)) {
            self.decide(context, ledger, run);
        }
        for run in self.active.ids(|run| matches!(run.phase, Phase::Waiting(..))) {
            let mode = self.spec(run).and_then(|spec| in_runner(context, spec));
            context.actions.extend(mode.map(|mode| Action::Stop(run, mode)));
        }
    }

    pub(super) fn decide_at(&mut self, context: &mut Context, ledger: &Ledger, place: &Place) {
        for run in self.waiting.take_at(place) {
            self.decide(context, ledger, run);
        }
    }

    fn waiter(&mut self, spec: RunSpec, standing: Standing) -> Waiter {
        self.last_order += 1;
        let order = self.last_order;
        Waiter {
            spec,
            order,
            standing,
            wait: Wait::Launch,
            outside_holder: None,
            not_before: Duration::ZERO,
            returns: 0,
        }
    }

    fn admission<'a>(&'a self, context: &'a Context, ledger: &'a Ledger) -> Admission<'a> {
        Admission { context, ledger, active: &self.active, waiting: &self.waiting }
    }

    /// Gives what a run has freed to those that wait for it, in order.
    fn fill_places_of(&mut self, context: &mut Context, ledger: &Ledger, ended: &ActiveRun) {
        loop {
            let free_locks = ended.locks.iter().filter(|lock| !self.active.is_locked(lock));
            let places = free_locks.flat_map(|lock| [Place::Lock(lock.clone()), Place::Undecided(lock.clone())]);
            let pools = ended.pools.iter().filter(|pool| !self.active.is_full(context, pool));
            let places = places.chain(pools.map(|pool| Place::Pool(pool.clone())));
            let next = places.filter_map(|place| self.waiting.first_at(&place)).min();
            let Some(run) = next.and_then(|(_, run)| self.waiting.remove(run)) else { return };
            self.decide(context, ledger, run);
        }
    }

    fn decide(&mut self, context: &mut Context, ledger: &Ledger, mut run: Waiter) {
        // An edited worker has been given a run of its own.
        if let Some(job) =
            ledger.successor(&context.table, &run.spec.job).filter(|_| run.spec.trigger != Trigger::Always)
        {
            run.spec.job = job.clone();
        }
        let admission = self.admission(context, ledger);
        match admission.decide(&mut run) {
            Decision::Launch(job) => self.launch(context, job, run),
            Decision::Wait { place, timer } => {
                if run.standing == Standing::Queued && !run.spec.queued {
                    let holder = admission.holder(&run).unwrap_or_default();
                    // The first in a lock's queue waits in its runner when the holder is not in the registry.
                    let in_runners = match &place {
                        Place::Lock(lock) => {
                            self.active.under_lock(lock).filter(|it| matches!(it.phase, Phase::Waiting(..))).count()
                        }
                        _ => 0,
                    };
                    let ahead = if matches!(place, Place::Lock(_) | Place::Pool(_)) {
                        self.waiting.count_at(&place)
                    } else {
                        0
                    };
                    log_queue(context, &mut run.spec, &run.wait, holder, (ahead + in_runners) as u32 + 1);
                }
                self.waiting.insert(run, place, timer);
            }
            Decision::Replace { job, runs, timer } => {
                let holder = admission.holder(&run);
                context.actions.extend(runs.into_iter().map(|run| Action::Stop(run, StopMode::Replace)));
                let is_replacement = |older: &&Waiter| matches!(older.standing, Standing::Replacement(_));
                let older: Vec<RunId> =
                    self.waiting.of_job(&job.name).filter(is_replacement).map(|it| it.spec.run).collect();
                for older in older.into_iter().filter_map(|older| self.waiting.remove(older)) {
                    context.log(&older.spec, EventKind::skip(Reason::Busy, holder.clone()));
                }
                // It goes before all that wait.
                run.order = -run.order.abs();
                self.waiting.insert(run, Place::Lock(job.lock.clone()), Some(timer));
            }
            Decision::Skip(skip) => context.log(&run.spec, skip),
            Decision::Leave => log_queue(context, &mut run.spec, &run.wait, Holder::default(), 1),
        }
    }

    fn launch(&mut self, context: &mut Context, job: Arc<Job>, run: Waiter) {
        let Waiter { mut spec, order, returns, standing, .. } = run;
        if standing == Standing::Queued && spec.is_owed() {
            // Having waited, it waits for its store for as long as for anything else.
            spec.store_until = spec.store_until.max(spec.wait_until);
        }
        spec.pool.clone_from(&job.locking.pool);
        let phase = Phase::Launched { grace_until: context.now.uptime + LAUNCH_TIMEOUT };
        let mut active = ActiveRun::new(spec.clone(), JobIdentity::Job(job.clone()), phase);
        (active.order, active.returns) = (order, returns);
        self.active.insert(active);
        self.active.count_against_job(spec.run, &job);
        context.actions.push(Action::Launch(job, spec));
    }
}

fn log_queue(context: &mut Context, spec: &mut RunSpec, wait: &Wait, holder: Holder, position: u32) {
    if let Some(event) = spec.begin_wait(holder, position, wait.clone(), (context.now.wall, context.now.uptime)) {
        context.log(spec, event);
    }
}
