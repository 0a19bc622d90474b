//! When a run last started without its `start` reaching the log, as on a full or frozen disk.
//!
//! A daemon that finds no event for a slot up to that time cannot say that the slot did not run. The time is kept as
//! the modification time of an empty file that was made beforehand, since changing that needs no space and no inode.

use std::fs::{self, File};
use std::io;
use std::time::SystemTime;

use jiff::Timestamp;
use nix::sys::stat::futimens;
use nix::sys::time::TimeSpec;

use super::dir::StateDir;

const FILE: &str = "unlogged";

/// Makes the file if it is missing. Should that fail, [`note`] tries again.
pub fn prepare(state: &StateDir) {
    if let Ok(file) = state.verify().and_then(|()| File::create_new(state.join(FILE))) {
        let _ = file.set_modified(SystemTime::UNIX_EPOCH);
    }
}

/// On a frozen disk this waits in the one call that sets the time. Not even KILL interrupts that, so the time is set
/// when the disk thaws, whatever has become of the process.
pub fn note(state: &StateDir) -> io::Result<()> {
    let path = state.join(FILE);
    let file = File::open(&path).or_else(|_| state.open(&path))?;
    futimens(&file, &TimeSpec::UTIME_NOW, &TimeSpec::UTIME_NOW)?;
    file.sync_all()
}

pub fn last_time(state: &StateDir) -> io::Result<Option<Timestamp>> {
    match fs::metadata(state.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => Ok(found?.modified()?.try_into().ok()),
    }
}
