//! An alert, and how it is worded.

use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::advice;
use crate::model::text::printable;
use crate::model::{Event, EventKind, Job, Name, Outcome, Trouble};
use crate::units::format_age;

const MAX_JOBS_NAMED: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AlertState {
    New,
    Reminder,
    Recovered,
    /// From `solocron notify --test`.
    Test,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Alert {
    pub time: Timestamp,
    pub state: AlertState,
    /// On recovery, the last trouble there was.
    pub trouble: Trouble,
    pub host: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<Name>,
    /// The table file at fault, for an alert that is about no job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub file: Option<PathBuf>,
    /// The store that cannot be used, for such an alert.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub store: Option<String>,
    /// When the incident began.
    pub since: Timestamp,
    /// How often there has been trouble since then.
    pub count: u64,
    pub detail: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub event: Option<Event>,
    /// The command that runs the slot which did not succeed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rerun: Option<String>,
    /// The jobs that cannot run for that slot until this one has, because of their `after`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holds_up: Vec<Name>,
    /// The texts of the alerts about other lost slots that share its mail.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub others: Vec<String>,
}

impl Alert {
    /// For example, `backup failed on web-1`.
    pub fn headline(&self) -> String {
        self.quoted_headline(str::to_owned)
    }

    fn quoted_headline(&self, quote: fn(&str) -> String) -> String {
        let file = || self.file.as_ref().map(|file| file.display().to_string()).unwrap_or_default();
        let subject = self.job.as_ref().map(Name::to_string).or_else(|| self.store.clone()).unwrap_or_else(file);
        let (subject, host) = (quote(&printable(&subject)), quote(&printable(&self.host)));
        let kind = self.event.as_ref().map(|event| &event.kind);
        let verb = match (self.state, self.trouble) {
            (AlertState::Test, _) if self.job.is_some() => return format!("test alert for {subject} on {host}"),
            (AlertState::Test, _) => return format!("test alert on {host}"),
            (AlertState::Recovered, Trouble::TableRejected) => "is accepted again",
            (AlertState::Recovered, Trouble::StoreDown) => "can be used again",
            (AlertState::Recovered, _) => "has recovered",
            (_, Trouble::Failure) if matches!(kind, Some(EventKind::Exit(exit)) if exit.oom_killed) => {
                "ran out of memory"
            }
            (_, Trouble::Failure) => "failed",
            (_, Trouble::Timeout) => "timed out",
            (_, Trouble::SpawnFailed) => "could not start",
            (_, Trouble::Lost) => "vanished mid-run",
            (_, Trouble::LockLost) => "lost its lock",
            (_, Trouble::LockError) => "cannot use its lock",
            (_, Trouble::Shutdown) => "was cut short by a shutdown",
            (_, Trouble::Missed) if matches!(kind, Some(EventKind::Missed { uncertain: true, .. })) => {
                "may have missed its schedule"
            }
            (_, Trouble::Missed) => "missed its schedule",
            (_, Trouble::Skipped) => "was skipped",
            (_, Trouble::Blocked) => "keeps being skipped",
            (_, Trouble::Replaced) => "was replaced before it finished",
            (_, Trouble::Slow) => "is slow",
            (_, Trouble::CrashLoop) => "keeps exiting",
            (_, Trouble::PiledUp) => "leaves more processes behind with each run",
            (_, Trouble::TableRejected) => "has errors",
            (_, Trouble::StoreDown) => "cannot be used",
        };
        let prefix = if self.state == AlertState::Reminder { "reminder: " } else { "" };
        format!("{prefix}{subject} {verb} on {host}")
    }

    /// The whole alert for people: the headline with its details, and on further lines what to do. `job` is the
    /// one on whose behalf it is sent.
    pub fn text(&self, job: &Job) -> String {
        self.quoted_text(job, str::to_owned)
    }

    /// The same, with `quote` applied to each part that may come from a user.
    pub(super) fn quoted_text(&self, job: &Job, quote: fn(&str) -> String) -> String {
        let age = format_age(self.since, self.time);
        let duration_note = match (self.state, &self.job) {
            (AlertState::Recovered, _) => format!(" (after {age} of trouble)"),
            (AlertState::Reminder, None) => format!(" (for {age})"),
            (AlertState::Reminder, Some(_)) => format!(" ({} times in {age})", self.count),
            (AlertState::New | AlertState::Test, _) => String::new(),
        };
        let detail =
            if self.detail.is_empty() { String::new() } else { format!(": {}", quote(&printable(&self.detail))) };
        let advice = self.advice(job, &quote(&printable(&self.host)));
        let advice = advice.map(|advice| format!("\n{advice}")).unwrap_or_default();
        let (headline, chain) = (self.quoted_headline(quote), self.chain_line(quote));
        format!(
            "{headline}{detail}{duration_note}{advice}{}{chain}{}",
            self.crontab_line(job, quote),
            self.rerun_line()
        )
    }

    /// A generated name may say little, so an alert about a crontab's job also says which line that is.
    fn crontab_line(&self, job: &Job, quote: fn(&str) -> String) -> String {
        if self.job.is_none() || !job.origin.crontab {
            return String::new();
        }
        format!("\nThe job is: {}", quote(&job.about()))
    }

    /// Where to look. `host` is the alert's, as it is to be shown.
    fn advice(&self, job: &Job, host: &str) -> Option<String> {
        Some(match (self.state, &self.event) {
            (AlertState::Recovered, _) => return None,
            (AlertState::Test, _) => "It was sent with `solocron notify --test`.".into(),
            (_, Some(_)) if self.trouble == Trouble::PiledUp => format!(
                "See `solocron doctor` on {host}. `background = \"wait\"` makes them part of the run, and `\"kill\"` ends them."
            ),
            (_, Some(event)) => advice::about(event, job, host),
            // Another host may reach the store, and has files of its own.
            (_, None) if self.store.is_some() => format!("Its jobs wait for it. See `solocron status` on {host}."),
            (_, None) if job.has_store() => {
                format!("What is at fault is not in force. See `solocron check` on {host}.")
            }
            (_, None) => "What is at fault is not in force. See `solocron check`.".into(),
        })
    }

    fn chain_line(&self, quote: fn(&str) -> String) -> String {
        let named: Vec<_> = self.holds_up.iter().take(MAX_JOBS_NAMED).map(|name| quote(name.as_str())).collect();
        match self.holds_up.len() - named.len() {
            _ if named.is_empty() => String::new(),
            0 => format!("\nThis holds up {}.", named.join(", ")),
            more => format!("\nThis holds up {} and {more} more.", named.join(", ")),
        }
    }

    fn rerun_line(&self) -> String {
        let (Some(command), Some(event)) = (&self.rerun, &self.event) else { return String::new() };
        let purpose = match &event.kind {
            EventKind::Missed { uncertain: true, .. } => {
                "It may have run, so check its work first. If that was not done"
            }
            EventKind::Missed { count: 2.., .. } => "To run the last of those slots",
            EventKind::Skip(skip) if skip.upstream.is_some() => "To run the chain for that slot",
            EventKind::Exit(exit) if exit.outcome != Outcome::SpawnFailed => {
                "It may have done some of its work. To run that slot again"
            }
            _ => "To run that slot",
        };
        format!("\n{purpose}: `{command}`")
    }
}
