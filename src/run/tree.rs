//! Finds the processes of a run.
//!
//! A runner is a child subreaper, so it has only to list its descendants. Without one, because it was killed or because
//! the kernel has no subreapers, the processes are found by the run's marker, the lock's record and the runner's session.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use super::launch::account_for;
use crate::engine::Input;
use crate::lock::{self, LocalLock, holder_of, is_trusted, proc_scan};
use crate::model::{Holder, Job, Marker, Name, RunId, RunSpec, Table, Trigger};
use crate::state::StateDir;
use crate::sys::proc::{self, Process, ProcessId};
use crate::sys::signal::{Reaped, reap};

/// The processes of one run.
pub struct ProcessTree {
    state: StateDir,
    run: RunId,
    /// None for a job that has left the table.
    job: Option<Arc<Job>>,
    /// Set when this process is the run's runner.
    parent: Option<Parent>,
    /// What the last look found. A process stays part of the run when the one through which it was found has gone.
    known: Vec<Process>,
}

/// This process as the parent of a run.
struct Parent {
    pid: i32,
    /// False under older versions of gVisor, where orphans go to PID 1 instead.
    is_subreaper: bool,
    /// Children from before this process became solocron by `exec`. They are no part of the run.
    unrelated: Vec<ProcessId>,
}

impl ProcessTree {
    /// Makes this process the parent of a run's orphans too. Call it before the command starts.
    pub fn of_this_runner(state: &StateDir, run: RunId, job: Arc<Job>) -> Self {
        let pid = std::process::id() as i32;
        let is_subreaper = nix::sys::prctl::set_child_subreaper(true).is_ok();
        let unrelated = match reap() {
            Reaped::NoChildren => Vec::new(),
            _ => Process::descendants(pid, &[]).iter().map(|child| child.id).collect(),
        };
        Self { parent: Some(Parent { pid, is_subreaper, unrelated }), ..Self::orphaned(state, run, Some(job)) }
    }

    /// The tree of a run whose runner is dead.
    pub fn orphaned(state: &StateDir, run: RunId, job: Option<Arc<Job>>) -> Self {
        Self { state: state.clone(), run, job, parent: None, known: Vec::new() }
    }

    /// Whether the run has processes exactly as long as this process has children.
    pub fn every_child_is_in_run(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.is_subreaper && parent.unrelated.is_empty())
    }

    /// Whether this process gets SIGCHLD when the run's last process ends. If not, it has to keep looking.
    pub fn gets_sigchld_at_end(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.is_subreaper)
    }

    /// Looks for the run's live processes, and returns them oldest first.
    pub fn find(&mut self) -> Vec<Process> {
        let mut found = match &self.parent {
            Some(parent) if parent.is_subreaper => return Process::descendants(parent.pid, &parent.unrelated),
            Some(parent) => Process::descendants(parent.pid, &parent.unrelated),
            None => Vec::new(),
        };
        found.extend(self.still_alive());
        found.extend(self.search());
        let roots: Vec<ProcessId> = found.iter().map(|process| process.id).collect();
        found.extend(roots.iter().flat_map(|root| Process::descendants(root.pid, &roots)));
        found.sort_by_key(|process| (process.started, process.id.pid));
        found.dedup_by_key(|process| process.id);
        self.known.clone_from(&found);
        found
    }

    /// Those of the last look's processes that are still alive. Unlike [`Self::find`], this does not read all of `/proc`.
    pub fn still_alive(&self) -> Vec<Process> {
        self.known.iter().filter(|process| process.id.is_alive()).cloned().collect()
    }

    /// Stops counting the processes found so far, for a run whose command has detached them.
    pub fn forget(&mut self) {
        self.known.clear();
    }

    /// The processes that carry the run's marker or that the lock's record names, and the rest of their session.
    fn search(&self) -> Vec<Process> {
        let job = self.job.as_deref();
        let mut identified: Vec<(Process, Marker)> = Vec::new();
        if let Some(job) = job {
            let held_by =
                LocalLock::of(&self.state, job, None).recorded_holders().find(|held_by| held_by.marker.run == self.run);
            identified.extend(held_by.and_then(|held_by| Some((held_by.process?.find()?, held_by.marker))));
        }
        identified.extend(
            proc_scan::marked()
                .filter(|(process, marker)| marker.run == self.run && is_trusted(process, || uid_of(job?))),
        );
        // Between attempts the record names the runner itself.
        identified.retain(|(process, marker)| process.id != marker.runner);

        let mut found = Vec::new();
        // While one identified process is in the runner's session, that session's number cannot have gone to another.
        let member =
            identified.iter().find(|(process, marker)| !marker.detaches && process.session == marker.runner.pid);
        if let Some((member, marker)) = member {
            found.extend(Process::all().filter(|process| {
                process.session == member.session && process.id != marker.runner && process.started >= member.started
            }));
        }
        found.extend(identified.into_iter().map(|(process, _)| process));
        found
    }
}

fn uid_of(job: &Job) -> Option<u32> {
    Some(account_for(job).ok()??.uid)
}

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
        Input::Adopt {
            spec: RunSpec::on_request(marker.run, job.name.clone(), Trigger::Schedule, process.started, None),
            lock: marker.exclusive.then(|| job.lock.clone()),
            fingerprints: job.fingerprints(),
            holder: Holder { job: Some(job.name.clone()), run: Some(marker.run), ..holder_of(process) },
        }
    }
}

/// The runs of a table's jobs that have processes now, whether or not their runner is alive.
pub fn live_runs(state: &StateDir, table: &Table) -> BTreeMap<RunId, LiveRun> {
    let recorded = lock::recorded_holders(state)
        .filter_map(|held_by| Some((held_by.process?.find()?, held_by.marker, held_by.holder.job?, true)));
    let marked = proc_scan::marked().filter_map(|(process, marker)| {
        let name: Name = proc::variable(process.id.pid, "SOLOCRON_JOB")?.parse().ok()?;
        Some((process, marker, name, false))
    });
    let mut runs = BTreeMap::new();
    for (process, marker, name, is_recorded) in recorded.chain(marked) {
        let Some(job) = table.job(&name).filter(|_| !runs.contains_key(&marker.run)) else { continue };
        let lock = LocalLock::of(state, job, None);
        let is_genuine = || is_recorded || !lock.has_released(marker) && is_trusted(&process, || uid_of(job));
        if lock.id() == Some(marker.lock) && is_genuine() {
            runs.insert(marker.run, LiveRun { marker, job: job.clone(), process });
        }
    }
    runs
}

/// Those of the [`live_runs`] that have outlived their runner.
pub fn orphaned_runs(state: &StateDir, table: &Table) -> BTreeMap<RunId, LiveRun> {
    live_runs(state, table).into_iter().filter(|(_, run)| !run.marker.runner.is_alive()).collect()
}

/// Every run whose marker is on some process, forged or not. It serves to keep files, where a forgery does no harm.
pub fn marked_runs() -> HashSet<RunId> {
    proc_scan::marked().map(|(_, marker)| marker.run).collect()
}
