//! The one decision about a run that has not been launched: it starts, it waits for a reason, or it is skipped.
//!
//! It is made when the run falls due, and again whenever what it waits for may have changed. In order, a run needs to
//! be wanted, to be within its time to wait, to have its delays behind it, its lock, and a place in its pool.

use std::sync::Arc;
use std::time::Duration;

use super::active::{ActiveRuns, Phase};
use super::context::{Context, Stage};
use super::ledger::Ledger;
use super::wait_list::{Place, Standing, WaitList, Waiter};
use crate::model::{EventKind, Holder, Job, Name, Overlap, Reason, RunId, Skip, Trigger, Wait};

/// How long other runs wait to learn whether a runner that has just been launched gets the lock.
pub const LAUNCH_TIMEOUT: Duration = Duration::from_secs(5);
/// A run that catches up waits for the boot for this long at most.
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);

pub enum Decision {
    Launch(Arc<Job>),
    /// `timer` is the uptime at which to decide again.
    Wait {
        place: Place,
        timer: Option<Duration>,
    },
    /// The same at its lock, and these runs are to be stopped for it.
    Replace {
        job: Arc<Job>,
        runs: Vec<RunId>,
        timer: Duration,
    },
    Skip(EventKind),
    /// It leaves the registry, and stays owed if it is.
    Leave,
}

/// All that a decision depends on.
pub struct Admission<'a> {
    pub context: &'a Context,
    pub ledger: &'a Ledger,
    pub active: &'a ActiveRuns,
    pub waiting: &'a WaitList,
}

impl Admission<'_> {
    /// Also notes in `run` why it waits, and for how long it may.
    pub fn decide(&self, run: &mut Waiter) -> Decision {
        let (context, trigger) = (self.context, run.spec.trigger);
        let is_wanted = |job: &&Arc<Job>| match trigger {
            Trigger::Manual => true,
            Trigger::Always => job.timing.enabled && job.is_worker(),
            _ => job.timing.enabled,
        };
        let Some(job) = context.table.job(&run.spec.job).filter(is_wanted) else {
            // A file that cannot be read at start-up removes no job.
            let may_return = context.table.incomplete && run.spec.is_resumed;
            return if trigger == Trigger::Always || may_return {
                Decision::Leave
            } else {
                skip(Reason::Cancelled, None)
            };
        };
        if context.stage == Stage::Stopping {
            return self.at_shutdown(run, job);
        }
        if let Some(paused) = context.skip_if_paused(&run.spec) {
            let until = context.pause_of(&job.name).and_then(|pause| pause.until);
            let timer =
                until.map(|until| context.uptime_of(until, Duration::from_secs(3600)) + Duration::from_millis(1));
            return if trigger == Trigger::Always {
                Decision::Wait { place: Place::Pause, timer }
            } else {
                Decision::Skip(paused)
            };
        }
        // A success in the future is from before the clock was set back.
        let last_success = self.ledger.last_success(&job.name).filter(|at| *at <= context.now.wall);
        if trigger == Trigger::CatchUp && run.spec.attempt == 1 && last_success >= run.spec.slot {
            return skip(Reason::Superseded, None);
        }
        if run.standing == Standing::Queued && run.spec.wait_until.is_some_and(|until| context.now.uptime >= until) {
            return self.give_up(run, job);
        }
        if let Some(decision) = self.for_delays(run, job).or_else(|| self.for_lock(run, job)) {
            return decision;
        }
        match job.locking.pool.as_ref().filter(|pool| self.active.is_full(context, pool)) {
            Some(pool) => self.queue(run, job, Wait::Pool { pool: pool.clone() }, Place::Pool(pool.clone()), None),
            None => Decision::Launch(job.clone()),
        }
    }

    /// Whom a run waits behind.
    pub fn holder(&self, run: &Waiter) -> Option<Holder> {
        match &run.wait {
            Wait::Pool { pool } => Some(self.active.pool_holder(self.context, pool)),
            Wait::Lock => match self.context.table.job(&run.spec.job).filter(|job| self.active.is_locked(&job.lock)) {
                Some(job) => Some(self.active.lock_holder(self.context, &job.lock)),
                None => run.outside_holder.clone(),
            },
            _ => None,
        }
    }

    fn at_shutdown(&self, run: &mut Waiter, job: &Job) -> Decision {
        if run.spec.is_owed() && !run.spec.queued {
            run.wait = Wait::Daemon;
            run.spec.wait_until.get_or_insert(run.spec.due + job.locking.queue_timeout);
        }
        if run.spec.is_owed() || run.spec.trigger == Trigger::Always {
            Decision::Leave
        } else {
            skip(Reason::Cancelled, None)
        }
    }

    fn give_up(&self, run: &Waiter, job: &Job) -> Decision {
        match &run.wait {
            Wait::Store { error } => Decision::Skip(EventKind::store_down(error.clone())),
            Wait::Lock => skip(Reason::QueueTimeout, self.holder(run)),
            Wait::Pool { .. } | Wait::Room { .. } | Wait::Boot => self.skip_while(Reason::QueueTimeout, run, job),
            // Only time without a daemon, or what is left of the last attempt, can outlast these.
            Wait::Retry { .. } | Wait::Restart { .. } | Wait::Jitter { .. } | Wait::Daemon | Wait::Launch => {
                let error = Some("its time to wait was over before a daemon could take it up".to_owned());
                Decision::Skip(EventKind::Skip(Skip { error, ..Skip::because(Reason::QueueTimeout) }))
            }
        }
    }

    fn skip_while(&self, reason: Reason, run: &Waiter, job: &Job) -> Decision {
        let error = Some(run.wait.describe(self.holder(run).as_ref(), &job.name, self.context.now.wall));
        Decision::Skip(EventKind::Skip(Skip { error, ..Skip::because(reason) }))
    }

    fn for_delays(&self, run: &mut Waiter, job: &Job) -> Option<Decision> {
        let (context, now) = (self.context, self.context.now.uptime);
        let is_first_look = run.standing == Standing::New && run.returns == 0;
        let has_boot_ahead = run.spec.is_resumed && run.spec.attempt == 1 && context.is_booting;
        if run.spec.trigger == Trigger::CatchUp && (is_first_look || has_boot_ahead || run.wait == Wait::Boot) {
            let (jitter, boot_ends) = (job.jitter_on(&context.host), run.spec.due + BOOT_TIMEOUT);
            let until = run.spec.due + BOOT_TIMEOUT + jitter + job.locking.queue_timeout;
            if context.is_booting && now < boot_ends {
                run.spec.wait_until.get_or_insert(until);
                return Some(self.queue(run, job, Wait::Boot, Place::Boot, Some(boot_ends)));
            }
            if !jitter.is_zero() {
                run.spec.wait_until.get_or_insert(until);
                (run.not_before, run.wait) = (now + jitter, Wait::Jitter { at: context.now.wall + jitter });
            }
        }
        (now < run.not_before).then(|| self.queue(run, job, run.wait.clone(), Place::Timer, Some(run.not_before)))
    }

    /// Applies the job's `overlap` to a run whose lock is busy.
    fn for_lock(&self, run: &mut Waiter, job: &Arc<Job>) -> Option<Decision> {
        let (lock, now) = (&job.lock, self.context.now.uptime);
        if job.locking.overlap == Overlap::Allow || !self.active.is_locked(lock) {
            return None;
        }
        run.wait = Wait::Lock;
        let wait_until = |timer| Decision::Wait { place: Place::Lock(lock.clone()), timer: Some(timer) };
        let busy = || {
            let (holder, error) = (Some(self.active.lock_holder(self.context, lock)), self.why_none_is_running(lock));
            Decision::Skip(EventKind::Skip(Skip { holder, error, ..Skip::because(Reason::Busy) }))
        };
        let counts_as_busy_from = self.active.under_lock(lock).map(|active| match active.phase {
            Phase::Launched { grace_until } => grace_until,
            Phase::Waiting(..) | Phase::Running(_) => now,
        });
        let busy_from = counts_as_busy_from.min().unwrap_or(now);
        let may_replace = job.locking.overlap == Overlap::Replace && run.spec.trigger != Trigger::Manual;
        Some(match run.standing {
            Standing::Replacement(until) if now < until => wait_until(until),
            Standing::Replacement(_) => busy(),
            Standing::New if now < busy_from => {
                Decision::Wait { place: Place::Undecided(lock.clone()), timer: Some(busy_from) }
            }
            Standing::New if may_replace && self.can_replace(job) => {
                let timer = now + job.supervision.kill_delay() + LAUNCH_TIMEOUT;
                run.standing = Standing::Replacement(timer);
                let runs = self.active.under_lock(lock).map(|active| active.spec.run).collect();
                Decision::Replace { job: job.clone(), runs, timer }
            }
            Standing::New if run.spec.wait_until.is_none() => {
                run.spec.grace_until.filter(|until| now < *until).map_or_else(busy, wait_until)
            }
            Standing::New | Standing::Queued => self.queue(run, job, Wait::Lock, Place::Lock(lock.clone()), None),
        })
    }

    /// What keeps a lock busy, if the runs that count against it have not started and wait for no other holder.
    fn why_none_is_running(&self, lock: &Name) -> Option<String> {
        let causes = self.active.under_lock(lock).map(|run| {
            let state = match run.phase {
                Phase::Running(_) | Phase::Waiting(Wait::Lock, _) => return None,
                Phase::Waiting(Wait::Store { .. }, _) => "is still waiting for its store",
                Phase::Waiting(Wait::Room { .. }, _) => "is still waiting for room to start",
                Phase::Waiting(..) | Phase::Launched { .. } => "has not started yet",
            };
            Some(format!("the earlier run {} {state}", run.spec.run))
        });
        causes.collect::<Option<Vec<_>>>()?.into_iter().next()
    }

    /// Whether the lock is held only by running runs of this job, under its present name or an earlier one.
    fn can_replace(&self, job: &Job) -> bool {
        self.active.under_lock(&job.lock).all(|run| {
            let was_renamed = self.context.table.job(&run.spec.job).is_none() && run.locks[0] != job.lock;
            (run.spec.job == job.name || was_renamed) && matches!(run.phase, Phase::Running(_))
        })
    }

    /// Lets a run wait, unless it is a manual one that may not, or its job has as many slots waiting as it may.
    fn queue(&self, run: &mut Waiter, job: &Job, wait: Wait, place: Place, timer: Option<Duration>) -> Decision {
        run.wait = wait;
        if run.standing != Standing::Queued {
            let is_manual = run.spec.trigger == Trigger::Manual;
            if is_manual && run.spec.wait_until.is_none() {
                return self.skip_while(Reason::Busy, run, job);
            }
            let (limit, reason) = match job.locking.overlap {
                Overlap::Queue | Overlap::Allow => (job.locking.queue_limit as usize, Reason::QueueFull),
                Overlap::Skip | Overlap::Replace => (1, Reason::Busy),
            };
            if !is_manual && takes_room_in_queue(run) && self.slots_waiting(job) >= limit {
                return if run.wait.is_lock() {
                    skip(reason, self.holder(run))
                } else {
                    self.skip_while(reason, run, job)
                };
            }
            run.standing = Standing::Queued;
            run.spec.wait_until.get_or_insert(run.spec.due + job.locking.queue_timeout);
        }
        Decision::Wait { place, timer: timer.into_iter().chain(run.spec.wait_until).min() }
    }

    /// How many of a job's slots wait for their lock or pool, here or in a runner.
    fn slots_waiting(&self, job: &Job) -> usize {
        let is_queued = |run: &&Waiter| run.standing == Standing::Queued && takes_room_in_queue(run);
        let in_runners = self.active.under_lock(&job.lock).filter(|run| matches!(run.phase, Phase::Waiting(..)));
        let specs = self.waiting.of_job(&job.name).filter(is_queued).map(|run| &run.spec);
        let specs = specs.chain(in_runners.map(|run| &run.spec));
        specs.filter(|spec| spec.job == job.name && spec.trigger != Trigger::Manual).count()
    }
}

/// A run that only waits for time to pass stands in no later slot's way.
fn takes_room_in_queue(run: &Waiter) -> bool {
    matches!(run.wait, Wait::Lock | Wait::Pool { .. })
}

fn skip(reason: Reason, holder: Option<Holder>) -> Decision {
    Decision::Skip(EventKind::skip(reason, holder))
}
