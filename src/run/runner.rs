//! A run from beginning to end: take the locks, make attempts until one is the last, log the exit, and release.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::acquire::{Acquired, acquire};
use super::attempt::Attempt;
use super::cgroups::Cgroups;
use super::context::RunContext;
use super::environment::Environment;
use super::launch::account_for;
use super::link::{Caller, Link};
use super::locks::{HeldLocks, Locks};
use super::pipes::Pipes;
use super::reports::Reports;
use super::signals::Signals;
use super::start::{CommandSetup, Host};
use super::tree::ProcessTree;
use super::waiting::{Interrupted, Step};
use crate::lock::LocalLock;
use crate::model::{EventKind, Exit, Job, Outcome, Overlap, RunSpec};
use crate::state::{Starting, StateDir, log};
use crate::sys::clock::{Timer, uptime};
use crate::sys::hostname;
use crate::sys::proc::ProcessId;
use crate::sys::signal::{Reaped, reap};
use crate::sys::spawn::{self, ProcessGroup};
use crate::sys::user::{self, Account};
use crate::sys::worker::{Pending, STALL_CHECK_INTERVAL, Worker};

/// The delay between attempts doubles up to this.
const MAX_RETRY_DELAY: Duration = Duration::from_secs(86_400);
/// How long a command that has been told to end still waits to write its events.
const UNWANTED_WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// A run that is ready to start. It can be made before its slot, and holds and claims nothing until [`Self::run`].
pub struct Runner {
    state: StateDir,
    job: Arc<Job>,
    signals: Signals,
    host: Host,
    me: ProcessId,
    timer: Timer,
    worker: Worker,
    identity: Pending<Result<Identity>>,
    starting: Option<Pending<Option<Starting>>>,
    program: String,
}

/// Whom the command runs as, and the variables that it then has.
struct Identity {
    account: Option<Account>,
    environment: Environment,
}

impl Runner {
    /// For a command that is itself the runner.
    pub fn in_this_process(state: StateDir, job: Arc<Job>, signals: Signals) -> Result<Self> {
        Self::new(state, job, signals, Host { cgroups: Cgroups::find(), command_oom_score: None }, false)
    }

    /// For a runner of the daemon. If it `is_early`, it uses the time to make taking the local lock fast.
    pub(super) fn for_daemon(
        state: StateDir,
        job: Arc<Job>,
        signals: Signals,
        host: Host,
        is_early: bool,
    ) -> Result<Self> {
        let mut runner = Self::new(state.clone(), job, signals, host, is_early)?;
        runner.starting = Some(runner.worker.submit(move || Starting::announce(&state)));
        Ok(runner)
    }

    fn new(state: StateDir, job: Arc<Job>, signals: Signals, host: Host, is_early: bool) -> Result<Self> {
        let me = ProcessId::me()?;
        let timer = Timer::on_uptime().context("cannot create the run's timer")?;
        let worker = Worker::start().context("cannot create a thread")?;
        let (for_lock, found_account) = std::sync::mpsc::channel();
        let identity = worker.submit({
            let (state, job) = (state.clone(), job.clone());
            move || Identity::look_up(&state, &job).inspect(|identity| drop(for_lock.send(identity.account.clone())))
        });
        if is_early && job.locking.overlap != Overlap::Allow {
            let (state, job) = (state.clone(), job.clone());
            worker.submit(move || Some(LocalLock::of(&state, &job, found_account.try_recv().ok()?.as_ref()).prepare()));
        }
        Ok(Self { program: job.program(), state, job, signals, host, me, timer, worker, identity, starting: None })
    }

    pub(super) fn id(&self) -> ProcessId {
        self.me
    }

    /// Carries out the run and returns its last event, or None if it was waiting for a daemon that has gone.
    pub fn run(self, spec: RunSpec, caller: Caller) -> Result<Option<EventKind>> {
        let Self { state, job, signals, host, me, timer, worker, identity, starting, program } = self;
        log_panics(&state, &spec, me);
        let foreground = if let Caller::Terminal(argv, _) = caller { Some(argv) } else { None };
        let (pipes, link) = (Pipes::new(spec.run, job.supervision.keep_output), Link::new(caller)?);
        let reports = Reports::default();
        let mut context =
            RunContext { state, job, spec, me, program, signals, timer, link, pipes, worker, reports, starting };
        let mut tree = ProcessTree::of_this_runner(context.spec.run);
        let found = Step::new(&context.job, "cannot look up its user").finish(&mut context, &identity);
        let last_event = match found.and_then(|found| Ok(found?)) {
            Ok(Identity { account, environment }) => {
                let mut locks = Locks::of(&context.state, &context.job, account.as_ref());
                match acquire(&mut context, &mut locks) {
                    Acquired::Granted(locks) => {
                        tree.trust(locks.proof(), account.as_ref().map(|account| account.uid));
                        let command = CommandSetup { account, environment, foreground, host };
                        let exit = make_attempts(&mut context, &command, &mut tree, &locks);
                        Some(finish(&mut context, *locks, exit))
                    }
                    Acquired::Skipped(skip) => Some(context.record(skip)),
                    Acquired::Abandoned => None,
                }
            }
            Err(interrupted) => {
                context.replace_busy_worker();
                Some(context.record(match interrupted {
                    Interrupted::Cancelled(reason) => EventKind::skip(reason, None),
                    Interrupted::Failed(error) => EventKind::failed(Outcome::SpawnFailed, format!("{error:#}")),
                }))
            }
        };
        deliver_rest(&mut context);
        tree.remove_empty_cgroups();
        Ok(last_event)
    }
}

impl Identity {
    fn look_up(state: &StateDir, job: &Job) -> Result<Self> {
        let account = account_for(job)?;
        let mut environment = Environment::base(job, account.as_ref());
        if !state.is_default && account.as_ref().is_none_or(|account| account.uid == user::uid()) {
            // So that `solocron lock` inside the run uses the same locks.
            environment.set("SOLOCRON_STATE_DIR", state.root());
        }
        Ok(Self { account, environment })
    }
}

/// Has a bug in the runner logged as the run's end. The daemon's runners have no standard error to say it on.
fn log_panics(state: &StateDir, spec: &RunSpec, runner: ProcessId) {
    let (state, spec, print) = (state.clone(), spec.clone(), std::panic::take_hook());
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        // The command's process has this hook too, until its exec.
        if std::process::id() as i32 == runner.pid {
            let error = format!("its runner crashed, which is a bug in solocron: {panic}").replace('\n', " ");
            let _ =
                log::append(&state, &spec.event(Timestamp::now(), hostname(), EventKind::failed(Outcome::Lost, error)));
        }
        std::process::abort();
    }));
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
        let holder = context.holder(context.me.pid);
        locks.set_holder(context, holder);
        if let Some(outcome) = wait_for_retry(context, locks, uptime() + delay) {
            let error = Some("the retry was cancelled".to_owned());
            return Exit {
                outcome,
                attempt: number,
                retry_cancelled: true,
                shutdown: context.signals.is_shutdown(),
                replaced: context.signals.is_replaced(),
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
        context.wait(Some(lease_end.map_or(until, |end| end.min(until))), [locks.expiry_changed(), None]);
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
    let append = context.append(&event);
    locks.release(context, &event);
    context.report_event(event, append)
}

/// Stays until all is written and the caller has all the reports, and deals with the output of detached processes.
///
/// Those would die of SIGPIPE if nobody read their pipes. A daemon's runner goes on reading them. A runner that a
/// person or script is waiting for must exit, so it passes the pipes to `solocron drain`.
fn deliver_rest(context: &mut RunContext) {
    context.link.finish();
    context.pipes.close_writers();
    if !context.link.is_to_daemon() {
        for pipe in context.pipes.take_readers() {
            let mut drain = spawn::own_program();
            drain.arg("drain").stdin(pipe).stdout(Stdio::null()).stderr(Stdio::null()).env_clear();
            // The run has ended and been logged, so there is nothing left to report a failure in.
            let _ = spawn::start(&mut drain, ProcessGroup::NewSession);
        }
    }
    context.flush_reports();
    let give_up_at = uptime() + UNWANTED_WRITE_TIMEOUT;
    loop {
        let has_written_all = context.worker.is_idle();
        context.report_disk_errors();
        if has_written_all && context.worker.is_idle() && !context.link.has_backlog() && !context.pipes.is_open() {
            return;
        }
        // A person who has asked for the end does not want to wait for a disk that hangs.
        let is_unwanted = !context.link.is_to_daemon() && context.signals.is_stopping();
        if is_unwanted && context.worker.is_stalled() && uptime() >= give_up_at {
            return;
        }
        context.wait(is_unwanted.then(|| uptime() + STALL_CHECK_INTERVAL), [None, None]);
        while let Reaped::Child { .. } = reap() {}
    }
}
