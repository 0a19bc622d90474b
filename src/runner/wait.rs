//! The one place where the runner sleeps. Whatever it is waiting for, output keeps moving and signals are heard.

use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::Runner;
use super::locks::Holds;
use crate::model::{Level, Stream};
use crate::sys::clock::uptime;
use crate::sys::fd;

const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// The command's output. The runner keeps the writing ends too, for a next attempt to share with what the last one detached.
#[derive(Default)]
pub struct Pipes {
    readers: [Option<PipeReader>; 2],
    writers: Option<[PipeWriter; 2]>,
    buffer: Vec<u8>,
    /// Bytes read since this was last reset.
    pub count: u64,
    disk_failed: bool,
}

impl Pipes {
    /// Makes the pipes if need be, owned by the job's user so that it can open `/dev/stdout`.
    pub fn writers(&mut self, owner: Option<(u32, u32)>) -> io::Result<&[PipeWriter; 2]> {
        if self.writers.is_none() {
            let [(out, to_out), (err, to_err)] = [io::pipe()?, io::pipe()?];
            for pipe in [&out, &err] {
                // The job can open these too, through /dev/stdout, and take what a poll has just announced.
                fd::set_blocking(pipe, false)?;
                if let Some((uid, gid)) = owner {
                    // gVisor refuses this. The job can still write to its output, only not open it by name.
                    let _ = std::os::unix::fs::fchown(pipe, Some(uid), Some(gid));
                }
            }
            (self.readers, self.writers) = ([Some(out), Some(err)], Some([to_out, to_err]));
        }
        Ok(self.writers.as_ref().expect("they have just been made"))
    }

    pub fn close(&mut self) {
        (self.readers, self.writers) = ([None, None], None);
    }

    /// Leaves the writing to any detached processes, so that the pipes end when those do.
    pub fn let_go(&mut self) {
        self.writers = None;
    }

    pub fn take(&mut self, stream: Stream) -> Option<PipeReader> {
        self.readers[stream as usize].take()
    }

    pub fn is_open(&self) -> bool {
        self.readers.iter().any(Option::is_some)
    }
}

impl Runner<'_> {
    /// Sleeps until something happens, or at most until the uptime given.
    pub(super) fn wait(&mut self, until: Option<Duration>, holds: Option<&Holds>) {
        let retry = self.link.reattach(&self.ready.state, uptime());
        let wake = until.into_iter().chain(retry).min();
        // The alarm counts time in suspend, which poll's own timeout does not. But no deadline may depend on it alone.
        let timeout = match (self.ready.alarm.set_uptime(wake), wake) {
            (Err(_), Some(wake)) => PollTimeout::try_from(wake.saturating_sub(uptime()) + Duration::from_millis(1))
                .unwrap_or(PollTimeout::MAX),
            _ => PollTimeout::NONE,
        };
        let readable = |fd| PollFd::new(fd, PollFlags::POLLIN);
        // While the listener is behind, the pipes are left to fill. That slows this job and no other.
        let pipe = |stream: Stream| {
            self.pipes.readers[stream as usize]
                .as_ref()
                .filter(|_| !self.link.has_backlog())
                .map(|pipe| readable(pipe.as_fd()))
        };
        let sources = [
            Some(readable(self.ready.signals.as_fd())),
            self.link.interest(),
            pipe(Stream::Stdout),
            pipe(Stream::Stderr),
            Some(readable(self.ready.alarm.as_fd())),
            holds.and_then(Holds::news).map(readable),
        ];
        let present = sources.each_ref().map(Option::is_some);
        let mut polled: Vec<PollFd> = sources.into_iter().flatten().collect();
        // After a failure no source is ready, and the caller's loop comes back here.
        let _ = poll(&mut polled, timeout);
        let mut results = polled.iter().map(|source| source.revents().filter(|flags| !flags.is_empty()));
        let [signals, link, stdout, stderr, ..] =
            present.map(|present| if present { results.next().flatten() } else { None });
        if signals.is_some() {
            self.ready.signals.read();
        }
        if let Some(flags) = link {
            self.link.ready(flags);
        }
        for (stream, _) in STREAMS.into_iter().zip([stdout, stderr]).filter(|(_, flags)| flags.is_some()) {
            self.pump(stream);
        }
    }

    /// Passes on all that is in the pipes now, and no more: a detached process may write for ever.
    pub(super) fn pump_rest(&mut self) {
        for stream in STREAMS {
            let mut left = self.pipes.readers[stream as usize].as_ref().map_or(0, fd::unread);
            while left > 0 {
                left = left.saturating_sub(self.pump(stream).unwrap_or(left));
            }
        }
    }

    /// Reads once from a pipe that is ready. None is that it has nothing now, or has ended.
    fn pump(&mut self, stream: Stream) -> Option<usize> {
        let Pipes { readers, buffer, count, disk_failed, .. } = &mut self.pipes;
        buffer.resize(1 << 15, 0);
        let length = match readers[stream as usize].as_mut()?.read(buffer) {
            Ok(length @ 1..) => length,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return None,
            _ => return readers[stream as usize].take().and(None),
        };
        *count += length as u64;
        self.link.output(stream, &buffer[..length]);
        if let Err(error) = self.output.write(&self.ready.state, &buffer[..length])
            && !std::mem::replace(disk_failed, true)
        {
            self.notice(Level::Warning, format!("cannot keep the output of run {} on disk: {error}", self.spec.run));
        }
        Some(length)
    }
}
