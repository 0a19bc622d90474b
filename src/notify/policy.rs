//! Decides which notifications an event or an error in the table calls for, and to which addresses they go.
//!
//! All of it is driven by events, reminders too, so it needs no timer.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::address::{Channel, has_addresses};
use super::alert::{Alert, AlertState, Trouble};
use super::incident::IncidentTracker;
use super::notification::{Message, Notification};
use crate::model::{Blocked, Event, EventKind, Job, Name, Notify, Outcome, Problem, Reason, Table, Trigger};
use crate::units::count;

/// The jobs and table files that are in trouble or lately were. It is saved in `alerts.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    jobs: BTreeMap<Name, IncidentTracker>,
    files: BTreeMap<PathBuf, IncidentTracker>,
    /// Jobs that left the table while their file had an error. Their addresses are still notified of that error.
    #[serde(skip)]
    removed_jobs: Vec<Arc<Job>>,
}

impl Policy {
    /// The notifications that one of a job's events calls for.
    pub fn on_event(&mut self, job: &Arc<Job>, event: &Event) -> Vec<Notification> {
        if !event.is_about_job() {
            return Vec::new();
        }
        let mut notifications = Vec::new();
        if job.alerts.ping.is_some() && is_pinged(job, event) {
            notifications.push(notification(job, Channel::Ping, Message::Ping(Box::new(event.clone()))));
        }
        if is_mailed(job, event) {
            notifications.push(notification(job, Channel::Mailto, Message::Output(Box::new(event.clone()))));
        }
        if let Some((alert, is_for_mailto)) = self.alert_for(job, event) {
            let message = Message::Alert(Box::new(alert));
            for channel in Channel::all(&job.alerts.notify) {
                notifications.push(notification(job, channel, message.clone()));
            }
            if is_for_mailto && job.alerts.mail.is_some() {
                notifications.push(notification(job, Channel::Mailto, message));
            }
        }
        notifications
    }

    /// The alert that an event calls for, and whether it also goes to `MAILTO`. That gets only alerts about a command
    /// that never started, since otherwise it gets the output.
    fn alert_for(&mut self, job: &Job, event: &Event) -> Option<(Alert, bool)> {
        let mut tracker = self.jobs.remove(&job.name).unwrap_or_default();
        let was_blocked = tracker.blocked.as_ref().is_some_and(|blocked| blocked.needs_attention());
        let skips = Blocked::follow(&mut tracker.blocked, event).filter(|series| series.needs_attention());
        let skips = skips.map(|series| series.skips);
        let has_recipient =
            |trouble: &Trouble| !job.alerts.notify.is_empty() || job.alerts.mail.is_some() && trouble.prevents_start();
        let is_success = match &event.kind {
            EventKind::Exit(exit) => exit.outcome == Outcome::Success,
            // A series of skips has ended without a start here: another host is running the job.
            EventKind::Skip(_) => was_blocked && tracker.blocked.is_none() && job.store.lock_store.is_some(),
            _ => false,
        };
        let due_alert = match trouble_in(event, skips.is_some()).filter(has_recipient) {
            Some(trouble) => tracker.on_trouble(trouble, event.time),
            None if is_success => tracker.on_success(event.time),
            None => None,
        };
        if !tracker.is_empty() {
            self.jobs.insert(job.name.clone(), tracker);
        }
        let (state, incident) = due_alert?;
        let mut detail = event.detail(&job.timing.timezone);
        if let Some(skips @ 2..) = skips {
            detail = format!("{} in a row; {detail}", count(skips, "skip"));
        } else if matches!(event.kind, EventKind::Missed { .. }) && job.store.lock_store.is_some() {
            detail += "; other hosts may have stepped in";
        }
        let alert = incident.alert(state, event.time, &event.host, detail);
        let is_for_mailto = match state {
            AlertState::Recovered => incident.has_prevented_start(),
            _ => alert.trouble.prevents_start(),
        };
        Some((Alert { job: Some(job.name.clone()), event: Some(event.clone()), ..alert }, is_for_mailto))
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
                let message = Message::Alert(Box::new(alert));
                notifications.extend(file_notifications(table, &self.removed_jobs, file, &message));
            }
        }
        self.files.retain(|_, tracker| !tracker.is_empty());
        notifications
    }

    /// Forgets the jobs that have left the table. Those whose file has an error are kept in `removed_jobs`.
    pub fn on_reload(&mut self, previous: &Table, table: &Table, problems: &[Problem]) {
        self.jobs.retain(|name, _| table.job(name).is_some());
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

fn notification(job: &Arc<Job>, channel: Channel, message: Message) -> Notification {
    Notification { owner: Some(job.name.clone()), channel, message, job: Some(job.clone()) }
}

/// A notification for each distinct address among `[defaults]` and the jobs of a file.
fn file_notifications(table: &Table, removed_jobs: &[Arc<Job>], file: &Path, message: &Message) -> Vec<Notification> {
    let to_defaults = |channel| Notification { owner: None, channel, message: message.clone(), job: None };
    let mut notifications: Vec<Notification> = Channel::all(&table.defaults.alerts.notify).map(to_defaults).collect();
    let identity = |entry: &Notify| serde_json::to_vec(entry).ok();
    let mut seen: HashSet<_> = table.defaults.alerts.notify.iter().map(identity).collect();
    for job in table.jobs.iter().chain(removed_jobs).filter(|job| *job.origin.file == *file) {
        let mailto = job.alerts.mail.as_ref().map(|mail| (Channel::Mailto, Notify::Mail(mail.to.clone())));
        let addresses = Channel::all(&job.alerts.notify).zip(job.alerts.notify.iter().cloned()).chain(mailto);
        for (channel, entry) in addresses {
            let is_new = seen.insert(identity(&entry));
            if is_new {
                notifications.push(notification(job, channel, message.clone()));
            }
        }
    }
    notifications
}

fn trouble_in(event: &Event, is_blocked: bool) -> Option<Trouble> {
    match &event.kind {
        EventKind::Exit(exit) if event.kind.is_final() => match exit.outcome {
            Outcome::Success => None,
            Outcome::Stopped if exit.shutdown => Some(Trouble::Shutdown),
            // The next slot has taken the place of the retry, so the attempt that failed was the run's last.
            Outcome::Stopped if exit.retry_cancelled && exit.replaced => Some(Trouble::Failure),
            Outcome::Stopped => None,
            Outcome::Failure => Some(Trouble::Failure),
            Outcome::Timeout => Some(Trouble::Timeout),
            Outcome::LockLost => Some(Trouble::LockLost),
            Outcome::SpawnFailed => Some(Trouble::SpawnFailed),
            Outcome::Lost => Some(Trouble::Lost),
        },
        EventKind::Skip(skip) if skip.reason == Reason::LockError => Some(Trouble::LockError),
        EventKind::Skip(_) if is_blocked => Some(Trouble::Blocked),
        EventKind::Missed { .. } => Some(Trouble::Missed),
        _ => None,
    }
}

/// A skip sends no ping, so that the monitor notices the missing success. A lock error is pinged as a failure, unless
/// the job has a store: then another host may be running the slot.
fn is_pinged(job: &Job, event: &Event) -> bool {
    match &event.kind {
        EventKind::Start { attempt, .. } => *attempt == 1,
        EventKind::Exit(_) => event.kind.is_final(),
        EventKind::Skip(skip) => skip.reason == Reason::LockError && job.store.lock_store.is_none(),
        EventKind::Queue { .. } | EventKind::Missed { .. } => false,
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
