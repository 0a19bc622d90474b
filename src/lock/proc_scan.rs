//! Looks through `/proc` for holders that the lock file cannot show: survivors of a killed runner, and holders of a
//! file that has been deleted.

use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::holder::{holder_of, is_trusted};
use crate::model::{Holder, Marker};
use crate::shell::words;
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc::{self, Process};
use crate::sys::stable_hash;

/// Identifies a lock by the real path of its file.
pub fn lock_id(real_path: &Path) -> u64 {
    stable_hash([real_path.as_os_str().as_encoded_bytes()])
}

/// Every other PID in this namespace. `/proc` is listed three times, because a process can fork and exit during a scan.
fn all_pids() -> impl Iterator<Item = i32> {
    let mut seen = HashSet::from([std::process::id() as i32]);
    (0..3).flat_map(|_| proc::pids()).filter(move |pid| seen.insert(*pid) && proc::is_in_same_pid_namespace(*pid))
}

fn markers(pid: i32) -> Vec<Marker> {
    proc::variable(pid, Marker::VARIABLE).map(|list| Marker::kept_alive_by(pid, &list).collect()).unwrap_or_default()
}

/// Each process that keeps some run alive, with that run's marker. Anyone can forge a marker, so check the user.
pub fn marked() -> impl Iterator<Item = (Process, Marker)> {
    all_pids().flat_map(|pid| markers(pid).into_iter().filter_map(move |marker| Some((Process::of(pid)?, marker))))
}

/// The locks that a process holds by marker or by a deleted file.
fn hidden_locks_of(pid: i32) -> impl Iterator<Item = u64> {
    let by_marker = markers(pid).into_iter().filter(|marker| marker.exclusive).map(|marker| marker.lock);
    by_marker.chain(proc::flocks(pid).into_iter().filter(|file| file.deleted).map(|file| lock_id(file.path.as_ref())))
}

/// The oldest process of a trusted user that holds a lock where its file does not show it.
pub fn find_hidden_holder(state: &StateDir, lock: u64, job_uid: u32) -> Option<Holder> {
    if !possibly_held_locks(state).contains(&lock) {
        return None;
    }
    let holders = all_pids().filter(|pid| hidden_locks_of(*pid).any(|held| held == lock)).filter_map(Process::of);
    describe(holders.filter(|process| is_trusted(process, || Some(job_uid))).collect(), lock)
}

/// Who has the flock on this file, as far as this user can see.
pub fn flock_holder(file: &std::fs::Metadata, lock: u64) -> Holder {
    let holds = |pid: &i32| proc::flocks(*pid).iter().any(|held| (held.device, held.inode) == super::file::inode(file));
    let mut holders: Vec<Process> = proc::pids().filter(holds).filter_map(Process::of).collect();
    if holders.is_empty() {
        holders.extend(proc::flock_taker(file).and_then(Process::of));
    }
    describe(holders, lock).unwrap_or_default()
}

/// Names the oldest of the holders. Where they belong to a run, that is the oldest of the run's own processes.
fn describe(mut holders: Vec<Process>, lock: u64) -> Option<Holder> {
    holders.sort_by_key(|process| (process.started, process.id.pid));
    let of_run = holders
        .iter()
        .find_map(|process| Some((process, markers(process.id.pid).into_iter().find(|marker| marker.lock == lock)?)));
    let Some((process, marker)) = of_run else {
        let mut holder = holder_of(holders.first()?);
        if holder.program.as_deref() == Some("flock") {
            // `flock -n 9` names no command, but its parent shell holds the descriptor too.
            holder.program = holders.get(1).map(|other| words::program(&other.arguments())).or(holder.program);
        }
        return Some(holder);
    };
    let job = proc::variable(process.id.pid, "SOLOCRON_JOB").and_then(|job| job.parse().ok());
    Some(Holder { job, run: Some(marker.run), ..holder_of(process) })
}

/// The result of a scan, and the uptime at which it began.
#[derive(Serialize, Deserialize)]
struct SharedScan {
    boot: u32,
    began: Duration,
    locks: HashSet<u64>,
}

/// The locks that any process may hold by a marker or a deleted file, from a scan that began after this call did.
///
/// A thousand new jobs can ask at once. So one runner scans while the others wait, and saves its result for all those
/// that were already waiting when it began.
fn possibly_held_locks(state: &StateDir) -> HashSet<u64> {
    const FILE: &str = "records/survey.json";
    let asked = uptime();
    let scan_lock = state.open(&state.join("records/survey.lock")).ok();
    while scan_lock.as_ref().is_some_and(|scan_lock| scan_lock.try_lock().is_err())
        && uptime() - asked < Duration::from_secs(3)
    {
        std::thread::sleep(Duration::from_millis(5).max((uptime() - asked) / 4));
        let shared = state.load::<SharedScan>(FILE).ok().flatten();
        if let Some(scan) =
            shared.filter(|scan| scan.boot == proc::boot_id() && (asked..uptime()).contains(&scan.began))
        {
            return scan.locks;
        }
    }
    let began = uptime();
    // The other runners need this process in the result, since it may itself be inside a run.
    let pids = all_pids().chain([std::process::id() as i32]);
    let scan = SharedScan { boot: proc::boot_id(), began, locks: pids.flat_map(hidden_locks_of).collect() };
    // Without the file, each waiting runner scans for itself.
    let _ = state.save(FILE, &scan);
    scan.locks
}
