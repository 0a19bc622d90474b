//! The copy of a job that `verify` runs: the same kind of lock in the same place, for the same user, under another name
//! and with a harmless command. It has a state folder of its own, so it can neither block a real run nor appear in history.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::AccessFlags;

use super::test_run::test_command;
use crate::model::{Job, LockFile, Locking, Name, ProcessSettings, Settings, StoreSettings};
use crate::state::StateDir;
use crate::sys::user::{self, Account};
use crate::sys::{hostname, stable_hash};

/// One check waits for a dead holder's lease to expire, so the copy's lease is no longer than this.
const MAX_LEASE: Duration = Duration::from_secs(10);

pub struct TestJob {
    pub job: Arc<Job>,
    pub account: Option<Account>,
    scratch: StateDir,
    /// Folders that were missing for the lock file, deepest first.
    missing_folders: Vec<PathBuf>,
    /// Locked, to keep a second `verify` of the same job out.
    _verify_lock: File,
}

impl TestJob {
    pub fn of(state: &StateDir, job: &Job, account: Option<Account>) -> Result<Self> {
        // The name is the same each time, so a store gains one record, and what a killed `verify` left is reused.
        let identity =
            [hostname().as_bytes(), state.root().as_os_str().as_encoded_bytes(), job.name.as_str().as_bytes()];
        let name = Name::from_lossy(&format!("solocron-verify-{:08x}", stable_hash(identity) as u32));
        let scratch = StateDir::locate(Some(&state.join("verify").join(name.as_str())))?;
        let verify_lock = state.open(&scratch.root().with_extension("lock"));
        let verify_lock =
            verify_lock.with_context(|| format!("cannot use the state folder {}", state.root().display()))?;
        verify_lock.try_lock().ok().with_context(|| format!("{} is already being verified", job.name))?;
        let mut missing_folders = Vec::new();
        let lock_file = match &job.locking.lock_file {
            LockFile::At(real) => {
                let folder = real.parent().unwrap_or(real);
                missing_folders.extend(folder.ancestors().take_while(|folder| !folder.exists()).map(Path::to_owned));
                // A lock file that was made for the job may be in a folder in which its user cannot create files.
                let is_read_only = real.exists() && !can_write(account.as_ref(), folder);
                LockFile::At(
                    if is_read_only { std::env::temp_dir() } else { folder.into() }.join(format!(".{name}.lock")),
                )
            }
            own => own.clone(),
        };
        let settings = Settings {
            process: ProcessSettings {
                user: job.process.user.clone(),
                group: job.process.group.clone(),
                directory: Some("/".into()),
                env: [("PATH".into(), crate::model::Secret::Text("/usr/bin:/bin".into()))].into(),
                ..ProcessSettings::default()
            },
            locking: Locking { lock_file, ..Locking::default() },
            store: StoreSettings {
                lock_store: job.store.lock_store.clone(),
                fleet: job.store.fleet.clone(),
                lease: job.store.lease.min(MAX_LEASE),
                store_key: job.store.store_key.as_ref().map(|_| name.to_string()),
                ..StoreSettings::default()
            },
            ..Settings::default()
        };
        let job = Arc::new(Job::new(name, test_command(), job.origin.clone(), settings.into()));
        Ok(Self { job, account, scratch, missing_folders, _verify_lock: verify_lock })
    }

    /// The state folder and job of a simulated host. Host 0 is this one, and the others share only the store with it.
    pub fn on_host(&self, number: usize) -> Result<(StateDir, Arc<Job>)> {
        let mut job = Job::clone(&self.job);
        if number > 0 {
            job.settings_mut().locking.lock_file = LockFile::InState;
        }
        Ok((StateDir::locate(Some(&self.scratch.join(number.to_string())))?, job.into()))
    }

    pub fn lock_file(&self) -> Result<Option<PathBuf>> {
        Ok(match &self.job.locking.lock_file {
            LockFile::At(path) => Some(path.clone()),
            LockFile::InState => Some(self.on_host(0)?.0.lock_file(&self.job.lock)),
            LockFile::Off => None,
        })
    }
}

fn can_write(account: Option<&Account>, folder: &Path) -> bool {
    user::with_rights(account, || {
        Ok(nix::unistd::faccessat(nix::fcntl::AT_FDCWD, folder, AccessFlags::W_OK, nix::fcntl::AtFlags::AT_EACCESS)?)
    })
    .is_ok()
}

impl Drop for TestJob {
    fn drop(&mut self) {
        if let LockFile::At(path) = &self.job.locking.lock_file {
            let _ = user::with_rights(self.account.as_ref(), || {
                fs::remove_file(path)?;
                self.missing_folders.iter().try_for_each(fs::remove_dir)
            });
        }
        let _ = fs::remove_dir_all(self.scratch.root());
    }
}
