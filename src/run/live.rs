//! Finds the runs that have processes now, whoever started them and whether or not their runner is alive.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use super::launch::account_for;
use crate::engine::Input;
use crate::lock::proc_scan::{Marked, Scan};
use crate::lock::{self, LocalLock, holder_of};
use crate::model::{Holder, Job, Marker, Name, RunId, RunSpec, Table, Trigger};
use crate::state::StateDir;
use crate::sys::proc::Process;
use crate::sys::worker::unless_stalled;

/// A run that has processes now.
pub struct LiveRun {
    pub marker: Marker,
    pub job: Arc<Job>,
    /// Any one of its processes.
    pub process: Process,
}

impl LiveRun {
    /// The input that adds the run to an engine's registry.
    pub fn adoption(&self) -> Input {
        let Self { marker, job, process } = self;
        let trigger = if job.is_worker() { Trigger::Always } else { Trigger::Schedule };
        Input::Adopt {
            spec: RunSpec::on_request(marker.run, job.name.clone(), trigger, process.started, None),
            lock: marker.exclusive.then(|| job.lock.clone()),
            fingerprints: job.fingerprints(),
            holder: Holder { job: Some(job.name.clone()), run: Some(marker.run), ..holder_of(process) },
        }
    }
}

/// The runs of a table's jobs whose marker `is_wanted` accepts. For `later_names`, see [`crate::engine::Ledger::later_names`].
pub fn live_runs(
    state: &StateDir,
    table: &Table,
    later_names: &BTreeMap<Name, Name>,
    is_wanted: impl Fn(&Marker) -> bool,
) -> io::Result<BTreeMap<RunId, LiveRun>> {
    let job_of = |name: &Name, marker: Marker| match table.job(name) {
        Some(job) => is_lock_of(state, job, marker).then(|| job.clone()),
        None => {
            let job = under_earlier_name(table.job(later_names.get(name)?)?, name);
            // The same edit may have given the line another lock.
            (is_recorded(state, marker) || is_lock_of(state, &job, marker)).then(|| Arc::new(job))
        }
    };
    let (mut runs, mut proofs) = (BTreeMap::new(), HashMap::new());
    for held_by in lock::recorded_holders(state)?.into_iter().filter(|held_by| is_wanted(&held_by.marker)) {
        let marker = held_by.marker;
        proofs.insert(marker.run, held_by.proof);
        if let Some(process) = held_by.process.map(|process| process.try_find()).transpose()?.flatten()
            && let Some(job) = held_by.holder.job.and_then(|name| job_of(&name, marker))
        {
            runs.insert(marker.run, LiveRun { marker, job, process });
        }
    }
    let scan = Scan::for_runs()?;
    for marked @ Marked { process, marker, job, .. } in scan.marked().filter(|marked| is_wanted(&marked.marker)) {
        if !runs.contains_key(&marker.run)
            && let Some(job) = &job.as_ref().and_then(|name| job_of(name, *marker))
            && (!marked.may_be_detached || was_killed(state, *marker)?)
            && !LocalLock::of(state, job, None).has_released(*marker)?
            && marked.is_genuine(proofs.get(&marker.run).copied().flatten(), || uid_of(job))?
        {
            runs.insert(marker.run, LiveRun { marker: *marker, job: job.clone(), process: process.clone() });
        }
    }
    Ok(runs)
}

/// An edited line's job with the name and the lock that its run has kept.
fn under_earlier_name(job: &Job, name: &Name) -> Job {
    let lock = if job.lock == job.name { name } else { &job.lock };
    Job { name: name.clone(), lock: lock.clone(), ..job.clone() }
}

/// The runs that have outlived their runner.
pub fn orphaned_runs(
    state: &StateDir,
    table: &Table,
    later_names: &BTreeMap<Name, Name>,
) -> io::Result<BTreeMap<RunId, LiveRun>> {
    live_runs(state, table, later_names, |marker| !marker.runner.is_alive())
}

/// Whether a run's runner has died without releasing its lock. The record is read last, when it can no longer be released.
fn was_killed(state: &StateDir, marker: Marker) -> io::Result<bool> {
    Ok(!marker.runner.is_alive() && lock::recorded_holder(state, marker.lock, marker.run)?.is_some())
}

/// Every run whose marker is on some process that it cannot have detached, forged or not. It serves to keep files, where
/// a forgery does no harm.
pub fn marked_runs() -> io::Result<HashSet<RunId>> {
    Ok(Scan::for_runs()?.marked().filter(|marked| !marked.may_be_detached).map(|marked| marked.marker.run).collect())
}

/// Whether a marker is for this state folder's lock of the job. If the path of its `lock_file` hangs, its record decides.
fn is_lock_of(state: &StateDir, job: &Job, marker: Marker) -> bool {
    let lock = LocalLock::of(state, job, None);
    let id = if lock.is_in_state_folder() { Some(lock.id()) } else { unless_stalled(move || lock.id()) };
    id.map_or_else(|| is_recorded(state, marker), |id| id == Some(marker.lock))
}

fn is_recorded(state: &StateDir, marker: Marker) -> bool {
    lock::recorded_holder(state, marker.lock, marker.run).is_ok_and(|it| it.is_some())
}

pub fn uid_of(job: &Arc<Job>) -> Option<u32> {
    let job = job.process.user.is_some().then(|| job.clone())?;
    Some(unless_stalled(move || account_for(&job))?.ok()??.uid)
}
