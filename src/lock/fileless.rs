//! Stands in for a lock file that cannot be created, because the state disk has no inodes left or is frozen.
//!
//! It is a lock on one byte of the folder of records, at an offset made of the lock's id. A folder allows only read
//! locks, which do not exclude each other. So a taker first sets its own, and then backs off if it finds another.

use std::fs::File;
use std::io;
use std::time::Duration;

use nix::fcntl::{FcntlArg, fcntl};

use crate::state::StateDir;
use crate::sys::proc::if_visible;
use crate::sys::random_generator;

/// Two that try in the same instant both back off, so a lock is busy only if it is so each time.
const TRIES: u32 = 4;

pub struct FilelessLock {
    folder: File,
    lock: u64,
}

impl FilelessLock {
    /// None if it is busy. The caller must then check that the lock file still does not exist, and whoever has created
    /// the file must check [`is_held`]. One of the two then sees the other.
    pub fn try_take(state: &StateDir, lock: u64) -> io::Result<Option<Self>> {
        let taken = Self { folder: File::open(state.records_dir())?, lock };
        for _ in 0..TRIES {
            fcntl(&taken.folder, FcntlArg::F_OFD_SETLK(&byte_range(lock, libc::F_RDLCK)))?;
            if !has_other_holder(&taken.folder, lock) {
                return Ok(Some(taken));
            }
            taken.unlock();
            std::thread::sleep(Duration::from_micros(random_generator().u64(..5000)));
        }
        Ok(None)
    }

    pub fn unlock(&self) {
        // Should this fail, the lock goes when the descriptor is closed.
        let _ = fcntl(&self.folder, FcntlArg::F_OFD_SETLK(&byte_range(self.lock, libc::F_UNLCK)));
    }
}

pub fn is_held(state: &StateDir, lock: u64) -> io::Result<bool> {
    Ok(if_visible(File::open(state.records_dir()))?.is_some_and(|folder| has_other_holder(&folder, lock)))
}

/// Where such locks cannot be asked about, nobody can have set one either.
fn has_other_holder(folder: &File, lock: u64) -> bool {
    let mut range = byte_range(lock, libc::F_WRLCK);
    fcntl(folder, FcntlArg::F_OFD_GETLK(&mut range)).is_ok() && i32::from(range.l_type) != libc::F_UNLCK
}

fn byte_range(lock: u64, kind: i32) -> libc::flock {
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start: (lock >> 2) as _, l_len: 1, l_pid: 0 }
}
