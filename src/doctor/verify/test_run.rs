//! One real runner with the test command, which prints a line and then sleeps.

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signalfd::SignalFd;

use crate::control::{self, Frame, Readiness, Report, RunnerCommand};
use crate::model::{Command, Event, EventKind, Job, Marker, Reason, RunId, RunSpec, Trigger};
use crate::run::ForkServer;
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc::{Process, ProcessId};
use crate::sys::random_generator;
use crate::sys::signal::Signal;
use crate::sys::spawn;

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
    /// The runner's parent, which exits when this is dropped.
    server: Option<ForkServer>,
    runner: ProcessId,
    command: Option<ProcessId>,
}

impl<'a> TestRun<'a> {
    /// Starts a runner that waits for [`Self::start`].
    pub fn prepare(state: &StateDir, job: Arc<Job>, signals: &'a SignalFd) -> Result<Self> {
        let (mut socket, theirs) = UnixStream::pair()?;
        let mut command = spawn::own_program();
        command.env_remove(Marker::VARIABLE);
        let server = ForkServer::start(command)?;
        server.request(theirs)?;
        socket.write_all(&control::encode(&RunnerCommand::Prepare {
            state: state.clone(),
            job: job.clone(),
            is_early: false,
        })?)?;
        let runner = match control::read(&mut socket).context("a runner exited at once")? {
            Frame::Message(Readiness::Ready(runner)) => runner,
            Frame::Message(Readiness::Failed { cause, .. }) => bail!(cause),
            Frame::Output(..) => bail!("a runner sent output before it had a run"),
        };
        let (sender, frames) = mpsc::channel();
        let mut reader = BufReader::new(socket.try_clone()?);
        std::thread::Builder::new().spawn(move || {
            while let Ok(frame) = control::read(&mut reader) {
                if sender.send(frame).is_err() {
                    break;
                }
            }
        })?;
        Ok(Self { job, socket, frames, signals, server: Some(server), runner, command: None })
    }

    pub fn start(&mut self, wait: Option<Duration>) -> io::Result<()> {
        let run = RunId::random(&mut random_generator());
        let spec = RunSpec::on_request(run, self.job.name.clone(), Trigger::Lock, uptime(), wait);
        self.socket.write_all(&control::encode(&RunnerCommand::Go { spec: spec.into(), store: None })?)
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
        while self.runner.is_alive() {
            std::thread::sleep(Duration::from_millis(5));
        }
        if let Some(pid) = self.server.take().map(|server| server.id.pid) {
            let _ = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(pid), None);
        }
    }
}
