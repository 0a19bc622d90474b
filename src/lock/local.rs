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
use super::record::{self, Opener, Record, RecordFile, Tenant};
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
    /// The other user with whose rights the file is opened. The files in the state folder are always the daemon's.
    account: Option<Account>,
    job_uid: u32,
}

/// Where a lock's path leads at one moment. A user can repoint a link in it, so each try resolves it afresh and then
/// opens exactly that file.
struct Resolved {
    path: PathBuf,
    id: u64,
}

/// What keeps a lock from being granted.
pub enum Obstacle {
    Known(Holder),
    /// A flock whose holder only a look through `/proc` can name.
    Flock {
        file: Metadata,
        lock: u64,
    },
}

pub struct Held {
    file: Option<File>,
    record: RecordFile,
    pub marker: Marker,
    claim: Option<u64>,
}

impl Obstacle {
    pub fn holder(self) -> Holder {
        match self {
            Self::Known(holder) => holder,
            Self::Flock { file, lock } => survey::flock_holder(&file, lock),
        }
    }
}

impl LocalLock {
    /// The job's lock, to be opened with the rights of `account`.
    pub fn of(state: &StateDir, job: &Job, account: Option<&Account>) -> Self {
        let job_uid = account.map_or_else(user::uid, |account| account.uid);
        let (path, account) = match &job.lock_file {
            LockFile::At(path) => (path.clone(), account.filter(|account| account.is_other())),
            LockFile::InState | LockFile::Off => (state.lock_file(&job.lock), None),
        };
        Self { state: state.clone(), kind: job.lock_file.clone(), path, account: account.cloned(), job_uid }
    }

    /// The id in the markers of the runs that hold this lock.
    pub fn id(&self) -> Option<u64> {
        self.resolve().ok().map(|lock| lock.id)
    }

    fn resolve(&self) -> io::Result<Resolved> {
        let path = match user::with_rights(self.account.as_ref(), || file::real_path(&self.path)) {
            // With no file to open the path is only a name, which works in a state folder that cannot be entered.
            Err(_) if self.kind == LockFile::Off => self.path.clone(),
            resolved => resolved?,
        };
        Ok(Resolved { id: survey::lock_id(&path), path })
    }

    fn opener(&self) -> Opener {
        if self.account.is_some() { Opener::OtherUser } else { Opener::Daemon }
    }

    /// Tries for the lock, unless the job allows overlap, and for the run's slot. `marker_for` is given the lock's id.
    pub fn try_acquire(
        &self,
        spec: &RunSpec,
        marker_for: impl FnOnce(u64) -> Marker,
        holder: &Holder,
    ) -> Result<Attempt<Held, Obstacle>> {
        let failure = || {
            let user = self.account.as_ref().map_or_else(|| user::name_of(user::uid()), |account| account.name.clone());
            format!("cannot lock {} as user {user}", self.path.display())
        };
        let lock = self.resolve().with_context(failure)?;
        let marker = marker_for(lock.id);
        let claim =
            spec.slot.map(|slot| sys::stable_hash([spec.job.as_str().as_bytes(), &slot.as_nanosecond().to_le_bytes()]));
        let record_file = RecordFile::open(&self.state, lock.id, self.opener());
        let tried = record_file.update(|record| {
            if !spec.recurs && claim.is_some_and(|claim| record.claims.contains(&claim)) {
                return Ok(Attempt::Claimed(None));
            }
            let mut file = None;
            if marker.exclusive {
                match self.take(&lock, record)? {
                    Ok(taken) => file = taken,
                    Err(obstacle) => return Ok(Attempt::Busy(obstacle)),
                }
                record.tenant = Some(Tenant { marker, holder: holder.clone(), process: None });
            }
            record.claims.extend(claim);
            record.claims.drain(..record.claims.len().saturating_sub(CLAIMS_KEPT));
            Ok(Attempt::Granted(file))
        });
        Ok(match tried.flatten().with_context(failure)? {
            Attempt::Granted(file) => Attempt::Granted(Held { file, record: record_file, marker, claim }),
            Attempt::Busy(obstacle) => Attempt::Busy(obstacle),
            Attempt::Claimed(_) | Attempt::Paused => Attempt::Claimed(None),
        })
    }

    fn records(&self, lock: u64) -> impl Iterator<Item = Record> {
        let openers = [Opener::Daemon, Opener::OtherUser].into_iter();
        openers.filter_map(move |opener| Record::peek(&record::path(&self.state, lock, opener)))
    }

    /// The runs that the lock's records name as holders.
    pub fn tenants(&self) -> impl Iterator<Item = Tenant> {
        self.id().into_iter().flat_map(|lock| self.records(lock)).filter_map(|record| record.tenant)
    }

    /// Whether the records vouch that a run is over, so that whatever still carries its marker was handed elsewhere.
    pub fn has_released(&self, marker: Marker) -> bool {
        let records: Vec<Record> = self.records(marker.lock).collect();
        let names_run = |record: &Record| record.tenant.as_ref().is_some_and(|tenant| tenant.marker == marker);
        marker.exclusive
            && records.iter().any(|record| record.boot == Some(proc::boot_id()))
            && !records.iter().any(names_run)
    }

    /// Whether this process is inside a run that holds the lock now.
    pub fn is_held_by_caller(&self) -> bool {
        let (Ok(list), Some(lock)) = (std::env::var(Marker::VARIABLE), self.id()) else { return false };
        let is_tenant = |marker: Marker| {
            let tenant = RecordFile::open(&self.state, lock, self.opener())
                .update(|record| record.tenant.as_ref().map(|tenant| tenant.marker));
            tenant.is_ok_and(|tenant| tenant == Some(marker))
        };
        // The runner of a run that detaches outlives its hold on the lock.
        let holds = |marker: Marker| !marker.detaches && marker.runner.is_alive() || is_tenant(marker);
        Marker::parse_list(&list).any(|marker| marker.lock == lock && marker.exclusive && holds(marker))
    }

    fn take(&self, lock: &Resolved, record: &mut Record) -> io::Result<Result<Option<File>, Obstacle>> {
        if let Some(tenant) = record.tenant.as_ref().filter(|tenant| tenant.is_alive()) {
            return Ok(Err(Obstacle::Known(tenant.holder.clone())));
        }
        let file = match self.with_file(|| file::try_lock(&lock.path))? {
            Some(Flock::Busy(file)) => return Ok(Err(Obstacle::Flock { file, lock: lock.id })),
            Some(Flock::Taken(file)) => Some(file),
            None => None,
        };
        // Jobs of several users can share a file that the table names. A run is in the other record only if its user
        // could open this very file, and so could hold it with flock(1) anyway.
        let other_tenant = match self.kind {
            LockFile::At(_) => Record::peek(&record::path(&self.state, lock.id, self.opener().counterpart())),
            LockFile::InState | LockFile::Off => None,
        }
        .and_then(|other| other.tenant);
        if let Some(tenant) = other_tenant.as_ref().filter(|tenant| tenant.is_alive()) {
            return Ok(Err(Obstacle::Known(tenant.holder.clone())));
        }
        let inode = file.as_ref().map(File::metadata).transpose()?.as_ref().map(file::inode);
        let ended_cleanly = record.tenant.is_none() && other_tenant.is_none();
        if !(ended_cleanly && record.boot == Some(proc::boot_id()) && record.inode == inode) {
            let trusted = [0, user::uid(), self.job_uid];
            if let Some(holder) = survey::unseen_holder(&self.state, lock.id, &trusted) {
                return Ok(Err(Obstacle::Known(holder)));
            }
            (record.boot, record.inode, record.tenant) = (Some(proc::boot_id()), inode, None);
        }
        Ok(Ok(file.map(|file| sys::fd::copy_high(&file).map_or(file, File::from))))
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
    pub fn sync(&self) -> io::Result<()> {
        self.record.sync()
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
