//! The runner's connection to its caller. Sending never blocks, so a slow reader cannot delay a timeout.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use crate::control::{self, Attach, Frame, FromStore, Report, Request, RunnerCommand};
use crate::model::Stream;
use crate::state::StateDir;
use crate::sys::worker::{Pending, Worker};

/// How often a runner whose daemon has gone looks for the next.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// Whom a run is for.
pub enum Caller<'a> {
    /// The daemon, on this socket, with what it has had from the job's store.
    Daemon(UnixStream, Option<FromStore>),
    /// Another thread, on this socket.
    Thread(UnixStream),
    /// `solocron lock`: these words are run on this process's own terminal and stdio, and reports go to the function.
    Terminal(&'a [OsString], fn(&Report)),
}

pub struct Link {
    socket: Option<UnixStream>,
    /// What the socket has not taken yet.
    backlog: VecDeque<u8>,
    /// The start of a command from the daemon.
    received: Vec<u8>,
    /// See [`RunnerCommand::Renewed`] and [`RunnerCommand::Released`].
    pub renewed_at: Option<Duration>,
    pub is_released: bool,
    to_daemon: bool,
    print: Option<fn(&Report)>,
    /// How to introduce this run to a new daemon, for as long as it holds its lock.
    attach: Option<Attach>,
    /// What a new daemon has to be told again. See [`Report::KillAt`].
    kill_at: Option<Duration>,
    reconnect_at: Duration,
    connecting: Option<Pending<Option<UnixStream>>>,
}

impl Link {
    pub fn new(caller: Caller) -> io::Result<Self> {
        let (socket, to_daemon, print) = match caller {
            Caller::Daemon(socket, _) => (Some(socket), true, None),
            Caller::Thread(socket) => (Some(socket), false, None),
            Caller::Terminal(_, report) => (None, false, Some(report)),
        };
        if let Some(socket) = &socket {
            socket.set_nonblocking(true)?;
        }
        Ok(Self {
            socket,
            backlog: VecDeque::new(),
            received: Vec::new(),
            renewed_at: None,
            is_released: false,
            to_daemon,
            print,
            attach: None,
            kill_at: None,
            reconnect_at: Duration::ZERO,
            connecting: None,
        })
    }

    pub fn is_to_daemon(&self) -> bool {
        self.to_daemon
    }

    pub fn has_daemon(&self) -> bool {
        self.to_daemon && self.socket.is_some()
    }

    pub fn has_lost_daemon(&self) -> bool {
        self.to_daemon && self.socket.is_none()
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn report(&mut self, report: Report, worker: &Worker) {
        match self.print {
            _ if report.is_for_daemon_only() && !self.to_daemon => {}
            // A terminal can be stopped, and a pipe be full.
            Some(print) => drop(worker.submit(move || print(&report))),
            None => self.send_message(&report),
        }
    }

    /// See [`Report::KillAt`].
    pub fn set_kill_at(&mut self, kill_at: Option<Duration>) {
        if self.to_daemon && std::mem::replace(&mut self.kill_at, kill_at) != kill_at {
            self.send_message(&Report::KillAt(kill_at));
        }
    }

    pub fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.send(&control::encode_output(stream, bytes));
    }

    /// Keeps `attach`, to introduce the run to a later daemon.
    pub fn introduce_as(&mut self, attach: Attach) {
        self.attach = Some(attach);
    }

    /// The run is over, so no later daemon needs to hear of it.
    pub fn finish(&mut self) {
        self.attach = None;
    }

    pub fn into_socket(self) -> Option<UnixStream> {
        self.socket
    }

    fn send_message(&mut self, message: &impl serde::Serialize) {
        self.send(&control::encode(message).unwrap_or_default());
    }

    fn send(&mut self, frame: &[u8]) {
        if self.socket.is_some() {
            self.backlog.extend(frame);
            self.flush();
        }
    }

    fn flush(&mut self) {
        while let (Some(socket), false) = (&mut self.socket, self.backlog.is_empty()) {
            match socket.write(self.backlog.as_slices().0) {
                Ok(written) => {
                    self.backlog.drain(..written);
                }
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => self.close(),
            }
        }
    }

    fn close(&mut self) {
        self.socket = None;
        self.backlog.clear();
        self.received.clear();
    }

    /// What to wait for. A hang-up is reported without being asked for.
    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::POLLOUT, self.has_backlog());
        flags.set(PollFlags::POLLIN, self.to_daemon);
        self.socket.as_ref().map(|socket| PollFd::new(socket.as_fd(), flags))
    }

    fn receive(&mut self) {
        let Some(socket) = &mut self.socket else { return };
        // It reads until the socket would block, unless the daemon has closed it.
        let is_closed = socket.read_to_end(&mut self.received).is_ok();
        let mut rest = &self.received[..];
        let mut unread = rest.len();
        while let Ok(frame) = control::read(&mut rest) {
            unread = rest.len();
            match frame {
                Frame::Message(RunnerCommand::Renewed(at)) => self.renewed_at = Some(at),
                Frame::Message(RunnerCommand::Released) => self.is_released = true,
                _ => {}
            }
        }
        self.received.drain(..self.received.len() - unread);
        if is_closed {
            self.close();
        }
    }

    pub fn handle_poll(&mut self, flags: PollFlags) {
        if flags.contains(PollFlags::POLLIN) {
            self.receive();
        }
        if flags.intersects(PollFlags::POLLHUP | PollFlags::POLLERR) { self.close() } else { self.flush() }
    }

    /// If the daemon has gone, tries now and then to attach to a new one. Returns the uptime of the next try.
    pub fn reconnect(&mut self, state: &StateDir, worker: &Worker, now: Duration) -> Option<Duration> {
        let attach = self.attach.as_ref().filter(|_| self.socket.is_none())?;
        if let Some(connecting) = &self.connecting {
            // The worker wakes the runner when it has a result.
            self.socket = connecting.take()?;
            self.connecting = None;
            self.send_message(&Request::Attach(Box::new(attach.clone())));
            self.send_message(&Report::KillAt(self.kill_at));
        } else if now >= self.reconnect_at {
            self.reconnect_at = now + RECONNECT_INTERVAL;
            let state = state.clone();
            self.connecting = Some(worker.submit(move || {
                let socket = state.verify().and_then(|()| control::connect(&control::socket_path(&state))).ok()??;
                socket.set_nonblocking(true).ok().map(|()| socket)
            }));
        }
        self.socket.is_none().then_some(self.reconnect_at)
    }
}
