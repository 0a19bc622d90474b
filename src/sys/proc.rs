//! Other processes as `/proc` shows them, under identities that a reused PID cannot match.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use jiff::Timestamp;
use nix::sys::signal::Signal;
use procfs::FromRead;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};

use super::{checked, clock, stable_hash};

/// Names this boot of the machine.
pub fn boot_id() -> u32 {
    static ID: LazyLock<u32> =
        LazyLock::new(|| stable_hash([fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()]) as u32);
    *ID
}

/// Names this boot of the machine or, inside a container, this start of the container.
pub fn container_boot_id() -> u32 {
    Process::of(1).map_or_else(boot_id, |init| init.id.stamp)
}

/// Identifies one process, also after its PID has been reused: `stamp` is made of its start time and the boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    pub stamp: u32,
}

impl ProcessId {
    pub fn me() -> std::io::Result<Self> {
        let me = Process::of(std::process::id() as i32);
        me.map(|me| me.id).ok_or_else(|| std::io::Error::other("/proc is not mounted, and solocron needs it"))
    }

    pub fn find(self) -> Option<Process> {
        Process::of(self.pid).filter(|process| process.id == self)
    }

    pub fn is_alive(self) -> bool {
        self.find().is_some()
    }

    /// Signals this process and never a successor to its PID. Says whether the signal was sent.
    pub fn signal(self, signal: Signal) -> bool {
        // SAFETY: pidfd_open takes two integers.
        match checked(unsafe { libc::syscall(libc::SYS_pidfd_open, self.pid, 0) }) {
            Ok(fd) => {
                // SAFETY: the descriptor is new, so nothing else owns it.
                let pidfd = unsafe { OwnedFd::from_raw_fd(fd as i32) };
                // The descriptor pins one process, so a check made after opening it cannot go stale.
                // SAFETY: a null siginfo is allowed.
                self.is_alive()
                    && unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal as i32, 0, 0) }
                        == 0
            }
            // Kernels before 5.3, and older seccomp profiles, have no pidfd.
            Err(_) => self.is_alive() && nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid), signal).is_ok(),
        }
    }
}

/// A live process, as it was when looked at.
#[derive(Clone, Debug)]
pub struct Process {
    pub id: ProcessId,
    pub parent: i32,
    pub group: i32,
    pub session: i32,
    /// The uptime at which it started.
    pub started: Duration,
    pub name: String,
}

impl Process {
    pub fn of(pid: i32) -> Option<Self> {
        let stat = stat(pid)?;
        // A leader that has exited shows as a zombie while its other threads work on.
        let dead = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
        (!dead).then(|| Self {
            id: ProcessId { pid, stamp: stat.starttime as u32 ^ boot_id() },
            parent: stat.ppid,
            group: stat.pgrp,
            session: stat.session,
            started: Duration::from_millis(stat.starttime * 1000 / procfs::ticks_per_second()),
            name: stat.comm,
        })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        pids().filter_map(Self::of)
    }

    pub fn since(&self) -> Timestamp {
        Timestamp::now() - clock::uptime().saturating_sub(self.started)
    }

    /// The real user id.
    pub fn uid(&self) -> Option<u32> {
        let status = fs::read(format!("/proc/{}/status", self.id.pid)).ok()?;
        String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok())
    }

    pub fn arguments(&self) -> Vec<String> {
        let bytes = fs::read(format!("/proc/{}/cmdline", self.id.pid)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect()
    }

    /// Everything below a process, oldest first, leaving out `except` and what is below those.
    pub fn descendants(pid: i32, except: &[ProcessId]) -> Vec<Self> {
        // The kernel's list of children spares a walk over all of /proc, where it is compiled in.
        static HAS_CHILDREN_FILES: LazyLock<bool> =
            LazyLock::new(|| fs::exists("/proc/thread-self/children").unwrap_or(false));
        let mut by_parent: HashMap<i32, Vec<i32>> = HashMap::new();
        if !*HAS_CHILDREN_FILES {
            for process in Self::all() {
                by_parent.entry(process.parent).or_default().push(process.id.pid);
            }
        }
        let (mut found, mut parents) = (Vec::new(), vec![pid]);
        while let Some(parent) = parents.pop() {
            let children =
                if *HAS_CHILDREN_FILES { children(parent) } else { by_parent.remove(&parent).unwrap_or_default() };
            for child in children
                .into_iter()
                .filter_map(Self::of)
                .filter(|child| child.parent == parent && !except.contains(&child.id))
            {
                parents.push(child.id.pid);
                found.push(child);
            }
        }
        found.sort_by_key(|process| (process.started, process.id.pid));
        found
    }
}

fn stat(pid: i32) -> Option<Stat> {
    // One read takes it all, where `fs::read` would make six.
    let mut text = [0; 1024];
    let length = fs::File::open(format!("/proc/{pid}/stat")).ok()?.read(&mut text).ok()?;
    Stat::from_read(&text[..length]).ok()
}

fn children(pid: i32) -> Vec<i32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

pub fn pids() -> impl Iterator<Item = i32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Whether a process is in this PID namespace. In a container, the same path names another file.
pub fn is_in_same_pid_namespace(pid: i32) -> bool {
    let namespace = |process: &dyn std::fmt::Display| fs::read_link(format!("/proc/{process}/ns/pid")).ok();
    static OWN: OnceLock<Option<PathBuf>> = OnceLock::new();
    // Older versions of gVisor make up a new name for each link, even for two links of one process.
    let own = OWN.get_or_init(|| namespace(&"self").filter(|own| namespace(&"thread-self").as_ref() == Some(own)));
    own.is_none() || namespace(&pid) == *own
}

/// A variable from the environment that a process was started with.
pub fn variable(pid: i32, name: &str) -> Option<String> {
    let read = || fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let mut environment = read();
    if environment.is_empty() {
        // Without the wait, a process that is in the middle of an exec would seem to have no marker.
        for _ in (0..500).take_while(|_| is_in_exec_or_exit(pid)) {
            std::thread::sleep(Duration::from_millis(1));
        }
        environment = read();
    }
    let mut entries = environment.split(|byte| *byte == 0);
    let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    Some(String::from_utf8_lossy(value).into_owned())
}

/// Whether a process is part way through an exec or its exit, when it has neither arguments nor an environment.
fn is_in_exec_or_exit(pid: i32) -> bool {
    const KERNEL_THREAD: u32 = 0x0020_0000;
    let is_live_user_process = |stat: Stat| !matches!(stat.state, 'Z' | 'X') && stat.flags & KERNEL_THREAD == 0;
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|arguments| arguments.is_empty())
        && stat(pid).is_some_and(is_live_user_process)
}

/// A file on which a process holds a flock.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Flocked {
    /// The name under which it was opened, which may since have been deleted or given to another file.
    pub path: String,
    pub deleted: bool,
    pub device: u64,
    pub inode: u64,
}

/// The flocks that a process holds, whether it took them or inherited them.
pub fn flocks(pid: i32) -> Vec<Flocked> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let flocked = |descriptor: fs::DirEntry| {
        let target = fs::read_link(descriptor.path()).ok().filter(|path| path.has_root() && path != "/dev/null")?;
        let info = PathBuf::from(format!("/proc/{pid}/fdinfo")).join(descriptor.file_name());
        fs::read_to_string(info).ok().filter(|info| info.contains(" FLOCK "))?;
        let file = fs::metadata(descriptor.path()).ok()?;
        let target = target.to_string_lossy();
        let deleted = target.strip_suffix(" (deleted)");
        let path = deleted.unwrap_or(&target).to_owned();
        Some(Flocked { path, deleted: deleted.is_some(), device: file.dev(), inode: file.ino() })
    };
    descriptors.filter_map(flocked).collect()
}

/// The process that took the flock on a file. Unlike [`flocks`] this sees other users' processes.
pub fn flock_taker(file: &fs::Metadata) -> Option<i32> {
    let device = (libc::major(file.dev()), libc::minor(file.dev()));
    let mut locks = procfs::locks().ok()?.into_iter();
    locks.find(|lock| lock.inode == file.ino() && (lock.devmaj, lock.devmin) == device)?.pid
}
