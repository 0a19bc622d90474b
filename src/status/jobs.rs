//! Each job's present state, from the engine's registry and ledger.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use jiff::Timestamp;

use crate::engine::{Engine, Now, OpenRun, Phase};
use crate::model::{
    Blocked, CronCopy, EventKind, Health, Job, JobState, JobStatus, Name, Outcome, PoolStatus, RunId, Running, Status,
    Trigger, Wait, Waiting, WaitingRun,
};
use crate::schedule::SlotCache;
use crate::sys::clock::uptime;

/// One job's runs that have not ended.
#[derive(Default)]
struct LiveRuns {
    running: Vec<Running>,
    waiting: Vec<WaitingRun>,
}

/// The status of the jobs that are `wanted`, and of all that have been removed, as this host knows it.
pub fn assemble(engine: &Engine, daemon: Health, wanted: impl Fn(&Job) -> bool) -> Status {
    let (now, table) = (Timestamp::now(), engine.table());
    let mut runs = runs_by_job(engine, now);
    let mut slot_cache = SlotCache::default();
    let mut jobs = Vec::new();
    for job in table.jobs.iter().filter(|job| wanted(job)) {
        let of_runs = status_of_runs(job.name.clone(), runs.remove(&job.name).unwrap_or_default(), now);
        let pause = engine.pause_at(&job.name, now).cloned();
        let started_by_cron = copy_of_cron(job);
        let state = match of_runs.state {
            _ if started_by_cron.is_some() => JobState::Running,
            JobState::Idle if !job.timing.enabled => JobState::Disabled,
            JobState::Idle if pause.is_some() => JobState::Paused,
            state => state,
        };
        let jitter = job.jitter_on(engine.host());
        jobs.push(JobStatus {
            state,
            started_by_cron,
            schedule: job.schedules.iter().map(ToString::to_string).collect(),
            after: job.timing.after.clone(),
            timezone: job.timing.timezone.name().to_owned(),
            pool: job.locking.pool.clone(),
            removed: false,
            description: job.description.as_deref().map(str::to_owned),
            origin: Some(job.origin.to_string()),
            pause,
            last_exit: engine.ledger().last_exit(&job.name).cloned(),
            blocked: blocked(engine, job).cloned(),
            next: slot_cache.next(job.timetable(), now - jitter).and_then(|slot| slot.checked_add(jitter).ok()),
            ..of_runs
        });
    }
    let removed = runs.into_iter().filter(|(name, _)| table.job(name).is_none());
    let removed = removed.map(|(name, runs)| status_of_runs(name, runs, now)).collect();
    Status { daemon, jobs, removed, pools: pools(engine) }
}

/// Whether this host knows of anything that could make the job need attention. It costs far less than its status.
pub fn may_be_in_trouble(engine: &Engine, job: &Job) -> bool {
    let last = engine.ledger().last_exit(&job.name).map(|event| &event.kind);
    matches!(last, Some(EventKind::Exit(exit)) if exit.outcome != Outcome::Success) || blocked(engine, job).is_some()
}

fn copy_of_cron(job: &Job) -> Option<CronCopy> {
    let process = job.handover.as_ref()?.running.iter().find_map(|copy| copy.try_find().ok()?)?;
    Some(CronCopy { pid: process.id.pid, since: process.since() })
}

fn blocked<'a>(engine: &'a Engine, job: &Job) -> Option<&'a Blocked> {
    engine.ledger().blocked(&job.name).filter(|it| job.timing.enabled && it.needs_attention(job, engine.table()))
}

/// The part of a job's status that needs no table, which is all that a removed job has.
fn status_of_runs(job: Name, LiveRuns { mut running, waiting }: LiveRuns, now: Timestamp) -> JobStatus {
    running.sort_by_key(|run| run.since);
    let mut waiting_for = BTreeMap::new();
    for run in &waiting {
        *waiting_for.entry(run.wait.name().to_owned()).or_default() += 1;
    }
    let state = match (running.len(), waiting.len()) {
        (0, 0) => JobState::Idle,
        (0, _) => JobState::Queued,
        _ => JobState::Running,
    };
    let describe = |run| Waiting::of(run, &job, now);
    JobStatus {
        state,
        schedule: Vec::new(),
        after: Vec::new(),
        timezone: String::new(),
        pool: None,
        removed: true,
        description: None,
        origin: None,
        command: None,
        running,
        started_by_cron: None,
        queued: waiting.len() as u32,
        waiting: waiting.into_iter().take(JobStatus::MAX_WAITING_LISTED).map(describe).collect(),
        waiting_for,
        pause: None,
        last_exit: None,
        blocked: None,
        next: None,
        job,
    }
}

/// Every run that has not ended, once.
fn runs_by_job(engine: &Engine, now: Timestamp) -> HashMap<Name, LiveRuns> {
    let open_runs = engine.ledger().open_runs();
    let mut by_job: HashMap<Name, LiveRuns> = HashMap::new();
    let present_name = |job: &Name| engine.ledger().present_name(job).clone();
    let mut listed: HashSet<RunId> = HashSet::new();
    // A start can be in the log before its runner's report has reached the engine.
    let is_running = |open: &OpenRun| open.retry_after.is_none() && open.runner.is_alive();
    for (job, run) in engine.waiting(Now { wall: now, uptime: uptime() }) {
        let is_worker = run.trigger == Trigger::Always;
        // A worker never gives up, and one that is paused waits only for the end of its pause.
        let run = WaitingRun { until: run.until.filter(|_| !is_worker), ..run };
        let is_paused = is_worker && engine.pause_at(&job, now).is_some();
        if !is_paused && !open_runs.get(&run.run).is_some_and(is_running) && listed.insert(run.run) {
            by_job.entry(present_name(&job)).or_default().waiting.push(run);
        }
    }
    for (spec, phase) in engine.registry().launched() {
        if let Phase::Running(holder) = phase
            && open_runs.get(&spec.run).is_none_or(|open| open.retry_after.is_none())
            && listed.insert(spec.run)
        {
            let (pid, since) = (holder.pid.unwrap_or(0), holder.since.unwrap_or(now));
            let running = Running { run: spec.run, pid, since, trigger: spec.trigger, host: None };
            by_job.entry(present_name(&spec.job)).or_default().running.push(running);
        }
    }
    // Only the log knows of a run that no daemon started, and of any run while the daemon is down.
    for (&run, open @ OpenRun { start, pid, runner, .. }) in open_runs {
        if !listed.contains(&run) && start.trigger != Trigger::Lock && runner.is_alive() {
            let (runs, trigger) = (by_job.entry(present_name(&start.job)).or_default(), start.trigger);
            match retry_wait(open) {
                Some(wait) => {
                    runs.waiting.push(WaitingRun { run, trigger, slot: start.slot, wait, holder: None, until: None })
                }
                None => runs.running.push(Running { run, pid: *pid, since: start.time, trigger, host: None }),
            }
        }
    }
    by_job
}

fn retry_wait(open: &OpenRun) -> Option<Wait> {
    let failed = open.retry_after.as_ref()?;
    let EventKind::Exit(exit) = &failed.kind else { return None };
    let at = failed.time.checked_add(Duration::from_millis(exit.retry_in_ms?)).ok()?;
    Some(Wait::Retry { attempt: exit.attempt + 1, at })
}

fn pools(engine: &Engine) -> Vec<PoolStatus> {
    let used = |pool| engine.registry().places_taken(pool) as u32;
    engine.table().pools.iter().map(|(pool, &size)| PoolStatus { pool: pool.clone(), size, used: used(pool) }).collect()
}
