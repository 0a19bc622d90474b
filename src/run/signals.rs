//! The signals that a runner has received, and what they ask of it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::sys::signalfd::SignalFd;

use crate::model::{Job, Reason, RunId, StopMode};
use crate::sys::clock::uptime;
use crate::sys::signal::{self, Signal};
use crate::sys::stable_hash;

/// The bits of a signal's value that say which run it is for. The rest tell one [`StopMode`] from another.
const ADDRESS_BITS: usize = !0xff;

/// A signal with none of these bits set, as kill(1) sends it, is for whichever run the runner has.
pub(super) fn address_of(run: RunId) -> usize {
    (stable_hash([run.as_str()]) as usize | 0x100) & ADDRESS_BITS
}

pub struct Signals {
    source: SignalFd,
    /// A signal for any other run is late, and is ignored.
    pub(super) run: Option<RunId>,
    shares_terminal: bool,
    /// The signal that asked for a stop.
    stop: Option<Signal>,
    /// The uptime at which a shutdown began.
    shutdown: Option<Duration>,
    /// The shutdown does not wait for `shutdown_wait`.
    is_hurried: bool,
    is_replaced: bool,
    /// Why a run that waits for its lock is no longer wanted, if that does not concern a run that has started.
    withdrawn: Option<Reason>,
    /// It is to stop waiting, and its slot to stay owed.
    is_to_leave: bool,
    /// Ctrl-C, or the like, went to the whole foreground group.
    interrupt: Option<Signal>,
}

impl Signals {
    /// Call this before any thread starts. With `shares_terminal`, the command will be in this process's group.
    pub fn listen(shares_terminal: bool) -> io::Result<Self> {
        let from_users =
            [Signal::SIGHUP, Signal::SIGINT, Signal::SIGQUIT].into_iter().filter(|signal| !signal::is_ignored(*signal));
        let from_solocron = StopMode::ALL.map(|mode| mode.signal().0);
        // SIGCONT is for `ContinueAlarm`.
        let source = signal::listen(from_users.chain(from_solocron).chain([Signal::SIGCONT]))?;
        Ok(Self {
            source,
            run: None,
            shares_terminal,
            stop: None,
            shutdown: None,
            is_hurried: false,
            is_replaced: false,
            withdrawn: None,
            is_to_leave: false,
            interrupt: None,
        })
    }

    /// Drops the signals that are pending.
    pub(super) fn discard(&self) {
        while let Ok(Some(_)) = self.source.read_signal() {}
    }

    /// Takes in the signals that are pending.
    pub fn read(&mut self) {
        while let Ok(Some(info)) = self.source.read_signal() {
            let Ok(signal) = Signal::try_from(info.ssi_signo as i32) else { continue };
            let from_keyboard = self.shares_terminal && info.ssi_code == libc::SI_KERNEL && signal != Signal::SIGHUP;
            let value = if info.ssi_code == libc::SI_QUEUE { info.ssi_ptr as usize } else { 0 };
            if value & ADDRESS_BITS != 0 && Some(value & ADDRESS_BITS) != self.run.map(address_of) {
                continue;
            }
            let is = |mode: StopMode| mode.signal() == (signal, value as u8);
            self.is_replaced |= is(StopMode::Replace) && !self.is_stopping();
            match signal {
                Signal::SIGCHLD | Signal::SIGCONT => {}
                // `pkill -USR1 -f script`, meant for the command, matches `solocron lock` too.
                Signal::SIGUSR1 | Signal::SIGUSR2 if self.shares_terminal => {}
                _ if is(StopMode::Graceful) || is(StopMode::Hurried) => {
                    self.shutdown.get_or_insert_with(uptime);
                    self.is_hurried |= is(StopMode::Hurried);
                }
                _ if is(StopMode::IfWaiting) => self.withdrawn = Some(Reason::Cancelled),
                _ if is(StopMode::Leave) => self.is_to_leave = true,
                _ if is(StopMode::Pause) => self.withdrawn = Some(Reason::Paused),
                // The command got the same signal, and may well carry on, as an editor or a database client does.
                _ if from_keyboard => self.interrupt = Some(signal),
                _ => self.stop = self.stop.or(Some(signal)),
            }
        }
    }

    /// The uptime at which the run is to be ended, and the signal to do it with.
    pub(super) fn stop_time(&self, job: &Job) -> Option<(Duration, Signal)> {
        match self.stop {
            Some(signal) if self.shares_terminal => Some((Duration::ZERO, signal)),
            Some(_) => Some((Duration::ZERO, Signal::SIGTERM)),
            None if self.is_hurried => Some((Duration::ZERO, Signal::SIGTERM)),
            None => Some((self.shutdown? + job.supervision.shutdown_wait?, Signal::SIGTERM)),
        }
    }

    pub(super) fn is_shutdown(&self) -> bool {
        self.shutdown.is_some()
    }

    pub(super) fn was_interrupted(&self) -> bool {
        self.interrupt.is_some()
    }

    /// Whether a person has asked for the end, and not a shutdown or a newer run.
    pub(super) fn was_stopped(&self) -> bool {
        (self.stop.is_some() || self.was_interrupted()) && !self.is_replaced && !self.is_shutdown()
    }

    /// Whether no further attempt may start.
    pub fn is_stopping(&self) -> bool {
        self.stop.is_some() || self.shutdown.is_some() || self.interrupt.is_some()
    }

    /// Whether the stop was asked for because a newer run takes this one's place.
    pub(super) fn is_replaced(&self) -> bool {
        self.is_replaced
    }

    /// Why a run that is waiting for its lock should give up, if it should.
    pub(super) fn cancel_reason(&self) -> Option<Reason> {
        if self.is_stopping() || self.is_to_leave { Some(Reason::Cancelled) } else { self.withdrawn }
    }

    /// Whether nobody has asked for the run to end, and at most the daemon or the machine is going down.
    pub(super) fn leaves_slot_owed(&self) -> bool {
        self.stop.is_none() && self.interrupt.is_none() && self.withdrawn.is_none()
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.source.as_fd()
    }
}
