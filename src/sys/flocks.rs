//! The flocks that other processes hold, as `/proc` shows them.
//!
//! Nothing here touches the locked files themselves, since any of them may be on a mount that hangs.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;

use super::proc::{if_visible, numbered_entries};

/// A file on which a process holds a flock.
#[derive(Clone, Debug)]
pub struct Flocked {
    /// The name under which it was opened, which may since have been deleted or given to another file.
    pub path: String,
    pub deleted: bool,
    /// As the kernel lists locks. On btrfs and overlayfs that is not the device that stat(2) gives.
    pub device: u64,
    pub inode: u64,
}

/// The flocks that a process holds, whether it took them or inherited them.
pub fn of(pid: i32) -> io::Result<Vec<Flocked>> {
    find(pid, |_| true)
}

/// Those on files that have been deleted. This is much faster for a process with many open files.
pub fn on_deleted_files(pid: i32) -> io::Result<Vec<Flocked>> {
    find(pid, |is_deleted| is_deleted)
}

fn find(pid: i32, is_wanted: fn(bool) -> bool) -> io::Result<Vec<Flocked>> {
    let mut found = Vec::new();
    for fd in numbered_entries(&format!("/proc/{pid}/fd"))? {
        let Some(target) = if_visible(fs::read_link(format!("/proc/{pid}/fd/{fd}")))? else { continue };
        let target = target.to_string_lossy();
        let deleted = target.strip_suffix(" (deleted)");
        if !target.starts_with('/') || target == "/dev/null" || !is_wanted(deleted.is_some()) {
            continue;
        }
        let info = if_visible(fs::read_to_string(format!("/proc/{pid}/fdinfo/{fd}")))?.unwrap_or_default();
        if let Some((device, inode)) = info.lines().find_map(locked_file) {
            let path = deleted.unwrap_or(&target).to_owned();
            found.push(Flocked { path, deleted: deleted.is_some(), device, inode });
        }
    }
    Ok(found)
}

/// The device and inode in a line such as `lock: 1: FLOCK ADVISORY WRITE 4711 fe:01:1234 0 EOF`.
fn locked_file(line: &str) -> Option<(u64, u64)> {
    let mut file = line.split_once(" FLOCK ")?.1.split_whitespace().nth(3)?.split(':');
    let mut hex = || u32::from_str_radix(file.next()?, 16).ok();
    Some((libc::makedev(hex()?, hex()?), file.next()?.parse().ok()?))
}

/// The process that took the flock on a file. Unlike [`of`] this sees other users' processes.
pub fn taker(file: &fs::Metadata) -> Option<i32> {
    let device = (libc::major(file.dev()), libc::minor(file.dev()));
    let mut locks = procfs::locks().ok()?.into_iter();
    locks.find(|lock| lock.inode == file.ino() && (lock.devmaj, lock.devmin) == device)?.pid
}

/// By device and inode, the processes that are blocked in flock(2).
pub fn waiters() -> HashMap<(u64, u64), Vec<i32>> {
    // A line for one is `1: -> FLOCK ADVISORY WRITE 4711 08:01:42 0 EOF`.
    let waiter =
        |line: &str| Some((locked_file(line)?, line.split_once("->")?.1.split_whitespace().nth(3)?.parse().ok()?));
    let mut waiters: HashMap<_, Vec<i32>> = HashMap::new();
    for (file, pid) in fs::read_to_string("/proc/locks").unwrap_or_default().lines().filter_map(waiter) {
        waiters.entry(file).or_default().push(pid);
    }
    waiters
}
