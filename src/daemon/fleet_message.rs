//! What the daemon's other tasks tell the ones that deal with its stores.

use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;

use jiff::Timestamp;
use nix::sys::socket::{MsgFlags, send};
use tokio::net::UnixStream;
use tokio::net::unix::OwnedWriteHalf;

use crate::control::{self, RunnerCommand};
use crate::model::{Event, Holder, Job, Name, RunId, RunSpec};
use crate::store::Grant;

#[derive(Clone)]
pub enum ToFleet {
    /// The engine has launched a run. It gets a runner once its store has granted it.
    Claim(Launch),
    /// A run has its runner. One that an earlier daemon started brings its grant.
    Runner(RunId, RunnerSocket, Option<Box<Grant>>),
    /// An event of the daemon or of one of its runners.
    Event(Box<Event>),
    /// See [`crate::engine::Input::Holding`].
    Holding(RunId, Holder),
    /// A run has no process left.
    Ended(RunId),
    /// A run has not started, and waits in the engine again.
    Returned(RunId),
    /// See [`crate::engine::Action::PassedOver`].
    PassedOver { job: Name, first: Timestamp, uncertain: bool },
    /// The timer for alerts has expired of the run with this start.
    Timer(Box<Event>),
}

/// One launch of a run. A run that has been taken back is launched again under another number.
#[derive(Clone)]
pub struct Launch {
    pub job: Arc<Job>,
    pub spec: RunSpec,
    pub number: u64,
}

/// The daemon's way of writing to a runner.
#[derive(Clone)]
pub struct RunnerSocket(pub Rc<OwnedWriteHalf>);

impl RunnerSocket {
    /// Never waits. A runner that does not get a command does the work itself.
    pub fn send(&self, command: &RunnerCommand) {
        let socket: &UnixStream = (*self.0).as_ref();
        if let Ok(frame) = control::encode(command) {
            let _ = send(socket.as_raw_fd(), &frame, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        }
    }
}
