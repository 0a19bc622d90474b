//! The runner's line to whoever it works for. Sending never blocks, so a slow listener cannot delay a timeout.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use super::{Caller, Prepared};
use crate::control::{self, Attach, Report, Request};
use crate::model::{Holder, Overlap, RunSpec, StateDir, Stream};

/// How often a runner whose daemon has gone looks for the next.
const RETRY: Duration = Duration::from_millis(200);

pub struct Link<'a> {
    socket: Option<UnixStream>,
    backlog: VecDeque<u8>,
    to_daemon: bool,
    direct: Option<&'a dyn Fn(Report)>,
    /// How to introduce this run to a new daemon, for as long as it holds its lock.
    attach: Option<Attach>,
    retry_at: Duration,
}

impl<'a> Link<'a> {
    pub fn new(caller: Caller<'a>) -> io::Result<Self> {
        let (socket, to_daemon, direct) = match caller {
            Caller::Daemon(socket) => (Some(socket), true, None),
            Caller::Thread(socket) => (Some(socket), false, None),
            Caller::Terminal(_, report) => (None, false, Some(report)),
        };
        socket.as_ref().map(|socket| socket.set_nonblocking(true)).transpose()?;
        Ok(Self { socket, backlog: VecDeque::new(), to_daemon, direct, attach: None, retry_at: Duration::ZERO })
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
        match self.direct {
            Some(direct) => direct(report),
            None => self.send(&control::encode(&report).unwrap_or_default()),
        }
    }

    pub fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.send(&control::encode_output(stream, bytes));
    }

    pub fn holding(&mut self, ready: &Prepared, spec: &RunSpec, holder: Holder) {
        if self.to_daemon {
            let (job, runner) = (&ready.job, ready.me);
            let lock = (job.overlap != Overlap::Allow).then(|| job.lock.clone());
            self.attach = Some(Attach {
                version: control::VERSION,
                runner,
                spec: spec.clone(),
                lock,
                kin: job.kin(),
                holder: holder.clone(),
            });
            self.report(Report::Holding(holder));
        }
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
                Ok(written) => drop(self.backlog.drain(..written)),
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
    pub fn interest(&self) -> Option<PollFd<'_>> {
        let flags = if self.has_backlog() { PollFlags::POLLOUT } else { PollFlags::empty() };
        self.socket.as_ref().map(|socket| PollFd::new(socket.as_fd(), flags))
    }

    pub fn ready(&mut self, flags: PollFlags) {
        if flags.intersects(PollFlags::POLLHUP | PollFlags::POLLERR) { self.close() } else { self.flush() }
    }

    /// Looks for a new daemon if it is time to, and returns the uptime of the next look.
    pub fn reattach(&mut self, state: &StateDir, now: Duration) -> Option<Duration> {
        let attach = self.attach.as_ref().filter(|_| self.socket.is_none())?;
        if now >= self.retry_at {
            self.retry_at = now + RETRY;
            let request = control::encode(&Request::Attach(Box::new(attach.clone()))).unwrap_or_default();
            let socket = state.verify().and_then(|()| control::connect(&control::socket_path(state))).ok().flatten();
            self.socket = socket.filter(|socket| socket.set_nonblocking(true).is_ok());
            self.send(&request);
        }
        self.socket.is_none().then_some(self.retry_at)
    }
}
