//! Looks through `/proc` for holders that the lock file cannot show: survivors of a killed runner, and holders of a
//! file that has been deleted.

use std::collections::{HashMap, HashSet};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::cgroup_name::{self, RunCgroup};
use super::holder::{holder_of, is_trusted};
use super::record::RecordedHolder;
use crate::model::{Holder, Marker, Name, RUNNER_NAME, RunId};
use crate::shell::calls;
use crate::sys::flocks::{self, Flocked};
use crate::sys::proc::{self, MemoryReader, Process};
use crate::sys::stable_hash;

/// How far the start of a process, which the kernel gives in ticks since boot, may be off on the wall clock.
const CLOCK_SLACK: Duration = Duration::from_secs(1);

/// Identifies a lock by the real path of its file.
pub fn lock_id(real_path: &Path) -> u64 {
    stable_hash([real_path.as_os_str().as_encoded_bytes()])
}

/// What one look through `/proc` has found.
#[derive(Default)]
pub struct Scan {
    marked: HashMap<RunId, Vec<Marked>>,
    by_session: HashMap<i32, Vec<Process>>,
    /// By lock, the processes that have a flock on a file that was the lock's and has been deleted.
    on_deleted_files: HashMap<u64, Vec<Process>>,
    /// The processes whose environment could not be read, because they wait for a disk.
    unreadable: Vec<Process>,
}

/// A process that a run has started, unless it only poses as one. See [`Self::is_genuine`].
pub struct Marked {
    pub process: Process,
    pub marker: Marker,
    pub job: Option<Name>,
    /// Its run detaches, and it is not known to be the command. It keeps that run alive only if the runner was killed.
    pub may_be_detached: bool,
    evidence: Evidence,
}

enum Evidence {
    /// It is in the run's cgroup.
    Cgroup,
    /// It has the run's marker in its environment, and these proofs. See [`Marker::entries`].
    Variable { proofs: Vec<u64> },
}

impl Marked {
    /// `proof` is the one in the lock's record. `job_uid` is called only when needed.
    pub fn is_genuine(&self, proof: Option<u64>, job_uid: impl FnOnce() -> Option<u32>) -> io::Result<bool> {
        match &self.evidence {
            Evidence::Cgroup => Ok(true),
            Evidence::Variable { proofs } if proof.is_some_and(|proof| proofs.contains(&proof)) => Ok(true),
            Evidence::Variable { .. } => is_trusted(&self.process, job_uid),
        }
    }
}

impl Scan {
    /// Finds the processes of runs.
    pub fn for_runs() -> io::Result<Self> {
        Self::take(false)
    }

    /// Also finds the flocks on deleted files, which takes a look at every descriptor of every process.
    pub fn for_locks() -> io::Result<Self> {
        Self::take(true)
    }

    fn take(with_flocks: bool) -> io::Result<Self> {
        let (mut scan, mut seen, mut reader) = (Self::default(), HashSet::new(), MemoryReader::default());
        // `/proc` is listed three times, because a process can fork and exit during a scan.
        for _ in 0..3 {
            for pid in proc::pids()?.into_iter().filter(|pid| seen.insert(*pid)) {
                if let Some(process) = Process::try_of(pid)?.filter(|process| !process.is_kernel_thread()) {
                    scan.add(process, with_flocks, &mut reader)?;
                }
            }
        }
        Ok(scan)
    }

    fn add(&mut self, process: Process, with_flocks: bool, reader: &mut MemoryReader) -> io::Result<()> {
        let is_here = proc::is_in_same_pid_namespace(process.id.pid);
        let markers = match markers_of(&process, is_here, reader) {
            Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                self.unreadable.push(process.clone());
                markers_of(&process, false, reader)
            }
            markers => markers,
        };
        for marked in markers? {
            self.marked.entry(marked.marker.run).or_default().push(marked);
        }
        if with_flocks && is_here {
            for file in flocks::on_deleted_files(process.id.pid)? {
                self.on_deleted_files.entry(lock_id(file.path.as_ref())).or_default().push(process.clone());
            }
        }
        self.by_session.entry(process.session).or_default().push(process);
        Ok(())
    }

    /// Leaves out this process, which may be inside a run.
    pub fn marked(&self) -> impl Iterator<Item = &Marked> {
        self.marked.values().flatten().filter(|marked| is_other(&marked.process))
    }

    pub fn marked_by(&self, run: RunId) -> impl Iterator<Item = &Marked> {
        self.marked.get(&run).into_iter().flatten().filter(|marked| is_other(&marked.process))
    }

    pub fn in_session(&self, session: i32) -> &[Process] {
        self.by_session.get(&session).map_or(&[], Vec::as_slice)
    }

    pub fn is_complete(&self) -> bool {
        self.unreadable.is_empty()
    }

    /// The locks that any process may hold where their file does not show it. That includes this process.
    pub fn possibly_held_locks(&self) -> HashSet<u64> {
        let markers = self.marked.values().flatten().map(|marked| marked.marker).filter(|marker| marker.exclusive);
        markers.map(|marker| marker.lock).chain(self.on_deleted_files.keys().copied()).collect()
    }

    /// The oldest process that is believed to hold a lock where its file does not show it.
    /// `killed` is the run that the lock's record names, if that did not end cleanly.
    pub fn hidden_holder(
        &self,
        lock: u64,
        killed: Option<&RecordedHolder>,
        job_uid: u32,
    ) -> io::Result<Option<Holder>> {
        let (mut holders, proof) = (Vec::new(), killed.and_then(|run| run.proof));
        // On a stalled disk, a runner that is alive may have ended its run without being able to record that.
        let killed_run = killed.map(|run| run.marker).filter(|marker| !marker.runner.is_alive());
        for marked in self.marked().filter(|marked| marked.marker.exclusive && marked.marker.lock == lock) {
            let is_detached = marked.may_be_detached && killed_run != Some(marked.marker);
            if !is_detached && marked.is_genuine(proof, || Some(job_uid))? {
                holders.push(marked.process.clone());
            }
        }
        for process in self.on_deleted_files.get(&lock).into_iter().flatten().filter(|process| is_other(process)) {
            if is_trusted(process, || Some(job_uid))? {
                holders.push(process.clone());
            }
        }
        // A process that cannot be looked at is in doubt only if it could be left from that run. Any other would
        // let an unrelated mount that hangs keep jobs from running.
        let began = killed.and_then(|run| run.holder.since).filter(|_| holders.is_empty());
        for process in self.unreadable.iter().filter(|it| began.is_some_and(|at| it.since() + CLOCK_SLACK >= at)) {
            if is_trusted(process, || Some(job_uid))? {
                return Err(process.unreadable());
            }
        }
        Ok(describe(holders, lock))
    }
}

fn is_other(process: &Process) -> bool {
    process.id.pid != std::process::id() as i32
}

/// The runs that a process is inside. In another PID namespace, only its cgroup counts.
fn markers_of(process: &Process, is_here: bool, reader: &mut MemoryReader) -> io::Result<Vec<Marked>> {
    let pid = process.id.pid;
    let mut found = Vec::new();
    for RunCgroup { marker, job, .. } in cgroup_name::around(pid)? {
        // A cgroup does not say which process is the command.
        let may_be_detached = marker.detaches;
        found.push(Marked { process: process.clone(), marker, job, may_be_detached, evidence: Evidence::Cgroup });
    }
    // The daemon's runners have none, and on a frozen disk there can be thousands of them.
    let may_have_marker = is_here && process.name != RUNNER_NAME;
    let environment = if may_have_marker { process.environment(reader)? } else { proc::Environment::default() };
    let list = environment.get(Marker::VARIABLE).unwrap_or_default();
    for (marker, command) in Marker::parse_with_commands(&list) {
        let may_be_detached = marker.detaches && pid != command;
        let job = environment.get("SOLOCRON_JOB").and_then(|job| job.parse().ok());
        let evidence = Evidence::Variable { proofs: Marker::proofs_in(&list).collect() };
        found.push(Marked { process: process.clone(), marker, job, may_be_detached, evidence });
    }
    Ok(found)
}

/// Who has the flock on this file, as far as this user can see.
pub fn flock_holder(file: &Metadata, lock: u64) -> Holder {
    let is_file =
        |held: &Flocked| held.inode == file.ino() && (held.device == file.dev() || lock_id(held.path.as_ref()) == lock);
    let holds = |pid: &i32| flocks::of(*pid).is_ok_and(|held| held.iter().any(is_file));
    let pids = proc::pids().unwrap_or_default().into_iter();
    let mut holders: Vec<Process> = pids.filter(holds).filter_map(Process::of).collect();
    if holders.is_empty() {
        holders.extend(flocks::taker(file).and_then(Process::of));
    }
    describe(holders, lock).unwrap_or_default()
}

/// Names the oldest of the holders. Where they belong to a run, that is the oldest of the run's own processes.
fn describe(mut holders: Vec<Process>, lock: u64) -> Option<Holder> {
    proc::sort_oldest_first(&mut holders);
    let mut reader = MemoryReader::default();
    let mut markers = holders.iter().flat_map(|process| markers_of(process, true, &mut reader).unwrap_or_default());
    let Some(Marked { process, marker, job, .. }) = markers.find(|marked| marked.marker.lock == lock) else {
        let mut holder = holder_of(holders.first()?);
        if holder.program.as_deref() == Some("flock") {
            // `flock -n 9` names no command, but its parent shell holds the descriptor too.
            holder.program = holders.get(1).map(|other| calls::program(&other.arguments())).or(holder.program);
        }
        return Some(holder);
    };
    Some(Holder { job, run: Some(marker.run), ..holder_of(&process) })
}
