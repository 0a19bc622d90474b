//! Checks each new or changed job's store, so that a fault shows now and not at the job's first slot, and asks
//! whether the fleet has missed a slot that the job should catch up on.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::reporter::Reporter;
use super::scheduler::Scheduler;
use crate::engine::Input;
use crate::model::{Job, Table};
use crate::store::{self, StoreProblem};
use crate::sys;
use crate::sys::thread::run_blocking;

/// The interval at which a store that is down is asked again doubles between these.
const FIRST_RETRY_INTERVAL: Duration = Duration::from_secs(1);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(60);

pub async fn run(scheduler: Rc<Scheduler>, reporter: Rc<Reporter>) {
    let (mut tables, mut previous) = (scheduler.tables(), Arc::new(Table::default()));
    let (mut to_catch_up, mut interval) = (Vec::<Arc<Job>>::new(), FIRST_RETRY_INTERVAL);
    loop {
        let table = tables.borrow_and_update().clone();
        let is_in = |job: &Job, table: &Table| table.job(&job.name).is_some_and(|other| other.same_as(job));
        let new: Vec<_> =
            table.jobs.iter().filter(|job| job.store.lock_store.is_some() && !is_in(job, &previous)).cloned().collect();
        to_catch_up.retain(|job| is_in(job, &table));
        to_catch_up.extend(new.iter().filter(|job| job.timing.catch_up.is_some()).cloned());
        previous = table;
        if !to_catch_up.is_empty() {
            to_catch_up = catch_up(&scheduler, to_catch_up).await;
        }
        if !new.is_empty() {
            for StoreProblem { job, level, message } in run_blocking(move || store::probe(&new)).await {
                reporter.notice(level, Some(&job.name), message);
            }
            sys::trim_heap();
        }
        if to_catch_up.is_empty() {
            let _ = tables.changed().await;
            interval = FIRST_RETRY_INTERVAL;
        } else {
            let _ = timeout(interval, tables.changed()).await;
            interval = (interval * 2).min(MAX_RETRY_INTERVAL);
        }
    }
}

/// Passes the fleet's last slot of each job to the engine. Returns the jobs whose store did not answer.
async fn catch_up(scheduler: &Rc<Scheduler>, jobs: Vec<Arc<Job>>) -> Vec<Arc<Job>> {
    let mut unanswered = Vec::new();
    for (jobs, answer) in run_blocking(move || store::query(&jobs)).await {
        let Ok(in_store) = answer else {
            unanswered.extend(jobs);
            continue;
        };
        for (job, in_store) in jobs.iter().zip(in_store) {
            if let Some(slot) = in_store.settled_through {
                scheduler.input(Input::FleetRan(job.name.clone(), slot));
            }
        }
    }
    unanswered
}
