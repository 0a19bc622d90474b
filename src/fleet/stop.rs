//! Stops jobs' runs on the other hosts of their fleet, and calls off their slots that are owed there.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::model::{Holder, Job, RunId, Trigger};
use crate::store::{self, Keys, Records, Session};
use crate::sys::clock::uptime;
use crate::sys::hostname;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Waits until the runs have ended, and returns them and the slots. `stopped_here` have been stopped already.
pub fn elsewhere(jobs: &[Arc<Job>], stopped_here: &HashSet<RunId>) -> Result<Vec<RunId>> {
    let mut stopped = Vec::new();
    for (store, jobs) in store::by_store(jobs) {
        let session = store.and_then(Session::new).map(Session::with_retries);
        let runs = session.and_then(|session| in_store(session, &jobs, stopped_here));
        stopped.extend(runs.context("runs on other hosts may not have been stopped")?);
    }
    Ok(stopped)
}

fn in_store(mut session: Session, jobs: &[Arc<Job>], stopped_here: &HashSet<RunId>) -> Result<Vec<RunId>> {
    let keys: Vec<Keys> = jobs.iter().map(|job| Keys::of_job(job)).collect();
    let stop = |position: usize, records: &mut Records| {
        (records.stop(&jobs[position].name, hostname()), holder_with_no_entry(records, &jobs[position]))
    };
    let (mut stopped, mut running, mut out_of_reach) = (Vec::new(), Vec::new(), None);
    for (job, result) in jobs.iter().zip(session.update_each(&keys, stop)?) {
        let ((entries, holder), _) = result?;
        let is_elsewhere = |run: RunId| !stopped_here.contains(&run);
        stopped.extend(entries.iter().map(|entry| entry.run).filter(|run| is_elsewhere(*run)));
        running.extend(entries.iter().any(|it| it.running().is_some() && is_elsewhere(it.run)).then_some(job));
        out_of_reach = out_of_reach.or(holder.filter(|it| it.run.is_some_and(is_elsewhere)).map(|it| (job, it)));
    }
    let began = uptime();
    while !running.is_empty() {
        std::thread::sleep(POLL_INTERVAL);
        let keys: Vec<Keys> = running.iter().map(|job| Keys::of_runs(&job.name)).collect();
        let mut left = Vec::new();
        for (job, records) in running.into_iter().zip(session.read_each(&keys)?) {
            let records = records?;
            // A host that has stopped renewing has ended its run, or is gone.
            let mut all = records.runs.unsettled.iter().filter_map(|entry| entry.running());
            let Some(run) = all.find(|run| run.must_stop && records.now < run.expires) else { continue };
            let host = run.holder.host.as_deref().unwrap_or_default();
            let time_limit = job.supervision.kill_delay() + job.store.lease * 2;
            ensure!(uptime() - began < time_limit, "the run of {} on {host} has not ended", job.name);
            left.push(job);
        }
        running = left;
    }
    if let Some((job, holder)) = out_of_reach {
        let host = holder.host.unwrap_or_default();
        bail!("{} is running on {host}, whose solocron is too old to be asked from here; stop it there", job.name);
    }
    Ok(stopped)
}

/// Who runs the job on a host of 0.1.0.
fn holder_with_no_entry(records: &Records, job: &Job) -> Option<Holder> {
    let lease = records.live_lease().filter(|lease| lease.trigger != Trigger::Lock)?;
    let is_known =
        records.runs.held_by(lease.run).is_some() || records.runs.recent_ends.iter().any(|it| it.run == lease.run);
    (!is_known && lease.holder.job.as_ref() == Some(&job.name)).then_some(lease.holder)
}
