//! Drives the engine: passes it inputs, and carries out its actions.

use std::cell::{Cell, Ref, RefCell, RefMut};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use jiff::Timestamp;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use super::disk::Disk;
use super::event_feed::EventFeed;
use super::fleet_message::{Launch, ToFleet};
use super::launcher::{Launcher, RunnerProcess};
use super::reporter::Reporter;
use super::runs::Runs;
use super::timers::Timers;
use crate::control::{self, FromStore, Reply, Report};
use crate::engine::{Action, Engine, Input, Now};
use crate::model::{
    Event, EventKind, Exit, Holder, Job, Outcome, Reason, RunId, RunSpec, Status, StopMode, Table, Trigger, Wait,
};
use crate::state::{Follower, StateDir, log};
use crate::status;
use crate::sys::clock::uptime;
use crate::sys::hostname;

pub struct Scheduler {
    /// Used only on the disk's thread.
    log: Arc<Mutex<log::Writer<Event>>>,
    engine: RefCell<Engine>,
    runs: RefCell<Runs>,
    timers: Timers,
    launcher: Rc<Launcher>,
    events: Rc<EventFeed>,
    disk: Rc<Disk>,
    reporter: Rc<Reporter>,
    to_launch: mpsc::UnboundedSender<ToLaunch>,
    to_announce: mpsc::UnboundedSender<OwnEvent>,
    to_fleet: mpsc::UnboundedSender<ToFleet>,
    /// Whether any table of this daemon has had a job with a store.
    has_had_store: Cell<bool>,
    /// The table in force.
    table: watch::Sender<Arc<Table>>,
    /// Notified after each step of the engine, and when a run turns out to be stuck.
    changed: watch::Sender<()>,
}

/// Work for the [`super::launch_queue`].
pub enum ToLaunch {
    /// With the runner that was started ahead for it, if one was, and what its store has said, if it has one.
    Run(Box<Launch>, Option<RunnerProcess>, Option<FromStore>),
    /// The ledger must be saved before anything more is launched.
    Checkpoint,
}

/// One of the daemon's own events, on its way into the log.
struct OwnEvent {
    event: Event,
    /// Gives the error if it could not be written.
    append: Pin<Box<dyn Future<Output = Option<String>>>>,
    caller: Option<mpsc::Sender<Vec<u8>>>,
}

impl Scheduler {
    pub fn start(
        state: &StateDir,
        engine: Engine,
        launcher: Rc<Launcher>,
        events: Rc<EventFeed>,
        disk: Rc<Disk>,
        reporter: Rc<Reporter>,
        to_fleet: mpsc::UnboundedSender<ToFleet>,
    ) -> io::Result<(Rc<Self>, mpsc::UnboundedReceiver<ToLaunch>)> {
        let ((to_launch, launches), (to_announce, own_events)) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        reporter.console.set_table(engine.table().clone());
        let scheduler = Rc::new(Self {
            log: Arc::new(Mutex::new(log::Writer::new(state))),
            table: watch::Sender::new(engine.table().clone()),
            has_had_store: Cell::new(engine.table().jobs.iter().any(|job| job.has_store())),
            to_fleet,
            engine: RefCell::new(engine),
            runs: RefCell::default(),
            timers: Timers::new()?,
            launcher,
            events,
            disk,
            reporter,
            to_launch,
            to_announce,
            changed: watch::Sender::new(()),
        });
        spawn_local(scheduler.clone().announce_own_events(own_events));
        Ok((scheduler, launches))
    }

    /// Do not keep this borrow, or that of [`Self::runs`], across an `await` or another call of the scheduler.
    pub fn engine(&self) -> Ref<'_, Engine> {
        self.engine.borrow()
    }

    /// For changes to the ledger. Anything that can lead to an action goes through [`Self::input`].
    pub fn engine_mut(&self) -> RefMut<'_, Engine> {
        self.engine.borrow_mut()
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

    /// Whether a slot has come that the engine has not dealt with yet.
    pub fn has_slot_due(&self) -> bool {
        self.engine_mut().wake().wall.is_some_and(|at| at <= Timestamp::now())
    }

    /// Whether no run is running or about to.
    pub fn is_quiet(&self) -> bool {
        self.runs().active().next().is_none() && !self.launcher.has_prestarted()
    }

    /// The status of the jobs that are `wanted`, as far as the log has been read.
    pub fn status(&self, wanted: impl Fn(&Job) -> bool) -> Status {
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
    pub fn input(&self, input: Input) {
        if matches!(input, Input::Table(_) | Input::Shutdown) {
            self.launcher.cancel_prestarted();
        }
        if let Input::Table(table) = &input {
            self.has_had_store.update(|has| has || table.jobs.iter().any(|job| job.has_store()));
            self.reporter.console.set_table(table.clone());
            self.table.send_replace(table.clone());
        }
        if let Input::Holding(run, holder) = &input {
            self.tell_fleet(|| ToFleet::Holding(*run, holder.clone()));
        }
        let actions = self.engine_mut().step(Now { wall: Timestamp::now(), uptime: uptime() }, input);
        let mut stops = Vec::new();
        for action in actions {
            // The tasks that these channels lead to last as long as the daemon.
            match action {
                Action::Launch(job, spec) => {
                    let number = self.runs().set_unlaunched(spec.clone());
                    match job.has_store() {
                        true => self.tell_fleet(|| ToFleet::Claim(Launch { job, spec, number })),
                        false => self.launch(Launch { job, spec, number }, None),
                    }
                }
                Action::PassedOver { job, slots, uncertain } => {
                    self.tell_fleet(|| ToFleet::PassedOver { job, first: slots.first, uncertain });
                }
                Action::Checkpoint => drop(self.to_launch.send(ToLaunch::Checkpoint)),
                Action::Stop(run, mode) => stops.push((run, mode)),
                Action::Log(event) => self.log(event),
            }
        }
        // These come last, because they can step the engine again.
        for (run, mode) in stops {
            self.stop(run, mode);
        }
        let wake = self.engine_mut().wake();
        if let Err(error) = self.timers.set(wake) {
            self.reporter.abort(anyhow::Error::new(error).context("cannot set the timer, so no job could start"));
        }
        self.changed.send_replace(());
    }

    /// Puts a run in the launch queue.
    pub fn launch(&self, launch: Launch, from_store: Option<FromStore>) {
        let prestarted = self.launcher.take_prestarted(&launch.job);
        let _ = self.to_launch.send(ToLaunch::Run(launch.into(), prestarted, from_store));
    }

    /// The message is made only if there is a store.
    pub fn tell_fleet(&self, message: impl FnOnce() -> ToFleet) {
        if self.has_had_store.get() {
            let _ = self.to_fleet.send(message());
        }
    }

    /// Asks whoever supervises a run to stop it, or skips it if it has no runner yet.
    pub fn stop(&self, run: RunId, mode: StopMode) {
        let unlaunched = self.runs().unlaunched(run).cloned();
        let Some(spec) = unlaunched else { return self.runs().stop(run, mode) };
        if spec.trigger == Trigger::Always || spec.is_owed() && mode == StopMode::Leave {
            return self.take_back(run, Wait::Daemon, None, false);
        }
        let skip = match mode {
            StopMode::Pause => EventKind::skip(Reason::Paused, None),
            StopMode::Immediate | StopMode::Graceful => EventKind::stopped(),
            StopMode::Replace | StopMode::Hurried | StopMode::IfWaiting | StopMode::Leave => {
                EventKind::skip(Reason::Cancelled, None)
            }
        };
        self.end_unlaunched(&spec, skip);
    }

    /// Logs the end of a run that has no runner, and takes it out of the registry.
    pub fn end_unlaunched(&self, spec: &RunSpec, end: EventKind) {
        self.log(spec.event(Timestamp::now(), hostname(), end));
        self.end_run(spec.run);
    }

    /// See [`Input::Blocked`].
    pub fn take_back(&self, run: RunId, wait: Wait, holder: Option<Holder>, queued: bool) {
        self.runs().end(run);
        self.tell_fleet(|| ToFleet::Returned(run));
        self.input(Input::Blocked { run, wait, holder, queued });
    }

    /// Takes a run out of the registry, which frees its lock for the next.
    pub fn end_run(&self, run: RunId) {
        self.runs().end(run);
        self.tell_fleet(|| ToFleet::Ended(run));
        self.input(Input::Ended(run));
        // It may be owed another attempt.
        self.events.needs_read.notify_one();
    }

    pub fn mark_stuck(&self, run: RunId) {
        self.runs().set_stuck(run);
        self.changed.send_replace(());
    }

    /// Logs that an attempt's runner has died. Another attempt is owed if the job has retries left.
    pub fn log_lost(&self, spec: &RunSpec, cause: String) {
        let started = self.engine().ledger().open_runs().get(&spec.run).and_then(|open| match open.start.kind {
            EventKind::Start { attempt, .. } => Some(attempt),
            _ => None,
        });
        let attempt = started.unwrap_or(0).max(spec.attempt);
        let job = self.table().job(self.engine().ledger().present_name(&spec.job)).cloned();
        let delay =
            job.filter(|_| spec.trigger.has_slots()).and_then(|job| job.supervision.delay_before_retry(attempt));
        let retry_in_ms = delay.map(|delay| delay.as_millis() as u64);
        let exit = Exit { outcome: Outcome::Lost, attempt, retry_in_ms, error: Some(cause), ..Exit::default() };
        self.log(spec.event(Timestamp::now(), hostname(), EventKind::Exit(exit)));
    }

    /// Appends those of a dead runner's events that the log does not have after `position`.
    pub fn log_missing(&self, mut position: Follower, mut events: Vec<Event>) {
        let log = self.log.clone();
        let appended = self.disk.submit(move || {
            // If the log cannot be read, an event that is in it twice does less harm than one that is missing.
            let _ = position.read(|logged| events.retain(|event| *event != logged));
            let mut log = log.lock().expect("appending does not panic");
            events.into_iter().map(|event| (log.append(&event).is_ok(), event)).collect::<Vec<_>>()
        });
        let feed = self.events.clone();
        spawn_local(async move { appended.await.iter().for_each(|(was_logged, event)| feed.note(event, *was_logged)) });
    }

    fn log(&self, event: Event) {
        self.tell_fleet(|| ToFleet::Event(event.clone().into()));
        self.log_here(event);
    }

    /// Logs one of the daemon's own events, and sends it to the command that asked for the run, if one did.
    pub fn log_here(&self, event: Event) {
        let (log, line) = (self.log.clone(), event.clone());
        let append = move || log.lock().expect("appending does not panic").append_when_possible(&line);
        let append = Box::pin(self.disk.submit(append));
        let caller = self.runs().caller(event.run);
        if matches!(event.kind, EventKind::Skip(_) | EventKind::Exit(_)) {
            // While this event waits for the disk, its run must be neither taken up again nor logged as lost.
            self.engine_mut().ledger_mut().close(&event);
        }
        if event.kind.is_final() {
            self.runs().remove_caller(event.run);
        }
        let _ = self.to_announce.send(OwnEvent { event, append, caller });
    }

    /// Like a runner's, an event is announced once it is in the log, unless the disk has stalled.
    async fn announce_own_events(self: Rc<Self>, mut own_events: mpsc::UnboundedReceiver<OwnEvent>) {
        while let Some(OwnEvent { event, append, caller }) = own_events.recv().await {
            let unlogged = self.disk.unless_stalled(append).await.flatten();
            self.announce(&event, unlogged.as_deref());
            if let (Some(caller), Ok(frame)) =
                (caller, control::encode(&Reply::Report(Report::Event { event, unlogged })))
            {
                spawn_local(async move { caller.send(frame).await });
            }
        }
    }

    /// Shows an event that the daemon or a runner has just logged, and has the log read soon. `unlogged` is the error
    /// if the event could not be written.
    pub fn announce(&self, event: &Event, unlogged: Option<&str>) {
        if matches!(event.kind, EventKind::Exit(_)) && event.kind.is_final() {
            // The next run is decided before the log is read, and may depend on how this one went.
            self.engine_mut().ledger_mut().close(event);
        }
        self.reporter.console.event(event);
        self.reporter.set_fault("the event log", unlogged.map(str::to_owned));
        self.events.note(event, unlogged.is_none());
    }
}
