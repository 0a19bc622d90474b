//! The present state of the daemon and its jobs, as `status`, the health check and the page show it.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::blocked::Blocked;
use super::event::{Event, EventKind, Outcome, Trigger};
use super::job::Job;
use super::name::{Name, RunId};
use super::pause::Pause;
use super::problem::Problem;
use super::text::printable;
use super::waiting_run::WaitingRun;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub daemon: Health,
    pub jobs: Vec<JobStatus>,
    /// The jobs that have left the table and still have runs, until [`Self::include_removed`].
    pub removed: Vec<JobStatus>,
    /// These are not sent to commands.
    pub pools: Vec<PoolStatus>,
}

impl Status {
    /// Lists the chosen ones of the removed jobs among the others.
    pub fn include_removed(&mut self, is_chosen: impl Fn(&JobStatus) -> bool) {
        self.removed.retain(is_chosen);
        self.jobs.append(&mut self.removed);
        self.jobs.sort_by(|a, b| a.job.cmp(&b.job));
    }

    /// Adds the whole command of a job that was asked for by name.
    pub fn show_command(&mut self, job: &Job) {
        if let Some(listed) = self.jobs.iter_mut().find(|listed| listed.job == job.name && !listed.removed) {
            listed.command = Some(job.command_text());
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolStatus {
    pub pool: Name,
    pub size: u32,
    pub used: u32,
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
    /// Why the daemon is not ready. None if that is unknown: there is no daemon, or it is one that does not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unready: Option<Vec<Unready>>,
}

impl Health {
    /// Failing jobs and bad edits leave the daemon healthy: restarting it would fix neither, and after a bad edit
    /// it would lose the last good table.
    pub fn is_healthy(&self) -> bool {
        self.pid.is_some() && self.faults.is_empty()
    }

    /// Nothing that quotes root's files, nor the status page's token.
    pub fn for_other_user(mut self, own_crontab: &Path) -> Self {
        self.problems.retain(|problem| *problem.file == *own_crontab);
        let unready = self.unready.map(|causes| causes.into_iter().map(Unready::without_details).collect());
        Self { page: None, unready, ..self }
    }

    /// Why this host is not ready. It is empty only if a daemon has said so.
    pub fn into_unready(self) -> Vec<Unready> {
        let cause = if self.pid.is_some() { UnreadyCause::OldDaemon } else { UnreadyCause::NoDaemon };
        self.unready.unwrap_or_else(|| vec![Unready { cause, details: Vec::new() }])
    }
}

/// One reason why a rollout to this host should not go on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unready {
    pub cause: UnreadyCause,
    /// These name files, variables and stores, so they are only for the daemon's own user and root.
    pub details: Vec<String>,
}

impl Unready {
    /// A line for each detail, or one line if there are none.
    pub fn lines(&self) -> Vec<String> {
        let summary = self.cause.summary();
        if self.details.is_empty() {
            return vec![format!("not ready: {summary}")];
        }
        self.details.iter().map(|detail| format!("not ready: {summary}: {}", printable(detail))).collect()
    }

    pub fn without_details(self) -> Self {
        Self { details: Vec::new(), ..self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum UnreadyCause {
    NoDaemon,
    OldDaemon,
    Starting,
    Unhealthy,
    Rejected,
    NoJobs,
    Secret,
    Store,
    /// A cause that only a later release knows.
    #[serde(other)]
    Other,
}

impl UnreadyCause {
    /// Anyone may see this.
    fn summary(self) -> &'static str {
        match self {
            Self::NoDaemon => "no daemon answers",
            Self::OldDaemon => "the daemon is of a release with no readiness check; restart it",
            Self::Starting => "the table and its secrets have not been checked yet",
            Self::Unhealthy => "the daemon is unhealthy",
            Self::Rejected => "a file is rejected",
            Self::NoJobs => "no job is loaded",
            Self::Secret => "a secret is missing",
            Self::Store => "a store cannot be used",
            Self::Other => "the daemon gives a cause that this release does not know",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobStatus {
    pub job: Name,
    pub state: JobState,
    pub schedule: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub after: Vec<Name>,
    pub timezone: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<Name>,
    /// The job has left the table, or has a new name, and is listed only for the runs that it still has.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub removed: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// Where it is written, as `FILE:LINE`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// Only in the status of one job, and only for someone who may read that file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    pub running: Vec<Running>,
    /// A copy that cron started before it handed the job over, and that is still running. It is no run, and has no id.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_by_cron: Option<CronCopy>,
    /// How many runs wait, for whatever reason.
    pub queued: u32,
    /// The first [`Self::MAX_WAITING_LISTED`] of those, in the order in which they fell due.
    #[serde(default)]
    pub waiting: Vec<Waiting>,
    /// How many of all of them wait for each reason, by [`super::Wait::name`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub waiting_for: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause: Option<Pause>,
    /// The latest `exit` event.
    pub last_exit: Option<Event>,
    /// Set while slots that the job has lost need attention.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocked: Option<Blocked>,
    pub next: Option<Timestamp>,
}

impl JobStatus {
    /// A job's status must fit one message from the daemon.
    pub const MAX_WAITING_LISTED: usize = 100;

    /// As `0 3 * * *`, `@always` or `after dump, check`. None for a job that runs only on request.
    pub fn describe_schedule(&self) -> Option<String> {
        if self.after.is_empty() {
            return (!self.schedule.is_empty()).then(|| self.schedule.join(", "));
        }
        Some(format!("after {}", self.after.iter().map(Name::as_str).collect::<Vec<_>>().join(", ")))
    }

    pub fn is_worker(&self) -> bool {
        self.schedule.iter().any(|schedule| schedule == "@always")
    }

    /// Whether its last attempt did not succeed. None if it has had none. A worker may never exit again, so its failure
    /// is over once it has kept running, and being stopped is none.
    pub fn has_failed(&self, now: Timestamp) -> Option<bool> {
        let last = self.last_exit.as_ref()?;
        let EventKind::Exit(exit) = &last.kind else { return None };
        let has_settled = self.running.iter().any(|run| run.since + Job::WORKER_SETTLES_AFTER <= now);
        let is_excused = last.trigger == Trigger::Always && (exit.outcome == Outcome::Stopped || has_settled);
        Some(exit.outcome != Outcome::Success && !is_excused)
    }
}

/// A run that waits, with its reason in words.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Waiting {
    #[serde(flatten)]
    pub run: WaitingRun,
    pub reason: String,
}

impl Waiting {
    pub fn of(run: WaitingRun, job: &Name, now: Timestamp) -> Self {
        Self { reason: run.wait.describe(run.holder.as_ref(), job, now), run }
    }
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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CronCopy {
    pub pid: i32,
    pub since: Timestamp,
}
