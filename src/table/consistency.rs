//! Checks complete jobs for errors that no single key shows: keys that contradict each other, and conflicts between jobs.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use super::chains;
use super::fleet::missing_store;
use super::job_size::SizeCheck;
use super::loaded::Loaded;
use super::pools::PoolCheck;
use crate::model::{Command, Job, LockFile, Name, Overlap, Problem, Sources, Table};

/// Sorts the jobs by name and removes those with an error. In a TOML file, that removes its other jobs too.
pub fn check(sources: &Sources, loaded: &mut Loaded) {
    // If the fleet's store is missing, a `store_key` without a store is no error: nothing runs anyway, and `check` must
    // pass where the store's URL is not available, as in CI.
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
    for (at, error) in unknown_pools(&mut jobs, loaded) {
        fail(sources, loaded, &jobs[at], error);
    }
    // Jobs are checked in the order in which they were read, so in a conflict the main file's job is kept.
    let mut by_name: HashMap<&Name, &Job> = HashMap::with_capacity(jobs.len());
    let mut by_lock: HashMap<&Name, &Job> = HashMap::with_capacity(jobs.len());
    let mut keep = Vec::with_capacity(jobs.len());
    let mut sizes = SizeCheck::default();
    for job in &jobs {
        let first_with_name = *by_name.entry(&job.name).or_insert(job);
        let first_with_lock = *by_lock.entry(&job.lock).or_insert(job);
        let error =
            check_job(job, first_with_name, first_with_lock, store_is_missing).and_then(|()| sizes.check(job)).err();
        keep.push(error.is_none());
        if let Some(error) = error {
            loaded.may_lack_jobs |= !loaded.user_crontabs.contains(&job.origin.file);
            fail(sources, loaded, job, error);
        }
    }
    let mut keep = keep.into_iter();
    jobs.retain(|job: &Arc<Job>| keep.next() == Some(true) && !loaded.failed.contains(&job.origin.file));
    jobs.sort_by(|a, b| a.name.cmp(&b.name));
    loaded.table.jobs = jobs;
}

/// Removes the files that have a mistake in an `after`. It follows [`check`].
pub fn check_chains(sources: &Sources, loaded: &mut Loaded) {
    if !chains::has_chains(&loaded.table.jobs) {
        return;
    }
    let mut jobs = std::mem::take(&mut loaded.table.jobs);
    // The search for cycles starts in the main file, so one that leads through an included file is closed there.
    jobs.sort_by_key(|job| sources.config.as_deref() != Some(&job.origin.file));
    for (at, error) in chains::mistakes(&jobs, loaded) {
        fail(sources, loaded, &jobs[at], error);
    }
    jobs.retain(|job| !loaded.failed.contains(&job.origin.file));
    jobs.sort_by(|a, b| a.name.cmp(&b.name));
    loaded.table.jobs = jobs;
}

/// Reports an error in a job. A TOML file with an error cannot be used.
fn fail(sources: &Sources, loaded: &mut Loaded, job: &Job, error: String) {
    loaded.problems.push(Problem::error(job.origin.file.clone(), error).on_line(job.origin.line));
    if sources.config.as_deref() == Some(&job.origin.file) {
        loaded.rejected = true;
    } else if !job.origin.crontab {
        loaded.failed.insert(job.origin.file.clone());
    }
}

/// The errors of the jobs whose pool is unknown, by index. These jobs lose the key, since a crontab's job runs without
/// a key that is invalid.
fn unknown_pools(jobs: &mut [Arc<Job>], loaded: &Loaded) -> Vec<(usize, String)> {
    let mut pools = PoolCheck::new(&loaded.table.pools);
    let mut errors = Vec::new();
    // The pool of `[defaults]` has been checked where it is written.
    let default = &loaded.table.defaults.locking.pool;
    for (at, job) in jobs.iter_mut().enumerate().filter(|(_, job)| job.locking.pool != *default) {
        if let Err(error) = pools.check(job.locking.pool.as_ref()) {
            errors.push((at, format!("job `{}`: {error}", job.name)));
            Arc::make_mut(job).settings_mut().locking.pool = None;
        }
    }
    errors
}

fn check_job(job: &Job, first_with_name: &Job, first_with_lock: &Job, store_is_missing: bool) -> Result<(), String> {
    let name = &job.name;
    let message = if !std::ptr::eq(job, first_with_name) {
        format!("job `{name}` is already defined at {}; rename one of them", first_with_name.origin)
    } else if (&job.locking.lock_file, &job.store.lock_store, &job.store.store_key)
        != (&first_with_lock.locking.lock_file, &first_with_lock.store.lock_store, &first_with_lock.store.store_key)
    {
        format!(
            "jobs `{name}` and `{}` share the lock `{}` but keep it in different places; give them the same `lock_file`, `lock_store` and `store_key`",
            first_with_lock.name, job.lock
        )
    } else if job.store.lock_store.is_some() && job.store.lease != first_with_lock.store.lease {
        // After a restart of Redis each job waits for the length of its own lease, which must cover the other's.
        format!(
            "jobs `{name}` and `{}` share the lock `{}` in a store; give them the same `lease`",
            first_with_lock.name, job.lock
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
        return Ok(());
    };
    Err(message)
}

/// Whether the command runs flock(1) on the job's own lock file.
fn flocks_own_file(job: &Job) -> bool {
    let mentioned = match &job.command {
        Command::Shell(text) => text.contains("flock"),
        Command::Argv(argv) => argv.iter().any(|word| word.contains("flock")),
    };
    let is_own = |path: &str| {
        let path = job.process.directory.as_deref().unwrap_or(Path::new("")).join(path);
        match &job.locking.lock_file {
            LockFile::At(own) => {
                path == *own || resolve_folder(&path).is_some_and(|path| Some(path) == resolve_folder(own))
            }
            LockFile::InState => path.ends_with(Path::new("solocron/locks").join(job.lock.file(".lock"))),
            LockFile::Off => false,
        }
    };
    mentioned && job.locking.overlap != Overlap::Allow && job.calls().iter().any(|call| call.flocked().any(is_own))
}

/// Follows links in the folder, such as `/var/lock`. The file need not exist.
fn resolve_folder(path: &Path) -> Option<std::path::PathBuf> {
    Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?))
}
