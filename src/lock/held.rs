//! A lock on this host while a run holds it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::fileless::FilelessLock;
use super::leftovers::Leftover;
use super::record::{Record, RecordFile, RecordedHolder};
use super::shared_scan;
use crate::model::{Holder, Marker};
use crate::state::StateDir;
use crate::sys::proc::Process;

/// Every method but [`Self::descriptor`] may wait for a disk. Clones are the same lock.
#[derive(Clone)]
pub struct HeldLock {
    pub marker: Marker,
    /// See [`Marker::entries`].
    pub proof: u64,
    /// What earlier runs had left running when the lock was granted.
    pub earlier_leftovers: Vec<Leftover>,
    pub(super) kernel_lock: Option<Arc<KernelLock>>,
    pub(super) state: StateDir,
    pub(super) record: PathBuf,
    /// The hash of the run's job and slot, as the record has it.
    pub(super) claim: Option<u64>,
}

/// What the kernel frees when the last process that has it dies.
pub enum KernelLock {
    Flock(File),
    Fileless(FilelessLock),
}

impl KernelLock {
    /// Unlocks explicitly, which also frees the lock from any detached process that inherited the descriptor.
    pub fn unlock(&self) {
        match self {
            // Should this fail, the lock goes when the descriptor is closed.
            Self::Flock(file) => drop(file.unlock()),
            Self::Fileless(lock) => lock.unlock(),
        }
    }
}

impl HeldLock {
    /// The descriptor for the command to inherit, which keeps the lock should the runner be killed.
    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        match self.kernel_lock.as_deref()? {
            KernelLock::Flock(file) => Some(file.as_fd()),
            // With the folder's descriptor, another user's job could hold any lock.
            KernelLock::Fileless(_) => None,
        }
    }

    pub fn set_holder(&self, holder: &Holder) {
        // A record that is out of date only costs a search of `/proc`.
        let _ = self.update_if_holder(|record| record.held_by = Some(self.as_recorded(holder)));
    }

    /// Without the record, a pile is only noticed later.
    pub fn add_leftover(&self, leftover: Leftover) {
        let _ = self.update(|record| leftover.add_to(&mut record.leftovers));
    }

    /// Enters the run in a record.
    pub(super) fn enter_in(&self, record: &mut Record, holder: &Holder) {
        record.add_claim(self.claim);
        if self.marker.exclusive {
            record.held_by = Some(RecordedHolder { process: None, ..self.as_recorded(holder) });
        }
    }

    /// Enters a run that was granted without its record. Other such runs may be entered in any order, so the record no
    /// longer counts as current.
    pub fn enter_late(&self, holder: &Holder) {
        shared_scan::discard(&self.state);
        RecordFile::create(&self.state, &self.record);
        let _ = self.update(|record| {
            (record.boot, record.is_new) = (None, false);
            self.enter_in(record, holder);
        });
    }

    /// Makes the claim outlast a power cut.
    pub fn sync(&self) -> io::Result<()> {
        RecordFile::open(&self.state, &self.record)?.sync()
    }

    /// Gives back the slot too, for a run that did not start after all.
    pub fn abandon(&self) -> io::Result<()> {
        let _ = self.update(|record| record.claims.retain(|claim| Some(*claim) != self.claim));
        self.release()
    }

    /// The lock is free even after an error, which means that its record has not been changed.
    pub fn release(&self) -> io::Result<()> {
        let updated = self.update_if_holder(|record| {
            record.held_by = None;
            // While the record is locked, so that the next runner finds both free together.
            self.unlock();
        });
        // The record may have been deleted, or be unusable.
        self.unlock();
        updated
    }

    /// Frees the lock and leaves the record as it is, for when the state disk has stalled.
    pub fn unlock(&self) {
        if let Some(lock) = &self.kernel_lock {
            lock.unlock();
        }
    }

    fn as_recorded(&self, holder: &Holder) -> RecordedHolder {
        // Between attempts the holder is the runner, which the marker names already.
        let command = holder.pid.filter(|pid| *pid != self.marker.runner.pid);
        let process = command.and_then(Process::of).map(|process| process.id);
        RecordedHolder { marker: self.marker, holder: holder.clone(), process, proof: Some(self.proof) }
    }

    fn update(&self, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        RecordFile::open(&self.state, &self.record)?.update(change)
    }

    /// Changes the record if it still names this run.
    fn update_if_holder(&self, change: impl FnOnce(&mut Record)) -> io::Result<()> {
        if !self.marker.exclusive {
            return Ok(());
        }
        self.update(|record| {
            if record.held_by.as_ref().is_some_and(|held_by| held_by.marker == self.marker) {
                change(record);
            }
        })
    }
}

/// How far a try at a lock has come, for a runner that cannot wait for the thread that makes it.
#[derive(Default)]
pub struct Handoff(Mutex<Progress>);

#[derive(Default)]
struct Progress {
    kernel_lock: Option<Arc<KernelLock>>,
    granted: Option<HeldLock>,
    is_abandoned: bool,
}

impl Handoff {
    /// The lock, if it has been granted and only its record remains to be written. If not, the try is abandoned: it
    /// will grant nothing.
    pub fn take_or_abandon(&self) -> Option<HeldLock> {
        let mut progress = self.progress();
        progress.is_abandoned = progress.granted.is_none();
        progress.granted.clone()
    }

    /// Frees what a try has taken so far, if it is abandoned or refused.
    pub fn free_taken(&self) {
        let taken = self.progress().kernel_lock.take();
        if let Some(lock) = taken {
            lock.unlock();
        }
    }

    pub(super) fn note_taken(&self, lock: Option<&Arc<KernelLock>>) -> io::Result<()> {
        self.advance(|progress| progress.kernel_lock = lock.cloned())
    }

    pub(super) fn note_granted(&self, lock: &HeldLock) -> io::Result<()> {
        self.advance(|progress| progress.granted = Some(lock.clone()))
    }

    fn advance(&self, change: impl FnOnce(&mut Progress)) -> io::Result<()> {
        let mut progress = self.progress();
        if progress.is_abandoned {
            return Err(io::Error::other("the runner has stopped waiting for it"));
        }
        change(&mut progress);
        Ok(())
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
