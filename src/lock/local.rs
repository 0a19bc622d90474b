//! A lock on this host. It is free only if three checks agree.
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
use super::proc_scan;
use super::record::{self, Opener, Record, RecordFile, RecordedHolder};
use super::result::LockResult;
use crate::model::{Holder, Job, LockFile, Marker, RunSpec};
use crate::state::StateDir;
use crate::sys;
use crate::sys::proc::{self, Process};
use crate::sys::user::{self, Account};

/// How many started slots a record remembers. They keep a restarted daemon from starting a slot that an earlier
/// daemon's runner has started and not logged yet. Older slots are in the daemon's ledger.
const MAX_CLAIMS: usize = 16;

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
pub enum Conflict {
    Known(Holder),
    /// A flock whose holder only a look through `/proc` can name.
    Flock {
        file: Metadata,
        lock: u64,
    },
}

pub struct HeldLock {
    file: Option<File>,
    record: RecordFile,
    pub marker: Marker,
    /// The hash of the run's job and slot, as the record has it.
    claim: Option<u64>,
}

impl Conflict {
    pub fn holder(self) -> Holder {
        match self {
            Self::Known(holder) => holder,
            Self::Flock { file, lock } => proc_scan::flock_holder(&file, lock),
        }
    }
}

impl LocalLock {
    /// The job's lock, to be opened with the rights of `account`.
    pub fn of(state: &StateDir, job: &Job, account: Option<&Account>) -> Self {
        let job_uid = account.map_or_else(user::uid, |account| account.uid);
        let (path, account) = match &job.locking.lock_file {
            LockFile::At(path) => (path.clone(), account.filter(|account| account.is_other())),
            LockFile::InState | LockFile::Off => (state.lock_file(&job.lock), None),
        };
        Self { state: state.clone(), kind: job.locking.lock_file.clone(), path, account: account.cloned(), job_uid }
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
        Ok(Resolved { id: proc_scan::lock_id(&path), path })
    }

    fn opener(&self) -> Opener {
        if self.account.is_some() { Opener::OtherUser } else { Opener::Daemon }
    }

    /// Does ahead of a slot what makes a lock's first use in a boot slow: creating its files, and scanning `/proc`.
    ///
    /// It holds and claims nothing. Any error or holder is met again by [`Self::try_acquire`], which reports it.
    pub fn prepare(&self) {
        let Ok(lock) = self.resolve() else { return };
        let _ = RecordFile::open(&self.state, lock.id, self.opener()).update(|record| {
            let Ok(file) = self.with_file(|| file::open(&lock.path)?.metadata()) else { return };
            let inode = file.as_ref().map(file::inode);
            if record.held_by.is_none() && !record.is_current(inode) {
                self.scan(&lock, record, inode);
            }
        });
    }

    /// Tries for the lock, unless the job allows overlap, and for the run's slot. `marker_for` is given the lock's id.
    pub fn try_acquire(
        &self,
        spec: &RunSpec,
        marker_for: impl FnOnce(u64) -> Marker,
        holder: &Holder,
    ) -> Result<LockResult<HeldLock, Conflict>> {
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
                return Ok(LockResult::Claimed(None));
            }
            let mut file = None;
            if marker.exclusive {
                match self.try_exclusive(&lock, record)? {
                    Ok(taken) => file = taken,
                    Err(obstacle) => return Ok(LockResult::Busy(obstacle)),
                }
                record.held_by = Some(RecordedHolder { marker, holder: holder.clone(), process: None });
            }
            record.claims.extend(claim);
            record.claims.drain(..record.claims.len().saturating_sub(MAX_CLAIMS));
            Ok(LockResult::Granted(file))
        });
        Ok(match tried.flatten().with_context(failure)? {
            LockResult::Granted(file) => LockResult::Granted(HeldLock { file, record: record_file, marker, claim }),
            LockResult::Busy(obstacle) => LockResult::Busy(obstacle),
            LockResult::Claimed(_) | LockResult::Paused => LockResult::Claimed(None),
        })
    }

    fn records(&self, lock: u64) -> impl Iterator<Item = Record> {
        let openers = [Opener::Daemon, Opener::OtherUser].into_iter();
        openers.filter_map(move |opener| Record::peek(&record::path(&self.state, lock, opener)))
    }

    /// The runs that the lock's records name as holders.
    pub fn recorded_holders(&self) -> impl Iterator<Item = RecordedHolder> {
        self.id().into_iter().flat_map(|lock| self.records(lock)).filter_map(|record| record.held_by)
    }

    /// Whether the records show that a run ended cleanly. A process that still has its marker then got it by other means,
    /// as through `at`, and is no part of the run.
    pub fn has_released(&self, marker: Marker) -> bool {
        let records: Vec<Record> = self.records(marker.lock).collect();
        let names_run = |record: &Record| record.held_by.as_ref().is_some_and(|held_by| held_by.marker == marker);
        marker.exclusive
            && records.iter().any(|record| record.boot == Some(proc::boot_id()))
            && !records.iter().any(names_run)
    }

    /// Whether this process is inside a run that holds the lock now.
    pub fn is_held_by_caller(&self) -> bool {
        let (Ok(list), Some(lock)) = (std::env::var(Marker::VARIABLE), self.id()) else { return false };
        let is_recorded = |marker: Marker| {
            let held_by = RecordFile::open(&self.state, lock, self.opener())
                .update(|record| record.held_by.as_ref().map(|held_by| held_by.marker));
            held_by.is_ok_and(|held_by| held_by == Some(marker))
        };
        // The runner of a run that detaches outlives its hold on the lock.
        let holds = |marker: Marker| !marker.detaches && marker.runner.is_alive() || is_recorded(marker);
        Marker::parse_list(&list).any(|marker| marker.lock == lock && marker.exclusive && holds(marker))
    }

    /// Makes the three checks, with the record locked. Returns the flocked file, if the job has one.
    fn try_exclusive(&self, lock: &Resolved, record: &mut Record) -> io::Result<Result<Option<File>, Conflict>> {
        if let Some(held_by) = record.held_by.as_ref().filter(|held_by| held_by.is_alive()) {
            return Ok(Err(Conflict::Known(held_by.holder.clone())));
        }
        let file = match self.with_file(|| file::try_lock(&lock.path))? {
            Some(Flock::Busy(file)) => return Ok(Err(Conflict::Flock { file, lock: lock.id })),
            Some(Flock::Taken(file)) => Some(file),
            None => None,
        };
        // Jobs of several users can share a file that the table names. A run is in the other record only if its user
        // could open this very file, and so could hold it with flock(1) anyway.
        let other_holder = match self.kind {
            LockFile::At(_) => Record::peek(&record::path(&self.state, lock.id, self.opener().counterpart())),
            LockFile::InState | LockFile::Off => None,
        }
        .and_then(|other| other.held_by);
        if let Some(held_by) = other_holder.as_ref().filter(|held_by| held_by.is_alive()) {
            return Ok(Err(Conflict::Known(held_by.holder.clone())));
        }
        let inode = file.as_ref().map(File::metadata).transpose()?.as_ref().map(file::inode);
        let ended_cleanly = record.held_by.is_none() && other_holder.is_none();
        if !(ended_cleanly && record.is_current(inode))
            && let Some(holder) = self.scan(lock, record, inode)
        {
            return Ok(Err(Conflict::Known(holder)));
        }
        // A script that redirects a low descriptor must not close the lock by accident.
        Ok(Ok(file.map(|file| sys::fd::copy_high(&file).map_or(file, File::from))))
    }

    /// Looks in `/proc` for a holder that the record does not show. If there is none, the record is made current.
    fn scan(&self, lock: &Resolved, record: &mut Record, inode: Option<(u64, u64)>) -> Option<Holder> {
        let holder = proc_scan::find_hidden_holder(&self.state, lock.id, self.job_uid);
        if holder.is_none() {
            (record.boot, record.inode, record.held_by) = (Some(proc::boot_id()), inode, None);
        }
        holder
    }

    /// Works on the lock file, if there is one. A file that the table names is shared with the job's user and made as theirs.
    fn with_file<T>(&self, work: impl FnOnce() -> io::Result<T>) -> io::Result<Option<T>> {
        match self.kind {
            LockFile::Off => Ok(None),
            LockFile::InState => self.state.verify().and_then(|()| work()).map(Some),
            LockFile::At(_) => user::with_rights(self.account.as_ref(), || sys::with_original_umask(work)).map(Some),
        }
    }
}

impl HeldLock {
    /// The descriptor for the command to inherit, which keeps the lock should the runner be killed.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.file.as_ref().map(File::as_fd)
    }

    pub fn set_holder(&self, holder: &Holder) {
        let process = holder.pid.and_then(Process::of).map(|process| process.id);
        self.update_if_holder(|record| {
            record.held_by = Some(RecordedHolder { marker: self.marker, holder: holder.clone(), process })
        });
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
        self.update_if_holder(|record| {
            record.held_by = None;
            // While the record is locked, so that the next runner finds both free together.
            self.unlock();
        });
        // The record may have been deleted, or be unusable.
        self.unlock();
    }

    fn unlock(&self) {
        if let Some(file) = &self.file {
            // Should this fail, the lock goes when the descriptor is closed.
            let _ = file.unlock();
        }
    }

    /// Changes the record if it still names this run. A record that is out of date only costs a search of `/proc`.
    fn update_if_holder(&self, change: impl FnOnce(&mut Record)) {
        if self.marker.exclusive {
            let _ = self.record.update(|record| {
                if record.held_by.as_ref().is_some_and(|held_by| held_by.marker == self.marker) {
                    change(record);
                }
            });
        }
    }
}
