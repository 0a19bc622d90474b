//! Each job's present state, from the engine's registry and ledger.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::engine::{Engine, OpenRun, Phase};
use crate::model::{Health, Job, JobState, JobStatus, Name, RunSpec, Running, Status, Trigger};
use crate::schedule::SlotCache;

/// The status of the jobs that are `wanted`, as this host knows it.
pub fn assemble(engine: &Engine, daemon: Health, wanted: impl Fn(&Job) -> bool) -> Status {
    let now = Timestamp::now();
    let (mut running, queued) = (running_by_job(engine, now), queued_by_job(engine));
    let mut slot_cache = SlotCache::default();
    let mut jobs = Vec::new();
    for job in engine.table().jobs.iter().filter(|job| wanted(job)) {
        let mut running = running.remove(&job.name).unwrap_or_default();
        running.sort_by_key(|run| run.since);
        let queued = queued.get(&job.name).copied().unwrap_or(0);
        let pause = engine.pauses().get(&job.name).copied().filter(|pause| pause.is_active_at(now));
        let state = if !running.is_empty() {
            JobState::Running
        } else if queued > 0 {
            JobState::Queued
        } else if !job.timing.enabled {
            JobState::Disabled
        } else if pause.is_some() {
            JobState::Paused
        } else {
            JobState::Idle
        };
        let jitter = job.jitter_on(engine.host());
        jobs.push(JobStatus {
            job: job.name.clone(),
            state,
            schedule: job.schedules.iter().map(ToString::to_string).collect(),
            timezone: job.timing.timezone.name().to_owned(),
            description: job.description.as_deref().map(str::to_owned),
            running,
            queued,
            pause,
            last_exit: engine.ledger().last_exit(&job.name).cloned(),
            blocked: engine.ledger().blocked(&job.name).filter(|blocked| blocked.needs_attention()).cloned(),
            next: slot_cache.next(job.timetable(), now - jitter).and_then(|slot| slot.checked_add(jitter).ok()),
        });
    }
    Status { daemon, jobs }
}

fn running_by_job(engine: &Engine, now: Timestamp) -> HashMap<&Name, Vec<Running>> {
    let mut by_job: HashMap<&Name, Vec<Running>> = HashMap::new();
    for (spec, phase) in engine.registry().launched() {
        if let Phase::Running(holder) = phase {
            let (pid, since) = (holder.pid.unwrap_or(0), holder.since.unwrap_or(now));
            by_job.entry(&spec.job).or_default().push(Running {
                run: spec.run,
                pid,
                since,
                trigger: spec.trigger,
                host: None,
            });
        }
    }
    // Only the log knows of a run that no daemon started, and of any run while the daemon is down.
    for (run, OpenRun { start, pid, runner }) in engine.ledger().open_runs() {
        if !engine.registry().is_running(*run) && start.trigger != Trigger::Lock && runner.is_alive() {
            let running = Running { run: *run, pid: *pid, since: start.time, trigger: start.trigger, host: None };
            by_job.entry(&start.job).or_default().push(running);
        }
    }
    by_job
}

fn queued_by_job(engine: &Engine) -> HashMap<&Name, u32> {
    let registry = engine.registry();
    let has_started =
        |spec: &RunSpec| registry.is_running(spec.run) || engine.ledger().open_runs().contains_key(&spec.run);
    let unstarted = registry.launched().map(|(spec, _)| spec).filter(|spec| !has_started(spec));
    let mut by_job = HashMap::new();
    for spec in unstarted.chain(registry.queued()) {
        *by_job.entry(&spec.job).or_default() += 1;
    }
    by_job
}
