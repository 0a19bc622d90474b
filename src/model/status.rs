//! The present state of the daemon and its jobs, as `status`, the health check and the page show it.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::{Event, EventKind, Reason, Trigger};
use super::job::Job;
use super::name::{Name, RunId};
use super::problem::Problem;
use crate::schedule::Zone;
use crate::units::count;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub daemon: Health,
    pub jobs: Vec<JobStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Health {
    /// None when no daemon is running.
    pub pid: Option<u32>,
    pub since: Option<Timestamp>,
    /// What keeps the daemon from doing all its work, such as a full disk.
    pub faults: Vec<String>,
    /// What is wrong with the table as it is now saved.
    pub problems: Vec<Problem>,
    /// The link to the status page.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page: Option<String>,
}

impl Health {
    /// Failing jobs and bad edits leave the daemon healthy: restarting it would fix neither, and after a bad edit
    /// it would lose the last good table.
    pub fn is_healthy(&self) -> bool {
        self.pid.is_some() && self.faults.is_empty()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: Name,
    pub state: JobState,
    pub schedule: Vec<String>,
    pub timezone: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    pub running: Vec<Running>,
    pub queued: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<Pause>,
    /// The latest `exit` event.
    pub last_exit: Option<Event>,
    /// Set while the job is being kept from running: after three busy skips in a row, or a lock error.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<Blocked>,
    pub next: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Running,
    Queued,
    Paused,
    Disabled,
    Idle,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Running {
    pub run: RunId,
    pub pid: i32,
    pub since: Timestamp,
    pub trigger: Trigger,
    /// Set for a run that only the store knows of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub since: Timestamp,
    /// None is until it is resumed.
    pub until: Option<Timestamp>,
}

impl Pause {
    pub fn starting(now: Timestamp, length: Option<Duration>) -> Self {
        Self { since: now, until: length.and_then(|length| now.checked_add(length).ok()) }
    }

    /// Says that these jobs have been paused, or with no pause resumed.
    pub fn summary(pause: Option<Self>, jobs: &[Arc<Job>], zone: &Zone) -> String {
        let subject = if let [job] = jobs { job.name.to_string() } else { count(jobs.len() as u64, "job") };
        match pause.map(|pause| pause.until) {
            None => format!("resumed {subject}"),
            Some(None) => format!("paused {subject} until resumed"),
            Some(Some(until)) => format!("paused {subject} until {}", zone.wall_time(until)),
        }
    }

    pub fn is_active_at(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }
}

/// A series of skips with no start between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocked {
    pub skips: u32,
    pub since: Timestamp,
    pub latest: Event,
}

impl Blocked {
    /// Extends or ends a job's series by one of its events. Returns the series if the event has extended it.
    pub fn follow<'a>(series: &'a mut Option<Box<Self>>, event: &Event) -> Option<&'a Self> {
        match &event.kind {
            EventKind::Skip(skip) if skip.reason.is_busy() || skip.reason == Reason::LockError => {
                let (skips, since) = series.as_ref().map_or((0, event.time), |series| (series.skips, series.since));
                // A slot that another host has just begun to run is busy here, and in no trouble.
                let elsewhere = skip.holder.as_ref().is_some_and(|holder| {
                    holder.host.as_ref().is_some_and(|host| *host != event.host)
                        && holder.job.as_ref() == Some(&event.job)
                        && holder.since >= event.slot
                });
                *series = (!elsewhere)
                    .then(|| Box::new(Self { skips: skips.saturating_add(1), since, latest: event.clone() }));
                return series.as_deref();
            }
            EventKind::Skip(skip) if skip.reason == Reason::Claimed => *series = None,
            EventKind::Start { .. } => *series = None,
            _ => {}
        }
        None
    }

    /// Whether the series calls for attention.
    pub fn needs_attention(&self) -> bool {
        self.skips >= 3 || matches!(&self.latest.kind, EventKind::Skip(skip) if skip.reason == Reason::LockError)
    }
}
