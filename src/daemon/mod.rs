//! The daemon: it feeds the engine with time, edits, requests and runners' reports, and carries out its actions.
//!
//! Everything is a task on one thread, sharing one [`Daemon`]. No task blocks: slow work goes to [`offload`] or to a
//! child process.

mod act;
mod alerts;
mod arming;
pub mod books;
mod children;
mod console;
mod crontab;
pub mod fleet;
mod output;
mod premises;
mod reload;
mod runners;
mod server;
mod shutdown;
mod survivors;
mod systemd;
pub mod upkeep;
mod web;

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use console::Console;
pub use console::ConsoleOptions;
use jiff::Timestamp;
pub use premises::remembered;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, broadcast, mpsc, oneshot, watch};
use tokio::task::spawn_local;

use crate::engine::{Engine, Input};
use crate::journal::{self, pauses};
use crate::model::{
    Event, Health, JobStatus, Level, Milestone, Name, Notice, Problem, RunId, Sources, StateDir, Status, Table,
};
use crate::schedule::tzdb_in_use;
use crate::sys;
use crate::sys::clock::Alarm;
use crate::sys::proc::{self, ProcessId};
use crate::sys::signal::{self, Signal};
use crate::table::{self, Loaded};
use crate::units::count;

#[derive(Default)]
pub struct Options {
    pub sources: Sources,
    pub console: ConsoleOptions,
    /// Overrides the table's `listen`.
    pub listen: Option<SocketAddr>,
    pub detach_runs: bool,
}

/// The main table is at fault, so the daemon does not start.
#[derive(Debug)]
pub struct InvalidTable(pub Vec<Problem>);

impl std::fmt::Display for InvalidTable {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "the table has {}", count(self.0.iter().filter(|problem| problem.is_error()).count() as u64, "error"))
    }
}

impl std::error::Error for InvalidTable {}

struct Daemon {
    state: StateDir,
    options: Options,
    since: Timestamp,
    console: Console,
    engine: RefCell<Engine>,
    books: RefCell<books::Books>,
    wall_alarm: AsyncFd<Alarm>,
    uptime_alarm: AsyncFd<Alarm>,
    children: children::Children,
    /// How to reach each run in the engine's registry.
    runs: RefCell<HashMap<RunId, runners::Handle>>,
    /// Runners that have been started ahead of their job's next slot.
    armed: RefCell<HashMap<Name, runners::Connection>>,
    /// The `solocron run` commands that wait on runs, fed with encoded frames.
    callers: RefCell<HashMap<RunId, mpsc::Sender<Vec<u8>>>>,
    /// What makes the daemon unhealthy, by subject.
    faults: RefCell<BTreeMap<&'static str, String>>,
    /// What is wrong with the files as they are now saved.
    problems: RefCell<Vec<Problem>>,
    /// The link to the status page, while it is served.
    page: RefCell<Option<String>>,
    alerts: OnceCell<Rc<alerts::Office>>,
    reloads: mpsc::UnboundedSender<reload::Asker>,
    /// The table in force.
    table: watch::Sender<Arc<Table>>,
    /// Changes whenever the daemon has read further in either log. The value counts the entries.
    log_grew: watch::Sender<u64>,
    /// Events that could not be written to the log.
    unlogged: broadcast::Sender<Event>,
    /// The engine has taken a step.
    stepped: watch::Sender<()>,
    log_is_ahead: Notify,
    /// Ends the daemon with an error. Its runs go on, for the next daemon to follow.
    fatal: mpsc::UnboundedSender<anyhow::Error>,
}

/// Runs until a signal ends it.
pub fn run(state: StateDir, options: Options) -> Result<()> {
    use Signal::*;
    // USR1 is only blocked, for runners to inherit it so.
    let signals = signal::listen([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2])?;
    sys::use_one_heap();
    sys::fd::hide_inherited();
    ProcessId::me()?;
    let mut loaded = table::load(&options.sources);
    loaded.require_store();
    if loaded.rejected {
        return Err(InvalidTable(loaded.problems).into());
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let (fatal, mut errors) = mpsc::unbounded_channel();
        let daemon = start(state, options, loaded, fatal).await?;
        let result = tokio::select! {
            result = shutdown::serve(&daemon, sys::fd::watched(signals)?) => result,
            Some(error) = errors.recv() => Err(error),
        };
        daemon.console.flush();
        result
    })
}

async fn start(
    state: StateDir,
    options: Options,
    loaded: Loaded,
    fatal: mpsc::UnboundedSender<anyhow::Error>,
) -> Result<Rc<Daemon>> {
    let Loaded { table, problems, watch: watched, retry, .. } = loaded;
    let table = Arc::new(table);
    let premises = premises::Premises::claim(&state).await?;
    let (books, engine) = books::open(&state, table.clone());
    let (reloads, askers) = mpsc::unbounded_channel();
    let daemon = Rc::new(Daemon {
        since: Timestamp::now(),
        console: Console::start(options.console)?,
        engine: RefCell::new(engine),
        books: RefCell::new(books),
        wall_alarm: sys::fd::watched(Alarm::on_wall_clock()?)?,
        uptime_alarm: sys::fd::watched(Alarm::on_uptime()?)?,
        children: children::Children::new()?,
        runs: RefCell::default(),
        armed: RefCell::default(),
        callers: RefCell::default(),
        faults: RefCell::default(),
        problems: RefCell::default(),
        page: RefCell::default(),
        alerts: OnceCell::new(),
        reloads,
        table: watch::Sender::new(table.clone()),
        log_grew: watch::Sender::new(0),
        unlogged: broadcast::Sender::new(64),
        stepped: watch::Sender::new(()),
        log_is_ahead: Notify::new(),
        fatal,
        state,
        options,
    });
    let jobs = count(table.jobs.len() as u64, "job");
    let (version, folder) = (env!("CARGO_PKG_VERSION"), daemon.state.root().display());
    daemon.milestone(
        Milestone::DaemonStarted,
        format!("solocron {version} started: {jobs}, state in {folder}, time zones {}", tzdb_in_use()),
    );
    daemon.report_problems(problems);
    // With its pauses unreadable the daemon would run what somebody has stopped for a reason.
    daemon.input(Input::Pauses(pauses::load(&daemon.state)?));
    let premises = premises.open(&daemon)?;
    web::start(&daemon)?;
    runners::await_earlier(&daemon).await;
    daemon.read_log();
    survivors::adopt_all(&daemon).await;
    daemon.input(Input::Start { boot: proc::container_boot_id() });

    spawn_local(act::tick(daemon.clone()));
    spawn_local(books::follow(daemon.clone()));
    spawn_local(arming::serve(daemon.clone()));
    spawn_local(reload::serve(daemon.clone(), premises, watched, retry, askers));
    spawn_local(fleet::serve(daemon.clone()));
    spawn_local(upkeep::serve(daemon.clone()));
    spawn_local(alerts::serve(daemon.clone()));
    spawn_local(systemd::serve(daemon.clone()));
    sys::shrink();
    Ok(daemon)
}

impl Daemon {
    fn table(&self) -> Arc<Table> {
        self.table.borrow().clone()
    }

    fn abort(&self, error: anyhow::Error) {
        // With no receiver the daemon is already ending.
        let _ = self.fatal.send(error);
    }

    fn notice(&self, level: Level, job: Option<&Name>, message: impl Into<String>) {
        self.console.notice(&Notice::new(level, job, message));
    }

    fn milestone(&self, milestone: Milestone, message: String) {
        let level = if milestone == Milestone::TableRejected { Level::Error } else { Level::Info };
        let notice = Notice { milestone: Some(milestone), ..Notice::new(level, None, message) };
        self.console.notice(&notice);
        // A log that cannot be written is reported with the next event.
        let _ = journal::append(&self.state, &notice);
        self.log_grew.send_modify(|entries| *entries += 1);
    }

    /// Sets or clears a cause of ill health, and says so when that is news.
    fn fault(&self, subject: &'static str, cause: Option<String>) {
        let mut faults = self.faults.borrow_mut();
        match cause {
            Some(cause) if faults.insert(subject, cause.clone()).is_none() => self.notice(Level::Error, None, cause),
            None if faults.remove(subject).is_some() => {
                self.notice(Level::Info, None, format!("{subject} works again"))
            }
            _ => {}
        }
    }

    fn health(&self) -> Health {
        let faults = self.faults.borrow().values().cloned().collect();
        // A table with more problems than this would not fit a message, and `check` lists them all.
        let mut problems = self.problems.borrow().clone();
        problems.sort_by_key(|problem| !problem.is_error());
        problems.truncate(200);
        Health {
            pid: Some(std::process::id()),
            since: Some(self.since),
            faults,
            problems,
            page: self.page.borrow().clone(),
        }
    }

    /// The status of the jobs that are `wanted`, as this host knows it.
    fn status(self: &Rc<Self>, wanted: impl Fn(&crate::model::Job) -> bool) -> Status {
        self.read_log();
        let jobs: Vec<JobStatus> = self.engine.borrow().status(Timestamp::now(), wanted, ProcessId::is_alive);
        Status { daemon: self.health(), jobs }
    }
}

/// Does blocking work on a thread of its own. While no thread can be had, it waits for one.
async fn offload<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    let (done, result) = oneshot::channel();
    // The work is handed over once the thread exists, since a failed spawn would swallow it.
    loop {
        let (hand_over, take) = oneshot::channel::<Box<dyn FnOnce() + Send>>();
        if std::thread::Builder::new().spawn(move || take.blocking_recv().map(|work| work())).is_ok() {
            let _ = hand_over.send(Box::new(move || drop(done.send(work()))));
            return result.await.expect("offloaded work does not panic");
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
