//! Finds what is wrong with jobs only once they are complete and stand together.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::fleet::missing_store;
use super::loaded::Loaded;
use crate::model::{Command, Job, LockFile, Name, Overlap, Problem, Sources, Table};

/// Sorts the jobs by name and takes out those at fault, with the rest of their file if it is TOML.
pub fn check(sources: &Sources, loaded: &mut Loaded) {
    // Then nothing runs anyway, and `check` must pass where the store's URL is not to be had, as in CI.
    let store_is_missing = missing_store(&loaded.table).is_some();
    let mut jobs = std::mem::take(&mut loaded.table.jobs);
    if let Some(extra) = jobs.get(Table::MAX_JOBS) {
        loaded.problems.push(Problem::error(
            extra.origin.file.clone(),
            "there are more jobs than the limit of 100,000; split them between daemons",
        ));
        loaded.rejected = true;
        return;
    }
    // Faults are judged in the order of reading, so that of two jobs in conflict the one in the main file stands.
    let mut by_name: HashMap<&Name, &Job> = HashMap::with_capacity(jobs.len());
    let mut by_lock: HashMap<&Name, &Job> = HashMap::with_capacity(jobs.len());
    let mut keep = Vec::with_capacity(jobs.len());
    for job in &jobs {
        let fault = fault(
            job,
            by_name.entry(&job.name).or_insert(job),
            by_lock.entry(&job.lock).or_insert(job),
            store_is_missing,
        );
        keep.push(fault.is_none());
        let Some(fault) = fault else { continue };
        loaded.problems.push(Problem::error(job.origin.file.clone(), fault).on_line(job.origin.line));
        if sources.config.as_deref() == Some(&job.origin.file) {
            loaded.rejected = true;
        } else if !job.origin.crontab {
            loaded.failed.insert(job.origin.file.clone());
        }
    }
    let mut keep = keep.into_iter();
    jobs.retain(|job: &Arc<Job>| keep.next() == Some(true) && !loaded.failed.contains(&job.origin.file));
    jobs.sort_by(|a, b| a.name.cmp(&b.name));
    loaded.table.jobs = jobs;
}

fn fault(job: &Job, namesake: &Job, lock_mate: &Job, store_is_missing: bool) -> Option<String> {
    let name = &job.name;
    Some(if !std::ptr::eq(job, namesake) {
        format!("job `{name}` is already defined at {}; rename one of them", namesake.origin)
    } else if (&job.locking.lock_file, &job.store.lock_store, &job.store.store_key)
        != (&lock_mate.locking.lock_file, &lock_mate.store.lock_store, &lock_mate.store.store_key)
    {
        format!(
            "jobs `{name}` and `{}` share the lock `{}` but keep it in different places; give them the same `lock_file`, `lock_store` and `store_key`",
            lock_mate.name, job.lock
        )
    } else if job.store.lock_store.is_some() && job.store.lease != lock_mate.store.lease {
        // After a restart of Redis each waits out its own lease, which must cover the other's.
        format!(
            "jobs `{name}` and `{}` share the lock `{}` in a store; give them the same `lease`",
            lock_mate.name, job.lock
        )
    } else if job.store.lock_store.is_some() && job.store.fleet.is_none() {
        format!(
            "job `{name}` has a store but no fleet; add fleet = \"NAME\" at the top of the table, or set SOLOCRON_FLEET"
        )
    } else if job.store.store_key.is_some() && job.store.lock_store.is_none() && !store_is_missing {
        format!("job `{name}` has a `store_key` but no store; set `lock_store`")
    } else if flocks_own_file(job) {
        format!(
            "job `{name}` flocks its own lock file, so it would block itself; remove flock from the command, since solocron takes that lock"
        )
    } else {
        return None;
    })
}

fn flocks_own_file(job: &Job) -> bool {
    let mentioned = match &job.command {
        Command::Shell(text) => text.contains("flock"),
        Command::Argv(argv) => argv.iter().any(|word| word.contains("flock")),
    };
    let is_own = |path: &str| {
        let path = job.process.directory.as_deref().unwrap_or(Path::new("")).join(path);
        match &job.locking.lock_file {
            LockFile::At(own) => path == *own || real(&path).is_some_and(|path| Some(path) == real(own)),
            LockFile::InState => path.ends_with(Path::new("solocron/locks").join(job.lock.file(".lock"))),
            LockFile::Off => false,
        }
    };
    mentioned && job.locking.overlap != Overlap::Allow && job.calls().iter().any(|call| call.flocked().any(is_own))
}

/// Sees through linked folders, such as `/var/lock`.
fn real(path: &Path) -> Option<std::path::PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}
