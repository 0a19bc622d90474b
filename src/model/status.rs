//! The present state of the daemon and its jobs, as `status`, the health check and the page show it.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::blocked::Blocked;
use super::event::{Event, Trigger};
use super::name::{Name, RunId};
use super::pause::Pause;
use super::problem::Problem;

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
