//! Signals and child exits, both read from a descriptor so that no handler ever runs.

use std::io;
use std::time::Duration;

pub use nix::sys::signal::Signal;
use nix::sys::signal::{SigEvent, SigSet, SigevNotify};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;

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
    wait_for_any(0)
}

/// The same, and it also returns each child that has been stopped.
pub fn reap_or_find_stopped() -> Reaped {
    wait_for_any(libc::WUNTRACED)
}

fn wait_for_any(flags: i32) -> Reaped {
    let mut status = 0;
    // SAFETY: all zeroes is a valid rusage, and both pointers outlive the call.
    let (pid, usage) = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG | libc::__WALL | flags, &mut usage), usage)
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

/// Has the kernel continue this process at an instant, should it have been stopped. SIGCONT must be listened for.
#[derive(Default)]
pub struct ContinueAlarm(Option<Timer>);

impl ContinueAlarm {
    /// `at` is an uptime. The alarm repeats each second from then, since the process may be stopped again.
    pub fn set(&mut self, at: Duration) -> io::Result<()> {
        let event = SigEvent::new(SigevNotify::SigevSignal { signal: Signal::SIGCONT, si_value: 0 });
        let timer = match &mut self.0 {
            Some(timer) => timer,
            none => none.insert(Timer::new(ClockId::CLOCK_BOOTTIME, event)?),
        };
        let expiration = Expiration::IntervalDelayed(at.into(), Duration::from_secs(1).into());
        Ok(timer.set(expiration, TimerSetTimeFlags::TFD_TIMER_ABSTIME)?)
    }
}
