//! The daemon: it feeds the engine with time, edits, requests and runners' reports, and carries out its actions.
//!
//! It is a set of tasks on one thread. This file creates the shared handles, and gives each task those that it needs:
//!
//! - [`Scheduler`] owns the engine and the runs.
//! - [`LedgerSync`] reads the event log into the ledger, and [`EventFeed`] passes each event on to other tasks.
//! - [`Reporter`] has the console and the daemon's health.
//! - [`Children`] starts and reaps child processes.
//! - [`Disk`] is the thread that uses the state folder.
//!
//! Once the daemon has started, this thread waits for no disk and no other process. Other slow work goes to a thread of
//! its own or to a child process.

mod alerts;
mod boot;
mod children;
mod console;
mod disk;
mod event_feed;
mod fleet;
mod fleet_message;
mod idle_runners;
mod launch_queue;
mod launcher;
mod ledger_sync;
mod log_sync;
mod manual_runs;
mod on_behalf;
mod orphans;
mod pacer;
mod prestart;
mod readiness;
mod reload;
mod reload_handle;
mod renames;
mod reporter;
mod requests;
mod retention;
mod runs;
mod scheduler;
mod server;
mod shutdown;
mod state_lock;
mod supervisor;
mod systemd;
mod timers;
mod watchdog;
mod web;

use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;

use alerts::Alerts;
use anyhow::Result;
use children::Children;
use console::Console;
use disk::Disk;
use event_feed::EventFeed;
use fleet::Fleet;
use launch_queue::LaunchQueue;
use launcher::Launcher;
use ledger_sync::LedgerSync;
use orphans::Orphans;
use pacer::Pacer;
use reload::Reloader;
use reload_handle::ReloadHandle;
use reporter::Reporter;
use requests::RequestHandler;
use scheduler::Scheduler;
use shutdown::Shutdown;
use state_lock::{LockedState, StateLock};
use supervisor::Supervisor;
use tokio::task::spawn_local;

use crate::crontab::edits;
use crate::engine::{Engine, Input};
use crate::model::{Level, Milestone, Sources};
use crate::run::Cgroups;
use crate::schedule::tzdb_in_use;
use crate::state::{StateDir, checkpoint, pauses};
use crate::sys::proc::{self, ProcessId};
use crate::sys::{self, hostname, random_generator, signal};
use crate::table::{InvalidTable, Loaded};
use crate::units::count;
use crate::{loader, lock};

pub use console::{ConsoleOptions, open_log_file};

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
    crate::store::share_connections(&state);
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
        let lock = StateLock::acquire(&state)?;
        state_lock::wait_for_starting_runs(&state).await;
        let disk = Rc::new(Disk::start()?);
        let reporter = Rc::new(Reporter::new(&state, Console::start(options.console.clone())?, disk.clone()));
        let shutdown = start(state, lock, options, loaded, disk, &reporter).await?;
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
    disk: Rc<Disk>,
    reporter: &Rc<Reporter>,
) -> Result<Shutdown> {
    let Loaded { mut table, problems, watch: watched, retry, .. } = loaded;
    let Options { sources, listen, detach_runs, .. } = options;
    let (jobs, folder) = (count(table.jobs.len() as u64, "job"), state.root().display());
    let started = format!(
        "solocron {} started: {jobs}, state in {folder}, time zones {}",
        env!("CARGO_PKG_VERSION"),
        tzdb_in_use()
    );

    let checkpoint::Restored { mut ledger, follower, warning } = checkpoint::restore(&state)?;
    if let Some(time) = lock::last_taken_by_killed_runner(&state)? {
        // It may have been killed between starting its command and logging that.
        ledger.note_unlogged_start(time);
    }
    let absent_lines = edits::follow_last_daemon(&state, &mut table);
    let table = Arc::new(table);
    let engine = Engine::new(table.clone(), ledger, hostname(), random_generator());
    let events = Rc::new(EventFeed::new(follower));
    let children = Rc::new(Children::new()?);
    let launcher = Rc::new(Launcher::new(&state, children.clone()));
    let pacer = Rc::new(Pacer::new(launcher.clone()));
    let (to_fleet, for_fleet) = tokio::sync::mpsc::unbounded_channel();
    let (scheduler, to_launch) =
        Scheduler::start(&state, engine, launcher.clone(), events.clone(), disk.clone(), reporter.clone(), to_fleet)?;
    let ledger = LedgerSync::start(&state, scheduler.clone(), events.clone(), disk.clone(), reporter.clone());
    let orphans = Orphans::start(&state, scheduler.clone(), ledger.clone(), reporter.clone());
    let supervisor = Rc::new(Supervisor {
        scheduler: scheduler.clone(),
        launcher: launcher.clone(),
        ledger: ledger.clone(),
        events: events.clone(),
        orphans: orphans.clone(),
        reporter: reporter.clone(),
    });
    let (reloads, reload_requests) = ReloadHandle::new();
    reporter.milestone(Milestone::DaemonStarted, started);
    reporter.set_problems(problems);
    renames::announce(&state, &disk, reporter, &table);
    if let Some(warning) = warning {
        reporter.notice(Level::Warning, None, warning);
    }
    if let Some(problem) = Cgroups::find().problem() {
        reporter.notice(
            Level::Warning,
            None,
            format!("runs get no cgroup, although {} names one: {problem}", Cgroups::VARIABLE),
        );
    }
    // This comes before the feed first reads, so that the events of the recovery below cause alerts.
    let alerts =
        Alerts::start(&state, scheduler.clone(), events.clone(), children.clone(), disk.clone(), reporter.clone())?;
    // With its pauses unreadable the daemon would run what somebody has stopped for a reason.
    scheduler.input(Input::Pauses(pauses::load(&state)?));
    scheduler.input(Input::FleetPause(pauses::load_fleet(&state)?));
    let fleet = Fleet::start(&state, scheduler.clone(), alerts.clone(), disk.clone(), reporter.clone(), for_fleet);

    let requests = RequestHandler {
        state: state.clone(),
        sources: sources.clone(),
        scheduler: scheduler.clone(),
        ledger: ledger.clone(),
        supervisor: supervisor.clone(),
        reporter: reporter.clone(),
        reloads: reloads.clone(),
        children: children.clone(),
        alerts: alerts.clone(),
    };
    let locked_state = LockedState::open(lock, Rc::new(requests), disk.clone()).await?;
    web::start(&state, listen, scheduler.clone(), ledger.clone(), events.clone(), reporter.clone()).await?;
    let launch_queue = LaunchQueue {
        scheduler: scheduler.clone(),
        launcher: launcher.clone(),
        pacer: pacer.clone(),
        ledger: ledger.clone(),
        supervisor: supervisor.clone(),
        reporter: reporter.clone(),
        waiting: Default::default(),
        next_report: Default::default(),
    };
    spawn_local(Rc::new(launch_queue).run(to_launch));

    // The registry must have the runs of the last daemon before the first slot is decided.
    supervisor.wait_for_earlier_runners().await;
    while !ledger.read_log().await {
        tokio::time::sleep(std::time::Duration::from_millis(100)).await;
    }
    orphans.adopt().await;
    boot::follow(scheduler.clone(), children.clone()).await;
    fleet.wait_for_first_views().await;
    scheduler.input(Input::Start { boot: proc::container_boot_id() });
    fleet.note_start();
    // This takes up the runs that are owed another attempt.
    events.needs_read.notify_one();

    let reloader = Reloader::new(sources, watched, reload_requests, locked_state, scheduler.clone(), reporter.clone());
    spawn_local(scheduler.clone().run_timers());
    spawn_local(ledger.clone().follow_log());
    spawn_local(log_sync::run(state.clone(), events.clone(), reporter.clone()));
    spawn_local(prestart::run(scheduler.clone(), launcher, pacer));
    spawn_local(reloader.run(retry, absent_lines));
    spawn_local(readiness::run(scheduler.tables(), reporter.clone()));
    spawn_local(retention::run(state, scheduler.clone(), ledger.clone(), events, children.clone(), reporter.clone()));
    spawn_local(alerts.clone().run());
    spawn_local(systemd::run(scheduler.table().jobs.len(), reporter.clone()));
    sys::trim_heap();
    Ok(Shutdown { scheduler, ledger, disk, alerts, fleet, children, reloads, reporter: reporter.clone(), detach_runs })
}
