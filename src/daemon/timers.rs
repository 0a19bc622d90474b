//! The two timers that wake the engine: one for slots, on the wall clock, and one for waits, on the time since boot.

use std::io;

use jiff::{SignedDuration, Timestamp};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::engine::Wake;
use crate::sys::clock::Timer;
use crate::sys::fd;

pub struct Timers {
    wall: AsyncFd<Timer>,
    uptime: AsyncFd<Timer>,
}

impl Timers {
    pub fn new() -> io::Result<Self> {
        Ok(Self { wall: fd::watched(Timer::on_wall_clock()?)?, uptime: fd::watched(Timer::on_uptime()?)? })
    }

    pub fn set(&self, wake: Wake) -> io::Result<()> {
        // Setting a timer clears an expiry that has not been read. That one may report a step of the clock, which
        // must not be lost, so the timer is then set to expire again at once.
        let has_expired = self.wall.get_ref().take_expiry().is_ok();
        let wall = if has_expired { Some(Timestamp::now() - SignedDuration::from_hours(1)) } else { wake.wall };
        self.wall.get_ref().set_wall(wall)?;
        self.uptime.get_ref().set_uptime(wake.uptime)
    }

    /// Waits until either timer expires, or the wall clock is stepped.
    pub async fn expiry(&self) -> io::Result<()> {
        tokio::select! {
            result = self.wall.async_io(Interest::READABLE, Timer::take_expiry) => result,
            result = self.uptime.async_io(Interest::READABLE, Timer::take_expiry) => result,
        }
    }
}
