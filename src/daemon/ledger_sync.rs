//! Keeps the engine's ledger in step with the event log, and the checkpoint in step with the ledger.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use jiff::Timestamp;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::disk::Disk;
use super::event_feed::{Batch, EventFeed};
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use crate::engine::{Input, OpenRun};
use crate::model::{Event, Level, RunId, RunSpec};
use crate::state::{StateDir, checkpoint};
use crate::sys;
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;

/// How many events pass between checkpoints, at least. It bounds what a restart or `status` must read again.
const EVENTS_PER_CHECKPOINT: usize = 2000;
/// The log is read this long after an event, which gathers events and keeps the work away from the start of jobs.
const READ_DELAY: Duration = Duration::from_millis(50);
/// A save syncs files, and a healthy disk may take this long over one.
const SLOW_SAVE: Duration = Duration::from_secs(1);
/// How long a run that has logged its end may stay in the registry because its caller is slow to read its output.
const SLOW_CALLER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct LedgerSync {
    state: StateDir,
    scheduler: Rc<Scheduler>,
    events: Rc<EventFeed>,
    disk: Rc<Disk>,
    reporter: Rc<Reporter>,
    /// Those who wait for the next read. Each is told whether it succeeded.
    readers: RefCell<Vec<oneshot::Sender<bool>>>,
    has_reader: Notify,
    events_since_checkpoint: Cell<usize>,
    /// Notified when a runner that nobody was following has died, and may have left processes behind.
    pub may_have_orphans: Notify,
}

impl LedgerSync {
    pub fn start(
        state: &StateDir,
        scheduler: Rc<Scheduler>,
        events: Rc<EventFeed>,
        disk: Rc<Disk>,
        reporter: Rc<Reporter>,
    ) -> Rc<Self> {
        let sync = Rc::new(Self {
            state: state.clone(),
            scheduler,
            events,
            disk,
            reporter,
            readers: RefCell::default(),
            has_reader: Notify::new(),
            events_since_checkpoint: Cell::new(0),
            may_have_orphans: Notify::new(),
        });
        spawn_local(sync.clone().serve_readers());
        sync
    }

    /// The task that reads the log after events, and saves a checkpoint now and then.
    pub async fn follow_log(self: Rc<Self>) {
        loop {
            self.events.needs_read.notified().await;
            sleep(READ_DELAY).await;
            self.read_log().await;
            // A checkpoint's cost grows with the table, so a large table has fewer.
            if self.events_since_checkpoint.get() >= EVENTS_PER_CHECKPOINT.max(self.scheduler.table().jobs.len() * 2) {
                self.checkpoint().await;
            }
            if self.scheduler.is_quiet() {
                sys::trim_heap();
            }
        }
    }

    /// Brings the ledger up to date, and deals with each open run whose runner has gone: its next attempt is taken up,
    /// or it is logged as lost.
    /// Returns false if the disk has stalled or the log cannot be read.
    pub async fn read_log(&self) -> bool {
        if !self.read_new_events().await {
            return false;
        }
        let dead: Vec<RunId> = {
            let engine = self.scheduler.engine();
            let is_dead =
                |(run, open): &(&RunId, &OpenRun)| !engine.registry().contains(**run) && !open.runner.is_alive();
            engine.ledger().open_runs().iter().filter(is_dead).map(|(run, _)| *run).collect()
        };
        if dead.is_empty() {
            return true;
        }
        // A runner logs its exit before it exits, so only a read after its death shows that it logged none.
        if !self.read_new_events().await {
            return false;
        }
        for run in dead {
            let open = self.scheduler.engine().ledger().open_runs().get(&run).cloned();
            match open.filter(|_| !self.scheduler.engine().registry().contains(run)) {
                Some(OpenRun { start, retry_after: Some(_), .. }) if start.trigger.has_slots() => {
                    self.scheduler.input(Input::Retry(run));
                }
                Some(OpenRun { start, .. }) => {
                    let has_rebooted = start.time < Timestamp::now() - uptime();
                    let cause = if has_rebooted { "the machine went down" } else { "its runner was killed" };
                    self.scheduler.log_lost(&RunSpec::of(&start, Duration::ZERO), cause.into());
                    self.may_have_orphans.notify_one();
                }
                None => {}
            }
        }
        self.read_new_events().await
    }

    /// For a runner that has closed its socket, which it does a moment before it is gone.
    pub async fn read_log_once_exited(&self, runner: ProcessId) {
        while runner.is_alive() {
            sleep(READ_DELAY).await;
        }
        self.events.needs_read.notify_one();
    }

    /// Applies to the ledger all that has been logged up to now. Returns false if the disk has stalled or the log
    /// cannot be read. It is then applied as soon as it can be.
    pub async fn read_new_events(&self) -> bool {
        let (sender, has_succeeded) = oneshot::channel();
        self.readers.borrow_mut().retain(|reader| !reader.is_closed());
        self.readers.borrow_mut().push(sender);
        self.has_reader.notify_one();
        self.disk.unless_stalled(has_succeeded).await == Some(Ok(true))
    }

    /// Saves the ledger, with the position in the log that it has reached. If the disk has stalled, that goes on after
    /// this has returned.
    pub async fn checkpoint(&self) {
        self.read_new_events().await;
        self.scheduler.engine_mut().advance_marks();
        self.events_since_checkpoint.set(0);
        let snapshot =
            checkpoint::prepare(&self.state, self.scheduler.engine().ledger(), self.events.follower().cursor());
        let (saved, reporter) = (self.disk.submit(|| snapshot.save()), self.reporter.clone());
        let mut saved = spawn_local(async move {
            // Should this fail, the last checkpoint and the log still have everything but the jobs added since.
            if let Err(error) = saved.await {
                reporter.notice(Level::Warning, None, format!("{error:#}"));
            }
        });
        if tokio::time::timeout(SLOW_SAVE, &mut saved).await.is_err() {
            self.disk.unless_stalled(saved).await;
        }
    }

    /// The one task that reads, so that each event is applied once and in order.
    async fn serve_readers(self: Rc<Self>) {
        loop {
            self.has_reader.notified().await;
            let readers = self.readers.take();
            let read = self.events.read(&self.disk).await;
            self.reporter.set_fault("reading the log", read.as_ref().err().map(ToString::to_string));
            let has_succeeded = read.is_ok();
            match read {
                Ok(batch) => self.apply(batch),
                Err(_) => self.events.needs_read.notify_one(),
            }
            for reader in readers {
                let _ = reader.send(has_succeeded);
            }
        }
    }

    fn apply(&self, batch: Batch) {
        let mut engine = self.scheduler.engine_mut();
        let table = engine.table().clone();
        for event in &batch.events {
            if let Some(blocked) = engine.ledger_mut().apply(event) {
                self.reporter.blocked(blocked, &table);
            }
            if event.kind.is_final() {
                self.note_logged_end(event);
            }
        }
        for event in &batch.reported_ends {
            engine.ledger_mut().close(event);
        }
        drop(engine);
        self.events_since_checkpoint.update(|count| count + batch.events.len());
        let has_events = !batch.events.is_empty();
        self.events.publish(batch);
        if has_events {
            self.scheduler.input(Input::LogRead);
        }
    }

    fn note_logged_end(&self, event: &Event) {
        let (run, mut runs) = (event.run, self.scheduler.runs());
        let Some(runner) = runs.runner(run) else { return };
        runner.logged_end = Some(Box::new(event.clone()));
        if runs.caller(run).is_some() && !event.kind.is_lost() {
            // The runner's report of the end waits behind output that a caller such as a pager has not read. That
            // must not hold up the job's next run.
            let scheduler = self.scheduler.clone();
            spawn_local(async move {
                sleep(SLOW_CALLER_TIMEOUT).await;
                scheduler.end_run(run);
            });
        }
    }
}
