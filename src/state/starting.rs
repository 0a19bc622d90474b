//! Lets a new daemon wait for the runners of the last one that have yet to log whether their slot starts.
//!
//! Without that it would find the slot unaccounted for, and log it as missed or start it again. Each such runner has a
//! shared flock on the folder of records, which takes no write and so works on a disk that is frozen or full.

use std::fs::File;

use super::dir::StateDir;

pub struct Starting(File);

impl Starting {
    pub fn announce(state: &StateDir) -> Option<Self> {
        let folder = File::open(state.records_dir()).ok()?;
        folder.try_lock_shared().ok().map(|()| Self(folder))
    }

    pub fn is_any(state: &StateDir) -> bool {
        File::open(state.records_dir())
            .is_ok_and(|folder| matches!(folder.try_lock(), Err(std::fs::TryLockError::WouldBlock)))
    }
}

/// Closing is not enough, since a command that is being forked has the descriptor too.
impl Drop for Starting {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
