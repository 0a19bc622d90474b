//! Joins the policy to the outbox, and keeps both in `alerts.json`. The daemon feeds it events and does the sending.
//!
//! The position in the log, the policy's memory and the outbox are saved as one file, so after a crash they agree: the
//! events since the save are evaluated again, and at worst a notification is sent twice.
//! Only [`Notifier::open`] touches the state folder. Saving is left to the caller, which gets a [`Snapshot`].

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::address::{Address, Channel, defaults_job, has_addresses};
use super::digest::Digest;
use super::mail;
use super::notification::{Failure, Message, Notification};
use super::outbox::{Dropped, Outbox};
use super::payload::DeliveryRequest;
use super::policy::{Policy, StoreNews};
use crate::engine::Ledger;
use crate::model::{Event, Job, Level, Name, Notice, Notify, Problem, RunId, Table, Target};
use crate::state::{Cursor, Follower, Snapshot, StateDir};
use crate::sys::clock::uptime;
use crate::sys::hostname;
use crate::sys::proc::ProcessId;
use crate::units::format_duration;

const FILE: &str = "alerts.json";
const VERSION: u32 = 1;
/// Changes are gathered this long before they are saved, and as long again for each 200 notifications in the outbox.
const SAVE_DELAY: Duration = Duration::from_millis(200);
/// How many events that called for no notification may pass between saves.
const EVENTS_PER_SAVE: usize = 2000;
/// A command that fails may have done its work all the same, so it is not repeated for a whole day as a webhook is.
const MAX_COMMAND_TRIES: u32 = 6;

/// The contents of `alerts.json`. The type parameters are owned types for loading, and references for saving.
#[derive(Serialize, Deserialize)]
struct Saved<C, P, N> {
    version: u32,
    cursor: C,
    policy: P,
    outbox: Vec<N>,
}

pub struct Notifier {
    state: StateDir,
    /// The table as of the last [`Self::update`].
    table: Arc<Table>,
    /// False while no job has anyone to notify. Events are then ignored, and nothing is saved.
    is_active: bool,
    /// The file has to go, since nobody is left to notify.
    has_stale_file: bool,
    /// The events that came while it was inactive, under a table that [`Self::update`] had not been given yet.
    early_events: Vec<Event>,
    policy: Policy,
    outbox: Outbox,
    digest: Digest,
    /// The job of each run that waits or is running, in case the job leaves the table before the run ends.
    running: HashMap<RunId, Arc<Job>>,
    unsaved_events: usize,
    /// The uptime at which to save.
    save_at: Option<Duration>,
    has_reported_no_sendmail: bool,
    /// Messages for the daemon's console.
    notices: Vec<Notice>,
}

/// A notification that is to be sent now. Its result goes to [`Notifier::finish_delivery`].
pub struct Delivery {
    notification: Notification,
    pub request: DeliveryRequest,
}

impl Notifier {
    /// Loads what the last daemon saved, and catches up with `log`, whose further events must go to
    /// [`Self::add_event`]. With nothing saved, earlier events cause no notifications. `ledger` must have
    /// reached the same place in the log.
    pub fn open(
        state: &StateDir,
        table: &Arc<Table>,
        problems: &[Problem],
        log: &Follower,
        ledger: &Ledger,
    ) -> io::Result<Self> {
        let mut notifier = Self {
            state: state.clone(),
            table: Arc::default(),
            is_active: false,
            has_stale_file: false,
            early_events: Vec::new(),
            policy: Policy::default(),
            outbox: Outbox::default(),
            digest: Digest::default(),
            running: HashMap::new(),
            unsaved_events: 0,
            save_at: None,
            has_reported_no_sendmail: false,
            notices: Vec::new(),
        };
        let saved_cursor = notifier.load();
        notifier.change_table(table, problems);
        if let Some(cursor) = saved_cursor.filter(|_| notifier.is_active) {
            log.replay(cursor, |event| notifier.add_event(table, &event))?;
        }
        notifier.policy.adopt(table, ledger.open_runs());
        for event in ledger.owed().chain(ledger.open_runs().values().map(|open| &open.start)) {
            let job = table.job(&event.job).filter(|job| has_addresses(job));
            notifier.running.extend(job.map(|job| (event.run, job.clone())));
        }
        notifier.update(table, problems);
        Ok(notifier)
    }

    /// Returns where the last daemon left off in the log.
    fn load(&mut self) -> Option<Cursor> {
        let path = self.state.join(FILE);
        let cause = match self.state.load::<Saved<Cursor, Policy, Notification>>(FILE) {
            Ok(Some(Saved { version: VERSION, cursor, policy, outbox })) => {
                self.is_active = true;
                self.policy = policy;
                self.enqueue(outbox);
                return Some(cursor.saved_in(&path));
            }
            Ok(None) => return None,
            Ok(Some(_)) => format!("{} is from a later version", path.display()),
            Err(error) => format!("{error:#}"),
        };
        self.has_stale_file = true;
        let message = format!(
            "{cause}; alerts start afresh, and those that were unsent are lost, so see `solocron history --failed --skipped`"
        );
        self.notice(Level::Warning, None, message);
        None
    }

    /// Takes note of the table in force and its problems.
    pub fn update(&mut self, table: &Arc<Table>, problems: &[Problem]) {
        if !Arc::ptr_eq(table, &self.table) {
            self.change_table(table, problems);
        }
        if self.is_active {
            let notifications = self.policy.check_files(table, problems, hostname(), Timestamp::now());
            self.enqueue(notifications);
        }
    }

    fn change_table(&mut self, table: &Arc<Table>, problems: &[Problem]) {
        let previous = std::mem::replace(&mut self.table, table.clone());
        self.policy.on_reload(&previous, table, problems);
        self.save_at = Some(Duration::ZERO);
        let has_targets = table.jobs.iter().any(|job| has_addresses(job))
            || self.policy.has_removed_jobs()
            || !table.stand_ins.is_empty()
            || has_addresses(&table.defaults);
        if has_targets {
            self.is_active = true;
        } else if self.is_active && self.running.is_empty() {
            self.is_active = false;
            self.has_stale_file = true;
            self.policy.forget_trouble();
        }
        for event in std::mem::take(&mut self.early_events) {
            self.add_event(table, &event);
        }
    }

    /// Queues the notifications that an event calls for.
    pub fn add_event(&mut self, table: &Table, event: &Event) {
        if !self.is_active {
            if std::ptr::eq(table, &*self.table) {
                self.policy.on_unreported_event(event);
            } else {
                self.early_events.push(event.clone());
            }
            return;
        }
        let job_at_start =
            if event.kind.is_final() { self.running.remove(&event.run) } else { self.running.get(&event.run).cloned() };
        self.unsaved_events += 1;
        if self.unsaved_events >= EVENTS_PER_SAVE {
            self.save_soon();
        }
        // An edit that removes a job drops its waiting runs, and those events may come before or after `update`.
        let job_before_edit = || self.table.job(&event.job).cloned();
        let job = table.job(&event.job).cloned().or(job_at_start).or_else(job_before_edit);
        let Some(job) = job.filter(|job| has_addresses(job)) else { return self.policy.on_unreported_event(event) };
        if !event.kind.is_final() {
            self.running.insert(event.run, job.clone());
        }
        let notifications = self.policy.on_event(table, &job, event);
        self.enqueue(notifications);
    }

    /// Queues the alert about a store that is due, if one is, and says whether it was.
    pub fn add_store_news(&mut self, jobs: &[Arc<Job>], news: StoreNews) -> bool {
        let notifications = self.policy.on_store(&self.table, jobs.iter(), news, hostname(), Timestamp::now());
        let is_sent = !notifications.is_empty();
        self.enqueue(notifications);
        is_sent
    }

    /// Queues an alert about the ends of runs that a store has not heard of. A policy that remembers nothing decides
    /// it, since this is news even if the outage has had its alert.
    pub fn add_unrecorded_runs(&mut self, jobs: &[Arc<Job>], label: &str, detail: String) {
        let news = StoreNews { label, is_down: true, detail };
        self.enqueue(Policy::default().on_store(&self.table, jobs.iter(), news, hostname(), Timestamp::now()));
    }

    /// See [`Policy::take_fleet_timers`].
    pub fn take_fleet_timers(&mut self) -> Vec<Event> {
        self.policy.take_fleet_timers()
    }

    /// The jobs that have an alert which is not delivered yet.
    pub fn jobs_with_alerts(&self) -> HashSet<Name> {
        let alerts = self.outbox.notifications().filter(|it| matches!(it.message, Message::Alert(_)));
        alerts.filter_map(|notification| notification.owner.clone()).collect()
    }

    /// The deliveries that are due.
    pub fn take_deliveries(&mut self) -> Vec<Delivery> {
        let notifications = self.policy.on_time(&self.table, Timestamp::now(), ProcessId::is_alive);
        self.enqueue(notifications);
        if self.digest.due_at().is_some_and(|at| at <= uptime()) {
            self.release_digest();
        }
        let was_empty = self.outbox.is_empty();
        let has_sendmail = std::cell::LazyCell::new(|| mail::sendmail().is_some());
        let mut has_dropped_mail = false;
        let due = self.outbox.take_due(Timestamp::now(), uptime(), |notification| {
            // Like cron, a host with no mail system drops a crontab's mail.
            if notification.channel == Channel::Mailto && !*has_sendmail {
                has_dropped_mail = true;
                return None;
            }
            let (job, address) = route(&self.table, notification)?;
            Some((address.destination(&job), (job, address)))
        });
        if has_dropped_mail && !self.has_reported_no_sendmail {
            self.has_reported_no_sendmail = true;
            let message = "there is no sendmail, so crontab jobs' output is not mailed; `solocron logs` shows it";
            self.notice(Level::Info, None, message.into());
        }
        for Dropped { notification, cause } in self.outbox.take_dropped() {
            let target = route(&self.table, &notification).map(|(job, address)| address.label(&job));
            let message = format!("gave up sending {}: {cause}", describe(&notification, target));
            self.notice(Level::Error, notification.owner.as_ref(), message);
        }
        if !was_empty && self.outbox.is_empty() {
            self.save_soon();
        }
        let mut deliveries = Vec::new();
        for (notification, (job, address)) in due {
            let request =
                DeliveryRequest { state: self.state.clone(), job, address, message: notification.message.clone() };
            deliveries.push(Delivery { notification, request });
        }
        deliveries
    }

    pub fn finish_delivery(&mut self, Delivery { notification, request }: Delivery, result: Result<(), Failure>) {
        let is_command = matches!(request.address, Address::Notify(Notify { target: Target::Command(_), .. }));
        let max_tries = if is_command { MAX_COMMAND_TRIES } else { u32::MAX };
        let is_first_failure = self.outbox.finish(&notification, result.clone(), max_tries, uptime());
        if is_first_failure && let Err(Failure { cause, retry_after, .. }) = result {
            let when = retry_after.map(|wait| format!(" in {}", format_duration(wait))).unwrap_or_default();
            let message = format!(
                "cannot send {}, and will try again{when}: {cause}",
                describe(&notification, Some(request.address.label(&request.job)))
            );
            self.notice(Level::Warning, notification.owner.as_ref(), message);
        }
        self.save_soon();
    }

    /// The uptime at which a retry, a save or a run's timer is next due.
    pub fn next_wake(&self) -> Option<Duration> {
        let from_now = |at: Timestamp| Duration::try_from(at.duration_since(Timestamp::now())).unwrap_or_default();
        let timer = self.policy.next_timer().map(|at| uptime() + from_now(at));
        self.outbox.next_retry(uptime()).into_iter().chain(self.save_at).chain(self.digest.due_at()).chain(timer).min()
    }

    pub fn snapshot_if_due(&mut self, cursor: &Cursor) -> Option<Snapshot> {
        if self.save_at.is_some_and(|at| at <= uptime()) { self.snapshot(cursor) } else { None }
    }

    /// What there is to save. `cursor` is how far the log's events have been passed to [`Self::add_event`].
    pub fn snapshot(&mut self, cursor: &Cursor) -> Option<Snapshot> {
        self.save_at = None;
        self.unsaved_events = 0;
        let has_stale_file = std::mem::take(&mut self.has_stale_file);
        if !self.is_active {
            return has_stale_file.then(|| Snapshot::removal(&self.state, FILE));
        }
        let outbox = self.outbox.notifications().filter(|notification| !notification.is_in_store);
        let outbox = outbox.chain(self.digest.held()).collect();
        let saved = Saved { version: VERSION, cursor, policy: &self.policy, outbox };
        Some(Snapshot::with_cursor(&self.state, FILE, &saved))
    }

    /// Makes every retry due now, and every mail that waits for more alerts.
    pub fn retry_now(&mut self) {
        self.release_digest();
        self.outbox.retry_now();
    }

    fn release_digest(&mut self) {
        for notification in self.digest.take(|notification| Some(route(&self.table, notification)?.0)) {
            self.outbox.add(notification);
        }
    }

    pub fn is_sending(&self) -> bool {
        self.outbox.is_sending()
    }

    pub fn undelivered(&self) -> usize {
        self.outbox.notifications().filter(|notification| !notification.is_in_store).count()
    }

    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    pub fn enqueue(&mut self, notifications: Vec<Notification>) {
        for notification in notifications {
            if Digest::takes(&notification) {
                self.digest.add(notification, uptime());
            } else {
                self.outbox.add(notification);
            }
            self.save_soon();
        }
    }

    fn save_soon(&mut self) {
        self.save_at.get_or_insert_with(|| uptime() + SAVE_DELAY + SAVE_DELAY * (self.outbox.size() / 200) as u32);
    }

    fn notice(&mut self, level: Level, job: Option<&Name>, message: String) {
        self.notices.push(Notice::new(Timestamp::now(), level, job, message));
    }
}

/// The job on whose behalf a notification is sent, and the address that the table has for it now.
fn route(table: &Table, notification: &Notification) -> Option<(Arc<Job>, Address)> {
    let job = match &notification.owner {
        Some(name) => {
            let stand_in = || table.stand_ins.iter().find(|job| job.name == *name);
            table.job(name).or(notification.job.as_ref()).or_else(stand_in)?.clone()
        }
        None => defaults_job(table),
    };
    let address = notification.channel.address(&job)?;
    // After an edit, its place in the list may be that of a target which does not want it.
    match (&address, &notification.message) {
        (Address::Notify(entry), Message::Alert(alert)) if !entry.wants(alert.trouble) => None,
        _ => Some((job, address)),
    }
}

fn describe(notification: &Notification, target: Option<String>) -> String {
    let subject = match notification.message {
        Message::Alert(_) => "an alert",
        Message::Ping(_) => "a ping",
        Message::Output(_) => "the output",
    };
    target.map_or_else(|| subject.into(), |target| format!("{subject} to {target}"))
}
