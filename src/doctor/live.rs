//! Finds what is wrong with the running processes and the stores.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;

use super::finding::{Finding, Kind, Place};
use super::tree::Tree;
use super::triggers::Trigger;
use crate::crontab::host::cron::{self, OtherCron};
use crate::lock::holder_of;
use crate::model::Table;
use crate::state::StateDir;
use crate::store;
use crate::sys::proc::{self, Flocked, Process};
use crate::units::format_age;

/// One process that waits for a lock is ordinary. This many are a pile.
const PILE: usize = 3;

pub fn daemons(tree: &Tree) -> Option<Finding> {
    let other_crons = if tree.is_live() { cron::other_crons() } else { cron::enabled(tree.root()) };
    let pid = |other_cron: &OtherCron| if let OtherCron::Running { pid, .. } = other_cron { Some(*pid) } else { None };
    let pids: Vec<i32> = other_crons.iter().filter_map(pid).collect();
    // A cron forks for each job.
    let is_fork = |pid: i32| Process::of(pid).is_none_or(|process| pids.contains(&process.parent));
    let (running, enabled): (Vec<Place>, Vec<Place>) = other_crons
        .into_iter()
        .filter_map(|other_cron| match other_cron {
            OtherCron::Running { name, pid } => (!is_fork(pid)).then(|| Place::process(pid, name)),
            OtherCron::Enabled(name) => Some(Place { what: name, ..Place::default() }),
        })
        .partition(|place| place.pid.is_some());
    let (places, state) =
        [(running, "running"), (enabled, "enabled")].into_iter().find(|(places, _)| places.len() > 1)?;
    let message =
        format!("{} cron daemons are {state}, and each starts the jobs of the crontabs it reads", places.len());
    Some(Finding::new(Kind::TwoCronDaemons, message, places, "stop and disable all but one"))
}

pub fn stores(table: &Table) -> impl Iterator<Item = Finding> {
    store::probe(&table.jobs).into_iter().map(|store::StoreProblem { job, message, .. }| {
        let (cause, remedy) = message.split_once("; ").unwrap_or((&message, "check the store and its URL"));
        Finding::new(Kind::Store, cause, vec![Place::job(&job)], remedy)
    })
}

pub fn holders(state: &StateDir, triggers: &[Trigger]) -> Vec<Finding> {
    // By device and inode, the oldest holder of each file.
    let mut held: BTreeMap<(u64, u64), (Flocked, Process)> = BTreeMap::new();
    let mut processes: Vec<Process> = Process::all().collect();
    processes.sort_by_key(|process| (process.started, process.id.pid));
    for process in processes {
        for file in proc::flocks(process.id.pid) {
            held.entry((file.device, file.inode)).or_insert((file, process.clone()));
        }
    }
    let known: HashSet<&Path> =
        triggers.iter().flat_map(|trigger| &trigger.plan.locks).filter_map(|lock| lock.path.as_deref()).collect();
    let waiters = waiters();
    let mut findings = Vec::new();
    for (file, holder) in held.values() {
        let path = Path::new(&file.path);
        // Programs also lock scratch files that they have deleted on purpose, and that nobody else will open.
        let is_shared =
            || known.contains(path) || path.starts_with(state.root()) || holder.name == "flock" || path.exists();
        if file.deleted && is_shared() {
            let message = format!("{} was deleted while it was locked, so flock lets a second copy in", file.path);
            let remedy = "let the holder finish or end it, and stop whatever deletes the file";
            findings.push(Finding::new(Kind::DeletedLock, message, vec![place(holder, "holds it")], remedy));
        }
        // The inode alone can recur on another file system, and /proc/locks gives devices in its own way.
        let waiting = waiters.get(&file.inode).into_iter().flatten().filter(|waiter| has_open(waiter, file));
        let mut waiting: Vec<&Process> = waiting.collect();
        waiting.sort_by_key(|waiter| waiter.started);
        if waiting.len() >= PILE {
            let message = format!("{} processes are waiting for the lock {}", waiting.len(), file.path);
            let remedy =
                "end the waiters, or they will all run in turn; then see why the holder is slow, and give flock -n";
            let places = vec![place(holder, "holds it"), place(waiting[0], "waits longest")];
            findings.push(Finding::new(Kind::WaitersPileUp, message, places, remedy));
        }
    }
    findings
}

pub fn place(process: &Process, role: &str) -> Place {
    let (program, age) =
        (holder_of(process).program.unwrap_or_default(), format_age(process.since(), Timestamp::now()));
    Place::process(process.id.pid, format!("{program}, started {age} ago, {role}"))
}

/// By inode, the processes that are blocked in flock(2). A line for one is `1: -> FLOCK ADVISORY WRITE 4711 08:01:42 0 EOF`.
fn waiters() -> BTreeMap<u64, Vec<Process>> {
    let waiter = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, "->", "FLOCK", _, _, pid, file, ..] => {
            Some((file.rsplit(':').next()?.parse().ok()?, Process::of(pid.parse().ok()?)?))
        }
        _ => None,
    };
    let mut waiters: BTreeMap<u64, Vec<Process>> = BTreeMap::new();
    for (inode, process) in std::fs::read_to_string("/proc/locks").unwrap_or_default().lines().filter_map(waiter) {
        waiters.entry(inode).or_default().push(process);
    }
    waiters
}

fn has_open(process: &Process, file: &Flocked) -> bool {
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", process.id.pid)).into_iter().flatten().flatten();
    let mut opened = descriptors.filter_map(|descriptor| descriptor.path().metadata().ok());
    opened.any(|opened| (opened.dev(), opened.ino()) == (file.device, file.inode))
}
