//! The runner's connection to its caller. Sending never blocks, so a slow reader cannot delay a timeout.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags};

use crate::control::{self, Attach, Report, Request};
use crate::model::{Level, Name, Notice, Stream};
use crate::state::StateDir;

/// How often a runner whose daemon has gone looks for the next.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(200);

/// Whom a run is for.
pub enum Caller<'a> {
    /// The daemon, on this socket.
    Daemon(UnixStream),
    /// Another thread, on this socket.
    Thread(UnixStream),
    /// `solocron lock`: these words are run on this process's own terminal and stdio, and reports go to the function.
    Terminal(&'a [OsString], &'a dyn Fn(Report)),
}

pub struct Link<'a> {
    socket: Option<UnixStream>,
    /// What the socket has not taken yet.
    backlog: VecDeque<u8>,
    to_daemon: bool,
    callback: Option<&'a dyn Fn(Report)>,
    /// How to introduce this run to a new daemon, for as long as it holds its lock.
    attach: Option<Attach>,
    reconnect_at: Duration,
}

impl<'a> Link<'a> {
    pub fn new(caller: Caller<'a>) -> io::Result<Self> {
        let (socket, to_daemon, callback) = match caller {
            Caller::Daemon(socket) => (Some(socket), true, None),
            Caller::Thread(socket) => (Some(socket), false, None),
            Caller::Terminal(_, report) => (None, false, Some(report)),
        };
        if let Some(socket) = &socket {
            socket.set_nonblocking(true)?;
        }
        Ok(Self { socket, backlog: VecDeque::new(), to_daemon, callback, attach: None, reconnect_at: Duration::ZERO })
    }

    pub fn is_to_daemon(&self) -> bool {
        self.to_daemon
    }

    pub fn has_lost_daemon(&self) -> bool {
        self.to_daemon && self.socket.is_none()
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn report(&mut self, report: Report) {
        match self.callback {
            Some(callback) => callback(report),
            None => self.send(&control::encode(&report).unwrap_or_default()),
        }
    }

    pub fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.send(&control::encode_output(stream, bytes));
    }

    pub fn notice(&mut self, level: Level, job: &Name, message: String) {
        self.report(Report::Notice(Notice::new(Timestamp::now(), level, Some(job), message)));
    }

    /// Reports that the run holds its lock, and keeps `attach` to introduce the run to a later daemon.
    pub fn report_holding(&mut self, attach: Attach) {
        self.report(Report::Holding(attach.holder.clone()));
        self.attach = Some(attach);
    }

    /// The run is over, so no later daemon needs to hear of it.
    pub fn finish(&mut self) {
        self.attach = None;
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
    }

    /// What to wait for. A hang-up is reported without being asked for.
    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        let flags = if self.has_backlog() { PollFlags::POLLOUT } else { PollFlags::empty() };
        self.socket.as_ref().map(|socket| PollFd::new(socket.as_fd(), flags))
    }

    pub fn handle_poll(&mut self, flags: PollFlags) {
        if flags.intersects(PollFlags::POLLHUP | PollFlags::POLLERR) { self.close() } else { self.flush() }
    }

    /// If the daemon has gone, tries now and then to attach to a new one. Returns the uptime of the next try.
    pub fn reconnect(&mut self, state: &StateDir, now: Duration) -> Option<Duration> {
        let attach = self.attach.as_ref().filter(|_| self.socket.is_none())?;
        if now >= self.reconnect_at {
            self.reconnect_at = now + RECONNECT_INTERVAL;
            let request = control::encode(&Request::Attach(Box::new(attach.clone()))).unwrap_or_default();
            let socket = state.verify().and_then(|()| control::connect(&control::socket_path(state))).ok().flatten();
            self.socket = socket.filter(|socket| socket.set_nonblocking(true).is_ok());
            self.send(&request);
        }
        self.socket.is_none().then_some(self.reconnect_at)
    }
}
