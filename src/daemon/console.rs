//! The daemon's standard output, written by a thread of its own so that nothing else ever waits for it.
//!
//! Each run has a quota of output that may wait to be written, which slows down a run that prints faster than the
//! console is read. If nothing is read for two seconds, lines are dropped, and a later message says how many.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::stat::fstat;
use serde::Serialize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::model::{Event, EventKind, Level, Notice, Outcome, Reason, Stream};
use crate::schedule::Zone;
use crate::units::count;

const STALL_TIMEOUT: Duration = Duration::from_secs(2);
/// How much of one run's output may wait to be written.
const MAX_PENDING_PER_RUN: usize = 64 << 10;
/// Past this much in all, every run's output waits. Past twice this, events are counted and not shown.
const MAX_PENDING: usize = 8 << 20;

#[derive(Clone, Copy, Default)]
pub struct ConsoleOptions {
    pub json: bool,
    /// Jobs' output is passed through as it is, each stream to its own.
    pub raw_output: bool,
    /// Only warnings and errors are shown.
    pub quiet: bool,
    /// Warnings and errors go to standard error.
    pub split: bool,
}

#[derive(Clone)]
pub struct Console(Arc<Shared>);

struct Shared {
    options: ConsoleOptions,
    zone: Zone,
    /// Standard output goes to journald, which reads a line's priority from its start.
    journal: bool,
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    items: VecDeque<(Stream, Vec<u8>, Option<OwnedSemaphorePermit>)>,
    /// The size of the items, and of the one being written.
    bytes: usize,
    writing_since: Option<Instant>,
    missed_lines: u64,
}

impl Queue {
    fn is_stalled(&self) -> bool {
        self.writing_since.is_some_and(|since| since.elapsed() >= STALL_TIMEOUT)
    }

    fn count_missed(&mut self, text: &[u8]) {
        self.missed_lines += text.iter().filter(|byte| **byte == b'\n').count() as u64;
    }
}

/// Limits how much of one run's output waits to be written.
pub struct OutputQuota(Arc<Semaphore>);

impl Default for OutputQuota {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(MAX_PENDING_PER_RUN)))
    }
}

impl Console {
    pub fn start(options: ConsoleOptions) -> io::Result<Self> {
        let stdout = fstat(io::stdout()).map(|file| format!("{}:{}", file.st_dev, file.st_ino));
        let journal = stdout.is_ok_and(|stdout| std::env::var("JOURNAL_STREAM") == Ok(stdout));
        let console = Self(Arc::new(Shared {
            options,
            zone: Zone::host().unwrap_or_default(),
            journal,
            queue: Mutex::default(),
            changed: Condvar::new(),
        }));
        let writer = console.clone();
        std::thread::Builder::new().name("console".into()).spawn(move || writer.write_all())?;
        Ok(console)
    }

    pub fn zone(&self) -> &Zone {
        &self.0.zone
    }

    pub fn options(&self) -> ConsoleOptions {
        self.0.options
    }

    pub fn event(&self, event: &Event) {
        let level = match &event.kind {
            EventKind::Start { .. } | EventKind::Queue { .. } => Level::Info,
            EventKind::Exit(exit) if exit.outcome == Outcome::Success => Level::Info,
            EventKind::Skip(skip) if skip.is_intended() || event.is_taken_elsewhere(skip) => Level::Info,
            EventKind::Skip(skip) if skip.reason == Reason::LockError => Level::Error,
            EventKind::Exit(exit) if exit.outcome != Outcome::Stopped => Level::Error,
            _ => Level::Warning,
        };
        self.line(level, event, || event.line(self.zone()));
    }

    pub fn notice(&self, notice: &Notice) {
        self.line(notice.level, notice, || notice.line(self.zone()));
    }

    fn line(&self, level: Level, json: &impl Serialize, text: impl FnOnce() -> String) {
        let options = self.0.options;
        if options.quiet && level == Level::Info {
            return;
        }
        let priority = match level {
            Level::Error if self.0.journal => "<3>",
            Level::Warning if self.0.journal => "<4>",
            _ => "",
        };
        let line = if options.json { serde_json::to_string(json).unwrap_or_default() } else { text() };
        let stream = if options.split && level != Level::Info { Stream::Stderr } else { Stream::Stdout };
        self.push(stream, format!("{priority}{line}\n").into(), None);
    }

    /// Queues a run's output, once its quota has room or the console has stalled.
    pub async fn output(&self, quota: &OutputQuota, stream: Stream, text: Vec<u8>) {
        const POLL_INTERVAL: Duration = Duration::from_millis(100);
        let mut permit = None;
        while permit.is_none() && !self.queue().is_stalled() {
            if self.queue().bytes > MAX_PENDING {
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
            let wanted = quota.0.clone().acquire_many_owned(text.len().min(MAX_PENDING_PER_RUN / 2) as u32);
            permit = tokio::time::timeout(POLL_INTERVAL, wanted).await.ok().and_then(Result::ok);
        }
        self.push(stream, text, permit);
    }

    /// Waits until all is written, or the console stalls.
    pub fn flush(&self) {
        let mut queue = self.queue();
        while queue.bytes > 0 && !queue.is_stalled() {
            queue =
                self.0.changed.wait_timeout(queue, Duration::from_millis(5)).unwrap_or_else(PoisonError::into_inner).0;
        }
    }

    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, stream: Stream, text: Vec<u8>, permit: Option<OwnedSemaphorePermit>) {
        let mut queue = self.queue();
        if queue.is_stalled() || permit.is_none() && queue.bytes > 2 * MAX_PENDING {
            return queue.count_missed(&text);
        }
        queue.bytes += text.len();
        queue.items.push_back((stream, text, permit));
        drop(queue);
        self.0.changed.notify_all();
    }

    fn write_all(&self) {
        let (stdout, stderr) = (io::stdout(), io::stderr());
        // Up to PIPE_BUF bytes reach a pipe whole, between the lines of jobs that write to /proc/1/fd/1. Small pieces
        // also show a slow reader's progress.
        let targets = [stdout.as_fd(), stderr.as_fd()].map(|fd| {
            (
                fd,
                if fstat(fd).is_ok_and(|file| file.st_mode & libc::S_IFMT == libc::S_IFREG) {
                    usize::MAX
                } else {
                    libc::PIPE_BUF
                },
            )
        });
        loop {
            let mut queue = self
                .0
                .changed
                .wait_while(self.queue(), |queue| queue.items.is_empty())
                .unwrap_or_else(PoisonError::into_inner);
            let Some((stream, text, _permit)) = queue.items.pop_front() else { continue };
            drop(queue);
            let (fd, piece) = targets[stream as usize];
            let unwritten = self.write(fd, &text, piece);
            let mut queue = self.queue();
            queue.writing_since = None;
            queue.count_missed(unwritten);
            let missed = if unwritten.is_empty() { std::mem::take(&mut queue.missed_lines) } else { 0 };
            drop(queue);
            if missed > 0 {
                let message = format!(
                    "the console took nothing for a while and missed {}; `solocron history` and `logs` have them",
                    count(missed, "line")
                );
                self.notice(&Notice::new(Timestamp::now(), Level::Warning, None, message));
            }
            self.queue().bytes -= text.len();
        }
    }

    /// Returns what could not be written.
    fn write<'a>(&self, fd: BorrowedFd, mut text: &'a [u8], piece: usize) -> &'a [u8] {
        while !text.is_empty() {
            self.queue().writing_since = Some(Instant::now());
            let most = &text[..text.len().min(piece)];
            let lines = most.iter().rposition(|byte| *byte == b'\n').map_or(most, |end| &most[..=end]);
            match nix::unistd::write(fd, lines) {
                Ok(written) => text = &text[written..],
                Err(Errno::EAGAIN | Errno::EINTR) => {
                    _ = poll(&mut [PollFd::new(fd, PollFlags::POLLOUT)], PollTimeout::NONE)
                }
                Err(_) => break,
            }
        }
        text
    }
}
