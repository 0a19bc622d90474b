//! The flock on a lock file, taken as flock(1) takes it. The file is never written, truncated or removed.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use crate::sys;

pub enum Flock {
    Taken(File),
    Busy(fs::Metadata),
}

/// The device and inode of a file.
pub fn inode(file: &fs::Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

/// The path as the kernel would give it, whether or not the file and its folders exist now.
pub fn real_path(path: &Path) -> PathBuf {
    let resolve = |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    path.ancestors().skip(1).find_map(resolve).unwrap_or_else(|| path.to_owned())
}

/// Opens a lock file for reading, which is all that flock needs, making it and its folder if they are missing.
pub fn open(path: &Path) -> io::Result<File> {
    // In a sticky folder the kernel may refuse O_CREAT on another user's file, so that is not asked for at first.
    match sys::fd::open_read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            match File::options().read(true).custom_flags(libc::O_CREAT | libc::O_EXCL).open(path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => sys::fd::open_read(path),
                created => created,
            }
        }
        opened => opened,
    }
}

pub fn try_lock(path: &Path) -> io::Result<Flock> {
    for _ in 0..100 {
        let mut file = open(path)?;
        let mut tried = file.try_lock();
        if matches!(&tried, Err(TryLockError::Error(error)) if error.raw_os_error() == Some(libc::EBADF)) {
            // NFS grants an exclusive lock only to a writer.
            file = File::options().read(true).write(true).open(path)?;
            tried = file.try_lock();
        }
        let opened = file.metadata()?;
        match tried {
            Err(TryLockError::WouldBlock) => return Ok(Flock::Busy(opened)),
            Err(TryLockError::Error(error)) => return Err(error),
            // A lock belongs to an inode. If the path now names another, this lock excludes nobody.
            Ok(()) if fs::metadata(path).is_ok_and(|named| inode(&named) == inode(&opened)) => {
                return Ok(Flock::Taken(file));
            }
            Ok(()) => {}
        }
    }
    Err(io::Error::other("it is being replaced over and over"))
}
