//! The daemon's part in its fleet: a task for each store, which has that store's one connection.
//!
//! A task works in rounds. Each takes to the store, in one batch, all that has come up since the last: the `runs` to
//! claim and renew, the `reports` of what became of them, and what `jobs` have to account for. Every few seconds the `watcher` looks at what other
//! hosts have left unsettled. `deliveries` follows the fleet's alerts, and `outage` the store's own health.

mod backoff;
mod deliveries;
mod handles;
mod jobs;
mod outage;
mod reports;
mod round;
mod runs;
mod task;
mod task_handle;
mod unrecorded;
mod watcher;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use handles::Handles;
use task::StoreTask;
use task_handle::{TaskHandle, ToTask};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::alerts::Alerts;
use super::disk::Disk;
use super::fleet_message::ToFleet;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use crate::model::Job;
use crate::state::StateDir;
use crate::store;

/// How long a daemon that starts waits to learn of a `pause --all`.
const FIRST_VIEW_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a daemon that stops waits for its stores. It has only seconds.
const FLUSH_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Fleet {
    handles: Rc<Handles>,
    /// By [`store::key_of`].
    tasks: RefCell<HashMap<String, TaskHandle>>,
    has_started: Cell<bool>,
    messages: RefCell<mpsc::UnboundedReceiver<ToFleet>>,
}

impl Fleet {
    pub fn start(
        state: &StateDir,
        scheduler: Rc<Scheduler>,
        alerts: Rc<Alerts>,
        disk: Rc<Disk>,
        reporter: Rc<Reporter>,
        messages: mpsc::UnboundedReceiver<ToFleet>,
    ) -> Rc<Self> {
        let handles = Rc::new(Handles::new(state, scheduler, alerts, disk, reporter));
        let fleet = Rc::new(Self {
            handles,
            tasks: RefCell::default(),
            has_started: Cell::new(false),
            messages: messages.into(),
        });
        fleet.follow_table();
        spawn_local(fleet.clone().run());
        fleet
    }

    /// Passes each message and each new table on to the stores' tasks.
    async fn run(self: Rc<Self>) {
        let mut tables = self.handles.scheduler.tables();
        loop {
            tokio::select! {
                biased;
                _ = tables.changed() => self.follow_table(),
                Some(message) = std::future::poll_fn(|cx| self.messages.borrow_mut().poll_recv(cx)) => self.pass_on(message),
            }
        }
    }

    fn pass_on(&self, message: ToFleet) {
        match &message {
            ToFleet::Claim(launch) => self.task_for(&launch.job.clone()).send(ToTask::Message(message)),
            _ => self.send_to_all(|| ToTask::Message(message.clone())),
        }
    }

    fn follow_table(&self) {
        let table = self.handles.scheduler.table();
        let mut by_store = store::group_by_store(&table.jobs);
        for jobs in by_store.values() {
            self.task_for(&jobs[0]);
        }
        self.handles.keep_fleet_pauses(|key| by_store.contains_key(key));
        for (key, task) in self.tasks.borrow().iter() {
            task.send(ToTask::Table(table.clone(), by_store.remove(key).unwrap_or_default()));
        }
    }

    /// A task whose store has left the table stays, with no connection once it has nothing left to do.
    fn task_for(&self, job: &Arc<Job>) -> TaskHandle {
        let key = store::key_of(job).unwrap_or_default();
        let start =
            || StoreTask::start(self.handles.clone(), key.clone(), job.settings.clone(), self.has_started.get());
        self.tasks.borrow_mut().entry(key.clone()).or_insert_with(start).clone()
    }

    fn send_to_all(&self, message: impl Fn() -> ToTask) {
        self.tasks.borrow().values().for_each(|task| task.send(message()));
    }

    fn pass_on_pending(&self) {
        while let Ok(message) = self.messages.borrow_mut().try_recv() {
            self.pass_on(message);
        }
    }

    /// Only jobs with no store need this. The store itself refuses the others during a pause.
    pub async fn wait_for_first_views(&self) {
        if self.handles.scheduler.table().jobs.iter().any(|job| !job.has_store()) {
            self.ask_tasks(ToTask::TellWhenIdle, FIRST_VIEW_TIMEOUT).await;
        }
    }

    /// The engine has recovered, and takes the fleet's inputs from now on.
    pub fn note_start(&self) {
        self.has_started.set(true);
        self.pass_on_pending();
        self.send_to_all(|| ToTask::Started);
    }

    /// Waits until the stores have all that this daemon has to tell them. Returns false if one is too slow.
    pub async fn flush(&self) -> bool {
        self.pass_on_pending();
        self.send_to_all(|| ToTask::Stopping);
        self.ask_tasks(ToTask::TellWhenIdle, FLUSH_TIMEOUT).await
    }

    /// Goes on trying the stores that lack the end of a run, and after `time_limit` reports those runs. Their results may
    /// be nowhere else once this host has gone.
    pub async fn record_ends(&self, time_limit: Duration) {
        if !self.ask_tasks(ToTask::TellWhenRecorded, time_limit).await {
            self.ask_tasks(ToTask::ReportUnrecorded, FLUSH_TIMEOUT).await;
        }
    }

    /// Returns whether all have answered in time.
    async fn ask_tasks(&self, question: fn(oneshot::Sender<()>) -> ToTask, time_limit: Duration) -> bool {
        let ask = |task: &TaskHandle| {
            let (sender, answer) = oneshot::channel();
            task.send(question(sender));
            answer
        };
        let answers: Vec<_> = self.tasks.borrow().values().map(ask).collect();
        let all = async {
            for answer in answers {
                let _ = answer.await;
            }
        };
        timeout(time_limit, all).await.is_ok()
    }
}
