//! Stands in for a killed runner. What survives of its run stays in the registry, and still gets its timeout and `stop`.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::runners::Handle;
use super::{Daemon, offload};
use crate::engine::Input;
use crate::model::{Background, Halt, Holder, Job, Level, RunId, RunSpec, Trigger};
use crate::process::Ending;
use crate::process::tree::{self, LiveRun, ProcessTree};
use crate::sys::clock::uptime;
use crate::sys::proc::Process;
use crate::sys::signal::Signal;

/// Survivors are not the daemon's children, so their end has to be looked for.
const LOOK: Duration = Duration::from_millis(100);

pub(super) fn adopt_soon(daemon: &Rc<Daemon>) {
    let daemon = daemon.clone();
    spawn_local(async move { adopt_all(&daemon).await });
}

/// Takes into the registry the runs whose runner died while no daemon followed it.
pub(super) async fn adopt_all(daemon: &Rc<Daemon>) {
    let (state, table) = (daemon.state.clone(), daemon.table());
    for (run, LiveRun { marker, job, process }) in offload(move || tree::orphaned_runs(&state, &table)).await {
        if daemon.runs.borrow().contains_key(&run) {
            continue;
        }
        let spec = RunSpec::on_request(run, job.name.clone(), Trigger::Schedule, process.started, None);
        let holder = Holder { job: Some(job.name.clone()), run: Some(run), ..Holder::of(&process) };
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
    let (mut tree, mut left) = find(ProcessTree::orphaned(&daemon.state, run, job.clone())).await;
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
            (tree, left) = find(tree).await;
            ending = Some(Ending::begin(&left, Signal::SIGTERM, now + grace));
        }
        if let Some(ending) = &ending {
            (tree, left) = find(tree).await;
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
        left = tree.still_alive();
        let has_detached = settings.background == Background::Detach
            && ending.is_none()
            && !named.is_some_and(|command| command.is_alive());
        if left.is_empty() || has_detached {
            tree.forget();
            (tree, left) = find(tree).await;
        }
    }
}

async fn find(mut tree: ProcessTree) -> (ProcessTree, Vec<Process>) {
    offload(move || {
        let processes = tree.find();
        (tree, processes)
    })
    .await
}
