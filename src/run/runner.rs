//! A run from beginning to end: take the locks, make attempts until one is the last, log the exit, and release.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::acquire::{Acquired, acquire};
use super::attempt::{Attempt, CommandSetup};
use super::context::{RunContext, log_event};
use super::environment::Environment;
use super::launch::account_for;
use super::link::{Caller, Link};
use super::locks::{HeldLocks, Locks};
use super::pipes::Pipes;
use super::signals::Signals;
use super::tree::ProcessTree;
use crate::lock::LocalLock;
use crate::model::{EventKind, Exit, Job, Outcome, Overlap, RunSpec};
use crate::state::StateDir;
use crate::sys::clock::{Timer, uptime};
use crate::sys::proc::ProcessId;
use crate::sys::signal::{Reaped, reap};
use crate::sys::spawn::{ProcessGroup, SELF, Spawn};
use crate::sys::user::{self, Account};

/// The delay between attempts doubles up to this.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(86_400);

/// A run that is ready to start. It can be made before its slot, and holds and claims nothing until [`Self::run`].
pub struct Runner {
    state: StateDir,
    job: Arc<Job>,
    signals: Signals,
    me: ProcessId,
    timer: Timer,
    /// An error here is reported as the run's outcome.
    account: Result<Option<Account>>,
    environment: Environment,
    program: String,
}

impl Runner {
    pub fn new(state: StateDir, job: Arc<Job>, signals: Signals) -> Result<Self> {
        let me = ProcessId::me()?;
        let timer = Timer::on_uptime().context("cannot create the run's timer")?;
        let account = account_for(&job);
        let found = account.as_ref().ok().and_then(Option::as_ref);
        let mut environment = Environment::base(&job, found);
        if !state.is_default && found.is_none_or(|account| account.uid == user::uid()) {
            // So that `solocron lock` inside the run uses the same locks.
            environment.set("SOLOCRON_STATE_DIR", state.root());
        }
        Ok(Self { program: job.program(), state, job, signals, me, timer, account, environment })
    }

    /// Uses the time before the slot to make taking the local lock fast. See [`LocalLock::prepare`].
    pub fn prepare_lock(&self) {
        if let Ok(account) = &self.account
            && self.job.locking.overlap != Overlap::Allow
        {
            LocalLock::of(&self.state, &self.job, account.as_ref()).prepare();
        }
    }

    /// Carries out the run and returns its last event, or None if it was waiting for a daemon that has gone.
    pub fn run(self, spec: RunSpec, caller: Caller) -> Result<Option<EventKind>> {
        let Self { state, job, signals, me, timer, account, environment, program } = self;
        let foreground = if let Caller::Terminal(argv, _) = caller { Some(argv) } else { None };
        let mut tree = ProcessTree::of_this_runner(&state, spec.run, job.clone());
        let pipes = Pipes::new(spec.run, job.supervision.keep_output);
        let link = Link::new(caller)?;
        let mut context = RunContext { state, job, spec, me, program, signals, timer, link, pipes };
        let last_event = match account {
            Err(error) => Some(context.record(EventKind::failed(Outcome::SpawnFailed, format!("{error:#}")))),
            Ok(account) => {
                let mut locks = Locks::of(&context.state, &context.job, account.as_ref());
                match acquire(&mut context, &mut locks) {
                    Acquired::Granted(locks) => {
                        let command = CommandSetup { account, environment, foreground };
                        let exit = make_attempts(&mut context, &command, &mut tree, &locks);
                        Some(finish(&mut context, *locks, exit))
                    }
                    Acquired::Skipped(skip) => Some(context.record(skip)),
                    Acquired::Abandoned => None,
                }
            }
        };
        deliver_rest(&mut context);
        Ok(last_event)
    }
}

/// Runs the command, and again while it fails and has retries left, all without releasing the locks.
fn make_attempts(context: &mut RunContext, command: &CommandSetup, tree: &mut ProcessTree, locks: &HeldLocks) -> Exit {
    let (mut number, mut delay) = (1, context.job.supervision.retry_delay);
    loop {
        let exit = Attempt::run(context, command, tree, locks, number);
        let has_failed = matches!(exit.outcome, Outcome::Failure | Outcome::Timeout | Outcome::SpawnFailed);
        if !has_failed || number > context.job.supervision.retries || context.signals.is_stopping() {
            return exit;
        }
        context.record(EventKind::Exit(Exit { retry_in_ms: Some(delay.as_millis() as u64), ..exit }));
        // Between attempts the runner is the run's only process.
        context.set_holder(locks, context.holder(context.me.pid));
        if let Some(outcome) = wait_for_retry(context, locks, uptime() + delay) {
            let error = Some("the retry was cancelled".to_owned());
            return Exit {
                outcome,
                attempt: number,
                retry_cancelled: true,
                shutdown: context.signals.is_shutdown(),
                error,
                ..Exit::default()
            };
        }
        number += 1;
        delay = delay.saturating_mul(2).min(delay.max(MAX_RETRY_DELAY));
    }
}

/// Waits until the uptime given. Returns the run's outcome if it must end instead.
fn wait_for_retry(context: &mut RunContext, locks: &HeldLocks, until: Duration) -> Option<Outcome> {
    loop {
        let (now, lease_end) = (uptime(), locks.expiry().map(|expiry| expiry.term));
        if context.signals.is_stopping() {
            return Some(Outcome::Stopped);
        }
        if lease_end.is_some_and(|end| now >= end) {
            return Some(Outcome::LockLost);
        }
        if now >= until {
            return None;
        }
        context.wait(Some(lease_end.map_or(until, |end| end.min(until))), Some(locks));
    }
}

/// Logs the run's last exit and releases its locks.
fn finish(context: &mut RunContext, locks: HeldLocks, mut exit: Exit) -> EventKind {
    if exit.outcome == Outcome::LockLost {
        exit.error = locks.loss_reason().into_iter().chain(exit.error).reduce(|why, more| format!("{why}; {more}"));
    }
    // The exit is logged before the release, so that it precedes the next run's start in the log. It is reported after
    // the release, so that the daemon's next run finds the lock free.
    let event = context.event(EventKind::Exit(exit));
    let report = log_event(&context.state, &event);
    locks.release(&event);
    context.link.report(report);
    event.kind
}

/// Stays until the caller has all the reports, and deals with the output of detached processes.
///
/// Those would die of SIGPIPE if nobody read their pipes. A daemon's runner goes on reading them. A runner that a
/// person or script is waiting for must exit, so it passes the pipes to `solocron drain`.
fn deliver_rest(context: &mut RunContext) {
    context.link.finish();
    context.pipes.close_writers();
    if !context.link.is_to_daemon() {
        for pipe in context.pipes.take_readers() {
            let Ok(null) = File::options().write(true).open("/dev/null") else { continue };
            let argv = ["solocron", "drain"].map(OsString::from);
            let stdio = [pipe.as_fd(), null.as_fd(), null.as_fd()].map(Some);
            let drain = Spawn { argv: &argv, stdio, process_group: ProcessGroup::NewSession, ..Spawn::default() };
            // The run has ended and been logged, so there is nothing left to report a failure in.
            let _ = drain.start(SELF.as_ref());
        }
    }
    while context.link.has_backlog() || context.pipes.is_open() {
        context.wait(None, None);
        while let Reaped::Child { .. } = reap() {}
    }
}
