//! Starts runners shortly before their slot, so that at the slot only the command remains to be started.
//!
//! A prestarted runner holds and claims nothing until it is told to go. The engine decides at the slot as it always
//! does, so a pause, a manual run or a shutdown need not involve the runner. It exits when its socket is closed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::time::timeout;

use super::launcher::Launcher;
use super::pacer::Pacer;
use super::scheduler::Scheduler;
use crate::model::{Job, Table};

/// Short, so that the processor's caches are still warm at the slot.
const LEAD: Duration = Duration::from_millis(10);
const LEAD_PER_JOB: Duration = Duration::from_millis(2);
/// Starting a runner this close to the slot would delay the runners that are ready.
const MIN_LEAD: Duration = Duration::from_millis(5);

pub async fn run(scheduler: Rc<Scheduler>, launcher: Rc<Launcher>, pacer: Rc<Pacer>) {
    let mut changes = scheduler.changes();
    // Only so many runs start at once. The rest of a burst get their runners as they are needed, and mostly used ones.
    let lead = |jobs: usize| LEAD + LEAD_PER_JOB * jobs as u32;
    // The slot for which runners have been started, and the table that was in force then.
    let mut prepared: Option<(Timestamp, Arc<Table>)> = None;
    loop {
        let now = Timestamp::now();
        // A slot that is further away than any lead means that the clock has been set back.
        let is_coming = prepared.as_ref().is_some_and(|(slot, table)| {
            Arc::ptr_eq(table, &scheduler.table()) && now < *slot && time_until(*slot) <= lead(pacer.window)
        });
        if !is_coming && !scheduler.has_slot_due() {
            // The engine has skipped the runs of any runners that are left.
            launcher.cancel_prestarted();
            prepared = None;
        }
        let next = scheduler.engine().due_after(now).map(|(slot, jobs)| (slot, lead(jobs.take(pacer.window).count())));
        match next.filter(|_| prepared.is_none()) {
            Some((slot, lead)) if time_until(slot) <= lead => {
                let table = scheduler.table();
                start_runners(&scheduler, &launcher, &pacer, now, slot).await;
                prepared = Some((slot, table));
            }
            Some((slot, lead)) => {
                let _ = timeout(time_until(slot).saturating_sub(lead), changes.changed()).await;
            }
            None => {
                let _ = changes.changed().await;
            }
        }
    }
}

fn time_until(slot: Timestamp) -> Duration {
    slot.duration_since(Timestamp::now()).try_into().unwrap_or_default()
}

/// Starts a runner for each idle job among the first that are due at `slot`, which is the first after `now`.
async fn start_runners(scheduler: &Scheduler, launcher: &Launcher, pacer: &Pacer, now: Timestamp, slot: Timestamp) {
    let table = scheduler.table();
    let jobs: Vec<Arc<Job>> = match scheduler.engine().due_after(now) {
        Some((_, jobs)) => jobs.take(pacer.window).cloned().collect(),
        None => return,
    };
    for (started, job) in (0..).zip(jobs) {
        if time_until(slot) < MIN_LEAD || !Arc::ptr_eq(&table, &scheduler.table()) {
            return;
        }
        if !scheduler.engine().is_idle(&job) {
            continue;
        }
        // Runners that only wait leave room for as many commands, and for the runs of other jobs.
        if pacer.take_room(started * 2 + 1).is_err() {
            return;
        }
        if launcher.prestart(&job).await.is_err() {
            // If the error lasts, the slot reports it.
            return launcher.cancel_prestarted();
        }
    }
}
