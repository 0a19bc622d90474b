//! The flock on a lock file, taken as flock(1) takes it. The file is never written, truncated or removed.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::fcntl::OFlag;

use crate::sys::clock::uptime;
use crate::sys::fd::open_resolved;
use crate::sys::file::is_same;

pub enum Flock {
    Taken(File),
    Busy(fs::Metadata),
}

/// The path with its links resolved, whether or not the file and its folders exist now.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Err(error), Some(folder), Some(name)) if error.kind() == io::ErrorKind::NotFound => {
            Ok(real_path(folder)?.join(name))
        }
        (resolved, ..) => resolved,
    }
}

/// Opens a lock file for reading, which is all that flock needs, making it and its folder if they are missing.
///
/// The umask is applied by hand, since the process's own is shared with threads that create private files.
pub fn open(real_path: &Path, umask: u32) -> io::Result<File> {
    // In a sticky folder the kernel may refuse O_CREAT on another user's file, so that is not asked for at first.
    match open_resolved(real_path, OFlag::O_RDONLY) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            if let Some(folder) = real_path.parent() {
                create_folders(folder, umask)?;
            }
            match open_resolved(real_path, OFlag::O_RDONLY | OFlag::O_CREAT | OFlag::O_EXCL) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => open_resolved(real_path, OFlag::O_RDONLY),
                created => created.inspect(|file| drop(file.set_permissions(Permissions::from_mode(0o666 & !umask)))),
            }
        }
        opened => opened,
    }
}

fn create_folders(folder: &Path, umask: u32) -> io::Result<()> {
    let missing: Vec<&Path> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            created => {
                created?;
                let made = open_resolved(folder, OFlag::O_RDONLY | OFlag::O_DIRECTORY)?;
                // It keeps the setgid bit that it has from its parent. Some file systems have no modes to set.
                let mode = made.metadata()?.permissions().mode() & 0o7000 | 0o777 & !umask;
                let _ = made.set_permissions(Permissions::from_mode(mode));
            }
        }
    }
    Ok(())
}

/// Locks the file at `path`, which must have no link in it: a lock is identified by this path.
pub fn try_lock(path: &Path, umask: u32) -> io::Result<Flock> {
    for _ in 0..100 {
        let mut file = open(path, umask)?;
        let mut tried = file.try_lock();
        if matches!(&tried, Err(TryLockError::Error(error)) if error.raw_os_error() == Some(libc::EBADF)) {
            // NFS grants an exclusive lock only to a writer.
            file = open_resolved(path, OFlag::O_RDWR)?;
            tried = file.try_lock();
        }
        match tried {
            Err(TryLockError::WouldBlock) => return Ok(Flock::Busy(file.metadata()?)),
            Err(TryLockError::Error(error)) => return Err(error),
            // A lock belongs to an inode. If the path now names another, this lock excludes nobody.
            Ok(()) if is_same(fs::metadata(path), file.metadata()) => return Ok(Flock::Taken(file)),
            Ok(()) => {}
        }
    }
    Err(io::Error::other("it is being replaced over and over"))
}

/// Waits for the flock on one of solocron's own files, which others hold only while they work on it.
pub fn lock_in_state_folder(file: &File, timeout: Duration, max_interval: Duration) -> io::Result<()> {
    let (start, mut delay) = (uptime(), Duration::from_micros(200));
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) if uptime() - start < timeout => std::thread::sleep(delay),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("a stalled solocron process is keeping its record locked"));
            }
            tried => return Ok(tried?),
        }
        delay = (delay * 3 / 2).min(max_interval);
        if uptime() - start > Duration::from_millis(50) {
            // If the holder waits for a frozen disk, this makes this thread wait for it too. That is seen as a stall,
            // which the runner can work around, where a thread that keeps trying only seems slow.
            let _ = file.set_modified(SystemTime::now());
        }
    }
}
