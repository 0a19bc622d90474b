//! Finds, in what triggers do, the locks that do not lock.

use std::path::{Path, PathBuf};

use super::access;
use super::cleaners::Cleaners;
use super::finding::{Finding, Kind};
use super::plan::{Lock, Taker, named_lock};
use super::tree::Tree;
use super::triggers::Trigger;

pub fn find(tree: &Tree, triggers: &[Trigger]) -> Vec<Finding> {
    let (cleaners, mounts) = (Cleaners::of(tree, triggers), mounts(tree));
    let named_locks = named_lock("any").parent().map(|folder| tree.real(folder));
    let mut findings = Vec::new();
    for trigger in triggers {
        findings.extend(one_shots(trigger));
        for (at, lock) in trigger.plan.locks.iter().enumerate() {
            let Some(path) = &lock.path else {
                findings.extend(waits(trigger, lock));
                continue;
            };
            let own = self_lock(trigger, &trigger.plan.locks[..at], lock, path);
            findings.extend(own.or_else(|| waits(trigger, lock)));
            findings.extend(removed(trigger, lock, path));
            if !path.to_string_lossy().contains(['$', '`']) && path.parent() != named_locks.as_deref() {
                findings.extend(unusable(tree, trigger, lock, path));
                findings.extend(on_nfs(&mounts, trigger, lock, path));
                findings.extend(cleaned(&cleaners, trigger, lock, path));
            }
        }
    }
    findings
}

fn about(kind: Kind, trigger: &Trigger, lock: &Lock, message: String, remedy: &str) -> Finding {
    Finding::new(kind, message, trigger.places(&lock.spot, "takes the lock"), remedy)
}

fn one_shots(trigger: &Trigger) -> impl Iterator<Item = Finding> {
    trigger.plan.one_shots.iter().map(|(spot, client)| {
        let message = format!("a database lock is taken by a one-shot `{client}`, and is freed as soon as that exits");
        let remedy = "let solocron hold it for the whole run, with `lock_store` and `store_key`";
        Finding::new(Kind::OneShotLock, message, trigger.places(spot, "takes the lock"), remedy)
    })
}

/// A trigger that never starts a second run cannot pile up waiters.
fn waits(trigger: &Trigger, lock: &Lock) -> Option<Finding> {
    let message = "flock has neither -n nor -w, so runs queue up without limit behind one that hangs".into();
    let remedy = "add -n to skip a busy run, or -w SECONDS to bound the wait";
    let piles_up = lock.waits && trigger.guard.is_none() && trigger.when.recurs();
    piles_up.then(|| about(Kind::FlockWaits, trigger, lock, message, remedy))
}

/// `solocron lock` inside solocron's own hold just runs its command.
fn self_lock(trigger: &Trigger, earlier: &[Lock], lock: &Lock, path: &Path) -> Option<Finding> {
    let is_around = |outer: &&Lock| outer.spot.is_none() && outer.path == lock.path && lock.spot.is_some();
    earlier.iter().find(is_around).filter(|outer| (outer.taker, lock.taker) != (Taker::Solocron, Taker::Solocron))?;
    let message = format!("a script locks {}, which its own run already holds, so it never gets it", path.display());
    Some(about(Kind::SelfLock, trigger, lock, message, "take the lock in one place only: in the script, or around it"))
}

fn removed(trigger: &Trigger, lock: &Lock, path: &Path) -> Option<Finding> {
    let is_lock = |removed: &Path| {
        removed == path
            || glob::Pattern::new(&removed.to_string_lossy()).is_ok_and(|pattern| pattern.matches_path(path))
    };
    let (_, spot) = trigger.plan.removals.iter().find(|(removed, _)| is_lock(removed))?;
    let others = if lock.taker == Taker::Solocron { "flock(1)" } else { "the next run" };
    let message = format!(
        "a run removes its own lock file {}, so {others} can lock a new one beside a holder of the old",
        path.display()
    );
    let remedy = "leave the file in place: a flock ends with its process, and needs no cleaning up";
    Some(Finding::new(Kind::LockRemoved, message, trigger.places(spot, "removes it"), remedy))
}

fn unusable(tree: &Tree, trigger: &Trigger, lock: &Lock, path: &Path) -> Option<Finding> {
    let (cause, remedy) =
        access::obstacle(tree, &tree.account(&lock.user)?, path, lock.taker, trigger.plan.makes_folders)?;
    let message = format!("{} cannot open the lock file {}: {cause}", lock.user, path.display());
    Some(about(Kind::LockUnusable, trigger, lock, message, &remedy))
}

/// Each mount's folder, type and options, from the kernel or, for a tree at rest, from fstab.
fn mounts(tree: &Tree) -> Vec<(PathBuf, String, String)> {
    let text = tree.text(if tree.is_live() { "/proc/self/mounts" } else { "/etc/fstab" });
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
    Some(about(Kind::LockOnNfs, trigger, lock, message, remedy))
}

fn cleaned(cleaners: &Cleaners, trigger: &Trigger, lock: &Lock, path: &Path) -> Option<Finding> {
    let cleaner = cleaners.of_file(path)?.clone();
    let message =
        format!("the lock file {} is in a folder that is cleaned, and a deleted lock excludes nobody", path.display());
    let mut finding = about(Kind::LockCleaned, trigger, lock, message, "keep it where nothing cleans, as in /run/lock");
    finding.places.push(cleaner);
    Some(finding)
}
