//! Finds the processes of a run.
//!
//! A runner is a child subreaper, so it has only to list its descendants. Without one, because it was killed or because
//! the kernel has no subreapers, the processes are found by the run's marker, the lock's record and the runner's session.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use crate::lock::{self, LocalLock, survey};
use crate::model::{Job, Marker, Name, RunId, StateDir, Table};
use crate::process::account_for;
use crate::sys::proc::{self, Process, ProcessId};
use crate::sys::signal::{Reaped, reap};
use crate::sys::user;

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

/// This process, ready to be the parent of a run.
pub struct Parent {
    pid: i32,
    /// False under older versions of gVisor, where orphans go to PID 1 instead.
    is_subreaper: bool,
    /// Children from before this process became solocron by `exec`. They are no part of the run.
    unrelated: Vec<ProcessId>,
}

impl Parent {
    /// Call this before the command starts.
    pub fn prepare() -> Self {
        let pid = std::process::id() as i32;
        let is_subreaper = nix::sys::prctl::set_child_subreaper(true).is_ok();
        let unrelated = match reap() {
            Reaped::NoChildren => Vec::new(),
            _ => Process::descendants(pid, &[]).iter().map(|child| child.id).collect(),
        };
        Self { pid, is_subreaper, unrelated }
    }
}

impl ProcessTree {
    /// The tree of the run that this process is the runner of.
    pub fn below(parent: Parent, state: &StateDir, run: RunId, job: Arc<Job>) -> Self {
        Self { parent: Some(parent), ..Self::orphaned(state, run, Some(job)) }
    }

    /// The tree of a run whose runner is dead.
    pub fn orphaned(state: &StateDir, run: RunId, job: Option<Arc<Job>>) -> Self {
        Self { state: state.clone(), run, job, parent: None, known: Vec::new() }
    }

    /// Whether the run has processes exactly as long as this process has children.
    pub fn is_all_children(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.is_subreaper && parent.unrelated.is_empty())
    }

    /// Whether this process gets SIGCHLD when the run's last process ends. If not, it has to keep looking.
    pub fn signals_its_end(&self) -> bool {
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
            let tenant = LocalLock::of(&self.state, job, None).tenants().find(|tenant| tenant.marker.run == self.run);
            identified.extend(tenant.and_then(|tenant| Some((tenant.process?.find()?, tenant.marker))));
        }
        identified
            .extend(survey::marked().filter(|(process, marker)| marker.run == self.run && is_trusted(process, job)));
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

/// Anyone can forge a marker, so it counts only on a process of root, of this user, or of the job's user.
fn is_trusted(process: &Process, job: Option<&Job>) -> bool {
    let of_job = || job.and_then(|job| account_for(job).ok()?).map(|account| account.uid);
    process.uid().is_some_and(|uid| uid == 0 || uid == user::uid() || Some(uid) == of_job())
}

/// A run that has processes now.
pub struct LiveRun {
    pub marker: Marker,
    pub job: Arc<Job>,
    /// Any one of its processes.
    pub process: Process,
}

/// The runs of a table's jobs that have processes now, whether or not their runner is alive.
pub fn live_runs(state: &StateDir, table: &Table) -> BTreeMap<RunId, LiveRun> {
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
        let is_genuine = || is_recorded || !lock.has_released(marker) && is_trusted(&process, Some(job));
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
    survey::marked().map(|(_, marker)| marker.run).collect()
}
