//! A lock on this host. Three witnesses must agree that it is free.
//!
//! 1. The flock, which the kernel frees when its last holder dies, and which flock(1) shares.
//! 2. The record, which still names a live runner after the lock file has been deleted.
//! 3. `/proc`, asked only when the record is missing, the last run did not end cleanly, or the file is a new one.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::file::{self, Flock};
use super::record::{self, Record, RecordFile, Tenant};
use super::{Attempt, survey};
use crate::model::{Holder, Job, LockFile, Marker, RunSpec, StateDir};
use crate::sys::proc::Process;
use crate::sys::user::{self, Account};
use crate::sys::{self, proc};

/// Enough to cover a runner that races a restarted daemon. The daemon's ledger covers the rest.
const CLAIMS_KEPT: usize = 16;

pub struct LocalLock {
    state: StateDir,
    kind: LockFile,
    path: PathBuf,
    account: Option<Account>,
    pub id: u64,
}

/// What keeps a lock from being granted.
pub enum Obstacle {
    Known(Holder),
    /// A flock whose holder only a look through `/proc` can name.
    Flock(Metadata),
}

pub struct Held {
    file: Option<File>,
    record: RecordFile,
    marker: Marker,
    claim: Option<u64>,
}

impl LocalLock {
    /// The job's lock, to be opened with the rights of `account`.
    pub fn of(state: &StateDir, job: &Job, account: Option<&Account>) -> Self {
        let path = match &job.lock_file {
            LockFile::At(path) => path.clone(),
            LockFile::InState | LockFile::Off => state.lock_file(&job.lock),
        };
        let id = survey::lock_id(&file::real_path(&path));
        Self { state: state.clone(), kind: job.lock_file.clone(), path, account: account.cloned(), id }
    }

    /// Does ahead of time what makes the first try slow. It holds and claims nothing.
    pub fn prepare(&self) {
        let _ = RecordFile::open(&self.state, self.id).update(|record| {
            let file = self.with_file(|| file::open(&self.path)?.metadata());
            if let (None, Ok(file)) = (&record.tenant, file) {
                self.unseen_holder(record, file.as_ref().map(file::inode));
            }
        });
    }

    /// Tries for the lock, unless the marker is not exclusive, and for the run's slot.
    pub fn try_acquire(&self, spec: &RunSpec, marker: Marker, holder: &Holder) -> Result<Attempt<Held, Obstacle>> {
        let claim =
            spec.slot.map(|slot| sys::stable_hash([spec.job.as_str().as_bytes(), &slot.as_nanosecond().to_le_bytes()]));
        let record_file = RecordFile::open(&self.state, self.id);
        let tried = record_file.update(|record| {
            if !spec.recurs && claim.is_some_and(|claim| record.claims.contains(&claim)) {
                return Ok(Attempt::Claimed(None));
            }
            let mut file = None;
            if marker.exclusive {
                match self.take(record)? {
                    Ok(taken) => file = taken,
                    Err(obstacle) => return Ok(Attempt::Busy(obstacle)),
                }
                record.tenant = Some(Tenant { marker, holder: holder.clone(), process: None });
            }
            record.claims.extend(claim);
            record.claims.drain(..record.claims.len().saturating_sub(CLAIMS_KEPT));
            Ok(Attempt::Granted(file))
        });
        let user = || {
            self.account
                .as_ref()
                .filter(|_| self.kind != LockFile::InState)
                .map_or_else(|| user::name_of(user::uid()), |account| account.name.clone())
        };
        Ok(
            match tried.flatten().with_context(|| format!("cannot lock {} as user {}", self.path.display(), user()))? {
                Attempt::Granted(file) => Attempt::Granted(Held { file, record: record_file, marker, claim }),
                Attempt::Busy(obstacle) => Attempt::Busy(obstacle),
                Attempt::Claimed(_) | Attempt::Paused => Attempt::Claimed(None),
            },
        )
    }

    pub fn holder(&self, obstacle: Obstacle) -> Holder {
        match obstacle {
            Obstacle::Known(holder) => holder,
            Obstacle::Flock(file) => survey::flock_holder(&file, self.id),
        }
    }

    /// The run that the record names as holder.
    pub fn tenant(&self) -> Option<Tenant> {
        Record::peek(&record::path(&self.state, self.id))?.tenant
    }

    /// Whether the record vouches that a run is over, so that whatever still carries its marker was handed elsewhere.
    pub fn has_released(&self, marker: Marker) -> bool {
        let record = Record::peek(&record::path(&self.state, self.id));
        let is_over = |record: Record| {
            record.boot == Some(proc::boot_id()) && record.tenant.is_none_or(|tenant| tenant.marker != marker)
        };
        marker.exclusive && record.is_some_and(is_over)
    }

    /// Whether this process is inside a run that holds the lock now.
    pub fn is_held_by_caller(&self) -> bool {
        let list = std::env::var(Marker::VARIABLE).unwrap_or_default();
        let is_tenant = |marker: Marker| {
            let tenant = RecordFile::open(&self.state, self.id)
                .update(|record| record.tenant.as_ref().map(|tenant| tenant.marker));
            tenant.is_ok_and(|tenant| tenant == Some(marker))
        };
        // The runner of a run that detaches outlives its hold on the lock.
        let holds = |marker: Marker| !marker.detaches && marker.runner.is_alive() || is_tenant(marker);
        Marker::parse_list(&list).any(|marker| marker.lock == self.id && marker.exclusive && holds(marker))
    }

    fn take(&self, record: &mut Record) -> io::Result<Result<Option<File>, Obstacle>> {
        if let Some(tenant) = record.tenant.as_ref().filter(|tenant| tenant.is_alive()) {
            return Ok(Err(Obstacle::Known(tenant.holder.clone())));
        }
        let file = match self.with_file(|| file::try_lock(&self.path))? {
            Some(Flock::Busy(file)) => return Ok(Err(Obstacle::Flock(file))),
            Some(Flock::Taken(file)) => Some(file),
            None => None,
        };
        let inode = file.as_ref().map(File::metadata).transpose()?.as_ref().map(file::inode);
        Ok(match self.unseen_holder(record, inode) {
            Some(holder) => Err(Obstacle::Known(holder)),
            None => Ok(file.map(|file| sys::fd::copy_high(&file).map_or(file, File::from))),
        })
    }

    /// Asks `/proc` if the record leaves room for doubt, and notes in the record when that has found nobody.
    fn unseen_holder(&self, record: &mut Record, inode: Option<(u64, u64)>) -> Option<Holder> {
        if record.boot == Some(proc::boot_id()) && record.inode == inode && record.tenant.is_none() {
            return None;
        }
        let trusted = [0, user::uid(), self.account.as_ref().map_or(0, |account| account.uid)];
        let holder = survey::unseen_holder(&self.state, self.id, &trusted);
        if holder.is_none() {
            (record.boot, record.inode, record.tenant) = (Some(proc::boot_id()), inode, None);
        }
        holder
    }

    /// Works on the lock file, if there is one. A file that the table names is shared with the job's user and made as theirs.
    fn with_file<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<Option<T>> {
        match self.kind {
            LockFile::Off => Ok(None),
            LockFile::InState => self.state.verify().and_then(|()| work()).map(Some),
            LockFile::At(_) => user::with_rights(self.account.as_ref(), || sys::with_callers_umask(work)).map(Some),
        }
    }
}

impl Held {
    /// The descriptor for the command to inherit, which keeps the lock should the runner be killed.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(File::as_fd)
    }

    pub fn describe(&self, holder: &Holder) {
        let process = holder.pid.and_then(Process::of).map(|process| process.id);
        self.if_tenant(|record| record.tenant = Some(Tenant { marker: self.marker, holder: holder.clone(), process }));
    }

    /// Makes the claim outlast a power cut.
    pub fn sync(&self) {
        self.record.sync();
    }

    /// Gives back the slot too, for a run that did not start after all.
    pub fn abandon(self) {
        let _ = self.record.update(|record| record.claims.retain(|claim| Some(*claim) != self.claim));
        self.release();
    }

    /// Unlocks explicitly, which also frees the lock from any detached process that inherited the descriptor.
    pub fn release(self) {
        self.if_tenant(|record| {
            record.tenant = None;
            self.file.as_ref().map(File::unlock);
        });
        self.file.as_ref().map(File::unlock);
    }

    fn if_tenant(&self, change: impl FnOnce(&mut Record)) {
        if self.marker.exclusive {
            let _ = self.record.update(|record| {
                record.tenant.as_ref().is_some_and(|tenant| tenant.marker == self.marker).then(|| change(record))
            });
        }
    }
}
