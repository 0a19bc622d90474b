//! The latest scan of `/proc`, kept in `records/scan.json` so that most locks need none of their own.
//!
//! A scan takes seconds on a large host, and ten thousand new locks can want one at once. So runners take turns under the
//! file's flock, and one scan serves all that were already waiting when it began.
//!
//! A scan also stays good for locks that have not been used since: such a lock can only have gained a hidden holder if
//! its file or its record was deleted. That shows in the change times of their two folders, which are saved with the
//! scan. Whoever adds a file to them saves the new times.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::file::lock_in_state_folder;
use super::proc_scan::Scan;
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc;

const FILE: &str = "records/scan.json";
/// How long to wait for another runner's scan. After that, this one scans for itself.
const TURN_TIMEOUT: Duration = Duration::from_secs(15);

/// How recent a scan has to be.
#[derive(Clone, Copy, PartialEq)]
pub enum Freshness {
    /// It began after it was asked for.
    Now,
    /// Nothing has been deleted from the folders of locks and records since it began.
    SinceLastDeletion,
}

#[derive(Serialize, Deserialize)]
struct Saved {
    boot: u32,
    /// The uptime at which the scan began.
    began: Duration,
    folders: FolderTimes,
    /// See [`Scan::possibly_held_locks`].
    locks: HashSet<u64>,
    is_complete: bool,
}

/// The inode and change time of the folders of locks and records.
type FolderTimes = [Option<(u64, i64, i64)>; 2];

/// A new scan in which to look for the lock's holder, or None if a scan that is recent enough shows that it has none.
pub fn unless_known_free(state: &StateDir, lock: u64, freshness: Freshness) -> io::Result<Option<Scan>> {
    let asked = uptime();
    let turn = Turn::take(state);
    let folders = folder_times(state);
    let is_fresh = |saved: &Saved| {
        saved.began >= asked && saved.is_complete
            || freshness == Freshness::SinceLastDeletion && saved.folders == folders
    };
    if turn.as_ref().and_then(Turn::read).is_some_and(|saved| is_fresh(&saved) && !saved.locks.contains(&lock)) {
        return Ok(None);
    }
    let began = uptime();
    let scan = Scan::for_locks()?;
    if let Some(turn) = turn {
        turn.write(&Saved {
            boot: proc::boot_id(),
            began,
            folders,
            locks: scan.possibly_held_locks(),
            is_complete: scan.is_complete(),
        });
    }
    Ok(Some(scan))
}

/// Lets `create` add files to the folders of locks and records, without that counting as a deletion.
pub fn adding_files(state: &StateDir, create: impl FnOnce()) {
    let turn = Turn::take(state);
    let saved = turn.as_ref().and_then(Turn::read).filter(|saved| saved.folders == folder_times(state));
    create();
    if let (Some(turn), Some(saved)) = (turn, saved) {
        turn.write(&Saved { folders: folder_times(state), ..saved });
    }
}

/// Discards the scan, because a lock is being used that may get no record.
pub fn discard(state: &StateDir) {
    if let Some(Turn(file)) = &Turn::take(state) {
        let _ = file.set_len(0);
    }
}

fn folder_times(state: &StateDir) -> FolderTimes {
    ["locks", "records"].map(|name| state.join(name).metadata().ok().map(|it| (it.ino(), it.ctime(), it.ctime_nsec())))
}

/// The file, locked.
struct Turn(File);

impl Turn {
    /// None if the file cannot be had, and then each runner scans for itself.
    fn take(state: &StateDir) -> Option<Self> {
        let file = state.open(&state.join(FILE)).ok()?;
        lock_in_state_folder(&file, TURN_TIMEOUT, Duration::from_millis(20)).ok().map(|()| Self(file))
    }

    fn read(&self) -> Option<Saved> {
        let saved: Saved = serde_json::from_reader(io::BufReader::new(&self.0)).ok()?;
        Some(saved).filter(|saved| saved.boot == proc::boot_id())
    }

    /// It is written in place, since a rename would change its folder. Whatever a failure leaves cannot be parsed.
    fn write(&self, saved: &Saved) {
        let json = serde_json::to_vec(saved).unwrap_or_default();
        if self.0.write_all_at(&json, 0).and_then(|()| self.0.set_len(json.len() as u64)).is_err() {
            let _ = self.0.set_len(0);
        }
    }
}

/// Closing is not enough, since a command that is being forked has the descriptor too.
impl Drop for Turn {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
