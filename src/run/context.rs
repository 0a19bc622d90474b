//! What each stage of a run works with: its job, its way of reporting, and the one place where the runner sleeps.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::link::Link;
use super::locks::HeldLocks;
use super::pipes::Pipes;
use super::signals::Signals;
use crate::control::{self, Attach, Report};
use crate::model::{Event, EventKind, Holder, Job, Level, Overlap, RunSpec, Stream};
use crate::state::{StateDir, log};
use crate::sys::clock::{Timer, uptime};
use crate::sys::hostname;
use crate::sys::proc::ProcessId;

pub struct RunContext<'a> {
    pub state: StateDir,
    pub job: Arc<Job>,
    pub spec: RunSpec,
    /// The runner's own process.
    pub me: ProcessId,
    /// The name under which the command appears as a lock's holder.
    pub program: String,
    pub signals: Signals,
    pub timer: Timer,
    pub link: Link<'a>,
    pub pipes: Pipes,
}

/// Appends an event to the log, and returns the report of it for the runner's caller.
pub fn log_event(state: &StateDir, event: &Event) -> Report {
    let unlogged = log::append(state, event).err().map(|error| format!("{error:#}"));
    Report::Event { event: event.clone(), unlogged }
}

impl RunContext<'_> {
    pub fn event(&self, kind: EventKind) -> Event {
        self.spec.event(Timestamp::now(), hostname(), kind)
    }

    /// Logs an event and reports it.
    pub fn record(&mut self, kind: EventKind) -> EventKind {
        let event = self.event(kind);
        self.link.report(log_event(&self.state, &event));
        event.kind
    }

    pub fn notice(&mut self, level: Level, message: String) {
        self.link.notice(level, &self.spec.job, message);
    }

    /// This run as a lock's holder, represented by one of its processes.
    pub fn holder(&self, pid: i32) -> Holder {
        Holder {
            host: Some(hostname().to_owned()),
            pid: Some(pid),
            since: Some(Timestamp::now()),
            program: Some(self.program.clone()),
            job: Some(self.spec.job.clone()),
            run: Some(self.spec.run),
            background: false,
        }
    }

    /// Sets whom the locks and the daemon name to anyone who finds this run's lock busy.
    pub fn set_holder(&mut self, locks: &HeldLocks, holder: Holder) {
        locks.set_holder(&holder);
        if self.link.is_to_daemon() {
            self.link.report_holding(Attach {
                version: control::VERSION,
                runner: self.me,
                spec: self.spec.clone(),
                lock: (self.job.locking.overlap != Overlap::Allow).then(|| self.job.lock.clone()),
                fingerprints: self.job.fingerprints(),
                holder,
            });
        }
    }

    /// Sleeps until something happens, or at most until the uptime given. Whatever the caller is waiting for, this
    /// passes on output, reads signals and keeps the link to the daemon.
    pub fn wait(&mut self, until: Option<Duration>, locks: Option<&HeldLocks>) {
        let next_reconnect = self.link.reconnect(&self.state, uptime());
        let timeout = self.set_timer(until.into_iter().chain(next_reconnect).min());
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        // While the caller is behind with reading, the pipes are left to fill. That slows this job and no other.
        let pipe = |stream| self.pipes.reader(stream).filter(|_| !self.link.has_backlog()).map(readable);
        let sources = [
            Some(readable(self.signals.as_fd())),
            self.link.poll_fd(),
            pipe(Stream::Stdout),
            pipe(Stream::Stderr),
            Some(readable(self.timer.as_fd())),
            locks.and_then(HeldLocks::expiry_changed).map(readable),
        ];
        // The last two only end the sleep. The caller looks at its deadlines anyway.
        let [signals, link, stdout, stderr, _, _] = poll_present(sources, timeout);
        if signals.is_some() {
            self.signals.read();
        }
        if let Some(flags) = link {
            self.link.handle_poll(flags);
        }
        for (stream, flags) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
            if flags.is_some() {
                self.forward_output(stream);
            }
        }
    }

    /// Passes on all that is in the pipes now, and no more: a detached process may write for ever.
    pub fn forward_pending_output(&mut self) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            let mut pending = self.pipes.reader(stream).map_or(0, crate::sys::fd::unread);
            while pending > 0 {
                let Some(length) = self.forward_output(stream) else { break };
                pending = pending.saturating_sub(length);
            }
        }
    }

    /// Reads once from a pipe, and returns how much. None means that it is empty or has ended.
    fn forward_output(&mut self, stream: Stream) -> Option<usize> {
        let bytes = self.pipes.read(stream)?;
        let length = bytes.len();
        self.link.output(stream, bytes);
        if let Some(error) = self.pipes.save_last_read(&self.state, length) {
            self.notice(Level::Warning, format!("cannot keep the output of run {} on disk: {error}", self.spec.run));
        }
        Some(length)
    }

    /// Returns the timeout for poll(2). That is used only if the timer cannot be set, since it stops during a suspend.
    fn set_timer(&self, at: Option<Duration>) -> PollTimeout {
        match (self.timer.set_uptime(at), at) {
            (Err(_), Some(at)) => {
                let rounded_up = at.saturating_sub(uptime()) + Duration::from_millis(1);
                PollTimeout::try_from(rounded_up).unwrap_or(PollTimeout::MAX)
            }
            _ => PollTimeout::NONE,
        }
    }
}

/// Polls the sources that are present, and returns the flags of each that is ready.
fn poll_present<const N: usize>(sources: [Option<PollFd>; N], timeout: PollTimeout) -> [Option<PollFlags>; N] {
    let is_present = sources.each_ref().map(Option::is_some);
    let mut present: Vec<PollFd> = sources.into_iter().flatten().collect();
    // After a failure no source is ready, and the caller's loop comes back here.
    let _ = poll(&mut present, timeout);
    let mut results = present.iter().map(|source| source.revents().filter(|flags| !flags.is_empty()));
    is_present.map(|is_present| if is_present { results.next().flatten() } else { None })
}
