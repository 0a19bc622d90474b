//! Stands in for a killed runner. What survives of its run stays in the registry, and still gets its timeout and `stop`.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::runners::Handle;
use super::{Daemon, offload};
use crate::engine::Input;
use crate::lock::{LocalLock, survey};
use crate::model::{Halt, Holder, Job, Level, Marker, Name, RunId, RunSpec, StateDir, Table, Trigger};
use crate::process::{Ending, account_for};
use crate::sys::clock::uptime;
use crate::sys::proc::{self, Process};
use crate::sys::signal::Signal;
use crate::sys::user;

/// Survivors are not the daemon's children, so their end has to be looked for.
const LOOK: Duration = Duration::from_millis(100);

/// The processes that keep a run alive, oldest first, and all below them.
pub fn find(run: RunId, job: Option<&Job>) -> Vec<Process> {
    let mut found: Vec<Process> = survey::marked()
        .filter(|(process, marker)| marker.run == run && is_trusted(process, job))
        .map(|(process, _)| process)
        .collect();
    let ids: Vec<_> = found.iter().map(|process| process.id).collect();
    found.extend(ids.iter().flat_map(|id| Process::descendants(id.pid, &ids)));
    found.sort_by_key(|process| process.started);
    found
}

fn is_trusted(process: &Process, job: Option<&Job>) -> bool {
    let of_job = || job.and_then(|job| account_for(job).ok()?).map(|account| account.uid);
    process.uid().is_some_and(|uid| uid == 0 || uid == user::uid() || Some(uid) == of_job())
}

/// The runs of this table's jobs that have outlived their runner, each with its oldest process.
pub fn of_table(state: &StateDir, table: &Table) -> BTreeMap<RunId, (Marker, Arc<Job>, Process)> {
    let mut runs = BTreeMap::new();
    for (process, marker) in survey::marked().filter(|(_, marker)| !marker.runner.is_alive()) {
        let name = proc::variable(process.id.pid, "SOLOCRON_JOB").and_then(|name| name.parse::<Name>().ok());
        let job =
            name.and_then(|name| table.job(&name)).filter(|job| LocalLock::of(state, job, None).id == marker.lock);
        if let Some(job) = job.filter(|job| is_trusted(&process, Some(job))) {
            runs.entry(marker.run).or_insert((marker, job.clone(), process));
        }
    }
    runs
}

pub(super) fn adopt_soon(daemon: &Rc<Daemon>) {
    let daemon = daemon.clone();
    spawn_local(async move { adopt_all(&daemon).await });
}

/// Takes into the registry the runs whose runner died while no daemon followed it.
pub(super) async fn adopt_all(daemon: &Rc<Daemon>) {
    let (state, table) = (daemon.state.clone(), daemon.table());
    for (run, (marker, job, oldest)) in offload(move || of_table(&state, &table)).await {
        if daemon.runs.borrow().contains_key(&run) {
            continue;
        }
        let spec = RunSpec::on_request(run, job.name.clone(), Trigger::Schedule, oldest.started, None);
        let holder = Holder { job: Some(job.name.clone()), run: Some(run), ..Holder::of(&oldest) };
        let halts = register(daemon, run);
        daemon.input(Input::Adopt { spec, lock: marker.exclusive.then(|| job.lock.clone()), kin: job.kin(), holder });
        let daemon = daemon.clone();
        spawn_local(async move {
            follow(&daemon, run, Some(job), halts).await;
            daemon.end(run);
        });
    }
}

/// Returns when nothing is left of a run in the registry whose runner has just died.
pub(super) async fn watch(daemon: &Rc<Daemon>, run: RunId, job: Option<Arc<Job>>) {
    follow(daemon, run, job, register(daemon, run)).await;
}

fn register(daemon: &Daemon, run: RunId) -> mpsc::UnboundedReceiver<Halt> {
    let (sender, halts) = mpsc::unbounded_channel();
    daemon.runs.borrow_mut().insert(run, Handle::Survivors(sender));
    halts
}

async fn follow(daemon: &Rc<Daemon>, run: RunId, job: Option<Arc<Job>>, mut halts: mpsc::UnboundedReceiver<Halt>) {
    let settings = job.as_ref().map(|job| job.settings.clone()).unwrap_or_default();
    let look = async || {
        let job = job.clone();
        offload(move || find(run, job.as_deref())).await
    };
    let mut left = look().await;
    let Some(oldest) = left.first() else { return };
    let (mut end_at, mut grace) = (settings.timeout.map(|timeout| oldest.started + timeout), settings.grace(false));
    if settings.lock_store.is_some() {
        // Nobody renews its lease any more.
        (end_at, grace) = (Some(Duration::ZERO), grace.min(settings.lease / 3));
    }
    let (name, mut ending, mut named) = (job.as_ref().map(|job| &job.name), None::<Ending>, None);
    while let Some(oldest) = left.first() {
        if named.replace(oldest.id) != Some(oldest.id) {
            daemon.input(Input::Holding(run, Holder { job: name.cloned(), run: Some(run), ..Holder::of(oldest) }));
        }
        let now = uptime();
        if ending.is_none() && end_at.is_some_and(|at| now >= at) {
            daemon.notice(Level::Warning, name, format!("ending what is left of run {run}, whose runner was killed"));
            ending = Some(Ending::begin(&look().await, Signal::SIGTERM, now + grace));
        }
        if let Some(ending) = &ending {
            let left = look().await;
            ending.advance(uptime(), || left);
        }
        let wait = match tokio::time::timeout(LOOK, halts.recv()).await {
            Ok(Some(Halt::Stop)) => Some(Duration::ZERO),
            Ok(Some(Halt::Shutdown)) => {
                grace = grace.min(settings.grace(true));
                settings.shutdown_wait
            }
            Ok(None) => return,
            _ => None,
        };
        end_at = end_at.into_iter().chain(wait.map(|wait| uptime() + wait)).min();
        left.retain(|process| process.id.is_alive());
        if left.is_empty() {
            left = look().await;
        }
    }
}
