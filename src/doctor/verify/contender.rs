//! One real runner with the stand-in command, which says when it has started and then sleeps.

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
const PATIENCE: Duration = Duration::from_secs(90);

/// It ends by itself, should `verify` be killed.
pub fn stand_in() -> Command {
    Command::Argv(["/bin/sh", "-c", "echo in; exec sleep 300"].map(Into::into).into())
}

pub struct Contender<'a> {
    job: Arc<Job>,
    socket: UnixStream,
    frames: mpsc::Receiver<Frame<Report>>,
    signals: &'a SignalFd,
    runner: ProcessId,
    command: Option<ProcessId>,
}

impl<'a> Contender<'a> {
    /// Starts a runner that waits for [`Self::go`].
    pub fn ready(state: &StateDir, job: Arc<Job>, signals: &'a SignalFd) -> Result<Self> {
        let ((mut socket, theirs), null) =
            (UnixStream::pair()?, File::options().read(true).write(true).open("/dev/null")?);
        let env = spawn::entries(std::env::vars_os().filter(|(name, _)| name != Marker::VARIABLE));
        let (argv, stdio) =
            (["solocron", "runner"].map(OsString::from), [theirs.as_fd(), null.as_fd(), null.as_fd()].map(Some));
        let spawn =
            Spawn { argv: &argv, env: &env, stdio, process_group: ProcessGroup::NewSession, ..Spawn::default() };
        let runner = Process::of(spawn.start(SELF.as_ref())?).context("a runner exited at once")?.id;
        socket.write_all(&control::encode(&RunnerCommand::Prepare { state: state.clone(), job: job.clone() })?)?;
        let ((sender, frames), mut reader) = (mpsc::channel(), BufReader::new(socket.try_clone()?));
        std::thread::Builder::new()
            .spawn(move || while control::read(&mut reader).is_ok_and(|frame| sender.send(frame).is_ok()) {})?;
        Ok(Self { job, socket, frames, signals, runner, command: None })
    }

    pub fn go(&mut self, wait: Option<Duration>) -> io::Result<()> {
        let run = RunId::random(&mut random_generator());
        let spec = RunSpec::on_request(run, self.job.name.clone(), Trigger::Lock, uptime(), wait);
        self.socket.write_all(&control::encode(&RunnerCommand::Go { spec, burst_size: 1 })?)
    }

    /// Whether the command got in, by its own word. Anything but that or a busy lock is an error.
    pub fn got_in(&mut self) -> Result<bool> {
        let mut spoke = false;
        while !spoke || self.command.is_none() {
            match self.next()?.context("a runner died")? {
                Frame::Output(..) => spoke = true,
                Frame::Message(Report::Event { event, .. }) => match event.kind {
                    EventKind::Start { pid, .. } => {
                        self.command = Some(Process::of(pid).context("the stand-in exited")?.id)
                    }
                    EventKind::Skip(ref skip) if skip.reason.is_busy() => return Ok(false),
                    EventKind::Queue { .. } => {}
                    _ => bail!(refusal(&event, &self.job)),
                },
                Frame::Message(_) => {}
            }
        }
        Ok(true)
    }

    /// None once the runner is gone.
    fn next(&self) -> Result<Option<Frame<Report>>> {
        let began = uptime();
        while uptime() - began < PATIENCE {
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
        bail!("a contender got no answer within {}s", PATIENCE.as_secs())
    }

    pub fn kill_command(&self) {
        self.command.map(|command| command.signal(Signal::SIGKILL));
    }

    pub fn kill_runner(&self) -> Result<()> {
        self.runner.signal(Signal::SIGKILL);
        while self.next()?.is_some() {}
        Ok(())
    }
}

fn refusal(event: &Event, job: &Job) -> String {
    match &event.kind {
        EventKind::Skip(skip) if skip.reason == Reason::LockError => skip.error.clone(),
        EventKind::Exit(exit) => exit.error.clone(),
        _ => None,
    }
    .unwrap_or_else(|| event.detail(&job.timing.timezone))
}

/// The runner is asked to end, not killed, so that it gives its lock back.
impl Drop for Contender<'_> {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(std::net::Shutdown::Write);
        self.kill_command();
        self.runner.signal(Signal::SIGTERM);
        let _ = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(self.runner.pid), None);
    }
}
