//! Finds what is wrong with the running processes.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use jiff::Timestamp;

use super::finding::{Finding, FindingKind, Place};
use super::host_files::HostFiles;
use super::trigger::Trigger;
use crate::crontab::host::cron::{self, OtherCron};
use crate::lock::holder_of;
use crate::state::StateDir;
use crate::sys::flocks::{self, Flocked};
use crate::sys::proc::{self, Process};
use crate::units::format_age;

/// One process that waits for a lock is normal. This many are reported.
const MANY_WAITERS: usize = 3;

/// Reports more than one cron daemon running or enabled.
pub fn daemons(host: &HostFiles) -> Option<Finding> {
    let other_crons = if host.is_live() { cron::other_crons() } else { cron::enabled(host.root()) };
    let pid = |other_cron: &OtherCron| if let OtherCron::Running { pid, .. } = other_cron { Some(*pid) } else { None };
    let pids: Vec<i32> = other_crons.iter().filter_map(pid).collect();
    // A cron forks for each job.
    let is_fork = |pid: i32| Process::of(pid).is_none_or(|process| pids.contains(&process.parent));
    let (mut running, mut enabled) = (Vec::new(), Vec::new());
    for other_cron in other_crons {
        match other_cron {
            OtherCron::Running { pid, .. } if is_fork(pid) => {}
            OtherCron::Running { name, pid } => running.push(Place::process(pid, name)),
            OtherCron::Enabled(name) => enabled.push(Place { what: name, ..Place::default() }),
        }
    }
    let (places, state) =
        [(running, "running"), (enabled, "enabled")].into_iter().find(|(places, _)| places.len() > 1)?;
    let message =
        format!("{} cron daemons are {state}, and each starts the jobs of the crontabs it reads", places.len());
    Some(Finding::new(FindingKind::TwoCronDaemons, message, places, "stop and disable all but one"))
}

/// Reports lock files that were deleted while held, and those for which many processes wait.
pub fn holders(state: &StateDir, triggers: &[Trigger]) -> Vec<Finding> {
    // By device and inode, the oldest holder of each file.
    let mut held: BTreeMap<(u64, u64), (Flocked, Process)> = BTreeMap::new();
    let mut processes: Vec<Process> = Process::all().collect();
    proc::sort_oldest_first(&mut processes);
    for process in processes {
        for file in flocks::of(process.id.pid).unwrap_or_default() {
            held.entry((file.device, file.inode)).or_insert((file, process.clone()));
        }
    }
    let known: HashSet<&Path> =
        triggers.iter().flat_map(|trigger| &trigger.analysis.locks).filter_map(|lock| lock.path.as_deref()).collect();
    let waiters = flocks::waiters();
    let mut findings = Vec::new();
    for (file, holder) in held.values() {
        let path = Path::new(&file.path);
        // Programs also lock scratch files that they have deleted on purpose, and that nobody else will open.
        let is_shared =
            || known.contains(path) || path.starts_with(state.root()) || holder.name == "flock" || path.exists();
        if file.deleted && is_shared() {
            let message = format!("{} was deleted while it was locked, so flock lets a second copy in", file.path);
            let remedy = "let the holder finish or end it, and stop whatever deletes the file";
            findings.push(Finding::new(FindingKind::DeletedLock, message, vec![place(holder, "holds it")], remedy));
        }
        let waiting = waiters.get(&(file.device, file.inode)).into_iter().flatten();
        let mut waiting: Vec<Process> = waiting.filter_map(|pid| Process::of(*pid)).collect();
        waiting.sort_by_key(|waiter| waiter.started);
        if waiting.len() >= MANY_WAITERS {
            let message = format!("{} processes are waiting for the lock {}", waiting.len(), file.path);
            let remedy =
                "end the waiters, or they will all run in turn; then see why the holder is slow, and give flock -n";
            let places = vec![place(holder, "holds it"), place(&waiting[0], "waits longest")];
            findings.push(Finding::new(FindingKind::WaitersPileUp, message, places, remedy));
        }
    }
    findings
}

pub fn place(process: &Process, role: &str) -> Place {
    let (program, age) =
        (holder_of(process).program.unwrap_or_default(), format_age(process.since(), Timestamp::now()));
    Place::process(process.id.pid, format!("{program}, started {age} ago, {role}"))
}
