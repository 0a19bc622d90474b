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
use crate::lock::{self, LocalLock, survey};
use crate::model::{Background, Halt, Holder, Job, Level, Marker, Name, RunId, RunSpec, StateDir, Table, Trigger};
use crate::process::{Ending, account_for};
use crate::sys::clock::uptime;
use crate::sys::proc::{self, Process};
use crate::sys::signal::Signal;
use crate::sys::user;

/// Survivors are not the daemon's children, so their end has to be looked for.
const LOOK: Duration = Duration::from_millis(100);

/// The processes that keep a run alive, oldest first, and all below them.
pub fn find(state: &StateDir, run: RunId, job: Option<&Job>) -> Vec<Process> {
    let tenant = job.and_then(|job| LocalLock::of(state, job, None).tenant());
    let named = tenant.and_then(|tenant| Some((tenant.process?.find()?, tenant.marker)));
    let marked = survey::marked().filter(|(process, marker)| marker.run == run && is_trusted(process, job));
    let known: Vec<(Process, Marker)> =
        named.into_iter().filter(|(_, marker)| marker.run == run).chain(marked).collect();
    // While one known process is in the runner's session, that session's number cannot have gone to another.
    let session = known.iter().find(|(process, marker)| !marker.detaches && process.session == marker.runner.pid);
    let mut found: Vec<Process> = session
        .into_iter()
        .flat_map(|(known, marker)| {
            Process::all().filter(move |process| {
                process.session == known.session && process.id != marker.runner && process.started >= known.started
            })
        })
        .collect();
    found.extend(known.into_iter().map(|(process, _)| process));
    let ids: Vec<_> = found.iter().map(|process| process.id).collect();
    found.extend(ids.iter().flat_map(|id| Process::descendants(id.pid, &ids)));
    in_order(found)
}

fn in_order(mut processes: Vec<Process>) -> Vec<Process> {
    processes.sort_by_key(|process| (process.started, process.id.pid));
    processes.dedup_by_key(|process| process.id);
    processes
}

fn is_trusted(process: &Process, job: Option<&Job>) -> bool {
    let of_job = || job.and_then(|job| account_for(job).ok()?).map(|account| account.uid);
    process.uid().is_some_and(|uid| uid == 0 || uid == user::uid() || Some(uid) == of_job())
}

/// The runs of this table's jobs that have processes now, each with one of them.
pub fn going(state: &StateDir, table: &Table) -> BTreeMap<RunId, (Marker, Arc<Job>, Process)> {
    let recorded = lock::tenants(state)
        .filter_map(|tenant| Some((tenant.process?.find()?, tenant.marker, tenant.holder.job?, true)));
    let marked = survey::marked().filter_map(|(process, marker)| {
        let name: Name = proc::variable(process.id.pid, "SOLOCRON_JOB")?.parse().ok()?;
        Some((process, marker, name, false))
    });
    let mut runs = BTreeMap::new();
    for (process, marker, name, is_recorded) in recorded.chain(marked) {
        let Some(job) = table.job(&name).filter(|_| !runs.contains_key(&marker.run)) else { continue };
        let lock = LocalLock::of(state, job, None);
        if lock.id == marker.lock && (is_recorded || !lock.has_released(marker) && is_trusted(&process, Some(job))) {
            runs.insert(marker.run, (marker, job.clone(), process));
        }
    }
    runs
}

/// Those of them that have outlived their runner.
pub fn of_table(state: &StateDir, table: &Table) -> BTreeMap<RunId, (Marker, Arc<Job>, Process)> {
    going(state, table).into_iter().filter(|(_, (marker, ..))| !marker.runner.is_alive()).collect()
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
    // What was found once stays part of the run, even when the process through which it was found has gone.
    let look = async |known: Vec<Process>| {
        let (state, job) = (daemon.state.clone(), job.clone());
        in_order([known, offload(move || find(&state, run, job.as_deref())).await].concat())
    };
    let mut left = look(Vec::new()).await;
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
            left = look(left).await;
            ending = Some(Ending::begin(&left, Signal::SIGTERM, now + grace));
        }
        if let Some(ending) = &ending {
            left = look(left).await;
            ending.advance(uptime(), || left.clone());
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
        let has_detached = settings.background == Background::Detach
            && ending.is_none()
            && !named.is_some_and(|command| command.is_alive());
        if left.is_empty() || has_detached {
            left = look(Vec::new()).await;
        }
    }
}
