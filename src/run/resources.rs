//! What a runner sets up once, and keeps from one run to the next.

use anyhow::{Context, Result};

use super::signals::Signals;
use super::start::Host;
use crate::sys::clock::Timer;
use crate::sys::fd;
use crate::sys::proc::ProcessId;
use crate::sys::worker::Worker;

pub struct Resources {
    pub signals: Signals,
    pub host: Host,
    pub me: ProcessId,
    pub timer: Timer,
    pub worker: Worker,
}

impl Resources {
    pub fn new(signals: Signals, host: Host) -> Result<Self> {
        let me = ProcessId::me()?;
        let timer = Timer::on_uptime().context("cannot create the run's timer")?;
        fd::make_room_for_high_copies();
        Ok(Self { signals, host, me, timer, worker: Worker::start().context("cannot create a thread")? })
    }
}
