//! Feeds the [`Notifier`] with events, and runs `solocron deliver` for each notification that is due.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::children::Children;
use super::disk::Disk;
use super::event_feed::EventFeed;
use super::fleet_message::ToFleet;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use crate::model::{Job, Level, Name, Table, TestReport};
use crate::notify::{
    Delivery, DeliveryOutput, DeliveryRequest, Failure, Notification, Notifier, StoreNews, TestAlert, TestScope,
    test_alerts,
};
use crate::state::{Snapshot, StateDir};
use crate::sys::clock::uptime;
use crate::sys::proc::Process;
use crate::sys::signal::Signal;
use crate::sys::spawn::{self, ProcessGroup};
use crate::sys::thread::run_blocking;
use crate::units::count;

/// `solocron deliver` has shorter limits of its own. This one is for a name look-up that hangs.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(120);
/// How long deliveries get at shutdown. It is what is left of `docker stop`'s ten seconds after the runs have ended.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Alerts {
    notifier: Rc<RefCell<Notifier>>,
    tables: watch::Receiver<Arc<Table>>,
    new_events: watch::Receiver<u64>,
    outbox_changed: watch::Sender<()>,
    scheduler: Rc<Scheduler>,
    events: Rc<EventFeed>,
    children: Rc<Children>,
    disk: Rc<Disk>,
    reporter: Rc<Reporter>,
}

impl Alerts {
    pub fn start(
        state: &StateDir,
        scheduler: Rc<Scheduler>,
        events: Rc<EventFeed>,
        children: Rc<Children>,
        disk: Rc<Disk>,
        reporter: Rc<Reporter>,
    ) -> Result<Rc<Self>> {
        let (tables, engine) = (scheduler.tables(), scheduler.engine());
        let notifier = Notifier::open(
            state,
            &tables.borrow(),
            &reporter.problems().borrow(),
            &events.follower(),
            engine.ledger(),
        )?;
        drop(engine);
        let notifier = Rc::new(RefCell::new(notifier));
        let new_events = events.subscribe({
            let (notifier, tables) = (notifier.clone(), tables.clone());
            move |event| notifier.borrow_mut().add_event(&tables.borrow(), event)
        });
        let alerts = Self {
            notifier,
            tables,
            new_events,
            outbox_changed: watch::Sender::new(()),
            scheduler,
            events,
            children,
            disk,
            reporter,
        };
        Ok(Rc::new(alerts))
    }

    /// The task.
    pub async fn run(self: Rc<Self>) {
        let (mut new_events, mut outbox_changed) = (self.new_events.clone(), self.outbox_changed.subscribe());
        // Each load of the table replaces its problems.
        let mut reloads = self.reporter.problems();
        loop {
            self.start_deliveries();
            let wake = self.notifier.borrow().next_wake();
            tokio::select! {
                _ = new_events.changed() => self.update(),
                _ = reloads.changed() => self.update(),
                _ = outbox_changed.changed() => {}
                () = sleep(wake.unwrap_or_default().saturating_sub(uptime())), if wake.is_some() => {}
            }
        }
    }

    /// Makes a last try at every notification. What is still undelivered is saved for the next daemon.
    pub async fn finish(self: &Rc<Self>) {
        let mut outbox_changed = self.outbox_changed.subscribe();
        self.update();
        self.notifier.borrow_mut().retry_now();
        self.save();
        let deliver_all = async {
            self.start_deliveries();
            while self.notifier.borrow().is_sending() {
                let _ = outbox_changed.changed().await;
                self.start_deliveries();
            }
        };
        let _ = timeout(SHUTDOWN_TIMEOUT, deliver_all).await;
        self.save();
        let left = self.notifier.borrow().undelivered() as u64;
        if left > 0 {
            self.reporter.notice(
                Level::Warning,
                None,
                format!("{} left for the next start", count(left, "notification")),
            );
        }
    }

    /// Sends an alert that the fleet has left to this daemon.
    pub fn send(&self, notifications: Vec<Notification>) {
        self.notifier.borrow_mut().enqueue(notifications);
        self.outbox_changed.send_replace(());
    }

    /// See [`Notifier::add_store_news`].
    pub fn add_store_news(&self, jobs: &[Arc<Job>], news: StoreNews) -> bool {
        let is_sent = self.notifier.borrow_mut().add_store_news(jobs, news);
        if is_sent {
            self.outbox_changed.send_replace(());
        }
        is_sent
    }

    /// See [`Notifier::add_unrecorded_runs`].
    pub fn add_unrecorded_runs(&self, jobs: &[Arc<Job>], label: &str, detail: String) {
        self.notifier.borrow_mut().add_unrecorded_runs(jobs, label, detail);
        self.outbox_changed.send_replace(());
    }

    pub fn jobs_with_alerts(&self) -> HashSet<Name> {
        self.notifier.borrow().jobs_with_alerts()
    }

    /// A receiver that is notified when a notification has been queued from outside, or a delivery has ended.
    pub fn outbox_changes(&self) -> watch::Receiver<()> {
        self.outbox_changed.subscribe()
    }

    fn update(&self) {
        self.notifier.borrow_mut().update(&self.tables.borrow(), &self.reporter.problems().borrow());
    }

    fn save(&self) {
        self.write(self.notifier.borrow_mut().snapshot(self.events.follower().cursor()));
    }

    fn write(&self, snapshot: Option<Snapshot>) {
        if let Some(snapshot) = snapshot {
            // Notifications are still sent from memory, and a full disk is reported with the next event.
            drop(self.disk.submit(|| snapshot.save()));
        }
    }

    fn start_deliveries(self: &Rc<Self>) {
        let mut notifier = self.notifier.borrow_mut();
        for delivery in notifier.take_deliveries() {
            spawn_local(self.clone().deliver(delivery));
        }
        for start in notifier.take_fleet_timers() {
            self.scheduler.tell_fleet(|| ToFleet::Timer(start.into()));
        }
        for notice in notifier.take_notices() {
            self.reporter.console.notice(&notice);
        }
        self.write(notifier.snapshot_if_due(self.events.follower().cursor()));
    }

    /// The tests for `solocron notify --test`.
    pub fn tests(&self, state: &StateDir, scope: TestScope) -> Vec<TestAlert> {
        test_alerts(state, &self.tables.borrow(), scope)
    }

    pub async fn send_test(&self, test: TestAlert) -> TestReport {
        match run_blocking(move || (test.skipped(), test)).await {
            (Some(report), _) => report,
            (None, test) => test.report(self.try_once(&test.request).await),
        }
    }

    async fn deliver(self: Rc<Self>, delivery: Delivery) {
        let result = self.try_once(&delivery.request).await;
        self.notifier.borrow_mut().finish_delivery(delivery, result.map(drop));
        self.outbox_changed.send_replace(());
    }

    async fn try_once(&self, request: &DeliveryRequest) -> Result<String, Failure> {
        self.run_child(request).await.map_err(|error| Failure::temporary(format!("{error:#}")))?.read()
    }

    async fn run_child(&self, request: &DeliveryRequest) -> Result<DeliveryOutput> {
        let mut command = self.children.command();
        let output = DeliveryOutput::attach(&mut command, request)?;
        let pid = spawn::start(&mut command, ProcessGroup::NewSession).context("cannot create a process")?;
        let (exit, child) = (self.children.exit_of(pid), Process::of(pid));
        drop(command);
        if timeout(DELIVERY_TIMEOUT, exit).await.is_err()
            && let Some(child) = child
        {
            child.id.signal(Signal::SIGKILL);
        }
        Ok(output)
    }
}
