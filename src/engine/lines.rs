//! The run registry, and for each lock the line of runs that want it.
//!
//! A run is launched only when the registry has no other run under its lock. The runner still has to take the lock
//! itself, which is what excludes everything that the registry does not know.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use super::{Action, Engine, Stage};
use crate::model::{Halt, Holder, Job, Name, Overlap, Reason, RunId, RunSpec, Trigger, What};

/// How long runs wait to learn whether a runner that has just been launched gets the lock.
const LAUNCH_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Live {
    pub spec: RunSpec,
    /// Its own lock, and those that its job has been given since under a new name or a new `lock`.
    locks: Vec<Name>,
    kin: Kin,
    pub phase: Phase,
}

enum Kin {
    Of(Arc<Job>),
    Marks(Vec<u64>),
}

pub(super) enum Phase {
    /// It may yet be turned away, so until this uptime it is no reason to turn others away.
    Launched(Duration),
    Waiting(Holder),
    Running(Holder),
}

#[derive(Default)]
pub(super) struct Line {
    runs: Vec<RunId>,
    /// Runs that wait their turn, each with the uptime at which it gives up. Without `queued`, it replaces the holder.
    pub queue: VecDeque<(RunSpec, Duration)>,
    /// Runs for which it is not yet known whether the lock is busy.
    undecided: VecDeque<RunSpec>,
    timer: Option<Duration>,
}

impl Engine {
    pub(super) fn admit(&mut self, mut spec: RunSpec) {
        let job = self.table.job(&spec.job).filter(|job| job.enabled || spec.trigger == Trigger::Manual).cloned();
        let Some(job) = job.filter(|_| self.stage != Stage::Stopping) else {
            return self.log(&spec, What::skip(Reason::Shutdown, None));
        };
        if job.overlap == Overlap::Allow {
            return self.launch(job, spec);
        }
        if job.overlap == Overlap::Queue && spec.trigger != Trigger::Manual {
            spec.wait_until = Some(spec.due + job.queue_timeout);
        }
        self.lines.entry(job.lock.clone()).or_default().undecided.push_back(spec);
        self.settle(&job.lock);
    }

    fn launch(&mut self, job: Arc<Job>, spec: RunSpec) {
        let phase = Phase::Launched(self.now.uptime + LAUNCH_PATIENCE);
        self.runs.insert(spec.run, Live { spec: spec.clone(), locks: Vec::new(), kin: Kin::Of(job.clone()), phase });
        self.enter(spec.run, &job);
        self.actions.push(Action::Launch(job, spec));
    }

    /// Has a run count against a job's lock.
    fn enter(&mut self, run: RunId, job: &Job) {
        if job.overlap != Overlap::Allow {
            self.enter_lock(run, &job.lock);
        }
    }

    fn enter_lock(&mut self, run: RunId, lock: &Name) {
        if let Some(live) = self.runs.get_mut(&run).filter(|live| !live.locks.contains(lock)) {
            live.locks.push(lock.clone());
            self.lines.entry(lock.clone()).or_default().runs.push(run);
        }
    }

    /// Makes every decision that a line allows now, and sets its timer for the next.
    fn settle(&mut self, lock: &Name) {
        let Some(mut line) = self.lines.remove(lock) else { return };
        line.timer.take().map(|at| self.timers.remove(&(at, lock.clone())));
        let now = self.now.uptime;
        let mut next = None;
        if line.runs.is_empty() {
            next = line.queue.pop_front().map(|(spec, _)| spec).or_else(|| line.undecided.pop_front());
        }
        let patience = line
            .runs
            .iter()
            .map(|run| if let Phase::Launched(until) = self.runs[run].phase { until } else { now })
            .min();
        if let Some(patience) = patience {
            let holder = self.holder(&line);
            for (spec, _) in take_if(&mut line.queue, |(_, until)| *until <= now) {
                self.log(
                    &spec,
                    What::skip(if spec.queued { Reason::QueueTimeout } else { Reason::Busy }, Some(holder.clone())),
                );
            }
            while let Some(spec) = line.undecided.pop_front_if(|_| patience <= now) {
                self.meet_busy(&mut line, spec, &holder);
            }
            line.timer =
                line.queue.iter().map(|(_, until)| *until).chain(line.undecided.front().map(|_| patience)).min();
            self.timers.extend(line.timer.map(|at| (at, lock.clone())));
        } else if next.is_none() {
            return;
        }
        self.lines.insert(lock.clone(), line);
        if let Some(spec) = next {
            let job =
                self.table.job(&spec.job).expect("a change of table takes its lost jobs out of the lines").clone();
            self.launch(job, spec);
            self.settle(lock);
        }
    }

    fn holder(&self, line: &Line) -> Holder {
        let lives = || line.runs.iter().map(|run| &self.runs[run]);
        let named = lives().find_map(|live| match &live.phase {
            Phase::Running(holder) | Phase::Waiting(holder) => Some(holder.clone()),
            Phase::Launched(_) => None,
        });
        let starting = lives().map(|live| Holder {
            host: Some(self.host.clone()),
            job: Some(live.spec.job.clone()),
            run: Some(live.spec.run),
            ..Holder::default()
        });
        named.into_iter().chain(starting).next().unwrap_or_default()
    }

    /// Applies the overlap policy to a run whose lock is busy.
    fn meet_busy(&mut self, line: &mut Line, mut spec: RunSpec, holder: &Holder) {
        let job = self.table.job(&spec.job).expect("a change of table takes its lost jobs out of the lines").clone();
        let scheduled = spec.trigger != Trigger::Manual;
        let lives = || line.runs.iter().map(|run| &self.runs[run]);
        let is_own = |live: &Live| {
            live.spec.job == job.name || self.table.job(&live.spec.job).is_none() && live.locks[0] != job.lock
        };
        if scheduled
            && job.overlap == Overlap::Replace
            && lives().all(|live| is_own(live) && matches!(live.phase, Phase::Running(_)))
        {
            self.actions.extend(line.runs.iter().map(|run| Action::Halt(*run, Halt::Stop)));
            for (older, _) in take_if(&mut line.queue, |(older, _)| older.job == job.name && !older.queued) {
                self.log(&older, What::skip(Reason::Busy, Some(holder.clone())));
            }
            return line.queue.push_front((spec, self.now.uptime + job.grace(false) + LAUNCH_PATIENCE));
        }
        // The run at the head of the line waits in its runner when the holder is not in the registry.
        let in_runner = lives().filter(|live| matches!(live.phase, Phase::Waiting(_))).map(|live| &live.spec);
        let waiting: Vec<&RunSpec> = in_runner.chain(line.queue.iter().map(|(spec, _)| spec)).collect();
        let own = waiting.iter().filter(|other| other.job == job.name && other.trigger != Trigger::Manual).count();
        let position = waiting.len() as u32 + 1;
        match spec.wait_until {
            None => self.log(&spec, What::skip(Reason::Busy, Some(holder.clone()))),
            Some(_) if scheduled && own >= job.queue_limit as usize => {
                self.log(&spec, What::skip(Reason::QueueFull, Some(holder.clone())))
            }
            Some(until) => {
                if !std::mem::replace(&mut spec.queued, true) {
                    self.log(&spec, What::Queue { holder: holder.clone(), position });
                }
                line.queue.push_back((spec, until));
            }
        }
    }

    pub(super) fn expire(&mut self) {
        while let Some((_, lock)) = self.timers.first().filter(|(at, _)| *at <= self.now.uptime).cloned() {
            self.settle(&lock);
        }
    }

    pub(super) fn advance(&mut self, run: RunId, phase: Phase) {
        let Some(live) = self.runs.get_mut(&run) else { return };
        live.phase = phase;
        live.locks.clone().iter().for_each(|lock| self.settle(lock));
    }

    pub(super) fn end(&mut self, run: RunId) {
        self.expire();
        for lock in self.runs.remove(&run).map(|live| live.locks).unwrap_or_default() {
            self.lines.entry(lock.clone()).or_default().runs.retain(|other| *other != run);
            self.settle(&lock);
        }
    }

    pub(super) fn adopt(&mut self, spec: RunSpec, lock: Option<Name>, kin: Vec<u64>, holder: Holder) {
        let run = spec.run;
        self.runs.entry(run).or_insert(Live {
            spec,
            locks: Vec::new(),
            kin: Kin::Marks(kin),
            phase: Phase::Running(holder),
        });
        if let Some(lock) = lock {
            self.enter_lock(run, &lock);
        }
        self.follow_runs(&[run]);
    }

    pub(super) fn halt(&mut self, run: RunId, halt: Halt) {
        match self.runs.contains_key(&run) {
            true => self.actions.push(Action::Halt(run, halt)),
            false => self.withdraw(Reason::Shutdown, |spec| spec.run == run),
        }
    }

    pub(super) fn withdraw_all(&mut self) {
        self.withdraw(Reason::Shutdown, |_| true);
    }

    pub(super) fn withdraw_paused(&mut self) {
        let paused: std::collections::HashSet<Name> =
            self.pauses.keys().filter(|job| self.is_paused(job)).cloned().collect();
        self.withdraw(Reason::Paused, |spec| spec.trigger != Trigger::Manual && paused.contains(&spec.job));
    }

    /// Turns away those of the waiting runs that `chosen` picks.
    fn withdraw(&mut self, reason: Reason, chosen: impl Fn(&RunSpec) -> bool) {
        for spec in self.take_waiting(|_, spec| chosen(spec)) {
            self.log(&spec, What::skip(reason, None));
        }
        let in_runners =
            self.runs.values().filter(|live| matches!(live.phase, Phase::Waiting(_)) && chosen(&live.spec));
        let mut runs: Vec<RunId> = in_runners.map(|live| live.spec.run).collect();
        runs.sort_unstable();
        self.actions.extend(runs.into_iter().map(|run| Action::Halt(run, Halt::Withdraw)));
    }

    /// Takes runs out of the lines, oldest first.
    fn take_waiting(&mut self, chosen: impl Fn(&Name, &RunSpec) -> bool) -> Vec<RunSpec> {
        let mut taken = Vec::new();
        for (lock, line) in &mut self.lines {
            taken.extend(take_if(&mut line.queue, |(spec, _)| chosen(lock, spec)).map(|(spec, _)| spec));
            taken.extend(take_if(&mut line.undecided, |spec| chosen(lock, spec)));
        }
        taken.sort_unstable_by_key(|spec| (spec.due, spec.run));
        taken
    }

    /// Brings the lines into step with a new table. Runs that are going are left alone.
    pub(super) fn follow_table(&mut self) {
        let mut runs: Vec<RunId> = self.runs.keys().copied().collect();
        runs.sort_unstable();
        self.follow_runs(&runs);
        let table = self.table.clone();
        let stays = |lock: &Name, spec: &RunSpec| {
            table.job(&spec.job).is_some_and(|job| job.lock == *lock && job.enabled && job.overlap != Overlap::Allow)
        };
        for spec in self.take_waiting(|lock, spec| !stays(lock, spec)) {
            self.admit(spec);
        }
        let gone = |run: &&RunId| {
            matches!(self.runs[*run].phase, Phase::Waiting(_)) && table.job(&self.runs[*run].spec.job).is_none()
        };
        self.actions.extend(runs.iter().filter(gone).map(|run| Action::Halt(*run, Halt::Withdraw)));
    }

    /// Has runs count against the lock that their job has now, under its own name or, if that is gone, a new one.
    fn follow_runs(&mut self, runs: &[RunId]) {
        let table = self.table.clone();
        let mut by_kin: Option<Vec<(u64, &Arc<Job>)>> = None;
        for run in runs {
            let live = &self.runs[run];
            if let Some(job) = table.job(&live.spec.job) {
                self.enter(*run, job);
                continue;
            }
            let marks = match &live.kin {
                Kin::Of(job) => job.kin(),
                Kin::Marks(marks) => marks.clone(),
            };
            // A job that stood beside the run's own, with the same command, is another job and not a new name.
            let began = self.now.wall - self.now.uptime.saturating_sub(live.spec.due);
            let by_kin = by_kin.get_or_insert_with(|| {
                table.jobs.iter().flat_map(|job| job.kin().into_iter().map(move |mark| (mark, job))).collect()
            });
            let is_new = |job: &Job| self.slots(&job.name).is_none_or(|account| account.since >= began);
            let heirs: Vec<_> =
                by_kin.iter().filter(|(mark, job)| marks.contains(mark) && is_new(job)).map(|(_, job)| *job).collect();
            heirs.into_iter().for_each(|heir| self.enter(*run, heir));
        }
    }

    /// Whether a job that fell due now would be launched at once.
    pub fn is_idle(&self, job: &Job) -> bool {
        self.stage == Stage::Running && !self.lines.contains_key(&job.lock) && !self.is_paused(&job.name)
    }

    /// Whether some runner has yet to say if its run starts.
    pub fn is_launching(&self) -> bool {
        self.runs.values().any(|live| !matches!(live.phase, Phase::Running(_)))
    }

    pub fn is_running(&self, run: RunId) -> bool {
        self.runs.get(&run).is_some_and(|live| matches!(live.phase, Phase::Running(_)))
    }

    /// Every run that is launched or waits to be.
    pub fn specs(&self) -> impl Iterator<Item = &RunSpec> {
        let waiting =
            self.lines.values().flat_map(|line| line.queue.iter().map(|(spec, _)| spec).chain(&line.undecided));
        self.runs.values().map(|live| &live.spec).chain(waiting)
    }
}

fn take_if<T>(items: &mut VecDeque<T>, chosen: impl Fn(&T) -> bool) -> std::collections::vec_deque::IntoIter<T> {
    let taken;
    (taken, *items) = if items.iter().any(&chosen) {
        items.drain(..).partition(chosen)
    } else {
        (VecDeque::new(), std::mem::take(items))
    };
    VecDeque::into_iter(taken)
}
