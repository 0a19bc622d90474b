//! What a store knows that this host does not: pauses, and the runs of other hosts.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::timeout;

use super::{Daemon, offload};
use crate::engine::Input;
use crate::journal::pauses;
use crate::lock::store::{self, Finding, Known, by_store};
use crate::model::{Job, JobState, JobStatus, Name, Pause, Problem, Running, StateDir, Status, Table, Trigger};
use crate::sys;

/// The least and the most time before a store that was down is asked again what is owed.
const ASK_AGAIN: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));

/// For each job that is new or changed, reports what is wrong with its store, now and not at its first slot, and asks
/// whether the fleet owes it a slot.
pub(super) async fn serve(daemon: Rc<Daemon>) {
    let (mut tables, mut seen) = (daemon.table.subscribe(), Arc::new(Table::default()));
    let (mut unasked, mut pause) = (Vec::<Arc<Job>>::new(), ASK_AGAIN.0);
    loop {
        let table = tables.borrow_and_update().clone();
        let is_same = |job: &Job, table: &Table| table.job(&job.name).is_some_and(|other| other.same_as(job));
        let new: Vec<_> =
            table.jobs.iter().filter(|job| job.lock_store.is_some() && !is_same(job, &seen)).cloned().collect();
        unasked.retain(|job| is_same(job, &table));
        unasked.extend(new.iter().filter(|job| job.catch_up.is_some()).cloned());
        seen = table;
        if !unasked.is_empty() {
            unasked = catch_up(&daemon, unasked).await;
        }
        if !new.is_empty() {
            for Finding { job, level, message } in offload(move || store::probe(&new)).await {
                daemon.notice(level, Some(&job.name), message);
            }
            sys::trim_heap();
        }
        if unasked.is_empty() {
            let _ = tables.changed().await;
            pause = ASK_AGAIN.0;
        } else {
            let _ = timeout(pause, tables.changed()).await;
            pause = (pause * 2).min(ASK_AGAIN.1);
        }
    }
}

/// Tells the engine how far the fleet has come with these jobs, and returns those whose store did not say.
async fn catch_up(daemon: &Rc<Daemon>, jobs: Vec<Arc<Job>>) -> Vec<Arc<Job>> {
    let mut unasked = Vec::new();
    for (jobs, known) in offload(move || ask(&jobs)).await {
        let Ok(known) = known else {
            unasked.extend(jobs);
            continue;
        };
        for (job, through) in jobs.iter().zip(known).filter_map(|(job, known)| Some((job, known.settled_through?))) {
            daemon.input(Input::FleetRan(job.name.clone(), through));
        }
    }
    unasked
}

/// The jobs of one store, and its answer for each.
type Answered = (Vec<Arc<Job>>, Result<Vec<Known>>);

fn ask(jobs: &[Arc<Job>]) -> Vec<Answered> {
    let answer = |(store, jobs): (Result<store::Store>, Vec<_>)| {
        let known = store.and_then(|store| store.known(&jobs));
        (jobs, known)
    };
    by_store(jobs).into_iter().map(answer).collect()
}

/// Pauses or resumes jobs, and returns this host's pauses. It blocks.
///
/// The pause of a job with a store is kept there alone, so that any host can lift it.
pub fn set_pause(state: &StateDir, jobs: &[Arc<Job>], pause: Option<Pause>) -> Result<BTreeMap<Name, Pause>> {
    for (store, jobs) in by_store(jobs) {
        store?.set_pause(&jobs, pause)?;
    }
    // A job may have been paused here before it had a store.
    let here = jobs.iter().filter(|job| job.lock_store.is_none() || pause.is_none());
    pauses::change(state, here.map(|job| &job.name), pause)
}

/// Adds what the jobs' stores know. It blocks.
pub fn complete(jobs: &[Arc<Job>], mut status: Status) -> Status {
    let mut by_name = HashMap::new();
    for (jobs, known) in ask(jobs) {
        match known {
            Ok(known) => by_name.extend(jobs.iter().map(|job| job.name.clone()).zip(known)),
            Err(error) => status.daemon.problems.push(Problem::error(
                jobs[0].origin.file.clone(),
                format_args!("pauses and other hosts' runs are not shown: {error:#}"),
            )),
        }
    }
    for job in &mut status.jobs {
        by_name.remove(&job.job).into_iter().for_each(|known| add(job, known));
    }
    status
}

fn add(job: &mut JobStatus, known: Known) {
    job.pause = job.pause.or(known.pause);
    if let Some(exit) = known.last_exit
        && job.last_exit.as_ref().is_none_or(|own| own.run != exit.run && own.time < exit.time)
    {
        job.last_exit = Some(exit);
    }
    if let Some((holder, trigger)) = known.holder.filter(|(_, trigger)| *trigger != Trigger::Lock)
        && let (Some(run), Some(pid), Some(since)) = (holder.run, holder.pid, holder.since)
        && holder.job.as_ref() == Some(&job.job)
        && !job.running.iter().any(|own| own.run == run)
        // A lease outlasts its run for a moment, or when it could not be released.
        && job.last_exit.as_ref().is_none_or(|exit| exit.run != run || !exit.what.is_final())
    {
        job.running.push(Running { run, pid, since, trigger, host: holder.host });
    }
    job.state = match job.state {
        _ if !job.running.is_empty() => JobState::Running,
        JobState::Idle if job.pause.is_some() => JobState::Paused,
        state => state,
    };
}
