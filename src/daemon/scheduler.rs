//! Drives the engine: passes it inputs, carries out its actions, and keeps its ledger in step with the event log.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::event_feed::EventFeed;
use super::launcher::Launcher;
use super::reporter::Reporter;
use super::runs::Runs;
use super::timers::Timers;
use crate::control::{self, Reply, Report};
use crate::engine::{Action, Engine, Input, Now, OpenRun};
use crate::model::{Event, EventKind, Job, Level, Outcome, RunId, RunSpec, Status, Table};
use crate::state::{StateDir, checkpoint, log};
use crate::status;
use crate::sys::clock::uptime;
use crate::sys::{self, hostname};

/// How many events pass between checkpoints, at least. It bounds what a restart or `status` must read again.
const EVENTS_PER_CHECKPOINT: usize = 2000;
/// The log is read this long after an event, which gathers events and keeps the work away from the start of jobs.
const LOG_READ_DELAY: Duration = Duration::from_millis(50);
/// How long a run that has logged its end may stay in the registry because its caller is slow to read its output.
const SLOW_CALLER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Scheduler {
    state: StateDir,
    engine: RefCell<Engine>,
    runs: RefCell<Runs>,
    timers: Timers,
    launcher: Rc<Launcher>,
    events: Rc<EventFeed>,
    log: RefCell<log::Writer<Event>>,
    reporter: Rc<Reporter>,
    to_supervise: mpsc::UnboundedSender<ToSupervise>,
    /// The table in force.
    table: watch::Sender<Arc<Table>>,
    /// Notified after each step of the engine, and when a run turns out to be stuck.
    changed: watch::Sender<()>,
    ledger_sync: LedgerSync,
}

/// How far the ledger is behind the log, and the checkpoint behind the ledger.
#[derive(Default)]
struct LedgerSync {
    log_has_grown: Notify,
    /// The last events of runs, as they were reported. See [`crate::engine::Ledger::close`].
    reported_ends: RefCell<Vec<Event>>,
    events_since_checkpoint: Cell<usize>,
}

/// Work for the [`super::supervisor::Supervisor`].
pub enum ToSupervise {
    Launched {
        socket: std::os::unix::net::UnixStream,
        job: Arc<Job>,
        spec: RunSpec,
    },
    /// A runner that nobody was following has died, and may have left processes behind.
    Orphans,
}

impl Scheduler {
    pub fn new(
        state: &StateDir,
        engine: Engine,
        launcher: Rc<Launcher>,
        events: Rc<EventFeed>,
        reporter: Rc<Reporter>,
    ) -> io::Result<(Rc<Self>, mpsc::UnboundedReceiver<ToSupervise>)> {
        let (to_supervise, receiver) = mpsc::unbounded_channel();
        let scheduler = Self {
            state: state.clone(),
            table: watch::Sender::new(engine.table().clone()),
            engine: RefCell::new(engine),
            runs: RefCell::default(),
            timers: Timers::new()?,
            launcher,
            events,
            log: RefCell::new(log::Writer::new(state)),
            reporter,
            to_supervise,
            changed: watch::Sender::new(()),
            ledger_sync: LedgerSync::default(),
        };
        Ok((Rc::new(scheduler), receiver))
    }

    /// Do not keep this borrow, or that of [`Self::runs`], across an `await` or another call of the scheduler.
    pub fn engine(&self) -> Ref<'_, Engine> {
        self.engine.borrow()
    }

    pub fn runs(&self) -> RefMut<'_, Runs> {
        self.runs.borrow_mut()
    }

    pub fn table(&self) -> Arc<Table> {
        self.table.borrow().clone()
    }

    /// The table in force, and each that replaces it.
    pub fn tables(&self) -> watch::Receiver<Arc<Table>> {
        self.table.subscribe()
    }

    /// A receiver that is notified whenever the engine or the runs may have changed.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub fn new_run(&self) -> RunId {
        self.engine.borrow_mut().new_run()
    }

    /// Whether a slot has come that the engine has not dealt with yet.
    pub fn has_slot_due(&self) -> bool {
        self.engine.borrow_mut().wake().wall.is_some_and(|at| at <= Timestamp::now())
    }

    /// The status of the jobs that are `wanted`, as this host knows it.
    pub fn status(self: &Rc<Self>, wanted: impl Fn(&Job) -> bool) -> Status {
        self.read_log();
        status::assemble(&self.engine(), self.reporter.health(), wanted)
    }

    /// The task that ticks the engine whenever it has asked to be woken.
    pub async fn run_timers(self: Rc<Self>) {
        loop {
            match self.timers.expiry().await {
                Ok(()) => self.input(Input::Tick),
                Err(error) => return self.reporter.abort(anyhow::Error::new(error).context("cannot read the timer")),
            }
        }
    }

    /// Steps the engine, and carries out its actions.
    pub fn input(self: &Rc<Self>, input: Input) {
        if matches!(input, Input::Table(_) | Input::Shutdown) {
            self.launcher.cancel_prestarted();
        }
        if let Input::Table(table) = &input {
            self.table.send_replace(table.clone());
        }
        let actions = self.engine.borrow_mut().step(Now { wall: Timestamp::now(), uptime: uptime() }, input);
        let burst_size = actions.iter().filter(|action| matches!(action, Action::Launch(..))).count() as u32;
        let mut not_launched = Vec::new();
        for action in actions {
            match action {
                Action::Launch(job, spec) => {
                    let run = spec.run;
                    if !self.launch(job, spec, burst_size) {
                        not_launched.push(run);
                    }
                }
                Action::Stop(run, mode) => self.runs().stop(run, mode),
                Action::Log(event) => self.log(event),
                Action::Checkpoint => self.checkpoint(),
            }
        }
        for run in not_launched {
            self.input(Input::Ended(run));
        }
        let wake = self.engine.borrow_mut().wake();
        if let Err(error) = self.timers.set(wake) {
            self.reporter.abort(anyhow::Error::new(error).context("cannot set the timer, so no job could start"));
        }
        self.changed.send_replace(());
    }

    /// Takes a run out of the registry, which frees its lock for the next.
    pub fn end_run(self: &Rc<Self>, run: RunId) {
        self.runs().end(run);
        self.input(Input::Ended(run));
    }

    pub fn mark_stuck(&self, run: RunId) {
        if let Some(runner) = self.runs().runner(run) {
            runner.is_stuck = true;
        }
        self.changed.send_replace(());
    }

    /// Returns false, and logs the run's end, if no runner could be started.
    fn launch(&self, job: Arc<Job>, spec: RunSpec, burst_size: u32) -> bool {
        match self.launcher.launch(&job, &spec, burst_size) {
            Ok(runner) => {
                self.runs().set_runner(spec.run, runner.id);
                self.supervise(ToSupervise::Launched { socket: runner.socket, job, spec });
                self.reporter.set_fault("starting runs", None);
                true
            }
            Err(error) => {
                let message = format!("cannot start a runner: {error:#}");
                self.reporter.set_fault("starting runs", Some(message.clone()));
                self.log_failure(&spec, Outcome::SpawnFailed, message);
                false
            }
        }
    }

    fn supervise(&self, work: ToSupervise) {
        // The supervisor's task lasts as long as the daemon.
        let _ = self.to_supervise.send(work);
    }

    /// Logs the end of a run whose runner has died without logging one.
    pub fn log_lost(&self, spec: &RunSpec) {
        self.log_failure(spec, Outcome::Lost, "its runner was killed, or the machine went down".into());
    }

    fn log_failure(&self, spec: &RunSpec, outcome: Outcome, error: String) {
        self.log(spec.event(Timestamp::now(), hostname(), EventKind::failed(outcome, error)));
    }

    /// Logs one of the daemon's own events, and sends it to the command that asked for the run, if one did.
    fn log(&self, event: Event) {
        let unlogged = self.log.borrow_mut().append(&event).err().map(|error| format!("{error:#}"));
        self.announce(&event, unlogged.as_deref());
        let Some(caller) = self.runs().caller(event.run) else { return };
        if event.kind.is_final() {
            self.runs().remove_caller(event.run);
        }
        if let Ok(frame) = control::encode(&Reply::Report(Report::Event { event, unlogged })) {
            spawn_local(async move { caller.send(frame).await });
        }
    }

    /// Shows an event that the daemon or a runner has just logged, and has the log read soon. `unlogged` is the error
    /// if the event could not be written.
    pub fn announce(&self, event: &Event, unlogged: Option<&str>) {
        self.reporter.console.event(event);
        self.reporter.set_fault("the event log", unlogged.map(str::to_owned));
        if unlogged.is_some() {
            self.events.add_unlogged(event.clone());
        } else if event.kind.is_final() {
            self.ledger_sync.reported_ends.borrow_mut().push(event.clone());
        }
        self.ledger_sync.log_has_grown.notify_one();
    }

    /// The task that reads the log after events, and saves a checkpoint now and then.
    pub async fn follow_log(self: Rc<Self>) {
        loop {
            self.ledger_sync.log_has_grown.notified().await;
            sleep(LOG_READ_DELAY).await;
            self.read_log();
            self.reporter.set_fault("syncing the log", log::sync(&self.state).err().map(|error| error.to_string()));
            // A checkpoint's cost grows with the table, so a large table has fewer.
            if self.ledger_sync.events_since_checkpoint.get() >= EVENTS_PER_CHECKPOINT.max(self.table().jobs.len() * 2)
            {
                self.checkpoint();
            }
            if self.runs().active().next().is_none() && !self.launcher.has_prestarted() {
                sys::trim_heap();
            }
        }
    }

    /// Brings the ledger up to date, and logs as lost each run whose runner has died while nobody was following it.
    pub fn read_log(self: &Rc<Self>) {
        self.read_new_events();
        let is_dead = |(run, open): &(&RunId, &OpenRun)| !self.runs().is_active(**run) && !open.runner.is_alive();
        let dead: Vec<RunId> = self.engine().ledger().open_runs().iter().filter(is_dead).map(|(run, _)| *run).collect();
        if dead.is_empty() {
            return;
        }
        // A runner logs its exit before it exits, so only a read after its death shows that it logged none.
        if !self.read_new_events() {
            return;
        }
        for run in dead {
            let spec =
                self.engine().ledger().open_runs().get(&run).map(|open| RunSpec::of(&open.start, Duration::ZERO));
            if let Some(spec) = spec {
                self.log_lost(&spec);
                self.supervise(ToSupervise::Orphans);
            }
        }
        self.read_new_events();
    }

    /// Applies the log's new events to the ledger. Returns false if the log cannot be read, which is tried again soon.
    pub fn read_new_events(self: &Rc<Self>) -> bool {
        let mut engine = self.engine.borrow_mut();
        let events = self.events.read(|event| {
            if let Some(blocked) = engine.ledger_mut().apply(event) {
                self.reporter.blocked(blocked);
            }
            if event.kind.is_final() {
                self.note_logged_end(event.run);
            }
        });
        self.reporter.set_fault("reading the log", events.as_ref().err().map(io::Error::to_string));
        let Ok(events) = events else {
            self.ledger_sync.log_has_grown.notify_one();
            return false;
        };
        for event in self.ledger_sync.reported_ends.take() {
            engine.ledger_mut().close(&event);
        }
        self.ledger_sync.events_since_checkpoint.update(|count| count + events);
        true
    }

    fn note_logged_end(self: &Rc<Self>, run: RunId) {
        let mut runs = self.runs();
        let Some(runner) = runs.runner(run) else { return };
        runner.has_logged_end = true;
        if runs.caller(run).is_some() {
            // The runner's report of the end waits behind output that a caller such as a pager has not read. That
            // must not hold up the job's next run.
            let scheduler = self.clone();
            spawn_local(async move {
                sleep(SLOW_CALLER_TIMEOUT).await;
                scheduler.end_run(run);
            });
        }
    }

    /// See [`Engine::note_clean_stop`].
    pub fn note_clean_stop(&self) {
        self.engine.borrow_mut().note_clean_stop();
    }

    /// Saves the ledger, with the position in the log that it has reached.
    pub fn checkpoint(self: &Rc<Self>) {
        self.read_new_events();
        self.engine.borrow_mut().advance_marks();
        self.ledger_sync.events_since_checkpoint.set(0);
        // Should this fail, the last checkpoint and the log still have everything but the jobs added since.
        if let Err(error) =
            checkpoint::prepare(&self.state, self.engine().ledger(), self.events.follower().cursor()).save()
        {
            self.reporter.notice(Level::Warning, None, format!("{error:#}"));
        }
    }
}
