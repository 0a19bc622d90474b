//! A lock on this host. It is free only if three checks agree.
//!
//! 1. The flock, which the kernel frees when its last holder dies, and which flock(1) shares.
//! 2. The record, which still names a live runner after the lock file has been deleted.
//! 3. `/proc`, asked only when the record is missing, the last run did not end cleanly, or the file is a new one.

use std::fs::Metadata;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::file::{self, Flock};
use super::fileless::{self, FilelessLock};
use super::held::{Handoff, HeldLock, KernelLock};
use super::proc_scan::{self, Scan};
use super::record::{self, Opener, Record, RecordFile, RecordedHolder};
use super::result::LockResult;
use super::shared_scan::{self, Freshness};
use crate::model::{Holder, Job, LockFile, Marker, RunId, RunSpec};
use crate::state::StateDir;
use crate::sys;
use crate::sys::file::{inode, is_disk_full};
use crate::sys::proc::{self, ProcessId};
use crate::sys::user::{self, Account};

#[derive(Clone)]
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

/// A run that wants a lock, unless its job allows overlap, and its slot.
#[derive(Clone)]
pub struct LockRequest {
    pub spec: RunSpec,
    pub runner: ProcessId,
    pub holder: Holder,
    /// See [`Marker`] for these two.
    pub exclusive: bool,
    pub detaches: bool,
}

/// Whether a try may write to the state folder.
#[derive(Clone, Copy, PartialEq)]
enum Access {
    ReadWrite,
    ReadOnly,
}

type Tried = LockResult<HeldLock, Conflict>;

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

    fn record_path(&self, lock: &Resolved) -> PathBuf {
        record::path(&self.state, lock.id, self.opener())
    }

    /// Opens the lock's record. At a lock's first use this creates it and, if that is `exclusive`, the lock's file.
    fn open_record(&self, lock: &Resolved, exclusive: bool) -> io::Result<RecordFile> {
        let path = self.record_path(lock);
        let record = RecordFile::open(&self.state, &path)?;
        if record.exists() {
            return Ok(record);
        }
        shared_scan::adding_files(&self.state, || {
            RecordFile::create(&self.state, &path);
            if exclusive && self.kind == LockFile::InState {
                // Locking it meets any error again.
                let _ = self.with_file(|umask| file::open(&lock.path, umask));
            }
        });
        RecordFile::open(&self.state, &path)
    }

    /// Does ahead of a slot what makes a lock's first use in a boot slow: creating its files, and scanning `/proc`.
    ///
    /// It holds and claims nothing. Any error or holder is met again by [`Self::try_acquire`], which reports it.
    pub fn prepare(&self) -> io::Result<()> {
        let lock = self.resolve()?;
        self.open_record(&lock, true)?.update(|record| {
            let inode = self.with_file(|umask| file::open(&lock.path, umask)?.metadata())?.as_ref().map(inode);
            if record.held_by.is_none() {
                self.find_hidden_holder(&lock, record, inode, None, Access::ReadWrite)?;
            }
            Ok(())
        })?
    }

    /// One try. Should it stall, `handoff` has how far it has come.
    pub fn try_acquire(&self, request: &LockRequest, handoff: &Handoff) -> Result<Tried> {
        let acquire = || {
            let lock = self.resolve()?;
            let record_file = self.open_record(&lock, request.exclusive)?;
            let tried = record_file.update(|record| {
                let tried = self.decide(request, &lock, record, handoff, Access::ReadWrite)?;
                if let LockResult::Granted(held) = &tried {
                    handoff.note_granted(held)?;
                    held.enter_in(record, &request.holder);
                }
                io::Result::Ok(tried)
            })??;
            if matches!(tried, LockResult::Granted(_)) && request.exclusive && !record_file.exists() {
                shared_scan::discard(&self.state);
            }
            io::Result::Ok(tried)
        };
        acquire().with_context(|| self.failure())
    }

    /// Whether [`Self::try_acquire_read_only`] is safe. With no flock, only the record keeps two runners apart.
    pub fn works_read_only(&self, request: &LockRequest) -> bool {
        self.kind != LockFile::Off || !request.exclusive
    }

    /// One try that writes nothing to the state folder, for when that has stalled. A lock that it grants has yet to be
    /// entered in its record, with [`HeldLock::enter_late`].
    pub fn try_acquire_read_only(&self, request: &LockRequest) -> Result<Tried> {
        let acquire = || {
            let lock = self.resolve()?;
            let mut record = Record::peek(&self.record_path(&lock))?.unwrap_or_default();
            self.decide(request, &lock, &mut record, &Handoff::default(), Access::ReadOnly)
        };
        acquire().with_context(|| self.failure())
    }

    /// The start of every error's message.
    fn failure(&self) -> String {
        let user = self.account.as_ref().map_or_else(|| user::name_of(user::uid()), |account| account.name.clone());
        format!("cannot lock {} as user {user}", self.path.display())
    }

    pub fn path(&self) -> &std::path::Path {
        &self.path
    }

    pub fn is_in_state_folder(&self) -> bool {
        !matches!(self.kind, LockFile::At(_))
    }

    /// What the lock's records say of a run, if they name it as the holder.
    pub fn recorded_holder(&self, run: RunId) -> io::Result<Option<RecordedHolder>> {
        self.id().map_or(Ok(None), |lock| record::holder(&self.state, lock, run))
    }

    /// Whether the records show that a run ended cleanly. A process that still has its marker then got it by other means,
    /// as through `at`, and is no part of the run.
    pub fn has_released(&self, marker: Marker) -> io::Result<bool> {
        let records = record::both(&self.state, marker.lock)?;
        let names_run = |record: &Record| record.held_by.as_ref().is_some_and(|held_by| held_by.marker == marker);
        Ok(marker.exclusive
            && records.iter().any(|record| record.boot == Some(proc::boot_id()))
            && !records.iter().any(names_run))
    }

    /// Whether this process is inside a run that holds the lock now.
    pub fn is_held_by_caller(&self) -> bool {
        let (Ok(list), Some(lock)) = (std::env::var(Marker::VARIABLE), self.id()) else { return false };
        let is_recorded = |marker: Marker| {
            let record = RecordFile::open(&self.state, &record::path(&self.state, lock, self.opener()));
            let held_by = record.and_then(|file| file.update(|record| Some(record.held_by.as_ref()?.marker)));
            held_by.is_ok_and(|held_by| held_by == Some(marker))
        };
        // The record may have been deleted. But a runner can outlive its run: to read what that has detached, or for
        // another run.
        let has_runner = |marker: Marker| {
            !marker.detaches && marker.runner.is_alive() && !self.has_released(marker).unwrap_or(false)
        };
        let holds = |marker: Marker| is_recorded(marker) || has_runner(marker);
        Marker::parse_list(&list).any(|marker| marker.lock == lock && marker.exclusive && holds(marker))
    }

    fn decide(
        &self,
        request: &LockRequest,
        lock: &Resolved,
        record: &mut Record,
        handoff: &Handoff,
        access: Access,
    ) -> io::Result<Tried> {
        let &LockRequest { ref spec, runner, exclusive, detaches, .. } = request;
        let claim = claim_of(spec);
        if !spec.recurs && claim.is_some_and(|claim| record.claims.contains(&claim)) {
            return Ok(LockResult::Claimed(None));
        }
        // A try that has been abandoned must not take the lock from the one that is made in its place.
        handoff.note_taken(None)?;
        let mut kernel_lock = None;
        if exclusive {
            let tried = self.try_exclusive(lock, record, handoff, access);
            if !matches!(tried, Ok(Ok(_))) {
                handoff.free_taken();
            }
            match tried? {
                Ok(taken) => kernel_lock = taken,
                Err(conflict) => return Ok(LockResult::Busy(conflict)),
            }
        }
        Ok(LockResult::Granted(HeldLock {
            marker: Marker { lock: lock.id, run: spec.run, runner, exclusive, detaches },
            proof: sys::random_number(),
            kernel_lock,
            state: self.state.clone(),
            record: self.record_path(lock),
            claim,
            earlier_leftovers: record.leftovers.clone(),
        }))
    }

    /// Makes the three checks.
    fn try_exclusive(
        &self,
        lock: &Resolved,
        record: &mut Record,
        handoff: &Handoff,
        access: Access,
    ) -> io::Result<Result<Option<Arc<KernelLock>>, Conflict>> {
        let recorded = record.held_by.as_ref().filter(|held_by| held_by.is_alive());
        let busy = |held_by: &RecordedHolder| Ok(Err(Conflict::Known(held_by.holder.clone())));
        if let Some(held_by) = recorded.filter(|held_by| held_by.process.is_some_and(ProcessId::is_alive)) {
            return busy(held_by);
        }
        let kernel_lock = match self.try_kernel_lock(lock, access)? {
            Ok(taken) => taken.map(Arc::new),
            Err(conflict) => return recorded.map_or(Ok(Err(conflict)), busy),
        };
        handoff.note_taken(kernel_lock.as_ref())?;
        let inode = match kernel_lock.as_deref() {
            Some(KernelLock::Flock(file)) => Some(inode(&file.metadata()?)),
            Some(KernelLock::Fileless(_)) | None => None,
        };
        // On a stalled disk a runner outlives its run, and cannot say so in the record. But it has unlocked its file.
        let has_unlocked = inode.is_some() && record.inode == inode;
        if let Some(held_by) = recorded.filter(|_| !has_unlocked) {
            return busy(held_by);
        }
        // Jobs of several users can share a file that the table names. A run is in the other record only if its user
        // could open this very file, and so could hold it with flock(1) anyway.
        let other_holder = match self.kind {
            LockFile::At(_) => Record::peek(&record::path(&self.state, lock.id, self.opener().counterpart()))?,
            LockFile::InState | LockFile::Off => None,
        }
        .filter(|other| !other.is_of_earlier_boot())
        .and_then(|other| other.held_by);
        if let Some(held_by) = other_holder.as_ref().filter(|held_by| held_by.is_alive()) {
            return busy(held_by);
        }
        Ok(match self.find_hidden_holder(lock, record, inode, other_holder, access)? {
            Some(holder) => Err(Conflict::Known(holder)),
            None => Ok(kernel_lock),
        })
    }

    /// Takes the flock, or its stand-in if the file cannot be created. A job with no lock file takes neither.
    fn try_kernel_lock(&self, lock: &Resolved, access: Access) -> io::Result<Result<Option<KernelLock>, Conflict>> {
        let is_missing = || io::Result::Ok(self.kind == LockFile::InState && !lock.path.try_exists()?);
        let take_file = || {
            Ok(match self.with_file(|umask| file::try_lock(&lock.path, umask))? {
                Some(Flock::Busy(file)) => Err(Conflict::Flock { file, lock: lock.id }),
                // A script that redirects a low descriptor must not close the lock by accident.
                Some(Flock::Taken(file)) => {
                    Ok(Some(KernelLock::Flock(sys::fd::copy_high(&file).map_or(file, Into::into))))
                }
                None => Ok(None),
            })
        };
        if access == Access::ReadWrite || !is_missing()? {
            match take_file() {
                Err(error) if is_disk_full(&error) && self.state.records_dir().exists() && is_missing()? => {}
                taken => return taken,
            }
        }
        match FilelessLock::try_take(&self.state, lock.id)? {
            Some(taken) if is_missing()? => Ok(Ok(Some(KernelLock::Fileless(taken)))),
            Some(_) => {
                // Another runner has just created the file, and may have got the lock.
                take_file()
            }
            None => Ok(Err(Conflict::Known(self.holder_by_scan(lock, None)?.unwrap_or_default()))),
        }
    }

    /// Looks for a holder that neither the flock nor the record shows, unless the record rules that out. If there is
    /// none, the record is made current. `other_holder` is a dead one from the lock's other record.
    fn find_hidden_holder(
        &self,
        lock: &Resolved,
        record: &mut Record,
        inode: Option<(u64, u64)>,
        other_holder: Option<RecordedHolder>,
        access: Access,
    ) -> io::Result<Option<Holder>> {
        let is_unused = other_holder.is_none() && (record.is_new || record.is_of_earlier_boot());
        let is_clean = other_holder.is_none() && record.held_by.is_none() && record.is_current(inode);
        let killed = record.held_by.as_ref().or(other_holder.as_ref());
        let holder = if self.kind == LockFile::InState && inode.is_some() && fileless::is_held(&self.state, lock.id)? {
            Some(self.holder_by_scan(lock, killed)?.unwrap_or_default())
        } else if access == Access::ReadOnly {
            // Since the disk stalled, other runs may have held the lock without a record too.
            self.holder_by_scan(lock, killed)?
        } else if is_clean || is_unused && !record.is_new && record.inode == inode {
            None
        } else {
            // Anyone may delete a file that the table names, and nothing shows that afterwards.
            let freshness =
                if is_unused && self.is_in_state_folder() { Freshness::SinceLastDeletion } else { Freshness::Now };
            let scan = shared_scan::unless_known_free(&self.state, lock.id, freshness)?;
            scan.map(|scan| scan.hidden_holder(lock.id, killed, self.job_uid)).transpose()?.flatten()
        };
        if holder.is_none() {
            (record.boot, record.inode, record.held_by, record.is_new) = (Some(proc::boot_id()), inode, None, false);
        }
        Ok(holder)
    }

    fn holder_by_scan(&self, lock: &Resolved, killed: Option<&RecordedHolder>) -> io::Result<Option<Holder>> {
        Scan::for_locks()?.hidden_holder(lock.id, killed, self.job_uid)
    }

    /// Works on the lock file, if there is one. A file that the table names is shared with the job's user and made as theirs.
    /// `work` is given the umask to create it with.
    fn with_file<T>(&self, work: impl FnOnce(u32) -> io::Result<T>) -> io::Result<Option<T>> {
        match self.kind {
            LockFile::Off => Ok(None),
            LockFile::InState => self.state.verify().and_then(|()| work(0o077)).map(Some),
            LockFile::At(_) => user::with_rights(self.account.as_ref(), || work(sys::original_umask())).map(Some),
        }
    }
}

/// What may start only once: an attempt at a slot, or a detached run, which may be taken up from the log after a crash.
fn claim_of(spec: &RunSpec) -> Option<u64> {
    let Some(slot) = spec.slot else { return spec.is_detached.then(|| sys::stable_hash([spec.run.as_str()])) };
    let (slot, attempt) = (slot.as_nanosecond().to_le_bytes(), spec.attempt.to_le_bytes());
    let parts = [spec.job.as_str().as_bytes(), &slot, &attempt];
    Some(sys::stable_hash(&parts[..if spec.attempt == 1 { 2 } else { 3 }]))
}
