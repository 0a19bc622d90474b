//! The tests that `solocron notify --test` sends. They go by the same code as alerts, but are never queued or retried.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;

use super::address::{Address, defaults_job};
use super::alert::{Alert, AlertState};
use super::notification::{Failure, Message};
use super::payload::DeliveryRequest;
use super::{formats, mail, webhook};
use crate::model::{Format, Job, Name, Table, TestReport, TestResult, Trouble};
use crate::state::StateDir;
use crate::sys::hostname;
use crate::units::format_duration;

pub struct TestAlert {
    /// None stands for `[defaults]`.
    owner: Option<Name>,
    target: String,
    is_for_named_job: bool,
    pub request: DeliveryRequest,
}

/// Whose targets are tested.
pub struct TestScope<'a> {
    pub jobs: &'a [Arc<Job>],
    /// Whether the one job was asked for by name. Otherwise the targets in `[defaults]` are tested too.
    pub is_named: bool,
    /// Set for another user than the daemon's, who may test only the targets of crontabs, and none of the table's defaults.
    pub is_restricted: bool,
}

/// A test for each distinct target, on behalf of the first job that has it.
pub fn test_alerts(state: &StateDir, table: &Table, scope: TestScope) -> Vec<TestAlert> {
    let TestScope { jobs, is_named, is_restricted } = scope;
    let defaults = (!is_named && !is_restricted).then(|| (None, defaults_job(table)));
    let jobs = jobs.iter().filter(|job| job.origin.crontab || !is_restricted);
    let is_roots = |address: &Address| {
        [&table.defaults].into_iter().chain(&table.system_defaults).any(|defaults| match address {
            Address::Notify(entry) => defaults.alerts.notify.contains(entry),
            Address::Ping(url) => defaults.alerts.ping.as_ref() == Some(url),
            Address::Mailto(_) => false,
        })
    };
    let (mut tests, mut seen) = (Vec::new(), HashSet::new());
    for (owner, job) in defaults.into_iter().chain(jobs.map(|job| (Some(job.name.clone()), job.clone()))) {
        for address in addresses(&job) {
            if !(is_restricted && is_roots(&address)) && seen.insert(address.identity()) {
                let target = address.label(&job);
                let message = Message::Alert(Box::new(test_alert(owner.clone(), &address)));
                let request = DeliveryRequest { state: state.clone(), job: job.clone(), address, message };
                tests.push(TestAlert { owner: owner.clone(), target, is_for_named_job: is_named, request });
            }
        }
    }
    tests
}

fn addresses(job: &Job) -> impl Iterator<Item = Address> {
    let notify = job.alerts.notify.iter().cloned().map(Address::Notify);
    notify.chain(job.alerts.ping.clone().map(Address::Ping)).chain(job.alerts.mail.clone().map(Address::Mailto))
}

fn test_alert(job: Option<Name>, address: &Address) -> Alert {
    let now = Timestamp::now();
    Alert {
        time: now,
        state: AlertState::Test,
        trouble: Trouble::ALL.iter().copied().find(|trouble| address.wants(*trouble)).unwrap_or(Trouble::Failure),
        host: hostname().into(),
        job,
        file: None,
        store: None,
        since: now,
        count: 0,
        detail: "nothing is wrong".into(),
        event: None,
        rerun: None,
        holds_up: Vec::new(),
        others: Vec::new(),
    }
}

impl TestAlert {
    /// The report for a test that is not to be sent. This may read a file.
    pub fn skipped(&self) -> Option<TestReport> {
        let reason = match &self.request.address {
            Address::Mailto(_) if mail::sendmail().is_none() => "there is no sendmail, so nothing is mailed",
            _ if !self.is_for_named_job && self.format() == Some(Format::UptimeKuma) => {
                "a test would set the monitor in Uptime Kuma to up; name a job to do that"
            }
            _ => return None,
        };
        Some(self.report_as(TestResult::Skipped, reason.into()))
    }

    pub fn report(&self, result: Result<String, Failure>) -> TestReport {
        match result {
            Ok(answer) => self.report_as(TestResult::Ok, answer),
            Err(Failure { cause, retry_after: Some(wait), .. }) => {
                self.report_as(TestResult::Failed, format!("{cause}; try again in {}", format_duration(wait)))
            }
            Err(Failure { cause, .. }) => self.report_as(TestResult::Failed, cause),
        }
    }

    fn report_as(&self, result: TestResult, answer: String) -> TestReport {
        TestReport { job: self.owner.clone(), target: self.target.clone(), result, answer }
    }

    fn format(&self) -> Option<Format> {
        match &self.request.address {
            Address::Notify(entry) => {
                let hook = entry.webhook()?;
                Some(webhook::format_of(hook, &webhook::resolve_url(&hook.url).ok()?))
            }
            Address::Ping(url) => Some(formats::recognise(&webhook::resolve_url(url).ok()?)),
            Address::Mailto(_) => None,
        }
    }
}
