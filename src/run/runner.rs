//! A run from beginning to end: take the locks, make attempts until one is the last, log the exit, and release.

use std::os::unix::net::UnixStream;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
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
use super::resources::Resources;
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
use crate::sys::clock::uptime;
use crate::sys::hostname;
use crate::sys::proc::ProcessId;
use crate::sys::signal::{Reaped, reap};
use crate::sys::spawn::{self, ProcessGroup};
use crate::sys::user::{self, Account};
use crate::sys::worker::{Pending, STALL_CHECK_INTERVAL};

/// How long a command that has been told to end still waits to write its events.
const UNWANTED_WRITE_TIMEOUT: Duration = Duration::from_secs(5);

/// A run that is ready to start. It can be made before its slot, and holds and claims nothing until [`Self::run`].
pub struct Runner {
    state: StateDir,
    job: Arc<Job>,
    resources: Resources,
    identity: Pending<Result<Identity>>,
    starting: Option<Pending<Option<Starting>>>,
    program: String,
}

/// Whom the command runs as, and the variables that it then has.
struct Identity {
    account: Option<Account>,
    environment: Environment,
}

/// A run that has ended, or has been given back to the daemon.
struct Ended {
    last_event: Option<EventKind>,
    /// Set if the run has left nothing behind, so that this process can take another.
    reusable: Option<(Resources, UnixStream)>,
}

impl Runner {
    /// For a command that is itself the runner.
    pub fn in_this_process(state: StateDir, job: Arc<Job>, signals: Signals) -> Result<Self> {
        let resources = Resources::new(signals, Host { cgroups: Cgroups::find(), command_oom_score: None })?;
        Ok(Self::new(state, job, resources, false))
    }

    /// For a runner of the daemon. If it `is_early`, it uses the time to make taking the local lock fast.
    pub(super) fn for_daemon(state: StateDir, job: Arc<Job>, resources: Resources, is_early: bool) -> Self {
        let mut runner = Self::new(state.clone(), job, resources, is_early);
        runner.starting = Some(runner.resources.worker.submit(move || Starting::announce(&state)));
        runner
    }

    fn new(state: StateDir, job: Arc<Job>, resources: Resources, is_early: bool) -> Self {
        store::share_connections(&state);
        let worker = &resources.worker;
        let (for_lock, found_account) = std::sync::mpsc::channel();
        let identity = worker.submit({
            let (state, job) = (state.clone(), job.clone());
            move || Identity::look_up(&state, &job).inspect(|identity| drop(for_lock.send(identity.account.clone())))
        });
        if is_early && job.locking.overlap != Overlap::Allow {
            let (state, job) = (state.clone(), job.clone());
            worker.submit(move || Some(LocalLock::of(&state, &job, found_account.try_recv().ok()?.as_ref()).prepare()));
        }
        Self { program: job.program(), state, job, resources, identity, starting: None }
    }

    pub(super) fn id(&self) -> ProcessId {
        self.resources.me
    }

    /// Carries out the run and returns its last event, or None if it has been given back to the daemon.
    pub fn run(self, spec: RunSpec, caller: Caller) -> Result<Option<EventKind>> {
        Ok(self.carry_out(spec, caller)?.last_event)
    }

    /// Carries out the run, and returns what the next one needs, if this process can take another.
    pub(super) fn run_for_daemon(
        self,
        spec: RunSpec,
        socket: UnixStream,
        store: Option<FromStore>,
    ) -> Result<Option<(Resources, UnixStream)>> {
        Ok(self.carry_out(spec, Caller::Daemon(socket, store))?.reusable)
    }

    fn carry_out(self, spec: RunSpec, mut caller: Caller) -> Result<Ended> {
        let Self { state, job, resources, identity, starting, program } = self;
        let Resources { mut signals, host, me, timer, worker } = resources;
        signals.run = Some(spec.run);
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
            has_stale_record: false,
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
                        &CommandSetup { account, environment, foreground, host: &host },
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
        // A panic is no longer this run's.
        drop(std::panic::take_hook());
        let is_reusable = has_ended_cleanly(&context, last_event.as_ref()) && tree.is_gone();
        let RunContext { mut signals, timer, worker, link, .. } = context;
        signals.run = None;
        let socket = link.into_socket().filter(|_| is_reusable);
        Ok(Ended {
            last_event,
            reusable: socket.map(|socket| (Resources { signals, host, me, timer, worker }, socket)),
        })
    }
}

/// Whether the command has ended by itself, and both the log and the lock's record say so. Everywhere else, a runner that
/// is alive stands for a run that is not over.
fn has_ended_cleanly(context: &RunContext, last_event: Option<&EventKind>) -> bool {
    let has_exited = |event: &EventKind| matches!(event, EventKind::Exit(exit) if matches!(exit.outcome, Outcome::Success | Outcome::Failure));
    last_event.is_some_and(|event| event.is_final() && has_exited(event))
        && !context.reports.has_unlogged
        && !context.has_stale_record
        && context.signals.cancel_reason().is_none()
        // A store leaves threads and connections behind.
        && !context.job.has_store()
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
