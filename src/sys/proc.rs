//! Other processes as `/proc` shows them, under identities that a reused PID cannot match.
//!
//! A look can fail, as when descriptors or memory have run out. That never means that a process is dead. The `try_`
//! functions return such an error, and whatever decides about a lock or a run must use them.

use std::collections::HashMap;
use std::fs;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::FromRead;
use procfs::process::{Stat, Status};
use serde::{Deserialize, Serialize};

use super::worker::Worker;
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
    pub fn me() -> io::Result<Self> {
        let me = Process::try_of(std::process::id() as i32)?;
        me.map(|me| me.id).ok_or_else(|| io::Error::other("/proc is not mounted, and solocron needs it"))
    }

    pub fn try_find(self) -> io::Result<Option<Process>> {
        Ok(Process::try_of(self.pid)?.filter(|process| process.id == self))
    }

    /// True unless it is known to have exited.
    pub fn is_alive(self) -> bool {
        !matches!(self.try_find(), Ok(None))
    }

    fn is_certainly_alive(self) -> bool {
        matches!(self.try_find(), Ok(Some(_)))
    }

    /// Whether it sleeps although this signal, which it blocks and listens for, has been sent to it.
    pub fn sleeps_through(self, signal: Signal) -> bool {
        let status = Status::from_file(format!("/proc/{}/status", self.pid));
        status.is_ok_and(|status| !status.state.starts_with('R') && status.shdpnd >> (signal as i32 - 1) & 1 == 1)
            && self.is_certainly_alive()
    }

    /// Signals this process and never a successor to its PID. Says whether the signal was sent.
    pub fn signal(self, signal: Signal) -> bool {
        self.signal_with_value(signal, 0)
    }

    /// The same with a number, which the receiver finds in `ssi_ptr`.
    pub fn signal_with_value(self, signal: Signal, value: usize) -> bool {
        // SAFETY: pidfd_open takes two integers.
        match checked(unsafe { libc::syscall(libc::SYS_pidfd_open, self.pid, 0) }) {
            Ok(fd) => {
                // SAFETY: the descriptor is new, so nothing else owns it.
                let pidfd = unsafe { OwnedFd::from_raw_fd(fd as i32) };
                let queued = QueuedSignal::new(signal, value);
                let info = if value == 0 { std::ptr::null() } else { &raw const queued };
                // The descriptor pins one process, so a check made after opening it cannot go stale.
                // SAFETY: the siginfo is null, or has the kernel's layout and outlives the call.
                self.is_certainly_alive()
                    && unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd.as_raw_fd(), signal as i32, info, 0) }
                        == 0
            }
            // Kernels before 5.3, and older seccomp profiles, have no pidfd.
            Err(_) if value == 0 => self.is_certainly_alive() && kill(Pid::from_raw(self.pid), signal).is_ok(),
            Err(_) => {
                let value = libc::sigval { sival_ptr: std::ptr::without_provenance_mut(value) };
                // SAFETY: the pointer is only a number to the kernel.
                self.is_certainly_alive() && unsafe { libc::sigqueue(self.pid, signal as i32, value) } == 0
            }
        }
    }
}

/// A siginfo_t as sigqueue(3) fills it in. libc's type has no way to set these fields.
#[repr(C)]
struct QueuedSignal {
    signal: i32,
    error: i32,
    code: i32,
    sender: Sender,
    /// The kernel reads 128 bytes.
    padding: [usize; 26],
}

#[repr(C)]
struct Sender {
    pid: i32,
    uid: u32,
    value: usize,
}

impl QueuedSignal {
    fn new(signal: Signal, value: usize) -> Self {
        let sender = Sender { pid: Pid::this().as_raw(), uid: nix::unistd::getuid().as_raw(), value };
        Self { signal: signal as i32, error: 0, code: libc::SI_QUEUE, sender, padding: [0; 26] }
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
    /// Some thread of it may be waiting for a disk with its memory locked. See [`MemoryReader`].
    may_hang_readers: bool,
    is_kernel_thread: bool,
}

impl Process {
    /// For uses where a failed look may count as no process.
    pub fn of(pid: i32) -> Option<Self> {
        Self::try_of(pid).ok().flatten()
    }

    pub fn try_of(pid: i32) -> io::Result<Option<Self>> {
        const KERNEL_THREAD: u32 = 0x0020_0000;
        let Some(stat) = stat(pid)? else { return Ok(None) };
        // A leader that has exited shows as a zombie while its other threads work on.
        let is_dead = matches!(stat.state, 'Z' | 'X') && stat.num_threads <= 1;
        Ok((!is_dead).then(|| Self {
            id: ProcessId { pid, stamp: stat.starttime as u32 ^ boot_id() },
            parent: stat.ppid,
            group: stat.pgrp,
            session: stat.session,
            started: Duration::from_millis(stat.starttime * 1000 / ticks_per_second()),
            name: stat.comm,
            may_hang_readers: stat.state == 'D' || stat.num_threads > 1,
            is_kernel_thread: stat.flags & KERNEL_THREAD != 0,
        }))
    }

    /// For uses where a failed look may count as no process.
    pub fn all() -> impl Iterator<Item = Self> {
        pids().unwrap_or_default().into_iter().filter_map(Self::of)
    }

    pub fn try_all() -> io::Result<Vec<Self>> {
        pids()?.into_iter().filter_map(|pid| Self::try_of(pid).transpose()).collect()
    }

    /// The error for a process whose memory could not be read. See [`MemoryReader`].
    pub fn unreadable(&self) -> io::Error {
        let (pid, name) = (self.id.pid, &self.name);
        io::Error::new(io::ErrorKind::TimedOut, format!("pid={pid} ({name}) waits for a disk, and cannot be looked at"))
    }

    pub fn is_kernel_thread(&self) -> bool {
        self.is_kernel_thread
    }

    pub fn since(&self) -> Timestamp {
        Timestamp::now() - clock::uptime().saturating_sub(self.started)
    }

    /// The real user id.
    pub fn uid(&self) -> io::Result<Option<u32>> {
        let status = if_visible(fs::read(format!("/proc/{}/status", self.id.pid)))?.unwrap_or_default();
        let status = String::from_utf8_lossy(&status);
        Ok(status.lines().find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next()?.parse().ok()))
    }

    pub fn arguments(&self) -> Vec<String> {
        self.try_arguments(&mut MemoryReader::default()).unwrap_or_default()
    }

    pub fn try_arguments(&self, reader: &mut MemoryReader) -> io::Result<Vec<String>> {
        let bytes = reader.read(self, "cmdline")?.unwrap_or_default();
        Ok(String::from_utf8_lossy(&bytes).split_terminator('\0').map(str::to_owned).collect())
    }

    /// The environment that it was started with. It is empty if this user may not read it.
    pub fn environment(&self, reader: &mut MemoryReader) -> io::Result<Environment> {
        let mut environment = reader.read(self, "environ")?;
        if environment.as_ref().is_some_and(Vec::is_empty) && !self.is_kernel_thread {
            // Part way through an exec a process has neither arguments nor variables, and would seem to have no marker.
            for _ in 0..500 {
                if reader.read(self, "cmdline")?.is_none_or(|arguments| !arguments.is_empty()) || !self.id.is_alive() {
                    break;
                }
                std::thread::sleep(Duration::from_millis(1));
            }
            environment = reader.read(self, "environ")?;
        }
        Ok(Environment(environment.unwrap_or_default()))
    }

    /// For uses where a failed look may count as no process.
    pub fn descendants(pid: i32, except: &[ProcessId]) -> Vec<Self> {
        Self::try_descendants(pid, except).unwrap_or_default()
    }

    /// Everything below a process, oldest first, leaving out `except` and what is below those.
    pub fn try_descendants(pid: i32, except: &[ProcessId]) -> io::Result<Vec<Self>> {
        // The kernel's list of children spares a walk over all of /proc, where it is compiled in.
        static HAS_CHILDREN_FILES: LazyLock<bool> =
            LazyLock::new(|| fs::exists("/proc/thread-self/children").unwrap_or(false));
        let mut by_parent: HashMap<i32, Vec<i32>> = HashMap::new();
        if !*HAS_CHILDREN_FILES {
            for process in Self::try_all()? {
                by_parent.entry(process.parent).or_default().push(process.id.pid);
            }
        }
        let (mut found, mut parents) = (Vec::new(), vec![pid]);
        while let Some(parent) = parents.pop() {
            let pids =
                if *HAS_CHILDREN_FILES { children(parent)? } else { by_parent.remove(&parent).unwrap_or_default() };
            for pid in pids {
                if let Some(child) = Self::try_of(pid)?.filter(|it| it.parent == parent && !except.contains(&it.id)) {
                    parents.push(pid);
                    found.push(child);
                }
            }
        }
        sort_oldest_first(&mut found);
        Ok(found)
    }
}

/// Reads the files that show a process's memory. That hangs for as long as the process has its memory locked, which it
/// may while it waits for a hung mount. The error is then of the kind `TimedOut`.
///
/// It keeps a thread for the reads that are at risk, so one reader should serve a whole scan.
#[derive(Default)]
pub struct MemoryReader(Option<Worker>);

impl MemoryReader {
    fn read(&mut self, process: &Process, file: &str) -> io::Result<Option<Vec<u8>>> {
        let path = format!("/proc/{}/{file}", process.id.pid);
        let read = move || if_visible(fs::read(path));
        if !process.may_hang_readers {
            return read();
        }
        // At a limit on threads, the small risk of a hang is better than no answer.
        let Some(worker) = self.0.take().or_else(|| Worker::start().ok()) else { return read() };
        let Some(result) = worker.run_unless_stalled(read) else { return Err(process.unreadable()) };
        self.0 = Some(worker);
        result
    }
}

/// Sorts processes, and removes those that are listed twice.
pub fn sort_oldest_first(processes: &mut Vec<Process>) {
    processes.sort_by_key(|process| (process.started, process.id.pid));
    processes.dedup_by_key(|process| process.id);
}

/// The variables of another process.
#[derive(Default)]
pub struct Environment(Vec<u8>);

impl Environment {
    pub fn get(&self, name: &str) -> Option<String> {
        let mut entries = self.0.split(|byte| *byte == 0);
        let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).into_owned())
    }
}

/// A variable that a process was started with, for uses where a failed look may count as none.
pub fn variable(pid: i32, name: &str) -> Option<String> {
    Process::of(pid)?.environment(&mut MemoryReader::default()).ok()?.get(name)
}

/// Turns the errors that mean "it has gone" or "this user may not look" into None. Any other error stays one.
pub fn if_visible<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Ok(value) => Ok(Some(value)),
        Err(error) => match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM | libc::EINTR | libc::EAGAIN) => Err(error),
            _ => Ok(None),
        },
    }
}

/// procfs has this too, but gets it by a way that crashes under Valgrind.
fn ticks_per_second() -> u64 {
    // SAFETY: the call takes an integer.
    unsafe { libc::sysconf(libc::_SC_CLK_TCK) as u64 }
}

fn stat(pid: i32) -> io::Result<Option<Stat>> {
    // QEMU's user mode makes up a process's own file, with a start time that no other process would find.
    let is_own = pid == std::process::id() as i32;
    let path = if is_own { format!("/proc/{pid}/task/{pid}/stat") } else { format!("/proc/{pid}/stat") };
    // One read takes it all, where `fs::read` would make six.
    let mut text = [0; 1024];
    let length = if_visible(fs::File::open(path).and_then(|mut file| file.read(&mut text)))?;
    Ok(length.and_then(|length| Stat::from_read(&text[..length]).ok()))
}

pub(super) fn own_thread_count() -> Option<u64> {
    // A folder has two links, and one for each folder in it.
    fs::metadata("/proc/self/task").ok()?.nlink().checked_sub(2)
}

fn children(pid: i32) -> io::Result<Vec<i32>> {
    let mut children = Vec::new();
    for thread in numbered_entries(&format!("/proc/{pid}/task"))? {
        let list = if_visible(fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")))?.unwrap_or_default();
        children.extend(list.split_whitespace().filter_map(|pid| pid.parse::<i32>().ok()));
    }
    Ok(children)
}

pub fn pids() -> io::Result<Vec<i32>> {
    numbered_entries("/proc")
}

/// The numbers that are names in a folder of `/proc`.
pub(super) fn numbered_entries(folder: &str) -> io::Result<Vec<i32>> {
    let list = || {
        let mut numbers = Vec::new();
        for entry in fs::read_dir(folder)? {
            numbers.extend(entry?.file_name().to_str().and_then(|name| name.parse::<i32>().ok()));
        }
        Ok(numbers)
    };
    Ok(if_visible(list())?.unwrap_or_default())
}

/// The number of a process's PID namespace.
fn pid_namespace(process: impl std::fmt::Display) -> Option<u64> {
    let link = fs::read_link(format!("/proc/{process}/ns/pid")).ok()?;
    link.to_str()?.strip_prefix("pid:[")?.strip_suffix(']')?.parse().ok()
}

/// None under older versions of gVisor, which make up a new number for each link, even for two links of one process.
pub fn own_pid_namespace() -> Option<u64> {
    static OWN: LazyLock<Option<u64>> =
        LazyLock::new(|| pid_namespace("self").filter(|own| pid_namespace("thread-self") == Some(*own)));
    *OWN
}

/// Whether a process is in this PID namespace. In a container, the same path names another file.
pub fn is_in_same_pid_namespace(pid: i32) -> bool {
    own_pid_namespace().is_none_or(|own| pid_namespace(pid) == Some(own))
}

/// How readily the kernel kills this process when memory runs out, from -1000 to 1000.
pub fn oom_score_adjustment() -> Option<i32> {
    fs::read_to_string(OOM_SCORE_FILE).ok()?.trim().parse().ok()
}

/// Any process may raise its own. Where the file is missing, as under gVisor, there is no such killer either.
pub fn set_oom_score_adjustment(score: i32) {
    let _ = fs::write(OOM_SCORE_FILE, score.min(1000).to_string());
}

const OOM_SCORE_FILE: &str = "/proc/self/oom_score_adj";
