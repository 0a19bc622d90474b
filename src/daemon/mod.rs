//! The daemon: it feeds the engine with time, edits, requests and runners' reports, and carries out its actions.
//!
//! It is a set of tasks on one thread. This file creates the shared handles, and gives each task those that it needs:
//!
//! - [`Scheduler`] owns the engine and the runs.
//! - [`EventFeed`] reads the event log, once for every task that reacts to events.
//! - [`Reporter`] has the console and the daemon's health.
//! - [`Children`] starts and reaps child processes.
//!
//! Slow work goes to a thread of its own or to a child process. What still blocks this thread is reading and writing the
//! state folder's log and checkpoints, starting a runner, and sending it its job.

mod alerts;
mod children;
mod console;
mod event_feed;
mod launcher;
mod output;
mod prestart;
mod reload;
mod reload_handle;
mod reporter;
mod requests;
mod retention;
mod runs;
mod scheduler;
mod server;
mod shutdown;
mod state_lock;
mod stores;
mod supervisor;
mod systemd;
mod timers;
mod web;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use alerts::Alerts;
use anyhow::Result;
use children::Children;
use console::Console;
use event_feed::EventFeed;
use launcher::Launcher;
use reload::Reloader;
use reload_handle::ReloadHandle;
use reporter::Reporter;
use requests::RequestHandler;
use scheduler::Scheduler;
use shutdown::Shutdown;
use state_lock::{LockedState, StateLock};
use supervisor::Supervisor;
use tokio::task::spawn_local;

use crate::engine::{Engine, Input};
use crate::loader;
use crate::model::{Level, Milestone, Sources};
use crate::schedule::tzdb_in_use;
use crate::state::{StateDir, checkpoint, pauses};
use crate::sys::proc::{self, ProcessId};
use crate::sys::{self, hostname, random_generator, signal};
use crate::table::{InvalidTable, Loaded};
use crate::units::count;

pub use console::ConsoleOptions;

#[derive(Default)]
pub struct Options {
    pub sources: Sources,
    pub console: ConsoleOptions,
    /// Overrides the table's `listen`.
    pub listen: Option<SocketAddr>,
    pub detach_runs: bool,
}

/// Runs until a signal ends it.
pub fn run(state: StateDir, options: Options) -> Result<()> {
    use crate::sys::signal::Signal::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
    // The daemon ignores USR1. It is listed so that runners start with it blocked, and none is killed by an early one.
    let signals = signal::listen([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    sys::use_one_heap();
    sys::fd::hide_inherited();
    // This fails early, and with the cause, if /proc is not mounted.
    ProcessId::me()?;
    let mut loaded = loader::load(&options.sources);
    loaded.require_store();
    if loaded.rejected {
        return Err(InvalidTable(loaded.problems).into());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let lock = StateLock::acquire(&state).await?;
        let reporter = Rc::new(Reporter::new(&state, Console::start(options.console)?));
        let shutdown = start(state, lock, options, loaded, &reporter).await?;
        let result = tokio::select! {
            result = shutdown.run(sys::fd::watched(signals)?) => result,
            error = reporter.fatal_error() => Err(error),
        };
        reporter.console.flush();
        result
    })
}

/// Recovers from the last daemon, and starts every task.
async fn start(
    state: StateDir,
    lock: StateLock,
    options: Options,
    loaded: Loaded,
    reporter: &Rc<Reporter>,
) -> Result<Shutdown> {
    let Loaded { table, problems, watch: watched, retry, .. } = loaded;
    let Options { sources, listen, detach_runs, .. } = options;
    let (jobs, folder) = (count(table.jobs.len() as u64, "job"), state.root().display());
    let started = format!(
        "solocron {} started: {jobs}, state in {folder}, time zones {}",
        env!("CARGO_PKG_VERSION"),
        tzdb_in_use()
    );

    let checkpoint::Restored { ledger, follower, warning } = checkpoint::restore(&state)?;
    let engine = Engine::new(Arc::new(table), ledger, hostname(), random_generator());
    let events = Rc::new(EventFeed::new(follower));
    let children = Rc::new(Children::new()?);
    let launcher = Rc::new(Launcher::new(&state, children.clone()));
    let (scheduler, to_supervise) = Scheduler::new(&state, engine, launcher.clone(), events.clone(), reporter.clone())?;
    let supervisor = Rc::new(Supervisor::new(&state, scheduler.clone(), reporter.clone()));
    let (reloads, reload_requests) = ReloadHandle::new();
    reporter.milestone(Milestone::DaemonStarted, started);
    reporter.set_problems(problems);
    if let Some(warning) = warning {
        reporter.notice(Level::Warning, None, warning);
    }
    // This comes before the feed first reads, so that the events of the recovery below cause alerts.
    let alerts = Alerts::start(&state, scheduler.tables(), events.clone(), children.clone(), reporter.clone())?;
    // With its pauses unreadable the daemon would run what somebody has stopped for a reason.
    scheduler.input(Input::Pauses(pauses::load(&state)?));

    let requests = RequestHandler {
        state: state.clone(),
        sources: sources.clone(),
        scheduler: scheduler.clone(),
        supervisor: supervisor.clone(),
        reporter: reporter.clone(),
        reloads: reloads.clone(),
    };
    let locked_state = LockedState::open(lock, Rc::new(requests))?;
    web::start(&state, listen, scheduler.clone(), events.clone(), reporter.clone())?;
    spawn_local(supervisor.clone().run(to_supervise));

    // The registry must have the runs of the last daemon before the first slot is decided.
    supervisor.wait_for_earlier_runners().await;
    scheduler.read_log();
    supervisor.adopt_orphans().await;
    scheduler.input(Input::Start { boot: proc::container_boot_id() });

    let reloader = Reloader::new(sources, watched, reload_requests, locked_state, scheduler.clone(), reporter.clone());
    spawn_local(scheduler.clone().run_timers());
    spawn_local(scheduler.clone().follow_log());
    spawn_local(prestart::run(scheduler.clone(), launcher));
    spawn_local(reloader.run(retry));
    spawn_local(stores::run(scheduler.clone(), reporter.clone()));
    spawn_local(retention::run(state, scheduler.clone(), events, children.clone(), reporter.clone()));
    spawn_local(alerts.clone().run());
    spawn_local(systemd::run(scheduler.table().jobs.len(), reporter.clone()));
    sys::trim_heap();
    Ok(Shutdown { scheduler, alerts, children, reloads, reporter: reporter.clone(), detach_runs })
}
