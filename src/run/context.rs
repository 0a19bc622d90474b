//! What each stage of a run works with: its job, its way of reporting, and the one place where the runner sleeps.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::link::Link;
use super::pipes::Pipes;
use super::reports::{Append, Reports};
use super::signals::Signals;
use crate::control::{self, Attach, Report};
use crate::model::{Event, EventKind, Holder, Job, Level, Notice, RunSpec, Stream, Trigger};
use crate::state::{Starting, StateDir, log};
use crate::store::SharedLease;
use crate::sys::clock::{Timer, uptime};
use crate::sys::proc::ProcessId;
use crate::sys::worker::{Pending, STALL_CHECK_INTERVAL, Worker};
use crate::sys::{fd, hostname};

pub struct RunContext {
    pub state: StateDir,
    pub job: Arc<Job>,
    pub spec: RunSpec,
    /// The runner's own process.
    pub me: ProcessId,
    /// The name under which the command appears as a lock's holder.
    pub program: String,
    pub signals: Signals,
    pub timer: Timer,
    pub link: Link,
    pub pipes: Pipes,
    /// Does all that touches the state folder, in order.
    pub worker: Worker,
    pub reports: Reports,
    /// Kept until the log says whether the slot starts.
    pub starting: Option<Pending<Option<Starting>>>,
    /// What the run has in its store, until it has been released. Under a daemon the run has it from the start.
    pub lease: Option<Arc<SharedLease>>,
    /// Why the daemon could not use the store, for a job that runs regardless.
    pub store_error: Option<String>,
    /// The lock's record may still name this runner, which then has to exit to show that the run is over.
    pub has_stale_record: bool,
}

impl RunContext {
    pub fn event(&self, kind: EventKind) -> Event {
        self.spec.event(Timestamp::now(), hostname(), kind)
    }

    /// Has an event logged and reported.
    pub fn record(&mut self, kind: EventKind) -> EventKind {
        let event = self.event(kind);
        let append = self.append(&event);
        self.report_event(event, append)
    }

    /// Has an event logged, and leaves it to the caller to report it.
    pub fn append(&mut self, event: &Event) -> Append {
        let starting = self.starting.take_if(|_| !matches!(event.kind, EventKind::Queue { .. }));
        if let Some(lease) = &self.lease {
            lease.add_event(event);
        }
        let (state, event) = (self.state.clone(), event.clone());
        self.worker.submit(move || {
            let error = log::Writer::new(&state).append_or_explain(&event);
            drop(starting);
            error
        })
    }

    pub fn report_event(&mut self, event: Event, append: Append) -> EventKind {
        let kind = event.kind.clone();
        // A daemon syncs the log for all its runs at once. `solocron lock` has no slot whose history could mislead.
        if !self.link.has_daemon() && event.trigger != Trigger::Lock {
            let state = self.state.clone();
            self.worker.submit(move || log::sync(&state));
        }
        self.reports.push(Report::Event { event, unlogged: None }, Some(append));
        self.send_reports(false);
        kind
    }

    /// Sends a report, after those of the events before it.
    pub fn report(&mut self, report: Report) {
        self.reports.push(report, None);
        self.send_reports(false);
    }

    pub fn notice(&mut self, level: Level, message: String) {
        self.report(Report::Notice(Notice::new(Timestamp::now(), level, Some(&self.spec.job), message)));
    }

    /// Waits until every report has been sent, which a stalled disk does not hold up.
    pub fn flush_reports(&mut self) {
        while !self.reports.is_empty() {
            self.wait(None, [None, None]);
        }
    }

    /// Waits for a task of the worker. None means that the worker has stalled, and will do the task when it can.
    pub fn wait_unless_stalled<T>(&mut self, task: &Pending<T>) -> Option<T> {
        let mut check_at = uptime() + Duration::from_millis(5);
        loop {
            if let Some(result) = task.take() {
                return Some(result);
            }
            if uptime() >= check_at {
                if self.worker.is_stalled() {
                    return None;
                }
                check_at = uptime() + STALL_CHECK_INTERVAL;
            }
            self.wait(Some(check_at), [None, None]);
        }
    }

    /// Leaves a worker that may never finish its task. At a limit on threads there is no other, and it stays.
    pub fn replace_busy_worker(&mut self) {
        if let Some(Ok(worker)) = (!self.worker.is_idle()).then(Worker::start) {
            self.worker = worker;
        }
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

    /// Sets whom the daemon names to anyone who finds this run's lock busy.
    pub fn report_holding(&mut self, holder: Holder) {
        if self.link.is_to_daemon() {
            self.report(Report::Holding(holder.clone()));
            self.link.introduce_as(Attach {
                version: control::VERSION,
                runner: self.me,
                spec: self.spec.clone(),
                lock: self.job.exclusive_lock().cloned(),
                fingerprints: self.job.fingerprints(),
                holder,
                grant: self.lease.as_ref().map(|lease| lease.grant().into()),
            });
        }
    }

    /// Sleeps until something happens, or at most until the uptime given. `also` are further things to wake up for.
    /// Whatever the caller is waiting for, this passes on output and reports, reads signals and keeps the link.
    pub fn wait(&mut self, until: Option<Duration>, also: [Option<PollFd>; 2]) {
        let now = uptime();
        let next_reconnect = self.link.reconnect(&self.state, &self.worker, now);
        let next_stall_check = (!self.reports.is_empty()).then(|| now + STALL_CHECK_INTERVAL);
        let timeout = self.set_timer([until, next_reconnect, next_stall_check].into_iter().flatten().min());
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        // While the caller or the disk is behind, the pipes are left to fill. That slows this job and no other.
        let is_behind = !self.reports.is_empty() || self.link.has_backlog() || self.pipes.has_backlog();
        let takes_output = !is_behind && !self.pipes.is_held;
        let pipe = |stream| self.pipes.reader(stream).filter(|_| takes_output).map(readable);
        let [first, second] = also;
        let sources = [
            Some(readable(self.signals.as_fd())),
            self.link.poll_fd(),
            pipe(Stream::Stdout),
            pipe(Stream::Stderr),
            Some(readable(self.worker.as_fd())),
            Some(readable(self.timer.as_fd())),
            first,
            second,
        ];
        // The last three only end the sleep. The caller looks at its deadlines anyway.
        let [signals, link, stdout, stderr, worker, ..] = poll_present(sources, timeout);
        if signals.is_some() {
            self.signals.read();
        }
        if let Some(flags) = link {
            self.link.handle_poll(flags);
        }
        if let (Some(at), Some(lease)) = (self.link.renewed_at.take(), &self.lease) {
            lease.note_renewal_by_daemon(at);
        }
        for (stream, flags) in [(Stream::Stdout, stdout), (Stream::Stderr, stderr)] {
            if flags.is_some() {
                self.forward_output(stream);
            }
        }
        if worker.is_some() {
            self.worker.clear_wake_up();
            self.report_disk_errors();
        }
        self.send_reports(worker.is_none());
    }

    /// Passes on all that is in the pipes now, and no more: a detached process may write for ever.
    pub fn forward_pending_output(&mut self) {
        self.flush_reports();
        for stream in [Stream::Stdout, Stream::Stderr] {
            let mut pending = self.pipes.reader(stream).map_or(0, fd::unread);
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
        self.pipes.save_last_read(&self.state, length, &self.worker);
        Some(length)
    }

    fn send_reports(&mut self, may_have_stalled: bool) {
        while let Some(report) = self.reports.pop(&self.worker, may_have_stalled) {
            self.link.report(report, &self.worker);
        }
    }

    pub fn report_disk_errors(&mut self) {
        if let Some(error) = self.pipes.take_error() {
            self.notice(Level::Warning, format!("cannot keep the output of run {} on disk: {error}", self.spec.run));
        }
        for error in self.reports.take_late_errors() {
            self.notice(Level::Error, error);
        }
        self.send_reports(false);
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
