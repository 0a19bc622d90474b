//! What `why` knows about a job apart from its history.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use crate::engine::Now;
use crate::history::retention;
use crate::model::{Health, JobState, JobStatus, Name, Problem, Sources};
use crate::schedule::{Schedule, Zone};
use crate::shell::wrapper::Wrapper;
use crate::state::{StateDir, checkpoint};
use crate::sys::clock::uptime;
use crate::sys::hostname;
use crate::sys::proc::container_boot_id;
use crate::table::Loaded;

pub struct JobInfo {
    pub name: Name,
    pub zone: Zone,
    /// None when no table that can be read has the job.
    pub timing: Option<Timing>,
    /// The shells and wrappers in its command.
    pub wrappers: Vec<Arc<Wrapper>>,
    pub status: Option<JobStatus>,
    pub daemon: Health,
    /// Up to here, history has only each job's last runs.
    pub horizon: Option<Timestamp>,
    /// Up to here, a slot that history has nothing on may have started.
    pub uncertain_until: Option<Timestamp>,
    /// Up to here, such a slot was cron's to run.
    pub left_to_cron_until: Option<Timestamp>,
    pub now: Timestamp,
    /// The answer is for a user under root's daemon, so it must not quote the daemon's notices, which are about all jobs.
    pub is_for_other_user: bool,
}

/// When the job is meant to run.
pub struct Timing {
    pub schedules: Vec<Schedule>,
    pub after: Vec<Name>,
    /// For a job with `after`, the jobs whose schedules give it its slots, if the table can be read.
    pub chain_heads: Vec<Name>,
    pub enabled: bool,
    /// The job's share of its `jitter` on this host.
    pub jitter: Duration,
}

impl JobInfo {
    /// Combines the table with what the daemon says. It never fails, since `why` is needed most when the table is
    /// broken or the daemon hangs.
    ///
    /// `health` is None if no daemon runs. `status` is not called if the daemon has just failed to answer.
    pub fn gather(
        name: Name,
        state: &StateDir,
        sources: &Sources,
        loaded: Loaded,
        health: Result<Option<Health>>,
        status: impl FnOnce(&Name) -> Option<JobStatus>,
    ) -> Self {
        let daemon = match health {
            Ok(Some(health)) => health,
            // Someone who only uses `solocron lock` has no table, which is not an error.
            Ok(None) if sources.config.as_ref().is_some_and(|path| !path.exists()) => Health::default(),
            Ok(None) => Health { problems: loaded.problems.clone(), ..Health::default() },
            Err(error) => Health { faults: vec![format!("{error:#}")], ..Health::default() },
        };
        let daemon_hangs = daemon.pid.is_none() && !daemon.faults.is_empty();
        let status = if daemon_hangs { None } else { status(&name) };
        let host_zone = || Zone::host().unwrap_or_default();
        let (zone, timing) = match (loaded.table.job(&name), &status) {
            (Some(job), _) if !loaded.rejected => {
                let (schedules, after) = (job.schedules.to_vec(), job.timing.after.clone());
                let heads = loaded.table.chain_heads(job).into_iter().map(|head| head.name.clone());
                let chain_heads = heads.filter(|head| *head != name).collect();
                let timing = Timing {
                    schedules,
                    after,
                    chain_heads,
                    enabled: job.timing.enabled,
                    jitter: job.jitter_on(hostname()),
                };
                (job.timing.timezone.clone(), Some(timing))
            }
            // Only the daemon still has the last good table.
            (_, Some(status)) if !status.removed => {
                let schedules = status.schedule.iter().filter_map(|text| text.parse().ok()).collect();
                let timing = Timing {
                    schedules,
                    after: status.after.clone(),
                    chain_heads: Vec::new(),
                    enabled: status.state != JobState::Disabled,
                    jitter: Duration::ZERO,
                };
                (Zone::named(&status.timezone).unwrap_or_else(|_| host_zone()), Some(timing))
            }
            (Some(job), _) => (job.timing.timezone.clone(), None),
            (None, _) => (host_zone(), None),
        };
        let now = Timestamp::now();
        let ledger = checkpoint::restore(state).ok().map(|restored| restored.ledger);
        let job = loaded.table.job(&name);
        let left_to_cron_until =
            ledger.as_ref().zip(job).and_then(|(ledger, job)| ledger.left_to_cron_until(&loaded.table, job));
        let uncertain_until =
            ledger.map(|ledger| ledger.uncertain_until(container_boot_id(), Now { wall: now, uptime: uptime() }));
        Self {
            name,
            zone,
            timing,
            wrappers: job.iter().flat_map(|job| job.calls()).flat_map(|call| call.wrappers).collect(),
            status,
            daemon,
            horizon: retention::horizon(state),
            uncertain_until,
            left_to_cron_until,
            now,
            is_for_other_user: false,
        }
    }

    /// Whether the table lacks the job, and has no error that could be the reason.
    pub fn is_absent_from_valid_table(&self) -> bool {
        self.timing.is_none() && !self.daemon.problems.iter().any(Problem::is_error)
    }
}
