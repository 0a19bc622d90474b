//! Adds to a status what only the stores know: pauses, and the runs of other hosts.

use std::collections::HashMap;
use std::sync::Arc;

use crate::model::{Job, JobState, JobStatus, Problem, Running, Status, Trigger};
use crate::store::{self, JobInStore};

/// Asks the jobs' stores, and so blocks.
pub fn add_fleet_state(jobs: &[Arc<Job>], mut status: Status) -> Status {
    let mut by_name = HashMap::new();
    for (jobs, in_store) in store::query(jobs) {
        match in_store {
            Ok(in_store) => by_name.extend(jobs.iter().map(|job| job.name.clone()).zip(in_store)),
            Err(error) => status.daemon.problems.push(Problem::error(
                jobs[0].origin.file.clone(),
                format_args!("pauses and other hosts' runs are not shown: {error:#}"),
            )),
        }
    }
    for job in &mut status.jobs {
        if let Some(in_store) = by_name.remove(&job.job) {
            add(job, in_store);
        }
    }
    status
}

fn add(job: &mut JobStatus, in_store: JobInStore) {
    job.pause = job.pause.take().or(in_store.pause);
    if let Some(exit) = in_store.last_exit
        && job.last_exit.as_ref().is_none_or(|own| own.run != exit.run && own.time < exit.time)
    {
        job.last_exit = Some(exit);
    }
    if let Some((holder, trigger)) = in_store.holder.filter(|(_, trigger)| *trigger != Trigger::Lock)
        && let (Some(run), Some(pid), Some(since)) = (holder.run, holder.pid, holder.since)
        && holder.job.as_ref() == Some(&job.job)
        && !job.running.iter().any(|own| own.run == run)
        // A run keeps its lease through a retry's delay.
        && !job.waiting.iter().any(|own| own.run.run == run)
        // A lease outlasts its run for a moment, or when it could not be released.
        && job.last_exit.as_ref().is_none_or(|exit| exit.run != run || !exit.kind.is_final())
    {
        job.running.push(Running { run, pid, since, trigger, host: holder.host });
    }
    job.state = match job.state {
        _ if !job.running.is_empty() => JobState::Running,
        JobState::Idle if job.pause.is_some() => JobState::Paused,
        state => state,
    };
}
