//! How much the state folder may hold, and how much it does.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use crate::model::Retention;
use crate::state::StateDir;

/// What even the smallest file takes, on most file systems.
pub const BLOCK_BYTES: u64 = 4096;

/// `max_state_size`, or a tenth of the file system if that is less.
pub fn limit(state: &StateDir, retention: Retention) -> u64 {
    let system = nix::sys::statvfs::statvfs(state.root()).ok();
    // A file system with no fixed size, such as ramfs, reports 0.
    let tenth = system
        .map(|system| (system.blocks() as u128 * system.fragment_size() as u128 / 10) as u64)
        .filter(|size| *size > 0);
    retention.max_state_size.min(tenth.unwrap_or(u64::MAX))
}

/// How far below the limit tidying leaves the folder, for what is written before the next time.
pub fn headroom(limit: u64) -> u64 {
    limit / 8
}

/// A file's size: the greater of what `du` and `ls` say, since some file systems allocate late or compress.
pub fn disk_size(file: &Metadata) -> u64 {
    file.len().max(file.blocks() * 512)
}

pub struct FileInfo {
    pub path: PathBuf,
    pub size: u64,
    pub modified: Timestamp,
    pub is_folder: bool,
}

impl FileInfo {
    /// Removes the file, and returns the room that this has freed.
    pub fn remove(&self) -> u64 {
        if fs::remove_file(&self.path).is_ok() { self.size } else { 0 }
    }
}

/// What is directly in a folder. Links are not followed.
pub fn list(folder: &Path) -> impl Iterator<Item = FileInfo> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
        let file = entry.metadata().ok()?;
        let modified = Timestamp::try_from(file.modified().ok()?).ok()?;
        Some(FileInfo { path: entry.path(), size: disk_size(&file), modified, is_folder: file.is_dir() })
    })
}
