//! One attempt: from starting the command to the end of the last process that counts.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Context;

use super::context::RunContext;
use super::environment::Environment;
use super::launch::{Launch, LaunchError};
use super::locks::HeldLocks;
use super::termination::Termination;
use super::tree::ProcessTree;
use crate::control::Report;
use crate::lock::holder_of;
use crate::model::{Background, EventKind, Exit, Holder, Level, Outcome};
use crate::sys::clock::uptime;
use crate::sys::fd;
use crate::sys::proc::ProcessId;
use crate::sys::signal::{Reaped, Signal, reap};
use crate::sys::user::Account;

/// How often the processes that the command has left are looked for, where their end sends no signal.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What every attempt of a run starts its command with.
pub struct CommandSetup<'a> {
    pub account: Option<Account>,
    /// The variables before the job's own are added.
    pub environment: Environment,
    /// See [`Launch::foreground`].
    pub foreground: Option<&'a [OsString]>,
}

/// An attempt whose command has started.
pub struct Attempt<'a, 'caller> {
    context: &'a mut RunContext<'caller>,
    tree: &'a mut ProcessTree,
    locks: &'a HeldLocks,
    /// The uptime at which it began.
    began: Duration,
    command_pid: i32,
    /// The command as the lock's holder.
    holder: Holder,
    /// The command's own status, once it has exited.
    status: Option<ExitStatus>,
    cpu: Duration,
    max_rss_kb: u64,
    termination: Option<Termination>,
    /// Why the attempt is being terminated. None if only the processes that the command left behind are.
    cause: Option<Outcome>,
    /// The process that is named as the holder since the command has exited.
    named_leftover: Option<ProcessId>,
    /// The error for a process that KILL has not ended.
    stuck: Option<String>,
}

/// A time at which the attempt has to be terminated.
struct Deadline {
    at: Duration,
    cause: Outcome,
    signal: Signal,
    kill_at: Duration,
}

impl<'a, 'caller> Attempt<'a, 'caller> {
    /// Starts the command, logs `start`, and supervises the run's processes until they have ended.
    pub fn run(
        context: &'a mut RunContext<'caller>,
        command: &CommandSetup,
        tree: &'a mut ProcessTree,
        locks: &'a HeldLocks,
        number: u32,
    ) -> Exit {
        let began = uptime();
        let exit = match start_command(context, command, locks, number) {
            Ok(command_pid) => {
                // The command's exec wakes this process on the same processor, where it would delay the command.
                std::thread::yield_now();
                let waited_ms = if number == 1 { began.saturating_sub(context.spec.due).as_millis() as u64 } else { 0 };
                context.record(EventKind::Start { pid: command_pid, attempt: number, waited_ms, runner: context.me });
                let holder = context.holder(command_pid);
                context.set_holder(locks, holder.clone());
                // What an earlier attempt detached is no part of this one.
                tree.forget();
                let attempt = Attempt {
                    context,
                    tree,
                    locks,
                    began,
                    command_pid,
                    holder,
                    status: None,
                    cpu: Duration::ZERO,
                    max_rss_kb: 0,
                    termination: None,
                    cause: None,
                    named_leftover: None,
                    stuck: None,
                };
                attempt.supervise()
            }
            Err(LaunchError { code, message }) => {
                Exit { outcome: Outcome::SpawnFailed, code: Some(code), error: Some(message), ..Exit::default() }
            }
        };
        let duration_ms = (uptime() - began).as_millis() as u64;
        context.forward_pending_output();
        if exit.detached == 0 {
            context.pipes.close();
        }
        Exit { attempt: number, duration_ms, output_bytes: context.pipes.take_count(), ..exit }
    }

    fn supervise(mut self) -> Exit {
        while self.reap_and_check_alive() {
            if let (Some(status), None) = (self.status, &self.termination) {
                // After Ctrl-C, nobody wants to wait for what the interrupted command left behind.
                let was_interrupted = self.context.signals.was_interrupted() && !status.success();
                match self.context.job.supervision.background {
                    Background::Detach => {
                        let detached = self.tree.find().len().max(1) as u32;
                        return Exit { detached, ..self.into_exit() };
                    }
                    Background::Wait if !was_interrupted => self.name_leftover(),
                    Background::Wait | Background::Kill => {
                        let kill_at = uptime() + self.context.job.supervision.kill_delay();
                        self.termination = Some(Termination::begin(&self.tree.find(), Signal::SIGTERM, kill_at));
                    }
                }
            }
            let next_deadline = self.enforce_deadlines();
            let next_poll =
                (self.status.is_some() && !self.tree.gets_sigchld_at_end()).then(|| uptime() + POLL_INTERVAL);
            self.context.wait(next_deadline.into_iter().chain(next_poll).min(), Some(self.locks));
        }
        self.into_exit()
    }

    fn into_exit(self) -> Exit {
        let has_succeeded = self.status.is_some_and(|status| status.success());
        Exit {
            outcome: self.cause.unwrap_or(if has_succeeded { Outcome::Success } else { Outcome::Failure }),
            code: self.status.and_then(|status| status.code()),
            signal: self.status.and_then(|status| status.signal()),
            cpu_ms: self.cpu.as_millis() as u64,
            max_rss_kb: self.max_rss_kb,
            shutdown: self.cause == Some(Outcome::Stopped) && self.context.signals.is_shutdown(),
            error: self.stuck,
            ..Exit::default()
        }
    }

    /// Collects the children that have exited. Returns whether any process of the run is left.
    fn reap_and_check_alive(&mut self) -> bool {
        let mut listing_was_empty = false;
        loop {
            match reap() {
                Reaped::Child { pid, status, cpu, max_rss_kb } => {
                    if pid == self.command_pid && self.status.is_none() {
                        self.status = Some(status);
                    }
                    self.cpu += cpu;
                    self.max_rss_kb = self.max_rss_kb.max(max_rss_kb);
                    listing_was_empty = false;
                }
                Reaped::NoneReady if self.tree.every_child_is_in_run() || self.status.is_none() => return true,
                Reaped::NoChildren if self.tree.gets_sigchld_at_end() => return false,
                // Only a listing can tell. An empty one holds if no child exited while it was made.
                _ if listing_was_empty => return false,
                _ if self.tree.find().is_empty() => listing_was_empty = true,
                _ => return true,
            }
        }
    }

    /// Once the command has exited, names a process that it left behind as the lock's holder.
    fn name_leftover(&mut self) {
        if self.named_leftover.is_some_and(ProcessId::is_alive) {
            return;
        }
        if let Some(leftover) = self.tree.find().first() {
            self.named_leftover = Some(leftover.id);
            let Holder { pid, program, .. } = holder_of(leftover);
            self.context.set_holder(self.locks, Holder { pid, program, background: true, ..self.holder.clone() });
        }
    }

    /// Acts on every deadline that has passed, and returns the uptime at which to call again.
    fn enforce_deadlines(&mut self) -> Option<Duration> {
        let now = uptime();
        let (passed, coming): (Vec<_>, Vec<_>) = self.deadlines(now).partition(|deadline| now >= deadline.at);
        for deadline in passed {
            match &mut self.termination {
                Some(termination) => termination.kill_no_later_than(deadline.kill_at),
                None => {
                    self.termination = Some(Termination::begin(&self.tree.find(), deadline.signal, deadline.kill_at));
                    self.cause = Some(deadline.cause);
                }
            }
        }
        let next_kill = self.termination.as_ref().map(|termination| termination.advance(now, || self.tree.find()));
        if self.stuck.is_none() && self.termination.as_ref().is_some_and(|termination| termination.is_stuck(now)) {
            self.report_stuck();
        }
        coming.iter().map(|deadline| deadline.at).chain(next_kill).min()
    }

    /// The end of the lease, the timeout, and a request to stop. Of several that have passed, the first gives the outcome.
    fn deadlines(&self, now: Duration) -> impl Iterator<Item = Deadline> + use<> {
        let (job, signals) = (&self.context.job, &self.context.signals);
        let delay =
            if signals.is_shutdown() { job.supervision.kill_delay_at_shutdown() } else { job.supervision.kill_delay() };
        let kill_at = now + delay;
        let lease = self.locks.expiry().map(|expiry| Deadline {
            at: expiry.term,
            cause: Outcome::LockLost,
            signal: Signal::SIGTERM,
            kill_at: expiry.kill,
        });
        let timeout = job.supervision.timeout.map(|timeout| Deadline {
            at: self.began + timeout,
            cause: Outcome::Timeout,
            signal: Signal::SIGTERM,
            kill_at,
        });
        let stop = signals.stop_time(job).map(|(at, signal)| Deadline { at, cause: Outcome::Stopped, signal, kill_at });
        [lease, timeout, stop].into_iter().flatten()
    }

    /// Names a process that KILL has not ended, as happens while it waits for a disk that hangs.
    fn report_stuck(&mut self) {
        let Some(process) = self.tree.find().into_iter().next() else { return };
        let Holder { pid, program, since, .. } = holder_of(&process);
        let error = format!("pid={} ({}) could not be ended", process.id.pid, program.as_deref().unwrap_or_default());
        self.context.notice(Level::Error, format!("{error}, and keeps the lock until it exits"));
        self.context.set_holder(self.locks, Holder { pid, program, since, ..self.holder.clone() });
        self.context.link.report(Report::Stuck);
        self.stuck = Some(error);
    }
}

/// Returns the command's PID.
fn start_command(
    context: &mut RunContext,
    command: &CommandSetup,
    locks: &HeldLocks,
    number: u32,
) -> Result<i32, LaunchError> {
    let (job, account) = (&*context.job, command.account.as_ref());
    let mut environment = command.environment.clone();
    environment.add_job(job, account)?;
    environment.add_run(job, &context.spec, locks.marker(), number, locks.fence());
    let launch = Launch { job, account, foreground: command.foreground, stdio: [None; 3], lock: locks.descriptor() };
    if command.foreground.is_some() {
        return launch.start(environment);
    }
    let input = &job.process.stdin;
    let stdin = if input.is_empty() { File::open("/dev/null") } else { fd::memory_file(input.as_bytes()) };
    let stdin = stdin.context("cannot prepare its input")?;
    let [stdout, stderr] = context.pipes.writers(account).context("cannot prepare its output")?;
    Launch { stdio: [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].map(Some), ..launch }.start(environment)
}
