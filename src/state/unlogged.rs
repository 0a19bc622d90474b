//! When a run last started without its `start` reaching the log, as on a full disk.
//!
//! A daemon that finds no event for a slot up to that time cannot say that the slot did not run. The time is kept as
//! the modification time of an empty file that was made beforehand, since changing that needs no space and no inode.

use std::fs::{self, File};
use std::io;
use std::time::SystemTime;

use jiff::Timestamp;

use super::dir::StateDir;

const FILE: &str = "unlogged";

/// Makes the file if it is missing. Should that fail, [`note`] tries again.
pub fn prepare(state: &StateDir) {
    if let Ok(file) = state.verify().and_then(|()| File::create_new(state.join(FILE))) {
        let _ = file.set_modified(SystemTime::UNIX_EPOCH);
    }
}

pub fn note(state: &StateDir) -> io::Result<()> {
    let file = state.open(&state.join(FILE))?;
    file.set_modified(SystemTime::now())?;
    file.sync_all()
}

pub fn last_time(state: &StateDir) -> io::Result<Option<Timestamp>> {
    match fs::metadata(state.join(FILE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => Ok(found?.modified()?.try_into().ok()),
    }
}
