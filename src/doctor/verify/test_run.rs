//! One real runner with the test command, which prints a line and then sleeps.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signalfd::SignalFd;

use crate::control::{self, Frame, Report, RunnerCommand};
use crate::model::{Command, Event, EventKind, Job, Marker, Reason, RunId, RunSpec, Trigger};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc::{Process, ProcessId};
use crate::sys::random_generator;
use crate::sys::signal::Signal;
use crate::sys::spawn::{self, ProcessGroup, SELF, Spawn};

/// Longer than any store takes to answer or to come out of its restart.
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);

/// It ends by itself, in case `verify` is killed.
pub fn test_command() -> Command {
    Command::Argv(["/bin/sh", "-c", "echo in; exec sleep 300"].map(Into::into).into())
}

pub struct TestRun<'a> {
    job: Arc<Job>,
    socket: UnixStream,
    frames: mpsc::Receiver<Frame<Report>>,
    signals: &'a SignalFd,
    runner: ProcessId,
    command: Option<ProcessId>,
}

impl<'a> TestRun<'a> {
    /// Starts a runner that waits for [`Self::start`].
    pub fn prepare(state: &StateDir, job: Arc<Job>, signals: &'a SignalFd) -> Result<Self> {
        let (mut socket, theirs) = UnixStream::pair()?;
        let null = File::options().read(true).write(true).open("/dev/null")?;
        let env = spawn::entries(std::env::vars_os().filter(|(name, _)| name != Marker::VARIABLE));
        let argv = ["solocron", "runner"].map(OsString::from);
        let stdio = [theirs.as_fd(), null.as_fd(), null.as_fd()].map(Some);
        let spawn =
            Spawn { argv: &argv, env: &env, stdio, process_group: ProcessGroup::NewSession, ..Spawn::default() };
        let runner = Process::of(spawn.start(SELF.as_ref())?).context("a runner exited at once")?.id;
        socket.write_all(&control::encode(&RunnerCommand::Prepare {
            state: state.clone(),
            job: job.clone(),
            is_early: false,
        })?)?;
        let (sender, frames) = mpsc::channel();
        let mut reader = BufReader::new(socket.try_clone()?);
        std::thread::Builder::new().spawn(move || {
            while let Ok(frame) = control::read(&mut reader) {
                if sender.send(frame).is_err() {
                    break;
                }
            }
        })?;
        Ok(Self { job, socket, frames, signals, runner, command: None })
    }

    pub fn start(&mut self, wait: Option<Duration>) -> io::Result<()> {
        let run = RunId::random(&mut random_generator());
        let spec = RunSpec::on_request(run, self.job.name.clone(), Trigger::Lock, uptime(), wait);
        self.socket.write_all(&control::encode(&RunnerCommand::Go { spec, burst_size: 1 })?)
    }

    /// Waits until the command has printed its line, or the lock is found busy. Any other result is an error.
    pub fn has_started(&mut self) -> Result<bool> {
        let mut has_printed = false;
        while !has_printed || self.command.is_none() {
            match self.next()?.context("a runner died")? {
                Frame::Output(..) => has_printed = true,
                Frame::Message(Report::Event { event, .. }) => match event.kind {
                    EventKind::Start { pid, .. } => {
                        self.command = Some(Process::of(pid).context("the test command exited")?.id)
                    }
                    EventKind::Skip(ref skip) if skip.reason.is_busy() => return Ok(false),
                    EventKind::Queue { .. } => {}
                    _ => bail!(failure_message(&event, &self.job)),
                },
                Frame::Message(_) => {}
            }
        }
        Ok(true)
    }

    /// None once the runner is gone.
    fn next(&self) -> Result<Option<Frame<Report>>> {
        let began = uptime();
        while uptime() - began < REPLY_TIMEOUT {
            while let Some(signal) = self.signals.read_signal()? {
                if signal.ssi_signo != Signal::SIGCHLD as u32 {
                    bail!(io::Error::new(io::ErrorKind::Interrupted, "interrupted"));
                }
            }
            match self.frames.recv_timeout(Duration::from_millis(50)) {
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                frame => return Ok(frame.ok()),
            }
        }
        bail!("a contender got no answer within {}s", REPLY_TIMEOUT.as_secs())
    }

    pub fn kill_command(&self) {
        if let Some(command) = self.command {
            command.signal(Signal::SIGKILL);
        }
    }

    pub fn kill_runner(&self) -> Result<()> {
        self.runner.signal(Signal::SIGKILL);
        while self.next()?.is_some() {}
        Ok(())
    }
}

fn failure_message(event: &Event, job: &Job) -> String {
    match &event.kind {
        EventKind::Skip(skip) if skip.reason == Reason::LockError => skip.error.clone(),
        EventKind::Exit(exit) => exit.error.clone(),
        _ => None,
    }
    .unwrap_or_else(|| event.detail(&job.timing.timezone))
}

/// The runner is asked to end, not killed, so that it gives its lock back.
impl Drop for TestRun<'_> {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
        self.kill_command();
        self.runner.signal(Signal::SIGTERM);
        let _ = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(self.runner.pid), None);
    }
}
