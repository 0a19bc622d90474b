//! Signals and child exits, both read from a descriptor so that no handler ever runs.

use std::io;
use std::time::Duration;

use nix::sys::signal::SigSet;
pub use nix::sys::signal::Signal;
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// Blocks these signals, and SIGCHLD, and returns the descriptor they arrive on. Call it before any thread starts.
pub fn listen(signals: impl IntoIterator<Item = Signal>) -> io::Result<SignalFd> {
    let set: SigSet = signals.into_iter().chain([Signal::SIGCHLD]).collect();
    set.thread_block()?;
    // SAFETY: the default disposition runs no code. Left ignored by a parent, SIGCHLD would discard exit statuses.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    Ok(SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?)
}

/// Whether the parent (nohup, say) arranged for this signal to be ignored.
pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: all zeroes is a valid sigaction, and a null new action only reads the current one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as i32, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub enum Reaped {
    Child { pid: i32, status: std::process::ExitStatus, cpu: Duration, max_rss_kb: u64 },
    NoneReady,
    NoChildren,
}

/// Collects one exited child. A process must have one caller of this, or statuses go astray.
pub fn reap() -> Reaped {
    let mut status = 0;
    // SAFETY: all zeroes is a valid rusage, and both pointers outlive the call.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL, &mut usage), usage)
    };
    let spent = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    match pid {
        0 => Reaped::NoneReady,
        ..0 => Reaped::NoChildren,
        _ => Reaped::Child {
            pid,
            status: std::os::unix::process::ExitStatusExt::from_raw(status),
            cpu: spent(usage.ru_utime) + spent(usage.ru_stime),
            max_rss_kb: usage.ru_maxrss as u64,
        },
    }
}

pub fn unblock_all() {
    let _ = SigSet::all().thread_unblock();
}
