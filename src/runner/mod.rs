//! The runner, which owns one run: it takes the locks, starts the command, keeps its output, enforces the timeout,
//! logs the start and the exit, and releases.
//!
//! It is a child subreaper, so every process of the run stays below it, and "no children left" means that the work is
//! over. It needs no daemon once it has its orders. `lock`, and `run` with no daemon, are themselves the runner.

mod acquire;
mod attempt;
mod link;
mod locks;
mod rehearsal;
mod signals;
mod wait;

use std::ffi::OsString;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use link::Link;
use locks::{Holds, Locks};
pub use signals::Signals;
use wait::Pipes;

use crate::control::{self, Frame, Order, Report};
use crate::journal::{self, output};
use crate::model::{Event, Exit, Holder, Job, Level, Notice, Outcome, RUNNER_NAME, RunSpec, StateDir, Stream, What};
use crate::process::tree::{Parent, ProcessTree};
use crate::process::{Environment, account_for};
use crate::sys::clock::{Alarm, uptime};
use crate::sys::proc::ProcessId;
use crate::sys::signal::{Reaped, reap};
use crate::sys::spawn::{SELF, Spawn, Standing};
use crate::sys::user::Account;
use crate::sys::{self, hostname};

/// Whom a run is for.
pub enum Caller<'a> {
    /// The daemon, on this socket.
    Daemon(UnixStream),
    /// Another thread, on this socket.
    Thread(UnixStream),
    /// This process's own terminal and stdio, on which these words are run. Reports go to the function.
    Terminal(&'a [OsString], &'a dyn Fn(Report)),
}

/// What is made ready before the run is due. None of it holds or claims anything.
pub struct Prepared {
    state: StateDir,
    job: Arc<Job>,
    signals: Signals,
    me: ProcessId,
    alarm: Alarm,
    account: Result<Option<Account>, String>,
    locks: Locks,
    environment: Environment,
    pipes: Pipes,
    program: String,
}

struct Runner<'a> {
    ready: Prepared,
    spec: RunSpec,
    foreground: Option<&'a [OsString]>,
    link: Link<'a>,
    tree: ProcessTree,
    pipes: Pipes,
    output: output::Writer,
}

/// The life of a runner that the daemon has started, with its socket as standard input.
pub fn serve() -> Result<()> {
    let signals = Signals::listen(false)?;
    let _ = nix::sys::prctl::set_name(&std::ffi::CString::new(RUNNER_NAME)?);
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    nix::unistd::dup2_stdin(io::stdout())?;
    let mut orders = io::BufReader::with_capacity(2048, &socket);
    let Frame::Message(Order::Prepare { state, job, ahead }) = control::read(&mut orders)? else {
        bail!("no job was given")
    };
    let mut ready = Prepared::new(state.clone(), job, signals);
    if ahead && let Ok(ready) = &mut ready {
        ready.rehearse();
    }
    // The daemon calls a run off by closing the socket.
    if let Ok(Frame::Message(Order::Go { spec, crowd })) = control::read(&mut orders) {
        drop(orders);
        match ready {
            Ok(ready) => drop(ready.run(spec, Caller::Daemon(socket))?),
            // This process has no standard error, so the run's event is the only place for the cause.
            Err(error) => {
                let failed = What::failed(Outcome::SpawnFailed, format!("{error:#}"));
                let report = log(&state, &spec.event(Timestamp::now(), hostname(), failed));
                (&socket).write_all(&control::encode(&report)?)?;
            }
        }
        // Taking a process down costs as much as the rest of its run, so in a crowd that waits until all have started.
        std::thread::sleep(Duration::from_micros(600) * crowd.saturating_sub(1).min(1000));
    }
    Ok(())
}

fn log(state: &StateDir, event: &Event) -> Report {
    let unlogged = journal::append(state, event).err().map(|error| format!("{error:#}"));
    Report::Event { event: event.clone(), unlogged }
}

impl Prepared {
    pub fn new(state: StateDir, job: Arc<Job>, signals: Signals) -> Result<Self> {
        let me = ProcessId::me()?;
        let account = account_for(&job).map_err(|error| format!("{error:#}"));
        let known = account.as_ref().ok().and_then(Option::as_ref);
        let (locks, mut environment) = (Locks::of(&state, &job, known), Environment::base(&job, known));
        if !state.is_default && known.is_none_or(|account| account.uid == sys::user::uid()) {
            // So that `solocron lock` inside the run means the same locks.
            environment.set("SOLOCRON_STATE_DIR", state.root());
        }
        Ok(Self {
            pipes: Pipes::default(),
            program: job.program(),
            state,
            job,
            signals,
            me,
            alarm: Alarm::on_uptime().context("cannot create the run's timer")?,
            account,
            locks,
            environment,
        })
    }

    fn account(&self) -> Option<&Account> {
        self.account.as_ref().ok().and_then(Option::as_ref)
    }

    /// Who is to own the job's pipes, if not this process.
    fn pipe_owner(&self) -> Option<(u32, u32)> {
        self.account().filter(|account| account.is_other()).map(|account| (account.uid, account.gid))
    }

    /// Carries out the run and returns its last event, or None if it was waiting for a daemon that has gone.
    pub fn run(mut self, spec: RunSpec, caller: Caller) -> Result<Option<What>> {
        let foreground = if let Caller::Terminal(argv, _) = caller { Some(argv) } else { None };
        let output = output::Writer::new(spec.run, self.job.keep_output);
        let mut runner = Runner {
            link: Link::new(caller)?,
            tree: ProcessTree::below(Parent::prepare(), &self.state, spec.run, self.job.clone()),
            pipes: std::mem::take(&mut self.pipes),
            ready: self,
            spec,
            foreground,
            output,
        };
        let last = match runner.ready.account.clone() {
            Err(error) => Some(runner.record(What::failed(Outcome::SpawnFailed, error))),
            Ok(_) => match runner.acquire() {
                ControlFlow::Continue(holds) => Some(runner.attempts(holds)),
                ControlFlow::Break(refusal) => refusal.map(|what| runner.record(what)),
            },
        };
        runner.linger();
        Ok(last)
    }
}

impl Runner<'_> {
    /// Runs the command, and again while it fails and has retries left, all under one hold of the lock.
    fn attempts(&mut self, holds: Holds) -> What {
        let job = self.ready.job.clone();
        let mut delay = job.retry_delay;
        let mut number = 1;
        let mut exit = loop {
            let mut exit = self.attempt(&holds, number);
            let failed = matches!(exit.outcome, Outcome::Failure | Outcome::Timeout | Outcome::SpawnFailed);
            if !failed || number > job.retries || self.ready.signals.wants_no_more() {
                break exit;
            }
            exit.retry_in_ms = Some(delay.as_millis() as u64);
            self.record(What::Exit(exit));
            self.hold_as(&holds, self.holder(self.ready.me.pid));
            if let Some(outcome) = self.rest(&holds, uptime() + delay) {
                let error = Some("the retry was called off".to_owned());
                break Exit {
                    outcome,
                    attempt: number,
                    shutdown: self.ready.signals.is_shutdown(),
                    error,
                    ..Exit::default()
                };
            }
            (number, delay) = (number + 1, delay.saturating_mul(2).min(delay.max(Duration::from_secs(86_400))));
        };
        if exit.outcome == Outcome::LockLost {
            exit.error = holds.why_lost().into_iter().chain(exit.error).reduce(|why, more| format!("{why}; {more}"));
        }
        // The exit is logged before the release, so that it precedes the next run's start; and reported after it, so
        // that the daemon's next run finds the lock free.
        let event = self.event(What::Exit(exit));
        let report = log(&self.ready.state, &event);
        holds.release(&event);
        self.link.report(report);
        event.what
    }

    fn event(&self, what: What) -> Event {
        self.spec.event(Timestamp::now(), hostname(), what)
    }

    fn record(&mut self, what: What) -> What {
        let event = self.event(what);
        self.link.report(log(&self.ready.state, &event));
        event.what
    }

    fn notice(&mut self, level: Level, message: String) {
        self.link.report(Report::Notice(Notice::new(level, Some(&self.spec.job), message)));
    }

    /// This run as a holder, in the person of one of its processes.
    fn holder(&self, pid: i32) -> Holder {
        Holder {
            host: Some(hostname().to_owned()),
            pid: Some(pid),
            since: Some(Timestamp::now()),
            program: Some(self.ready.program.clone()),
            job: Some(self.spec.job.clone()),
            run: Some(self.spec.run),
            background: false,
        }
    }

    fn hold_as(&mut self, holds: &Holds, holder: Holder) {
        holds.describe(&holder);
        self.link.holding(&self.ready, &self.spec, holder);
    }

    /// Stays until the reports are delivered. Detached processes may still write to the pipes, and would die of
    /// SIGPIPE if nobody read them: the daemon's runner reads on, and one that someone waits for hands them over.
    fn linger(&mut self) {
        self.link.finish();
        self.pipes.let_go();
        if !self.link.is_to_daemon() {
            for pipe in [Stream::Stdout, Stream::Stderr].into_iter().filter_map(|stream| self.pipes.take(stream)) {
                let Ok(null) = std::fs::File::options().write(true).open("/dev/null") else { continue };
                let argv = ["solocron", "drain"].map(OsString::from);
                let stdio = [pipe.as_fd(), null.as_fd(), null.as_fd()].map(Some);
                let _ = Spawn { argv: &argv, stdio, standing: Standing::OwnSession, ..Spawn::default() }
                    .start(SELF.as_ref());
            }
        }
        while self.link.has_backlog() || self.pipes.is_open() {
            self.wait(None, None);
            while let Reaped::Child { .. } = reap() {}
        }
    }
}

/// Reads standard input to its end and keeps none of it.
pub fn drain() -> io::Result<()> {
    sys::signal::unblock_all();
    sys::fd::set_blocking(io::stdin(), true)?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
