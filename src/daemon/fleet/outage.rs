//! Whether a store answers, for readiness and the console. An outage is one alert, however many jobs it holds up.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::handles::Handles;
use crate::model::{Blocked, Event, Job, Level, Name};
use crate::notify::StoreNews;
use crate::sys::clock::uptime;
use crate::units::count;

/// A shorter outage that costs no slot gets no alert.
const ALERT_AFTER: Duration = Duration::from_secs(10);
/// By then each run that was waiting for the store has tried again.
const RECOVERED_AFTER: Duration = Duration::from_secs(6);
const MAX_JOBS_NAMED: usize = 10;

pub struct Outage {
    /// The store's own, once its URL has been read.
    pub label: String,
    /// The uptime since which it has answered, or has failed, without a break.
    since: Duration,
    error: Option<String>,
    has_answered: bool,
    /// An alert has been due, and its recovery has not been sent.
    is_alerted: bool,
    skipped: Option<SkippedSlots>,
    /// The uptime of the latest such skip.
    skipped_at: Duration,
}

/// The slots that an outage has cost.
struct SkippedSlots {
    by_job: BTreeMap<Name, u64>,
    first: Timestamp,
}

impl SkippedSlots {
    fn new(first: Timestamp) -> Self {
        Self { by_job: BTreeMap::new(), first }
    }

    /// Returns whether that job has now lost a series.
    fn add(&mut self, job: &Name, slot: Timestamp) -> bool {
        self.first = self.first.min(slot);
        let slots = self.by_job.entry(job.clone()).or_default();
        *slots += 1;
        *slots >= u64::from(Blocked::SERIES)
    }
}

impl Outage {
    pub fn new(handles: &Handles, label: String) -> Self {
        handles.reporter.set_store_fault(&label, Some("it has not answered yet".into()));
        Self {
            label,
            since: uptime(),
            error: None,
            has_answered: false,
            is_alerted: false,
            skipped: None,
            skipped_at: Duration::ZERO,
        }
    }

    pub fn rename(&mut self, handles: &Handles, label: &str) {
        if self.label != label {
            self.clear(handles);
            *self = Self::new(handles, label.to_owned());
        }
    }

    /// For a store that has left the table.
    pub fn clear(&self, handles: &Handles) {
        handles.reporter.set_store_fault(&self.label, None);
    }

    pub fn up_for(&self) -> Duration {
        if self.has_answered && self.error.is_none() { uptime() - self.since } else { Duration::ZERO }
    }

    pub fn is_down(&self) -> bool {
        self.error.is_some()
    }

    /// `began` is the uptime at which the try began.
    pub fn note_failure(&mut self, handles: &Handles, jobs: &[Arc<Job>], error: String, began: Duration) {
        if self.error.replace(error.clone()).is_none() {
            self.since = began;
            handles.reporter.notice(Level::Error, None, error.clone());
        }
        handles.reporter.set_store_fault(&self.label, Some(error.clone()));
        if uptime() - self.since >= ALERT_AFTER {
            self.is_alerted = true;
            handles.alerts.add_store_news(jobs, StoreNews { label: &self.label, is_down: true, detail: error });
        }
    }

    /// `is_holding_runs` is set while runs wait because the store has just restarted.
    pub fn note_success(&mut self, handles: &Handles, jobs: &[Arc<Job>], is_holding_runs: bool) {
        let was_down = self.error.take().is_some();
        if was_down {
            handles.reporter.notice(Level::Info, None, format!("{} can be used again", self.label));
        }
        if !std::mem::replace(&mut self.has_answered, true) || was_down {
            self.since = uptime();
        }
        handles.reporter.set_store_fault(&self.label, None);
        if !is_holding_runs && uptime() >= self.since.max(self.skipped_at) + RECOVERED_AFTER {
            let news = StoreNews { label: &self.label, is_down: false, detail: self.describe_skips() };
            if handles.alerts.add_store_news(jobs, news) {
                self.is_alerted = false;
            }
            self.skipped.take_if(|_| !self.is_alerted);
        }
    }

    /// For a slot that this host has skipped because of the store. The job gets no alert of its own, so the store
    /// gets one if the skip `needs_attention`.
    pub fn note_skip(&mut self, handles: &Handles, jobs: &[Arc<Job>], skip: &Event, needs_attention: bool) {
        let slot = skip.slot.unwrap_or(skip.time);
        let is_series = self.skipped.get_or_insert_with(|| SkippedSlots::new(slot)).add(&skip.job, slot);
        self.skipped_at = uptime();
        if needs_attention || is_series {
            let skipped = || format!("{} was skipped: {}", skip.job, skip.detail(handles.reporter.console.zone()));
            let detail = self.error.clone().unwrap_or_else(skipped);
            self.is_alerted = true;
            handles.alerts.add_store_news(jobs, StoreNews { label: &self.label, is_down: true, detail });
        }
    }

    fn describe_skips(&self) -> String {
        let Some(SkippedSlots { by_job: jobs, first }) = &self.skipped else { return String::new() };
        let named: Vec<&str> = jobs.keys().take(MAX_JOBS_NAMED).map(Name::as_str).collect();
        let more =
            if jobs.len() > named.len() { format!(" and {} more", jobs.len() - named.len()) } else { String::new() };
        let job = if let [only] = named[..] { only } else { "JOB" };
        format!(
            "meanwhile this host skipped {} of {}{more}; `solocron run {job} --missed --since {first:.0}` runs those that no host ran",
            count(jobs.values().sum::<u64>(), "slot"),
            named.join(", ")
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_third_skip_of_one_job_is_a_series_however_few_the_others_have() {
        let mut skipped = SkippedSlots::new(Timestamp::UNIX_EPOCH);
        let is_series = ["a", "b", "a", "c", "a"].map(|job| skipped.add(&job.parse().unwrap(), Timestamp::UNIX_EPOCH));
        assert_eq!(is_series, [false, false, false, false, true]);
    }
}
