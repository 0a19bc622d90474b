//! One alert for the whole fleet. The job's record in the store has what the rules remember, so the host whose write
//! changes that is the one that sends. The alert stays in the record until it has been delivered.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use crate::model::{Event, Job, Name, Table};
use crate::notify::{Dependents, IncidentTracker, JobAlerts, Notification};
use crate::store::{Records, Sweep, UnsentAlert};

/// What waits for a host that has the job is dropped after this long, if no other host has anyone to notify.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
/// Of more alerts that cannot be delivered, only their sender's outbox has the older ones.
const MAX_UNSENT: usize = 10;

/// An alert that is this daemon's to deliver.
pub struct FleetAlert {
    pub id: u64,
    /// The job whose record has it, and the one whose addresses it goes to. They differ after a rename.
    pub record: Name,
    pub job: Name,
    pub notifications: Vec<Notification>,
}

/// What a daemon judges its jobs' events with.
pub struct Judge<'a> {
    /// The daemon's own number.
    pub sender: u64,
    pub table: &'a Table,
    pub dependents: &'a Dependents,
    pub chain_trackers: &'a BTreeMap<Name, IncidentTracker>,
}

/// One that cannot be read starts afresh.
pub fn tracker_of(records: &Records) -> IncidentTracker {
    serde_json::from_value(records.runs.trouble.clone()).unwrap_or_default()
}

impl Judge<'_> {
    /// Judges the events that are ready, and the start of a run whose timer has expired.
    pub fn judge(&self, records: &mut Records, job: &Arc<Job>, timer_of: Option<&Event>) {
        let events = records.take_unjudged();
        if events.is_empty() && timer_of.is_none() {
            return;
        }
        let rules = JobAlerts { job, table: self.table, dependents: self.dependents, others: self.chain_trackers };
        // Hosts that have the job under its former name keep their tracker there.
        let has_former_name = records.former.runs.since.is_some();
        if has_former_name {
            records.runs.trouble.clone_from(&records.former.runs.trouble);
        }
        let mut tracker = tracker_of(records);
        let mut alerts: Vec<_> = events.iter().map(|event| rules.on_event(&mut tracker, event)).collect();
        alerts.extend(timer_of.map(|start| rules.on_timer(&mut tracker, start, records.now)));
        records.runs.trouble = if tracker.is_empty() { Default::default() } else { serde_json::json!(tracker) };
        if has_former_name {
            records.former.runs.trouble.clone_from(&records.runs.trouble);
        }
        for notifications in alerts.iter().filter(|notifications| !notifications.is_empty()) {
            let (id, expires) = (fastrand::u64(..), records.now + delivery_lease(job));
            let notifications = serde_json::json!(notifications);
            records.runs.unsent.push(UnsentAlert { id, sender: self.sender, expires, notifications });
        }
        records.runs.unsent.drain(..records.runs.unsent.len().saturating_sub(MAX_UNSENT));
    }

    /// Removes the alerts that have been delivered, keeps this daemon's others, and takes over those of a silent one.
    pub fn tend(&self, records: &mut Records, sweep: &Sweep, delivered: &[u64]) {
        let (now, runs) = (records.now, &mut records.runs);
        runs.unsent.retain(|alert| !delivered.contains(&alert.id));
        let Some(job) = sweep.job else {
            runs.unsent.retain(|alert| now < alert.expires + ABANDONED_AFTER);
            return runs.unjudged.retain(|event| now < event.time + ABANDONED_AFTER);
        };
        for alert in runs.unsent.iter_mut().filter(|alert| is_due(alert, self.sender, sweep, now)) {
            (alert.sender, alert.expires) = (self.sender, now + delivery_lease(job));
        }
    }
}

/// Whether [`Judge::judge`] or [`Judge::tend`] would change the record, with nothing delivered.
pub fn has_alert_work(records: &Records, sweep: &Sweep, sender: u64) -> bool {
    let (now, runs) = (records.now, &records.runs);
    match sweep.job {
        Some(_) => records.has_events_to_judge() || runs.unsent.iter().any(|alert| is_due(alert, sender, sweep, now)),
        None => {
            let times = runs.unsent.iter().map(|alert| alert.expires).chain(runs.unjudged.iter().map(|it| it.time));
            times.min().is_some_and(|time| now >= time + ABANDONED_AFTER)
        }
    }
}

/// Whether a daemon that does not have the job should see to its alerts, since those that have it did not for `delay`.
pub fn needs_stand_in(records: &Records, sender: u64, delay: Duration) -> bool {
    let (now, runs) = (records.now, &records.runs);
    runs.unjudged.iter().any(|event| now >= event.time + delay)
        || runs.unsent.iter().any(|alert| alert.sender == sender || now >= alert.expires + delay)
}

/// The alerts in a job's record that are this daemon's.
pub fn alerts_of(records: &Records, record: &Name, job: &Arc<Job>, sender: u64) -> Vec<FleetAlert> {
    let read = |alert: &UnsentAlert| {
        let stored: Vec<Notification> = serde_json::from_value(alert.notifications.clone()).unwrap_or_default();
        let notifications =
            stored.into_iter().map(|it| Notification { job: Some(job.clone()), is_in_store: true, ..it }).collect();
        FleetAlert { id: alert.id, record: record.clone(), job: job.name.clone(), notifications }
    };
    records.runs.unsent.iter().filter(|alert| alert.sender == sender).map(read).collect()
}

/// For how long an alert stays its sender's without a sign of life.
fn delivery_lease(job: &Job) -> Duration {
    job.store.lease * 2
}

/// Whether to keep one's own alert for longer, or to take over another's.
fn is_due(alert: &UnsentAlert, sender: u64, sweep: &Sweep, now: Timestamp) -> bool {
    match sweep.job {
        Some(job) if alert.sender == sender => now >= alert.expires - delivery_lease(job) / 2,
        _ => now >= alert.expires && sweep.has_waited(),
    }
}
