//! Decides which notifications an event or an error in the table calls for, and to which addresses they go.
//!
//! Events drive it, reminders too. Only a running run can have a timer: for `warn_after`, or for a worker's recovery.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::address::{Channel, has_addresses};
use super::alert::{Alert, AlertState, Trouble};
use super::chain::{self, Dependents};
use super::incident::{Incident, IncidentTracker};
use super::notification::{Message, Notification};
use super::runs::Runs;
use super::trouble::{Verdict, judge};
use crate::engine::OpenRun;
use crate::model::{Event, EventKind, Job, Name, Notify, Outcome, Problem, Reason, RunId, Table, Trigger};
use crate::sys::proc::ProcessId;
use crate::units::{format_age, format_duration};

/// The jobs and table files that are in trouble or lately were, and the open runs. It is saved in `alerts.json`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    jobs: BTreeMap<Name, IncidentTracker>,
    files: BTreeMap<PathBuf, IncidentTracker>,
    #[serde(default)]
    runs: Runs,
    /// Jobs that left the table while their file had an error. Their addresses are still notified of that error.
    #[serde(skip)]
    removed_jobs: Vec<Arc<Job>>,
    #[serde(skip)]
    dependents: Dependents,
}

impl Policy {
    /// The notifications that one of a job's events calls for. The job may have left `table`.
    pub fn on_event(&mut self, table: &Table, job: &Arc<Job>, event: &Event) -> Vec<Notification> {
        if event.trigger == Trigger::Lock {
            return Vec::new();
        }
        let is_retry = self.runs.get(event.run).is_some_and(|run| run.start.is_some());
        let failure = self.runs.follow(event).and_then(|run| run.into_failure(event, &job.timing.timezone));
        let event = failure.as_ref().unwrap_or(event);
        if !event.is_about_job() {
            return Vec::new();
        }
        let mut notifications = Vec::new();
        if job.alerts.ping.is_some() && is_pinged(job, event, is_retry) {
            notifications.push(notification(job, Channel::Ping, Message::Ping(Box::new(event.clone()))));
        }
        if is_mailed(job, event) {
            notifications.push(notification(job, Channel::Mailto, Message::Output(Box::new(event.clone()))));
        }
        notifications.extend(self.alerts_for(table, job, event));
        self.set_timer(table, event.run);
        notifications
    }

    /// Follows the runs of a job that has nobody to notify, since a reload may give it someone before they end.
    pub fn on_unreported_event(&mut self, event: &Event) {
        if event.trigger != Trigger::Lock {
            self.runs.follow(event);
        }
    }

    fn alerts_for(&mut self, table: &Table, job: &Arc<Job>, event: &Event) -> Vec<Notification> {
        let causes = chain::causes(event, &self.jobs);
        let is_told = !causes.is_empty() && chain::is_told(job, event, &causes, &self.jobs, table);
        let job_to_run = causes.last().copied().unwrap_or(&job.name).clone();
        let mut summary = None;
        let due = self.with_tracker(&job.name, |tracker| match judge(tracker, job, table, event) {
            Verdict::Trouble(trouble, series) if has_recipient(job, trouble) && !is_told => {
                summary = series;
                tracker.on_trouble(trouble, event.time)
            }
            Verdict::Success if event.is_slot_run_by_hand() => tracker.recover(event.time),
            Verdict::Success => tracker.on_success(event.time),
            Verdict::Trouble(..) | Verdict::Neither => None,
        });
        let Some((state, incident)) = due else { return Vec::new() };
        let mut detail = event.detail(&job.timing.timezone);
        if let Some(summary) = summary {
            detail = format!("{summary}; {detail}");
        } else if matches!(event.kind, EventKind::Missed { .. }) && job.store.lock_store.is_some() {
            detail += "; other hosts may have stepped in";
        }
        let mut alert = incident.alert(state, event.time, &event.host, detail);
        if state != AlertState::Recovered && event.slot.is_some() {
            alert.holds_up = self.dependents.all_after(&job.name);
            // A run that was replaced has its successor already.
            let job = table.job(&job_to_run).filter(|_| alert.trouble != Trouble::Replaced);
            alert.rerun = job.and_then(|job| event.command_to_run_slot(&job.name));
        }
        alert_notifications(job, event, alert, &incident)
    }

    fn with_tracker<T>(&mut self, job: &Name, change: impl FnOnce(&mut IncidentTracker) -> T) -> T {
        let mut tracker = self.jobs.remove(job).unwrap_or_default();
        let result = change(&mut tracker);
        if !tracker.is_empty() {
            self.jobs.insert(job.clone(), tracker);
        }
        result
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
            let mut detail = format!("run={id} has been running for {}", format_age(start.time, now));
            let due = if start.trigger == Trigger::Always {
                self.with_tracker(&job.name, |tracker| {
                    tracker.cut_short = 0;
                    tracker.recover(now)
                })
            } else {
                run.has_warned = true;
                detail +=
                    &format!(", and `warn_after` is {}", format_duration(job.alerts.warn_after.unwrap_or_default()));
                self.with_tracker(&job.name, |tracker| tracker.on_trouble(Trouble::Slow, now))
            };
            if let Some((state, incident)) = due {
                let alert = incident.alert(state, now, &start.host, detail);
                notifications.extend(alert_notifications(job, &start, alert, &incident));
            }
        }
        notifications
    }

    fn set_timer(&mut self, table: &Table, id: RunId) {
        let due = || {
            let run = self.runs.get(id).filter(|run| run.failed.is_none())?;
            let start = run.start.as_ref()?;
            let job = table.job(&start.job)?;
            if start.trigger == Trigger::Always {
                return self.jobs.get(&job.name)?.recovery_from(start.time + Job::WORKER_SETTLES_AFTER);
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

fn notification(job: &Arc<Job>, channel: Channel, message: Message) -> Notification {
    Notification { owner: Some(job.name.clone()), channel, message, job: Some(job.clone()) }
}

/// `MAILTO` gets only alerts about a command that never started, since otherwise it gets the output.
fn has_recipient(job: &Job, trouble: Trouble) -> bool {
    !job.alerts.notify.is_empty() || job.alerts.mail.is_some() && trouble.prevents_start()
}

/// An alert about an event, for each of the job's addresses.
fn alert_notifications(job: &Arc<Job>, event: &Event, alert: Alert, incident: &Incident) -> Vec<Notification> {
    let is_for_mailto = match alert.state {
        AlertState::Recovered => incident.has_prevented_start(),
        _ => alert.trouble.prevents_start(),
    };
    let mailto = (is_for_mailto && job.alerts.mail.is_some()).then_some(Channel::Mailto);
    let message = Message::Alert(Box::new(Alert { job: Some(job.name.clone()), event: Some(event.clone()), ..alert }));
    Channel::all(&job.alerts.notify).chain(mailto).map(|channel| notification(job, channel, message.clone())).collect()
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

/// A skip sends no ping, so that the monitor notices the missing success. A lock error is pinged as a failure, unless
/// the job has a store: then another host may be running the slot.
fn is_pinged(job: &Job, event: &Event, is_retry: bool) -> bool {
    match &event.kind {
        EventKind::Start { attempt, .. } => *attempt == 1 || event.trigger == Trigger::Manual && !is_retry,
        EventKind::Exit(exit) if event.trigger == Trigger::Always => exit.outcome != Outcome::Stopped,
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
