//! The two clocks: wall time for slots, and time since boot for everything that must not move with a step.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use jiff::Timestamp;
use nix::errno::Errno;
use nix::sys::time::TimeSpec;
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// Time since boot, suspend included.
pub fn uptime() -> Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME").into()
}

/// A descriptor that becomes readable at an exact instant.
pub struct Timer(TimerFd);

impl Timer {
    /// A timer on the wall clock. It also expires when the clock is stepped or the machine wakes.
    pub fn on_wall_clock() -> io::Result<Self> {
        Self::new(ClockId::CLOCK_REALTIME)
    }

    /// A timer on [`uptime`].
    pub fn on_uptime() -> io::Result<Self> {
        Self::new(ClockId::CLOCK_BOOTTIME)
    }

    fn new(clock: ClockId) -> io::Result<Self> {
        Ok(Self(TimerFd::new(clock, TimerFlags::TFD_NONBLOCK | TimerFlags::TFD_CLOEXEC)?))
    }

    /// With no instant the timer stays armed far ahead, because only an armed timer reports steps.
    pub fn set_wall(&self, at: Option<Timestamp>) -> io::Result<()> {
        let since_epoch = at.unwrap_or(Timestamp::MAX).as_duration().try_into().unwrap_or_default();
        let flags = TimerSetTimeFlags::TFD_TIMER_CANCEL_ON_SET;
        match self.set(since_epoch, flags) {
            // A step came after the caller read the clock: expire at once, so that it reads the clock again.
            Err(Errno::ECANCELED) => self.set_wall(Some(Timestamp::UNIX_EPOCH)),
            // gVisor refuses the flag, so steps go unreported. A relative timer, which no step moves, then has the
            // caller look at the clock at least once a minute.
            Err(Errno::EINVAL) => {
                let remaining = since_epoch.saturating_sub(Timestamp::now().as_duration().unsigned_abs());
                let delay = remaining.clamp(Duration::from_nanos(1), Duration::from_secs(60));
                Ok(self.0.set(Expiration::OneShot(TimeSpec::from_duration(delay)), TimerSetTimeFlags::empty())?)
            }
            result => Ok(result?),
        }
    }

    pub fn set_uptime(&self, at: Option<Duration>) -> io::Result<()> {
        Ok(self.set(at.unwrap_or(Duration::MAX), TimerSetTimeFlags::empty())?)
    }

    fn set(&self, at: Duration, flags: TimerSetTimeFlags) -> nix::Result<()> {
        // Zero would disarm the timer, and the kernel counts nanoseconds in 63 bits.
        let at = at.clamp(Duration::from_nanos(1), Duration::from_secs(7_000_000_000));
        self.0.set(Expiration::OneShot(TimeSpec::from_duration(at)), flags | TimerSetTimeFlags::TFD_TIMER_ABSTIME)
    }

    /// Clears the timer's expiry, or fails with `WouldBlock` if it has not expired.
    pub fn take_expiry(&self) -> io::Result<()> {
        match nix::unistd::read(&self.0, &mut [0; 8]) {
            Ok(_) | Err(Errno::ECANCELED) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Timer {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
