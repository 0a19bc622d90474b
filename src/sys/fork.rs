//! Forks a child that goes on running this program's code, and the calls with which such a child becomes a command.
//!
//! The child has one thread. It may allocate and use files, but it must not wait for a lock that another thread of the
//! parent could have held, such as that of the standard streams, a [`Worker`] or a name service.

use std::ffi::{CStr, CString, OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::panic::AssertUnwindSafe;
use std::path::Path;
use std::process::ExitStatus;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::signal::SigSet;

use super::worker::Worker;
use super::{checked, fd, proc};

/// Runs `child` in a new process, which exits with the status that it returns. The caller must reap the PID.
pub fn fork(child: impl FnOnce() -> i32) -> io::Result<i32> {
    // SAFETY: libc leaves its allocator usable in the child, which never returns into the caller's frames.
    match checked(unsafe { libc::fork() }.into())? {
        0 => run_and_exit(child),
        pid => Ok(pid as i32),
    }
}

/// The same, but the child starts inside a cgroup. That spares the wait for every processor that moving it would need.
///
/// None means that this cannot be done: the kernel is older than 5.7 or refuses, or another thread is at work.
pub fn fork_into_cgroup(cgroup: &File, worker: &Worker, child: impl FnOnce() -> i32) -> Option<i32> {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    // The fields of clone_args are flags, pidfd, child_tid, parent_tid, exit_signal, stack, stack_size, tls, set_tid,
    // set_tid_size and cgroup.
    let arguments = [CLONE_INTO_CGROUP, 0, 0, 0, libc::SIGCHLD as u64, 0, 0, 0, 0, 0, cgroup.as_raw_fd() as u64];
    if proc::own_thread_count()? != 2 {
        return None;
    }
    // SAFETY: the arguments have the layout of clone_args. libc does not prepare its locks for this call as it does for
    // fork, and need not: the only other thread is the worker, which is parked and holds none.
    let clone = || unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) };
    match worker.while_parked(clone)? {
        0 => run_and_exit(child),
        ..0 => None,
        pid => Some(pid as i32),
    }
}

fn run_and_exit(child: impl FnOnce() -> i32) -> ! {
    let status = std::panic::catch_unwind(AssertUnwindSafe(child)).unwrap_or(101);
    // SAFETY: _exit runs none of the parent's exit handlers, and flushes none of its buffers.
    unsafe { libc::_exit(status) }
}

/// Closes every descriptor but stdio and those to keep. Only for a forked child, which never drops their owners.
pub fn close_others(mut keep: Vec<RawFd>) -> io::Result<()> {
    keep.retain(|fd| *fd > 2);
    keep.sort_unstable();
    let firsts = [3].into_iter().chain(keep.iter().map(|fd| fd + 1));
    let lasts = keep.iter().map(|fd| fd - 1).chain([RawFd::MAX]);
    let close_range = |(first, last): (RawFd, RawFd)| {
        // SAFETY: whatever owns these descriptors is in a frame of the parent's, to which the child never returns.
        first > last || unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } == 0
    };
    // Kernels before 5.9, and older seccomp profiles, do not have that call.
    if !firsts.zip(lasts).all(close_range) {
        for fd in fd::open_descriptors()?.into_iter().filter(|fd| *fd > 2 && !keep.contains(fd)) {
            // SAFETY: as above.
            unsafe { libc::close(fd) };
        }
    }
    Ok(())
}

pub fn keep_across_exec(fd: BorrowedFd) -> io::Result<()> {
    Ok(fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)
}

/// Unblocks every signal. With `reset_ignored` none is ignored any longer; otherwise that is so only of SIGPIPE.
pub fn reset_signals(reset_ignored: bool) -> io::Result<()> {
    for signal in (1..32).filter(|signal| reset_ignored || *signal == libc::SIGPIPE) {
        // SAFETY: the default disposition runs no code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Waits for a child, and returns its status.
pub fn wait_for(pid: i32) -> io::Result<ExitStatus> {
    let mut status = 0;
    // SAFETY: waitpid writes one int through the pointer.
    checked(unsafe { libc::waitpid(pid, &mut status, 0) }.into())?;
    Ok(ExitStatus::from_raw(status))
}

/// Ends this process by a signal, even one that it has blocked, and with no core dump.
pub fn die_of(signal: i32) {
    let _ = nix::sys::prctl::set_dumpable(false);
    // SAFETY: the default disposition runs no code, and the set is initialised before it is read.
    unsafe {
        let mut only = std::mem::zeroed();
        libc::sigemptyset(&mut only);
        libc::sigaddset(&mut only, signal);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &only, std::ptr::null_mut());
        libc::kill(libc::getpid(), signal);
    }
}

/// Gives up the controlling terminal, if there is one.
pub fn leave_terminal() -> io::Result<()> {
    let Ok(terminal) = fd::open_read("/dev/tty".as_ref()) else { return Ok(()) };
    // SAFETY: TIOCNOTTY takes no argument.
    checked(unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) }.into()).map(drop)
}

pub fn set_nice(nice: i32) -> io::Result<()> {
    // SAFETY: the call takes three integers.
    checked(unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) }.into()).map(drop)
}

/// The class and level are those of ioprio_set(2).
pub fn set_io_priority(class: i32, level: i32) -> io::Result<()> {
    const WHO_PROCESS: i32 = 1;
    // SAFETY: the call takes three integers.
    checked(unsafe { libc::syscall(libc::SYS_ioprio_set, WHO_PROCESS, 0, class << 13 | level) }).map(drop)
}

/// Replaces this process with the file `program`, which is not searched for. Returns only an error.
pub fn exec(program: &Path, argv: &[OsString], env: &[impl AsRef<CStr>]) -> io::Error {
    let c_string = |text: &OsStr| CString::new(text.as_bytes());
    let c_strings = |texts: &[OsString]| texts.iter().map(|text| c_string(text)).collect::<Result<Vec<_>, _>>();
    let exec = || Ok(nix::unistd::execve(&c_string(program.as_os_str())?, &c_strings(argv)?, env)?);
    let Err(error): io::Result<std::convert::Infallible> = exec();
    error
}
