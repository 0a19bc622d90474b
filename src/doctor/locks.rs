//! Finds the locks in triggers' commands that fail to keep runs apart, or that block them for ever.

use std::path::{Path, PathBuf};

use super::access;
use super::analysis::{Lock, LockTool, named_lock};
use super::cleaners::Cleaners;
use super::finding::{Finding, FindingKind};
use super::host_files::HostFiles;
use super::trigger::Trigger;

pub fn find(host: &HostFiles, triggers: &[Trigger]) -> Vec<Finding> {
    let (cleaners, mounts) = (Cleaners::of(host, triggers), mounts(host));
    let named_locks = named_lock("any").parent().map(|folder| host.resolve_links(folder));
    let mut findings = Vec::new();
    for trigger in triggers {
        findings.extend(one_shots(trigger));
        for (at, lock) in trigger.analysis.locks.iter().enumerate() {
            let Some(path) = &lock.path else {
                findings.extend(waits(trigger, lock));
                continue;
            };
            let own = self_lock(trigger, &trigger.analysis.locks[..at], lock, path);
            findings.extend(own.or_else(|| waits(trigger, lock)));
            findings.extend(removed(trigger, lock, path));
            if !path.to_string_lossy().contains(['$', '`']) && path.parent() != named_locks.as_deref() {
                findings.extend(unusable(host, trigger, lock, path));
                findings.extend(on_nfs(&mounts, trigger, lock, path));
                findings.extend(cleaned(&cleaners, trigger, lock, path));
            }
        }
    }
    findings
}

fn lock_finding(kind: FindingKind, trigger: &Trigger, lock: &Lock, message: String, remedy: &str) -> Finding {
    Finding::new(kind, message, trigger.places(&lock.script_line, "takes the lock"), remedy)
}

fn one_shots(trigger: &Trigger) -> impl Iterator<Item = Finding> {
    trigger.analysis.one_shots.iter().map(|(script_line, client)| {
        let message = format!("a database lock is taken by a one-shot `{client}`, and is freed as soon as that exits");
        let remedy = "let solocron hold it for the whole run, with `lock_store` and `store_key`";
        Finding::new(FindingKind::OneShotLock, message, trigger.places(script_line, "takes the lock"), remedy)
    })
}

/// A trigger that never starts a second run cannot pile up waiters.
fn waits(trigger: &Trigger, lock: &Lock) -> Option<Finding> {
    let message = "flock has neither -n nor -w, so runs queue up without limit behind one that hangs".into();
    let remedy = "add -n to skip a busy run, or -w SECONDS to bound the wait";
    let piles_up = lock.waits && trigger.exclusion.is_none() && trigger.times.recurs();
    piles_up.then(|| lock_finding(FindingKind::FlockWaits, trigger, lock, message, remedy))
}

/// A script that takes a lock that its own run holds. `solocron lock` under a lock that solocron holds is fine: it just
/// runs its command.
fn self_lock(trigger: &Trigger, earlier: &[Lock], lock: &Lock, path: &Path) -> Option<Finding> {
    let is_around =
        |outer: &&Lock| outer.script_line.is_none() && outer.path == lock.path && lock.script_line.is_some();
    let outer = earlier.iter().find(is_around)?;
    if outer.tool == LockTool::Solocron && lock.tool == LockTool::Solocron {
        return None;
    }
    let message = format!("a script locks {}, which its own run already holds, so it never gets it", path.display());
    Some(lock_finding(
        FindingKind::SelfLock,
        trigger,
        lock,
        message,
        "take the lock in one place only: in the script, or around it",
    ))
}

fn removed(trigger: &Trigger, lock: &Lock, path: &Path) -> Option<Finding> {
    let is_lock = |removed: &Path| {
        removed == path
            || glob::Pattern::new(&removed.to_string_lossy()).is_ok_and(|pattern| pattern.matches_path(path))
    };
    let (_, script_line) = trigger.analysis.removals.iter().find(|(removed, _)| is_lock(removed))?;
    let others = if lock.tool == LockTool::Solocron { "flock(1)" } else { "the next run" };
    let message = format!(
        "a run removes its own lock file {}, so {others} can lock a new one beside a holder of the old",
        path.display()
    );
    let remedy = "leave the file in place: a flock ends with its process, and needs no cleaning up";
    Some(Finding::new(FindingKind::LockRemoved, message, trigger.places(script_line, "removes it"), remedy))
}

fn unusable(host: &HostFiles, trigger: &Trigger, lock: &Lock, path: &Path) -> Option<Finding> {
    let (cause, remedy) =
        access::why_cannot_open(host, &host.account(&lock.user)?, path, lock.tool, trigger.analysis.creates_folders)?;
    let message = format!("{} cannot open the lock file {}: {cause}", lock.user, path.display());
    Some(lock_finding(FindingKind::LockUnusable, trigger, lock, message, &remedy))
}

/// Each mount's folder, type and options, from the kernel or, for a host that is not running, from fstab.
fn mounts(host: &HostFiles) -> Vec<(PathBuf, String, String)> {
    let text = host.text(if host.is_live() { "/proc/self/mounts" } else { "/etc/fstab" });
    let mount = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [source, folder, kind, options, ..] if !source.starts_with('#') => {
            Some((folder.replace(r"\040", " ").into(), kind.into(), options.into()))
        }
        _ => None,
    };
    text.lines().filter_map(mount).collect()
}

fn on_nfs(mounts: &[(PathBuf, String, String)], trigger: &Trigger, lock: &Lock, path: &Path) -> Option<Finding> {
    let above = mounts.iter().filter(|(folder, ..)| path.starts_with(folder));
    let (folder, _, options) =
        above.max_by_key(|(folder, ..)| folder.as_os_str().len()).filter(|(_, kind, _)| kind.starts_with("nfs"))?;
    let risk =
        match options.split(',').find(|option| matches!(*option, "nolock" | "local_lock=flock" | "local_lock=all")) {
            Some(option) => format!("with `{option}`, so other hosts do not see the lock"),
            None => "where a lock can be lost unnoticed while the server is out of reach".into(),
        };
    let message = format!("the lock file {} is on NFS ({}), {risk}", path.display(), folder.display());
    let remedy = "keep it on a local disk, as in /run/lock; for one run across hosts, use `lock_store`";
    Some(lock_finding(FindingKind::LockOnNfs, trigger, lock, message, remedy))
}

fn cleaned(cleaners: &Cleaners, trigger: &Trigger, lock: &Lock, path: &Path) -> Option<Finding> {
    let cleaner = cleaners.of_file(path)?.clone();
    let message =
        format!("the lock file {} is in a folder that is cleaned, and a deleted lock excludes nobody", path.display());
    let mut finding =
        lock_finding(FindingKind::LockCleaned, trigger, lock, message, "keep it where nothing cleans, as in /run/lock");
    finding.places.push(cleaner);
    Some(finding)
}
