//! A run from beginning to end: take the locks, make attempts until one is the last, log the exit, and release.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::acquire::{NotStarted, acquire, give_back, not_started};
use super::cgroups::Cgroups;
use super::context::RunContext;
use super::environment::Environment;
use super::launch::account_for;
use super::link::{Caller, Link};
use super::locks::Locks;
use super::pipes::Pipes;
use super::reports::Reports;
use super::retries::make_attempts;
use super::signals::Signals;
use super::start::{CommandSetup, Host};
use super::store_lease::release_unless_daemon_does;
use super::tree::ProcessTree;
use super::waiting::{Interrupted, Step};
use crate::control::FromStore;
use crate::lock::LocalLock;
use crate::model::{EventKind, Job, Outcome, Overlap, RunSpec};
use crate::state::{Starting, StateDir, log};
use crate::store::{self, SharedLease};
use crate::sys::clock::{Timer, uptime};
use crate::sys::fd;
use crate::sys::hostname;
use crate::sys::proc::ProcessId;
use crate::sys::signal::{Reaped, reap};
use crate::sys::spawn::{self, ProcessGroup};
use crate::sys::user::{self, Account};
use crate::sys::worker::{Pending, STALL_CHECK_INTERVAL, Worker};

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
        store::share_connections(&state);
        let me = ProcessId::me()?;
        let timer = Timer::on_uptime().context("cannot create the run's timer")?;
        fd::make_room_for_high_copies();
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

    /// Carries out the run and returns its last event, or None if it has been given back to the daemon.
    pub fn run(self, spec: RunSpec, mut caller: Caller) -> Result<Option<EventKind>> {
        let Self { state, job, signals, host, me, timer, worker, identity, starting, program } = self;
        log_panics(&state, &spec, me);
        let foreground = if let Caller::Terminal(argv, _) = caller { Some(argv) } else { None };
        let (lease, store_error) = match &mut caller {
            Caller::Daemon(_, from_store) => match from_store.take() {
                Some(FromStore::Granted(grant)) => (Some(Arc::new(SharedLease::new(&job, *grant, true)?)), None),
                Some(FromStore::Unavailable(error)) => (None, Some(error)),
                None => (None, None),
            },
            Caller::Thread(_) | Caller::Terminal(..) => (None, None),
        };
        let (pipes, link) = (Pipes::new(spec.run, job.supervision.keep_output), Link::new(caller)?);
        let reports = Reports::default();
        let mut context = RunContext {
            state,
            job,
            spec,
            me,
            program,
            signals,
            timer,
            link,
            pipes,
            worker,
            reports,
            starting,
            lease,
            store_error,
        };
        let mut tree = ProcessTree::of_this_runner(context.spec.run);
        let found = Step::new(&context.job, "cannot look up its user").finish(&mut context, &identity);
        let result = match found.and_then(|found| Ok(found?)) {
            Ok(Identity { account, environment }) => {
                let mut locks = Locks::of(&context.state, &context.job, account.as_ref());
                acquire(&mut context, &mut locks).map(|locks| {
                    tree.trust(locks.proof(), account.as_ref().map(|account| account.uid));
                    make_attempts(
                        &mut context,
                        &CommandSetup { account, environment, foreground, host },
                        &mut tree,
                        locks,
                    )
                })
            }
            Err(interrupted) => {
                context.replace_busy_worker();
                Err(match interrupted {
                    Interrupted::Failed(error) => {
                        NotStarted::Settled(EventKind::failed(Outcome::SpawnFailed, format!("{error:#}")).into())
                    }
                    interrupted => not_started(&context, interrupted),
                })
            }
        };
        let last_event = match result {
            Ok(exit) => Some(exit),
            Err(NotStarted::Settled(event)) => Some(context.record(*event)),
            Err(NotStarted::Returned(wait, holder)) => {
                give_back(&mut context, wait, holder.map(|holder| *holder));
                None
            }
        };
        release_unless_daemon_does(&mut context);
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
