//! Who is told what: one alert when trouble begins, ever rarer reminders while it lasts, and word of its end.
//!
//! All of it is driven by events, so it needs no timer.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::alert::{Alert, AlertState, Trouble};
use super::{Channel, Message, Notification};
use crate::model::{Blocked, Event, EventKind, Job, Name, Notify, Outcome, Problem, Reason, Table, Trigger};
use crate::units::count;

/// The hours before each reminder; the last repeats. It is under a day so that a daily job tells of every failure.
const REMINDERS: [i64; 3] = [1, 4, 22];
/// Trouble that returns this soon is flapping, and is over only once it has stayed away this long.
const STEADY: SignedDuration = SignedDuration::from_hours(1);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Policy {
    jobs: BTreeMap<Name, Watch>,
    files: BTreeMap<PathBuf, Watch>,
    /// Jobs that left the table while their file had an error. Their addresses are still told of it.
    #[serde(skip)]
    lost: Vec<Arc<Job>>,
}

/// How one job or file is doing.
#[derive(Debug, Default, Serialize, Deserialize)]
struct Watch {
    blocked: Option<Box<Blocked>>,
    episode: Option<Episode>,
    recovered: Option<Timestamp>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Episode {
    since: Timestamp,
    count: u64,
    latest: (Timestamp, Trouble),
    /// The kinds of trouble that have had their alert.
    told: BTreeSet<Trouble>,
    told_at: Timestamp,
    reminders: usize,
    flapping: bool,
}

impl Watch {
    fn trouble(&mut self, trouble: Trouble, time: Timestamp) -> Option<(AlertState, Episode)> {
        let flapping = self.recovered.take().is_some_and(|recovered| time.duration_since(recovered) < STEADY);
        let (told, latest) = (BTreeSet::new(), (time, trouble));
        let fresh = Episode { since: time, count: 0, latest, told, told_at: time, reminders: 0, flapping };
        let episode = self.episode.get_or_insert(fresh);
        (episode.count, episode.latest) = (episode.count + 1, latest);
        let gap = SignedDuration::from_hours(REMINDERS[episode.reminders.min(REMINDERS.len() - 1)]);
        // The distance counts either way, or a clock that was once years ahead would silence the job for years.
        let stage = if episode.told.insert(trouble) {
            AlertState::New
        } else if time.duration_since(episode.told_at).abs() >= gap {
            episode.reminders += 1;
            AlertState::Reminder
        } else {
            return None;
        };
        episode.told_at = time;
        Some((stage, episode.clone()))
    }

    fn well(&mut self, time: Timestamp) -> Option<(AlertState, Episode)> {
        self.recovered.take_if(|recovered| time.duration_since(*recovered).abs() >= STEADY);
        let is_over =
            |episode: &mut Episode| !episode.flapping || time.duration_since(episode.latest.0).abs() >= STEADY;
        let episode = self.episode.take_if(is_over)?;
        self.recovered = Some(time);
        Some((AlertState::Recovered, episode))
    }

    fn is_blank(&self) -> bool {
        self.blocked.is_none() && self.episode.is_none() && self.recovered.is_none()
    }
}

impl Episode {
    fn alert(&self, state: AlertState, time: Timestamp, host: &str, detail: String) -> Alert {
        let Self { since, count, latest: (_, trouble), .. } = *self;
        Alert { time, state, trouble, host: host.into(), job: None, file: None, since, count, detail, event: None }
    }
}

impl Policy {
    /// The letters that one of a job's events calls for.
    pub fn event(&mut self, job: &Arc<Job>, event: &Event) -> Vec<Notification> {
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
        if let Some((alert, silent)) = self.judge(job, event) {
            let channels = Channel::all(&job.alerts.notify)
                .chain((silent && job.alerts.mail.is_some()).then_some(Channel::Mailto));
            notifications
                .extend(channels.map(|channel| notification(job, channel, Message::Alert(Box::new(alert.clone())))));
        }
        notifications
    }

    /// The alert, and whether it is about trouble that leaves no output.
    fn judge(&mut self, job: &Job, event: &Event) -> Option<(Alert, bool)> {
        let mut watch = self.jobs.remove(&job.name).unwrap_or_default();
        let was_blocked = watch.blocked.as_ref().is_some_and(|blocked| blocked.needs_attention());
        let skips = Blocked::follow(&mut watch.blocked, event).filter(|series| series.needs_attention());
        let skips = skips.map(|series| series.skips);
        let heeds =
            |trouble: &Trouble| !job.alerts.notify.is_empty() || job.alerts.mail.is_some() && trouble.is_silent();
        let is_well = match &event.kind {
            EventKind::Exit(exit) => exit.outcome == Outcome::Success,
            // The lock is in use again, by another host.
            EventKind::Skip(_) => was_blocked && watch.blocked.is_none() && job.store.lock_store.is_some(),
            _ => false,
        };
        let news = match trouble_in(event, skips.is_some()).filter(heeds) {
            Some(trouble) => watch.trouble(trouble, event.time),
            None if is_well => watch.well(event.time),
            None => None,
        };
        if !watch.is_blank() {
            self.jobs.insert(job.name.clone(), watch);
        }
        let (stage, episode) = news?;
        let mut detail = event.detail(&job.timing.timezone);
        if let Some(skips @ 2..) = skips {
            detail = format!("{} in a row; {detail}", count(skips, "skip"));
        } else if matches!(event.kind, EventKind::Missed { .. }) && job.store.lock_store.is_some() {
            detail += "; other hosts may have stepped in";
        }
        let alert = episode.alert(stage, event.time, &event.host, detail);
        let silent = match stage {
            AlertState::Recovered => episode.told.iter().any(|trouble| trouble.is_silent()),
            _ => alert.trouble.is_silent(),
        };
        Some((Alert { job: Some(job.name.clone()), event: Some(event.clone()), ..alert }, silent))
    }

    /// The letters that the present state of the table's files calls for.
    pub fn table(&mut self, table: &Table, problems: &[Problem], host: &str, now: Timestamp) -> Vec<Notification> {
        let mut errors: BTreeMap<&Path, Vec<&Problem>> = BTreeMap::new();
        for problem in problems.iter().filter(|problem| problem.is_error()) {
            errors.entry(&problem.file).or_default().push(problem);
        }
        // A name that is not UTF-8 could not be saved.
        let mut errors: BTreeMap<PathBuf, _> =
            errors.into_iter().map(|(file, found)| (file.to_string_lossy().into_owned().into(), found)).collect();
        for file in errors.keys() {
            self.files.entry(file.clone()).or_default();
        }
        let mut notifications = Vec::new();
        self.files.retain(|file, watch| {
            let found = errors.remove(file).unwrap_or_default();
            let news = if found.is_empty() { watch.well(now) } else { watch.trouble(Trouble::TableRejected, now) };
            if let Some((stage, episode)) = news {
                let detail = match &found[..] {
                    [] => String::new(),
                    [only] => only.to_string(),
                    [first, rest @ ..] => format!("{first} (and {} more)", rest.len()),
                };
                let alert = Alert { file: Some(file.clone()), count: 1, ..episode.alert(stage, now, host, detail) };
                notifications.extend(about_file(table, &self.lost, file, &Message::Alert(Box::new(alert))));
            }
            !watch.is_blank()
        });
        notifications
    }

    /// Forgets the jobs that have left the table, but for the addresses of those that an error may have cost.
    pub fn reloaded(&mut self, before: &Table, table: &Table, problems: &[Problem]) {
        self.jobs.retain(|name, _| table.job(name).is_some());
        let broken: HashSet<&Path> =
            problems.iter().filter(|problem| problem.is_error()).map(|problem| &*problem.file).collect();
        let is_lost =
            |job: &Job| broken.contains(&*job.origin.file) && table.job(&job.name).is_none() && super::is_wanted(job);
        let newly: Vec<_> = before.jobs.iter().filter(|job| is_lost(job)).collect();
        let renewed: HashSet<_> = newly.iter().map(|job| &job.origin.file).collect();
        self.lost.retain(|job| is_lost(job) && !renewed.contains(&job.origin.file));
        self.lost.extend(newly.into_iter().cloned());
    }

    pub fn has_lost_jobs(&self) -> bool {
        !self.lost.is_empty()
    }
}

fn notification(job: &Arc<Job>, channel: Channel, message: Message) -> Notification {
    Notification { owner: Some(job.name.clone()), channel, message, job: Some(job.clone()) }
}

/// A letter for each different address among `[defaults]` and the jobs of a file.
fn about_file(table: &Table, lost: &[Arc<Job>], file: &Path, message: &Message) -> Vec<Notification> {
    let to_defaults = |channel| Notification { owner: None, channel, message: message.clone(), job: None };
    let mut notifications: Vec<Notification> = Channel::all(&table.defaults.alerts.notify).map(to_defaults).collect();
    let identity = |entry: &Notify| serde_json::to_vec(entry).ok();
    let mut seen: HashSet<_> = table.defaults.alerts.notify.iter().map(identity).collect();
    for job in table.jobs.iter().chain(lost).filter(|job| *job.origin.file == *file) {
        let mailto = job.alerts.mail.as_ref().map(|mail| (Channel::Mailto, Notify::Mail(mail.to.clone())));
        let addresses = Channel::all(&job.alerts.notify).zip(job.alerts.notify.iter().cloned()).chain(mailto);
        let unseen = addresses.filter(|(_, entry)| seen.insert(identity(entry)));
        notifications.extend(unseen.map(|(channel, _)| notification(job, channel, message.clone())));
    }
    notifications
}

fn trouble_in(event: &Event, is_blocked: bool) -> Option<Trouble> {
    match &event.kind {
        EventKind::Exit(exit) if event.kind.is_final() => match exit.outcome {
            Outcome::Success => None,
            Outcome::Stopped => exit.shutdown.then_some(Trouble::Shutdown),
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

/// A skip sends nothing, so that the monitor misses the success. With a store even a lock error sends nothing, since
/// another host may be running the slot.
fn is_pinged(job: &Job, event: &Event) -> bool {
    match &event.kind {
        EventKind::Start { attempt, .. } => *attempt == 1,
        EventKind::Exit(_) => event.kind.is_final(),
        EventKind::Skip(skip) => skip.reason == Reason::LockError && job.store.lock_store.is_none(),
        EventKind::Queue { .. } | EventKind::Missed { .. } => false,
    }
}

/// Whoever starts a run by hand sees its output.
fn is_mailed(job: &Job, event: &Event) -> bool {
    let (Some(mail), EventKind::Exit(exit)) = (&job.alerts.mail, &event.kind) else { return false };
    let may_have_printed = exit.output_bytes > 0 || exit.attempt > 1;
    let is_wanted = !mail.only_on_failure || exit.outcome != Outcome::Success;
    event.trigger != Trigger::Manual && event.kind.is_final() && may_have_printed && is_wanted
}
