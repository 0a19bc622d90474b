//! A pause of a job.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::job::Job;
use crate::schedule::Zone;
use crate::units::count;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub since: Timestamp,
    /// None means until it is resumed.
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
