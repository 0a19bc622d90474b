//! Adds to a status what only the stores know: pauses, and the runs and lost slots of all hosts.

use std::collections::HashMap;
use std::sync::Arc;

use jiff::Timestamp;

use crate::fleet::tracker_of;
use crate::model::{
    Blocked, Event, EventKind, Job, JobState, JobStatus, Name, Pause, Problem, Running, Status, Table, Trigger,
    Waiting, WaitingRun,
};
use crate::store::{self, Keys, LeasedRun, Records, Session};

/// What the stores have said of their jobs.
#[derive(Default)]
pub struct FleetState {
    pub jobs: HashMap<Name, JobInFleet>,
    problems: Vec<Problem>,
}

#[derive(Default)]
pub struct JobInFleet {
    /// False if the store has not answered. The rest is then what it said before, if anything.
    pub is_current: bool,
    /// These two are on the store's clock, so that all hosts give the same.
    pub last_success: Option<Timestamp>,
    pub last_failure: Option<Timestamp>,
    pause: Option<Pause>,
    last_exit: Option<Event>,
    running: Vec<Running>,
    owed: Vec<WaitingRun>,
    blocked: Option<Blocked>,
    latest_claim: Option<Timestamp>,
}

/// Asks the stores of these jobs of the table, and so blocks.
pub fn add_fleet_state(table: &Table, jobs: &[Arc<Job>], status: Status) -> Status {
    FleetState::default().read_again(table, jobs).add_to(status)
}

impl FleetState {
    /// Blocks. Of a job whose store does not answer, it keeps what stays true for a while.
    pub fn read_again(mut self, table: &Table, jobs: &[Arc<Job>]) -> Self {
        let mut state = Self::default();
        for (store, jobs) in store::by_store(jobs) {
            let keys: Vec<Keys> = jobs.iter().map(|job| Keys::of_job(job)).collect();
            let (all, mut error) = match store.and_then(Session::new).and_then(|mut it| it.read_each(&keys)) {
                Ok(all) => (all, None),
                Err(error) => (Vec::new(), Some(error)),
            };
            let mut all = all.into_iter();
            for job in &jobs {
                let in_fleet = match all.next() {
                    Some(Ok(records)) => JobInFleet::of(job, table, &records),
                    unreadable => {
                        error = error.or(unreadable.and_then(Result::err));
                        let earlier = self.jobs.remove(&job.name).unwrap_or_default();
                        JobInFleet { is_current: false, running: Vec::new(), owed: Vec::new(), ..earlier }
                    }
                };
                state.jobs.insert(job.name.clone(), in_fleet);
            }
            if let Some(error) = error {
                let text = format!("pauses and other hosts' runs are not shown: {error:#}");
                state.problems.push(Problem::error(jobs[0].origin.file.clone(), text));
            }
        }
        state
    }

    pub fn add_to(&self, mut status: Status) -> Status {
        let now = Timestamp::now();
        status.daemon.problems.extend(self.problems.iter().cloned());
        for job in &mut status.jobs {
            if let Some(in_fleet) = self.jobs.get(&job.job) {
                in_fleet.add_to(job, now);
            }
        }
        status
    }
}

impl JobInFleet {
    fn of(job: &Job, table: &Table, records: &Records) -> Self {
        let running = |LeasedRun { run, trigger, holder, .. }| {
            Some(Running { run, pid: holder.pid?, since: holder.since?, trigger, host: holder.host })
        };
        let blocked = tracker_of(records).blocked.filter(|it| job.timing.enabled && it.needs_attention(job, table));
        // A host of 0.1.0 records only the latest exit.
        let last_exit = records.job.last_exit_event();
        let time_if = |is_wanted: fn(&Event) -> bool| last_exit.as_ref().filter(|it| is_wanted(it)).map(|it| it.time);
        Self {
            is_current: true,
            last_success: records.runs.last_success.map(|(_, ended)| ended).max(time_if(Event::is_success)),
            last_failure: records.runs.last_failure.max(time_if(Event::is_failure)),
            pause: records.pause(&job.name),
            last_exit: records.last_exit().into_iter().chain(records.lapsed_exit(&job.name)).max_by_key(|it| it.time),
            running: records.leased_runs(&job.name).into_iter().filter_map(running).collect(),
            owed: records.owed_runs(),
            blocked: blocked.map(|blocked| *blocked),
            latest_claim: records.latest_claim(),
        }
    }

    fn add_to(&self, job: &mut JobStatus, now: Timestamp) {
        job.pause = job.pause.take().or_else(|| self.pause.clone().filter(|pause| pause.is_active_at(now)));
        if let Some(exit) = &self.last_exit
            && !(exit.kind.is_lost() && job.running.iter().any(|own| own.run == exit.run))
            && job.last_exit.as_ref().is_none_or(|own| own.run != exit.run && own.time < exit.time)
        {
            job.last_exit = Some(exit.clone());
        }
        // The store hears of this host's own runs a moment late.
        let is_known = |job: &JobStatus, run| {
            job.running.iter().any(|own| own.run == run)
                || job.waiting.iter().any(|own| own.run.run == run)
                || job.last_exit.as_ref().is_some_and(|exit| exit.run == run && exit.kind.is_final())
        };
        for running in &self.running {
            if !is_known(job, running.run) {
                job.running.push(running.clone());
            }
        }
        job.running.sort_by_key(|run| run.since);
        // A worker that is running somewhere lacks nothing. This host only stands by.
        if job.is_worker() && !job.running.is_empty() {
            let is_standby = |it: &mut Waiting| it.run.trigger == Trigger::Always && it.run.wait.is_lock();
            for standby in job.waiting.extract_if(.., is_standby) {
                job.queued -= 1;
                job.waiting_for.entry(standby.run.wait.name().to_owned()).and_modify(|runs| *runs -= 1);
            }
            job.waiting_for.retain(|_, runs| *runs > 0);
        }
        for owed in &self.owed {
            if !is_known(job, owed.run)
                && job.waiting.iter().all(|own| owed.slot.is_none() || own.run.slot != owed.slot)
            {
                job.queued += 1;
                *job.waiting_for.entry(owed.wait.name().to_owned()).or_default() += 1;
                job.waiting.push(Waiting::of(owed.clone(), &job.job, now));
            }
        }
        job.waiting.truncate(JobStatus::MAX_WAITING_LISTED);
        job.blocked = self.blocked_with(job.blocked.take());
        job.state = match job.state {
            _ if !job.running.is_empty() || job.started_by_cron.is_some() => JobState::Running,
            _ if job.queued > 0 => JobState::Queued,
            JobState::Idle if job.pause.is_some() => JobState::Paused,
            state => state,
        };
    }

    /// This host's own skips count only if they were for want of the store, since the fleet has not counted those.
    fn blocked_with(&self, own: Option<Blocked>) -> Option<Blocked> {
        let is_for_store = |own: &Blocked| matches!(&own.latest.kind, EventKind::Skip(skip) if skip.store_down);
        // A host of 0.1.0 ends a series with nothing but a claim.
        let has_run_since =
            |it: &Blocked| it.skips > 0 && it.latest.slot.is_some() && self.latest_claim > it.latest.slot;
        let own = own.filter(|own| !self.is_current || is_for_store(own) && self.latest_claim < own.latest.slot);
        own.or_else(|| self.blocked.clone().filter(|it| !has_run_since(it)))
    }
}
