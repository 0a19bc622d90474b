//! A pause of a job, with who made it and why.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::name::Name;
use super::text::printable;
use crate::schedule::Zone;
use crate::units::count;

/// A reason is stored with each paused job, and logged with each slot that is skipped.
const MAX_REASON_CHARS: usize = 200;
const MAX_SUDO_USER_CHARS: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub since: Timestamp,
    /// None means until it is resumed.
    pub until: Option<Timestamp>,
    /// None if 0.1.0 made the pause, or has since rewritten the file or record that holds it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<Box<Author>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

/// `pause --all` in a fleet. It holds the jobs with no store too, and those that are added meanwhile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FleetPause {
    pub pause: Pause,
    /// The jobs that have been resumed one by one since.
    pub resumed: BTreeSet<Name>,
}

impl FleetPause {
    /// Each reading of a store's times differs a little.
    pub fn is_same_as(&self, other: &Self) -> bool {
        let is_near = |one: Timestamp, other: Timestamp| one.duration_since(other).as_secs() == 0;
        let ends = [self, other].map(|fleet| fleet.pause.until.unwrap_or(Timestamp::MAX));
        is_near(self.pause.since, other.pause.since) && is_near(ends[0], ends[1]) && self.resumed == other.resumed
    }

    pub fn of(&self, job: &Name) -> Option<&Pause> {
        (!self.resumed.contains(job)).then_some(&self.pause)
    }
}

/// Who paused or resumed a job.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Author {
    pub user: String,
    /// Who had become root through sudo.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sudo_user: Option<String>,
    pub host: String,
}

impl Author {
    /// `uid` comes from the kernel, and `user` is its name. Anyone can set `SUDO_USER`, so only root is believed.
    pub fn new(uid: u32, user: String, sudo_user: Option<&str>, host: &str) -> Self {
        let sudo_user = sudo_user.filter(|name| uid == 0 && !name.is_empty() && *name != user);
        let sudo_user = sudo_user.map(|name| name.chars().take(MAX_SUDO_USER_CHARS).collect());
        Self { user, sudo_user, host: host.to_owned() }
    }
}

impl fmt::Display for Author {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.sudo_user {
            Some(sudo_user) => write!(f, "{} (sudo by {sudo_user}) on {}", self.user, self.host),
            None => write!(f, "{} on {}", self.user, self.host),
        }
    }
}

impl Pause {
    pub fn starting(now: Timestamp, length: Option<Duration>) -> Self {
        Self { since: now, until: length.and_then(|length| now.checked_add(length).ok()), by: None, reason: None }
    }

    /// The same pause, with who made it and why.
    pub fn made_by(self, author: Author, reason: Option<String>) -> Self {
        Self { by: Some(Box::new(author)), reason, ..self }
    }

    pub fn parse_reason(text: &str) -> Result<String, String> {
        match text.trim().chars().count() {
            0 => Err("the reason is empty".into()),
            1..=MAX_REASON_CHARS => Ok(text.trim().to_owned()),
            length => Err(format!("the reason has {length} characters, and the limit is {MAX_REASON_CHARS}")),
        }
    }

    /// As `paused by alice on web-1 since TIME, until TIME: disk swap`. It is one line, and safe on a terminal.
    pub fn describe(&self, zone: &Zone) -> String {
        let by = self.by.as_ref().map(|author| format!(" by {author}")).unwrap_or_default();
        let text = format!("paused{by} since {}, until {}", zone.wall_time(self.since), self.end(zone));
        printable(&self.with_reason(text)).into_owned()
    }

    /// Says that these jobs have been paused, or with no pause resumed.
    pub fn summary(pause: Option<&Self>, jobs: &[Arc<Job>], zone: &Zone) -> String {
        let subject = if let [job] = jobs { job.name.to_string() } else { count(jobs.len() as u64, "job") };
        match pause {
            None => format!("resumed {subject}"),
            Some(pause) => format!("paused {subject} until {}", pause.end(zone)),
        }
    }

    /// The [`Self::summary`] with who and why, for the daemon's log.
    pub fn log_message(pause: Option<&Self>, summary: &str, author: &Author) -> String {
        let text = format!("{summary}, by {author}");
        match pause {
            None => text,
            Some(pause) => pause.with_reason(text),
        }
    }

    pub fn is_active_at(&self, now: Timestamp) -> bool {
        self.until.is_none_or(|until| now < until)
    }

    fn end(&self, zone: &Zone) -> String {
        self.until.map_or("resumed".into(), |until| zone.wall_time(until))
    }

    fn with_reason(&self, text: String) -> String {
        match &self.reason {
            None => text,
            Some(reason) => format!("{text}: {reason}"),
        }
    }
}
