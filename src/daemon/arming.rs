//! Starts runners shortly before their slot, so that at the instant only the command remains to be started.
//!
//! An armed runner holds and claims nothing, and does nothing until it is told to go. The engine decides at the slot
//! as it always does, so a pause, a manual run or a shutdown needs no word with it. It exits when its socket closes.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::Daemon;
use crate::engine::Input;
use crate::model::Job;

const MOST_ARMED: usize = 1024;
/// Short, so that the processor's caches are still warm at the slot.
const LEAD: Duration = Duration::from_millis(10);
const LEAD_PER_JOB: Duration = Duration::from_millis(5);
/// Starting a runner this close to a slot would delay the runners that are ready.
const QUIET: SignedDuration = SignedDuration::from_millis(5);

pub async fn serve(daemon: Rc<Daemon>) {
    let mut stepped = daemon.stepped.subscribe();
    let mut done = Timestamp::MIN;
    let mut table = daemon.table();
    loop {
        let now = Timestamp::now();
        if !Arc::ptr_eq(&table, &daemon.table())
            || now >= done
            || done.duration_since(now).unsigned_abs() > lead(MOST_ARMED)
        {
            // What is still armed was passed over, or is for a table or a time that no longer applies.
            let is_due = daemon.engine.borrow_mut().wake().wall.is_some_and(|at| at <= now);
            if !is_due {
                daemon.armed.borrow_mut().clear();
                (done, table) = (Timestamp::MIN, daemon.table());
            }
        }
        let next = daemon
            .engine
            .borrow()
            .due_after(now)
            .filter(|_| done == Timestamp::MIN)
            .map(|(at, jobs)| (at, lead(jobs.len())));
        match next.map(|(at, lead)| (at, at.duration_since(now).unsigned_abs().saturating_sub(lead))) {
            Some((at, Duration::ZERO)) => {
                arm(&daemon, now, at).await;
                done = at;
            }
            Some((_, wait)) => drop(tokio::time::timeout(wait, stepped.changed()).await),
            None => drop(stepped.changed().await),
        }
    }
}

fn lead(jobs: usize) -> Duration {
    LEAD + LEAD_PER_JOB * jobs.min(MOST_ARMED) as u32
}

async fn arm(daemon: &Rc<Daemon>, now: Timestamp, at: Timestamp) {
    // Nothing is due yet. This maps in again the code that the slot's own tick will run.
    daemon.input(Input::Tick);
    let table = daemon.table();
    let jobs: Vec<Arc<Job>> = daemon
        .engine
        .borrow()
        .due_after(now)
        .map(|(_, jobs)| jobs.take(MOST_ARMED).cloned().collect())
        .unwrap_or_default();
    for job in jobs {
        if at.duration_since(Timestamp::now()) < QUIET || !Arc::ptr_eq(&table, &daemon.table()) {
            return;
        }
        if daemon.engine.borrow().is_idle(&job) {
            // A failure is met again, and reported, at the slot. Runners that wait must not use up the last processes.
            let Ok(connection) = daemon.start_runner(&job, true) else { return daemon.armed.borrow_mut().clear() };
            daemon.armed.borrow_mut().insert(job.name.clone(), connection);
            tokio::task::yield_now().await;
        }
    }
}
