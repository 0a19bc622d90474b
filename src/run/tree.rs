//! Finds and kills the processes of a run.
//!
//! There are three ways to them, and a process counts if any leads to it. It may be in the attempt's cgroup. It may be
//! below the runner, which is a child subreaper. And where the runner has been killed, or the kernel has no subreapers,
//! a scan of `/proc` finds it by the run's marker, the lock's record or the runner's session.

use std::io;

use crate::lock::proc_scan::Scan;
use crate::lock::{RecordedHolder, cgroup_name};
use crate::model::{Marker, RunId};
use crate::sys::cgroup::Cgroup;
use crate::sys::proc::{self, Process, ProcessId};
use crate::sys::signal::{Reaped, Signal, reap};

/// The processes of one run.
pub struct ProcessTree {
    run: RunId,
    /// What makes a marker believable. See [`crate::lock::proc_scan::Marked::is_genuine`].
    proof: Option<u64>,
    job_uid: Option<u32>,
    /// The process that the lock's record names.
    recorded: Option<(ProcessId, Marker)>,
    /// Set when this process is the run's runner.
    parent: Option<Parent>,
    cgroups: Vec<Cgroup>,
    /// Those of earlier attempts, which still had processes that were detached.
    earlier_cgroups: Vec<Cgroup>,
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
    pub fn of_this_runner(run: RunId) -> Self {
        let pid = std::process::id() as i32;
        let is_subreaper = nix::sys::prctl::set_child_subreaper(true).is_ok();
        let unrelated = match reap() {
            Reaped::NoChildren => Vec::new(),
            _ => Process::descendants(pid, &[]).iter().map(|child| child.id).collect(),
        };
        Self { parent: Some(Parent { pid, is_subreaper, unrelated }), ..Self::orphaned(run, None, None) }
    }

    /// The tree of a run whose runner is dead.
    pub fn orphaned(run: RunId, recorded: Option<RecordedHolder>, job_uid: Option<u32>) -> Self {
        Self {
            run,
            proof: recorded.as_ref().and_then(|held_by| held_by.proof),
            job_uid,
            recorded: recorded.and_then(|held_by| Some((held_by.process?, held_by.marker))),
            parent: None,
            cgroups: Vec::new(),
            earlier_cgroups: Vec::new(),
            known: Vec::new(),
        }
    }

    pub fn trust(&mut self, proof: u64, job_uid: Option<u32>) {
        (self.proof, self.job_uid) = (Some(proof), job_uid);
    }

    /// Whether the run has processes exactly as long as this process has children.
    pub fn every_child_is_in_run(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.is_subreaper && parent.unrelated.is_empty())
    }

    /// Whether this process gets SIGCHLD when the run's last process ends. If not, it has to keep looking.
    pub fn gets_sigchld_at_end(&self) -> bool {
        self.parent.as_ref().is_some_and(|parent| parent.is_subreaper)
    }

    /// For the runner: whether it is certain that nothing is left of the run, not even a cgroup.
    pub fn is_gone(&self) -> bool {
        self.every_child_is_in_run()
            && self.cgroups.is_empty()
            && self.earlier_cgroups.is_empty()
            && matches!(reap(), Reaped::NoChildren)
    }

    /// For the runner: the run's live processes, oldest first.
    pub fn find(&mut self) -> io::Result<Vec<Process>> {
        if self.gets_sigchld_at_end() { self.find_without_scan() } else { self.find_in(&Scan::for_runs()?) }
    }

    /// Those that can be reached without a scan of `/proc`: from the runner, the cgroup, or the last look's processes.
    pub fn find_without_scan(&mut self) -> io::Result<Vec<Process>> {
        self.expand(Vec::new())
    }

    /// The same, and those that a scan has found. Some of them may have exited since.
    pub fn find_in(&mut self, scan: &Scan) -> io::Result<Vec<Process>> {
        let mut identified: Vec<(Process, Marker)> = Vec::new();
        if let Some((process, marker)) = self.recorded {
            identified.extend(process.try_find()?.map(|process| (process, marker)));
        }
        for marked in scan.marked_by(self.run) {
            if marked.is_genuine(self.proof, || self.job_uid)? {
                identified.push((marked.process.clone(), marked.marker));
            }
        }
        identified.retain(|(process, marker)| process.id != marker.runner);
        for (process, _) in &identified {
            for found in cgroup_name::around(process.id.pid)? {
                if found.marker.run == self.run && !self.cgroups.contains(&found.cgroup) {
                    self.cgroups.push(found.cgroup);
                }
            }
        }

        let mut found = Vec::new();
        // While one identified process is in the runner's session, that session's number cannot have gone to another.
        let member = identified.iter().find(|(process, marker)| process.session == marker.runner.pid);
        if let Some((member, marker)) = member {
            let is_of_run = |process: &&Process| process.id != marker.runner && process.started >= member.started;
            found.extend(scan.in_session(member.session).iter().filter(is_of_run).cloned());
        }
        found.extend(identified.into_iter().map(|(process, _)| process));
        self.expand(found)
    }

    /// Adds all that can be reached without a scan.
    fn expand(&mut self, mut found: Vec<Process>) -> io::Result<Vec<Process>> {
        if !self.gets_sigchld_at_end() {
            let recorded = self.recorded.map(|(process, _)| process);
            for process in self.known.iter().map(|process| process.id).chain(recorded) {
                found.extend(process.try_find()?);
            }
            let roots: Vec<ProcessId> = found.iter().map(|process| process.id).collect();
            for root in roots.iter().filter(|root| root.is_alive()) {
                found.extend(Process::try_descendants(root.pid, &roots)?);
            }
        }
        if let Some(parent) = &self.parent {
            found.extend(Process::try_descendants(parent.pid, &parent.unrelated)?);
        }
        for cgroup in &self.cgroups {
            for pid in cgroup.all_pids()? {
                found.extend(Process::try_of(pid)?);
            }
        }
        proc::sort_oldest_first(&mut found);
        self.known.clone_from(&found);
        Ok(found)
    }

    /// Sends KILL to every process of the run. One that a failed look has missed gets it with the next call.
    pub fn kill(&mut self) {
        self.cgroups.iter().for_each(Cgroup::kill);
        let found = if self.parent.is_some() { self.find() } else { self.find_without_scan() };
        for process in found.unwrap_or_default() {
            process.id.signal(Signal::SIGKILL);
        }
    }

    /// Stops counting the processes found so far, which an earlier attempt has detached.
    pub fn begin_attempt(&mut self, cgroup: Option<Cgroup>) {
        self.known.clear();
        self.earlier_cgroups.append(&mut self.cgroups);
        self.cgroups.extend(cgroup);
    }

    pub fn remove_empty_cgroups(&mut self) {
        for cgroups in [&mut self.cgroups, &mut self.earlier_cgroups] {
            cgroups.retain(|cgroup| !cgroup.remove_if_empty());
        }
    }
}
