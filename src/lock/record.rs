//! A lock's record: who holds it, which file it was on, and the latest slots started under it.
//!
//! It is rewritten in place, under its own flock and at a fixed size, so that it can still be written on a full disk.
//! A record that is missing or damaged says nothing, and sends the reader to look in `/proc`.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Holder, Marker};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc::{self, ProcessId};

const SIZE: usize = 2048;

#[derive(Default, Serialize, Deserialize)]
pub struct Record {
    /// The boot in which it was last known that no run but `held_by` could be holding the lock.
    pub boot: Option<u32>,
    /// The lock file's device and inode at that time.
    pub inode: Option<(u64, u64)>,
    /// Set from before the command starts until the run has ended cleanly.
    #[serde(rename = "tenant")]
    pub held_by: Option<RecordedHolder>,
    /// Hashes of job and slot, the newest last.
    pub claims: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct RecordedHolder {
    pub marker: Marker,
    pub holder: Holder,
    /// The process that `holder` names. It identifies the run where the marker cannot be read: without CAP_SYS_PTRACE,
    /// not even root can read the environment of another user's process.
    pub process: Option<ProcessId>,
}

impl RecordedHolder {
    pub fn is_alive(&self) -> bool {
        self.marker.runner.is_alive() || self.process.is_some_and(ProcessId::is_alive)
    }
}

impl Record {
    /// Whether it was written in this boot, for the lock file with this inode.
    pub fn is_current(&self, inode: Option<(u64, u64)>) -> bool {
        self.boot == Some(proc::boot_id()) && self.inode == inode
    }

    /// Reads a record without locking or creating it.
    pub fn peek(path: &Path) -> Option<Self> {
        serde_json::from_slice(std::fs::read(path).ok()?.trim_ascii_end()).ok()
    }
}

/// With whose rights a lock's file is opened. The two have separate records, so that no run of another user can write
/// to the record of one of the daemon's own locks.
#[derive(Clone, Copy, PartialEq)]
pub enum Opener {
    Daemon,
    OtherUser,
}

impl Opener {
    pub fn counterpart(self) -> Self {
        match self {
            Self::Daemon => Self::OtherUser,
            Self::OtherUser => Self::Daemon,
        }
    }
}

pub fn path(state: &StateDir, lock: u64, opener: Opener) -> PathBuf {
    let suffix = if opener == Opener::OtherUser { "-users" } else { "" };
    state.join(format!("records/{lock:016x}{suffix}"))
}

/// The runs that the state folder's records name as holders, dead or alive.
pub fn recorded_holders(state: &StateDir) -> impl Iterator<Item = RecordedHolder> + use<> {
    let records = std::fs::read_dir(state.join("records")).into_iter().flatten().flatten();
    records.filter_map(|entry| Record::peek(&entry.path())?.held_by)
}

/// With no file, as in a state folder that cannot be written, records are empty and writes are dropped.
pub struct RecordFile(Option<File>);

impl RecordFile {
    pub fn open(state: &StateDir, lock: u64, opener: Opener) -> Self {
        Self(state.open(&path(state, lock, opener)).ok())
    }

    /// Reads the record, lets `change` decide on it and writes it back, with no other runner in between.
    pub fn update<T>(&self, change: impl FnOnce(&mut Record) -> T) -> io::Result<T> {
        let Some(file) = &self.0 else { return Ok(change(&mut Record::default())) };
        lock_with_timeout(file)?;
        let mut before = [b' '; SIZE];
        let _ = file.read_at(&mut before, 0);
        let mut record = serde_json::from_slice(before.trim_ascii_end()).unwrap_or_default();
        let result = change(&mut record);
        let mut after = [b' '; SIZE];
        let written = serde_json::to_writer(&mut after[..], &record).is_ok()
            && (after == before || file.write_all_at(&after, 0).is_ok());
        if !written {
            // An empty record sends readers to `/proc`, where an outdated one would mislead them.
            let _ = file.set_len(0);
        }
        file.unlock()?;
        Ok(result)
    }

    pub fn sync(&self) -> io::Result<()> {
        self.0.as_ref().ok_or_else(|| io::Error::other("the state folder cannot be written"))?.sync_data()
    }
}

/// Removes a record that names no live holder, and says whether it did.
pub fn remove_unused_record(path: &Path) -> bool {
    let Ok(file) = File::options().read(true).write(true).open(path) else { return false };
    let is_free = |record: Record| record.held_by.is_none_or(|held_by| !held_by.is_alive());
    file.try_lock().is_ok()
        && serde_json::from_reader(io::BufReader::new(&file)).ok().is_none_or(is_free)
        && std::fs::remove_file(path).is_ok()
}

fn lock_with_timeout(file: &File) -> io::Result<()> {
    let (start, mut delay) = (uptime(), Duration::from_micros(200));
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if uptime() - start < Duration::from_secs(20) => std::thread::sleep(delay),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("a stalled solocron process is keeping its record locked"));
            }
            tried => return Ok(tried?),
        }
        delay = (delay * 2).min(Duration::from_millis(20));
    }
}
