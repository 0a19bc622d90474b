//! Decides which notifications an event or an error in the table calls for, and to which addresses they go.
//!
//! Events drive it, reminders too. Only a running run can have a timer: for `warn_after`, or for a worker's recovery.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::address::{Address, Channel, has_addresses};
use super::alert::Alert;
use super::chain::Dependents;
use super::incident::{FLAP_WINDOW, IncidentTracker};
use super::job_alerts::{JobAlerts, has_recipient, notification};
use super::notification::{Message, Notification};
use super::runs::Runs;
use crate::crontab::edits::{self, Rename};
use crate::engine::OpenRun;
use crate::model::{Event, EventKind, Exit, Job, Name, Outcome, Problem, Reason, RunId, Table, Trigger, Trouble};
use crate::sys::proc::ProcessId;

/// The jobs and table files that are in trouble or lately were, and the open runs. It is saved in `alerts.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    jobs: BTreeMap<Name, IncidentTracker>,
    files: BTreeMap<PathBuf, IncidentTracker>,
    /// By label.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    stores: BTreeMap<String, IncidentTracker>,
    #[serde(default)]
    runs: Runs,
    #[serde(skip)]
    fleet_timers: Vec<Event>,
    /// Jobs that left the table while their file had an error. Their addresses are still notified of that error.
    #[serde(skip)]
    removed_jobs: Vec<Arc<Job>>,
    #[serde(skip)]
    dependents: Dependents,
}

/// How a store stands for this host.
pub struct StoreNews<'a> {
    pub label: &'a str,
    pub is_down: bool,
    pub detail: String,
}

impl Policy {
    /// The notifications that one of a job's events calls for. The job may have left `table`.
    pub fn on_event(&mut self, table: &Table, job: &Arc<Job>, event: &Event) -> Vec<Notification> {
        if event.trigger == Trigger::Lock {
            return Vec::new();
        }
        let is_retry = self.runs.get(event.run).is_some_and(|run| run.start.is_some());
        let last_attempt = self.runs.follow(event).and_then(|run| run.failed);
        let failure = last_attempt.as_ref().and_then(|attempt| attempt.ended_by(event, &job.timing.timezone));
        let event = failure.as_ref().unwrap_or(event);
        if !event.is_about_job() {
            return Vec::new();
        }
        let mut notifications = Vec::new();
        if job.alerts.ping.is_some() && is_pinged(job, event, is_retry) {
            let ping = Message::Ping(Box::new(with_status_of(last_attempt, event)));
            notifications.push(notification(job, Channel::Ping, ping));
        }
        if is_mailed(job, event) {
            notifications.push(notification(job, Channel::Mailto, Message::Output(Box::new(event.clone()))));
        }
        if self.is_judged_here(job, event) {
            notifications.extend(self.with_tracker(table, job, |alerts, tracker| alerts.on_event(tracker, event)));
        }
        self.set_timer(table, event.run);
        notifications
    }

    /// Follows the runs of a job that has nobody to notify, since a reload may give it someone before they end.
    pub fn on_unreported_event(&mut self, event: &Event) {
        if event.trigger != Trigger::Lock {
            self.runs.follow(event);
        }
    }

    /// Changes a job's tracker, and keeps it only if there is something to remember.
    fn with_tracker(
        &mut self,
        table: &Table,
        job: &Arc<Job>,
        change: impl FnOnce(JobAlerts, &mut IncidentTracker) -> Vec<Notification>,
    ) -> Vec<Notification> {
        let mut tracker = self.jobs.remove(&job.name).unwrap_or_default();
        let result = change(JobAlerts { job, table, dependents: &self.dependents, others: &self.jobs }, &mut tracker);
        if !tracker.is_empty() {
            self.jobs.insert(job.name.clone(), tracker);
        }
        result
    }

    /// The fleet judges the events of a job with a store. What is left to this host is a run that had no store, and the
    /// end of trouble that this host has reported itself. A success ends a series of skips only after a start has.
    fn is_judged_here(&self, job: &Job, event: &Event) -> bool {
        let has_own_trouble = self.jobs.contains_key(&job.name);
        match &event.kind {
            _ if !job.has_store() => true,
            EventKind::Start { .. } => has_own_trouble,
            EventKind::Exit(exit) => exit.without_store || exit.outcome == Outcome::Success && has_own_trouble,
            EventKind::Queue { .. } | EventKind::Skip(_) | EventKind::Missed { .. } => false,
        }
    }

    /// The starts of the runs with a store whose timers have expired, for the fleet to judge.
    pub fn take_fleet_timers(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.fleet_timers)
    }

    /// When [`Self::on_time`] next has something to do.
    pub fn next_timer(&self) -> Option<Timestamp> {
        self.runs.next_timer().map(|(at, _)| at)
    }

    /// The alerts for runs that have become slow by `now`, and the recoveries of workers that have kept running.
    /// A run whose runner is not alive gets neither: its `lost` exit is still to come.
    pub fn on_time(
        &mut self,
        table: &Table,
        now: Timestamp,
        is_alive: impl Fn(ProcessId) -> bool,
    ) -> Vec<Notification> {
        let mut notifications = Vec::new();
        while let Some((_, id)) = self.runs.next_timer().filter(|(at, _)| *at <= now) {
            self.runs.set_timer(id, None);
            let Some(run) = self.runs.get_mut(id).filter(|run| run.runner().is_some_and(&is_alive)) else { continue };
            let Some(start) = run.start.clone() else { continue };
            let Some(job) = table.job(&start.job) else { continue };
            let is_first = !std::mem::replace(&mut run.has_warned, true);
            if !job.has_store() {
                notifications.extend(self.with_tracker(table, job, |it, tracker| it.on_timer(tracker, &start, now)));
                continue;
            }
            if is_first && start.trigger == Trigger::Always {
                // The fleet's trouble may be flapping, and end only after this long.
                self.runs.set_timer(id, now.checked_add(FLAP_WINDOW).ok());
            }
            self.fleet_timers.push(start);
        }
        notifications
    }

    fn set_timer(&mut self, table: &Table, id: RunId) {
        let due = || {
            let run = self.runs.get(id).filter(|run| run.failed.is_none())?;
            let start = run.start.as_ref()?;
            let job = table.job(&start.job)?;
            if start.trigger == Trigger::Always {
                let settled = start.time + Job::WORKER_SETTLES_AFTER;
                return if job.has_store() { Some(settled) } else { self.jobs.get(&job.name)?.recovery_from(settled) };
            }
            let limit = job.alerts.warn_after.filter(|_| !run.has_warned && has_recipient(job, Trouble::Slow))?;
            start.time.checked_add(limit).ok()
        };
        self.runs.set_timer(id, due());
    }

    fn set_timers(&mut self, table: &Table) {
        for run in self.runs.ids() {
            self.set_timer(table, run);
        }
    }

    /// Takes on the runs from before this daemon, as the ledger has them at the same place in the log.
    pub fn adopt(&mut self, table: &Table, open_runs: &BTreeMap<RunId, OpenRun>) {
        self.runs.agree_with(open_runs);
        self.set_timers(table);
    }

    /// Forgets all trouble, when nobody is left to notify.
    pub fn forget_trouble(&mut self) {
        self.jobs.clear();
        self.files.clear();
        self.stores.clear();
    }

    /// The notifications about table files that have errors, or no longer have them.
    pub fn check_files(
        &mut self,
        table: &Table,
        problems: &[Problem],
        host: &str,
        now: Timestamp,
    ) -> Vec<Notification> {
        let errors = errors_by_file(problems);
        for file in errors.keys() {
            self.files.entry(file.clone()).or_default();
        }
        let mut notifications = Vec::new();
        for (file, tracker) in &mut self.files {
            let found = errors.get(file).map_or(&[][..], Vec::as_slice);
            let due_alert = if found.is_empty() {
                tracker.on_success(now)
            } else {
                tracker.on_trouble(Trouble::TableRejected, now)
            };
            if let Some((state, incident)) = due_alert {
                let detail = match found {
                    [] => String::new(),
                    [only] => only.to_string(),
                    [first, rest @ ..] => format!("{first} (and {} more)", rest.len()),
                };
                let alert = Alert { file: Some(file.clone()), count: 1, ..incident.alert(state, now, host, detail) };
                let jobs = table.jobs.iter().chain(&self.removed_jobs).chain(&table.stand_ins);
                let jobs = jobs.filter(|job| *job.origin.file == **file);
                notifications.extend(to_each_address(table, jobs, &alert));
            }
        }
        self.files.retain(|_, tracker| !tracker.is_empty());
        notifications
    }

    /// The notifications about a store that this host cannot use, or can again. `jobs` are those that have it.
    pub fn on_store<'a>(
        &mut self,
        table: &Table,
        jobs: impl Iterator<Item = &'a Arc<Job>>,
        StoreNews { label, is_down, detail }: StoreNews,
        host: &str,
        now: Timestamp,
    ) -> Vec<Notification> {
        let tracker = self.stores.entry(label.to_owned()).or_default();
        let due = if is_down { tracker.on_trouble(Trouble::StoreDown, now) } else { tracker.on_success(now) };
        self.stores.retain(|_, tracker| !tracker.is_empty());
        let Some((state, incident)) = due else { return Vec::new() };
        let alert = Alert { store: Some(label.to_owned()), count: 1, ..incident.alert(state, now, host, detail) };
        to_each_address(table, jobs, &alert)
    }

    /// Forgets the jobs that have left the table. Those whose file has an error are kept in `removed_jobs`.
    pub fn on_reload(&mut self, previous: &Table, table: &Table, problems: &[Problem]) {
        // An edit is the usual cure for a crontab line that fails, and its recovery must still be sent.
        if self.jobs.keys().any(|name| table.job(name).is_none()) {
            for Rename { from, to } in edits::between(previous, table) {
                if let Some(tracker) = self.jobs.remove(&from) {
                    self.jobs.insert(to, tracker);
                }
            }
        }
        self.jobs.retain(|name, _| table.job(name).is_some());
        self.dependents = Dependents::of(table);
        self.set_timers(table);
        let files_with_errors: HashSet<&Path> =
            problems.iter().filter(|problem| problem.is_error()).map(|problem| &*problem.file).collect();
        let is_removed_by_error = |job: &Job| {
            files_with_errors.contains(&*job.origin.file) && table.job(&job.name).is_none() && has_addresses(job)
        };
        let newly_removed: Vec<_> = previous.jobs.iter().filter(|job| is_removed_by_error(job)).collect();
        let their_files: HashSet<_> = newly_removed.iter().map(|job| &job.origin.file).collect();
        self.removed_jobs.retain(|job| is_removed_by_error(job) && !their_files.contains(&job.origin.file));
        self.removed_jobs.extend(newly_removed.into_iter().cloned());
    }

    pub fn has_removed_jobs(&self) -> bool {
        !self.removed_jobs.is_empty()
    }
}

fn errors_by_file(problems: &[Problem]) -> BTreeMap<PathBuf, Vec<&Problem>> {
    let mut errors: BTreeMap<&Path, Vec<&Problem>> = BTreeMap::new();
    for problem in problems.iter().filter(|problem| problem.is_error()) {
        errors.entry(&problem.file).or_default().push(problem);
    }
    // A path that is not UTF-8 could not be saved as JSON.
    errors.into_iter().map(|(file, found)| (file.to_string_lossy().into_owned().into(), found)).collect()
}

/// A notification for each distinct address among `[defaults]` and these jobs that wants the alert.
fn to_each_address<'a>(table: &Table, jobs: impl Iterator<Item = &'a Arc<Job>>, alert: &Alert) -> Vec<Notification> {
    let message = || Message::Alert(Box::new(alert.clone()));
    let mut seen = HashSet::new();
    let mut is_due =
        |(_, address): &(Channel, Address)| address.wants(alert.trouble) && seen.insert(address.identity());
    let mut notifications = Vec::new();
    for (channel, _) in Channel::for_alerts(&table.defaults).filter(&mut is_due) {
        notifications.push(Notification { owner: None, channel, message: message(), job: None, is_in_store: false });
    }
    for job in jobs {
        for (channel, _) in Channel::for_alerts(job).filter(&mut is_due) {
            notifications.push(notification(job, channel, message()));
        }
    }
    notifications
}

/// A skip sends no ping, so that the monitor notices the missing success. A lock error is pinged as a failure, unless
/// the job has a store: then another host may be running the slot.
fn is_pinged(job: &Job, event: &Event, is_retry: bool) -> bool {
    match &event.kind {
        EventKind::Start { attempt, .. } => *attempt == 1 || event.trigger == Trigger::Manual && !is_retry,
        EventKind::Exit(exit) if event.trigger == Trigger::Always => exit.outcome != Outcome::Stopped,
        // As for an owed retry that `stop` calls off.
        EventKind::Exit(Exit { outcome: Outcome::Stopped, retry_cancelled: true, replaced, shutdown, .. }) => {
            *replaced || *shutdown
        }
        EventKind::Exit(_) => event.kind.is_final(),
        EventKind::Skip(skip) => skip.reason == Reason::LockError && job.store.lock_store.is_none(),
        EventKind::Queue { .. } | EventKind::Missed { .. } => false,
    }
}

/// The end of a run whose retry was called off has no exit status, so it takes that of the attempt before it.
fn with_status_of(last_attempt: Option<Event>, event: &Event) -> Event {
    match (&event.kind, last_attempt.map(|attempt| attempt.kind)) {
        (EventKind::Exit(end), Some(EventKind::Exit(failed)))
            if end.retry_cancelled && end.outcome == Outcome::Stopped =>
        {
            let exit = Exit { retry_in_ms: None, error: end.error.clone(), ..failed };
            Event { kind: EventKind::Exit(exit), ..event.clone() }
        }
        _ => event.clone(),
    }
}

/// Whether a run's output is mailed. That of a manual run is not, since whoever started it has seen it.
fn is_mailed(job: &Job, event: &Event) -> bool {
    let (Some(mail), EventKind::Exit(exit)) = (&job.alerts.mail, &event.kind) else { return false };
    // An exit counts only the output of its own attempt.
    let may_have_printed = exit.output_bytes > 0 || exit.attempt > 1 || exit.retry_cancelled;
    let is_asked_for = !mail.only_on_failure || exit.outcome != Outcome::Success;
    event.trigger != Trigger::Manual && event.kind.is_final() && may_have_printed && is_asked_for
}
