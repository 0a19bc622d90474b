//! The alerts about one job. Its tracker is this host's, or for a job with a store the fleet's.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;

use super::address::Channel;
use super::alert::{Alert, AlertState};
use super::chain::{self, Dependents};
use super::incident::{Incident, IncidentTracker};
use super::notification::{Message, Notification};
use super::trouble::{Verdict, judge};
use crate::model::{Event, EventKind, Job, Name, Table, Trigger, Trouble, is_infrequent};
use crate::units::{format_age, format_duration};

pub struct JobAlerts<'a> {
    pub job: &'a Arc<Job>,
    pub table: &'a Table,
    pub dependents: &'a Dependents,
    /// The trackers of the jobs that it comes after, among others.
    pub others: &'a BTreeMap<Name, IncidentTracker>,
}

impl JobAlerts<'_> {
    pub fn on_event(&self, tracker: &mut IncidentTracker, event: &Event) -> Vec<Notification> {
        let mut notifications = self.follow_incident(tracker, event);
        notifications.extend(self.mail_of_lost_slot(event));
        notifications
    }

    /// What `MAILTO` gets when an infrequent job's slot is missed or interrupted. It belongs to no incident, so no
    /// recovery follows for each job after each boot.
    fn mail_of_lost_slot(&self, event: &Event) -> Option<Notification> {
        let trouble = match event.kind {
            EventKind::Missed { .. } => Trouble::Missed,
            _ if !event.is_interrupted_slot() => return None,
            _ if event.kind.is_lost() => Trouble::Lost,
            _ => Trouble::Shutdown,
        };
        let job = self.job;
        if job.alerts.mail.is_none() || !is_infrequent(job, self.table, event) {
            return None;
        }
        let (state, incident) = IncidentTracker::default().on_trouble(trouble, event.time)?;
        let alert = Alert {
            job: Some(job.name.clone()),
            event: Some(event.clone()),
            rerun: self.table.job(&job.name).and_then(|job| event.command_to_run_slot(&job.name)),
            ..incident.alert(state, event.time, &event.host, event.detail(&job.timing.timezone))
        };
        Some(notification(job, Channel::Mailto, Message::Alert(Box::new(alert))))
    }

    fn follow_incident(&self, tracker: &mut IncidentTracker, event: &Event) -> Vec<Notification> {
        let Self { job, table, dependents, others } = *self;
        let mut detail = event.detail(&job.timing.timezone);
        let due = match judge(tracker, job, table, event) {
            Verdict::Trouble(trouble, series)
                if has_recipient(job, trouble) && !chain::is_told(job, event, trouble, others, table) =>
            {
                if let Some(series) = series {
                    detail = format!("{series}; {detail}");
                }
                tracker.on_trouble(trouble, event.time)
            }
            Verdict::Success if event.is_slot_run_by_hand() => tracker.recover(event.time),
            Verdict::Success => tracker.on_success(event.time),
            Verdict::Trouble(..) | Verdict::Neither => None,
        };
        let Some((state, incident)) = due else { return Vec::new() };
        if job.has_store() && table.job(&job.name).is_none() {
            detail += "; the job has left the table";
        }
        let mut alert = incident.alert(state, event.time, &event.host, detail);
        if state != AlertState::Recovered && event.slot.is_some() {
            alert.holds_up = dependents.all_after(&job.name);
            // A run that was replaced has its successor already, and one that left processes has done its work.
            let to_run = table.job(chain::causes(event).last().unwrap_or(&&job.name));
            let to_run = to_run.filter(|_| !matches!(alert.trouble, Trouble::Replaced | Trouble::PiledUp));
            alert.rerun = to_run.and_then(|job| event.command_to_run_slot(&job.name));
        }
        alert_notifications(job, event, alert, &incident)
    }

    /// For a run that has lasted until its timer: a worker has recovered, and any other run is slow.
    pub fn on_timer(&self, tracker: &mut IncidentTracker, start: &Event, now: Timestamp) -> Vec<Notification> {
        let mut detail = format!("run={} has been running for {}", start.run, format_age(start.time, now));
        let due = if start.trigger == Trigger::Always {
            tracker.cut_short = 0;
            tracker.on_success(now)
        } else {
            let limit = format_duration(self.job.alerts.warn_after.unwrap_or_default());
            detail += &format!(", and `warn_after` is {limit}");
            tracker.on_trouble(Trouble::Slow, now)
        };
        let Some((state, incident)) = due else { return Vec::new() };
        alert_notifications(self.job, start, incident.alert(state, now, &start.host, detail), &incident)
    }
}

pub fn notification(job: &Arc<Job>, channel: Channel, message: Message) -> Notification {
    Notification { owner: Some(job.name.clone()), channel, message, job: Some(job.clone()), is_in_store: false }
}

pub fn has_recipient(job: &Job, trouble: Trouble) -> bool {
    Channel::for_alerts(job).any(|(_, address)| address.wants(trouble))
}

/// An alert about an event, for each of the job's addresses that is to get it.
fn alert_notifications(job: &Arc<Job>, event: &Event, alert: Alert, incident: &Incident) -> Vec<Notification> {
    let alert = Alert { job: Some(job.name.clone()), event: Some(event.clone()), ..alert };
    let for_address = |(channel, address)| {
        let trouble = incident.trouble_for(&address, alert.state)?;
        Some(notification(job, channel, Message::Alert(Box::new(Alert { trouble, ..alert.clone() }))))
    };
    Channel::for_alerts(job).filter_map(for_address).collect()
}
