//! When one job or table file gets an alert: once when trouble begins, ever more rarely while it lasts, and at its end.
//!
//! Times are compared by their distance in either direction. Otherwise a clock that was once years ahead would silence
//! a job for years.

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::address::Address;
use super::alert::{Alert, AlertState};
use crate::model::{Blocked, Trouble};

/// The hours before each reminder. The last repeats, and is under a day so that every failure of a daily job is sent.
const REMINDER_HOURS: [i64; 3] = [1, 4, 22];
/// Trouble that returns this soon after a recovery is flapping. It is then over only once it has stayed away this long.
pub const FLAP_WINDOW: SignedDuration = SignedDuration::from_hours(1);

/// What the policy remembers of one job or file.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct IncidentTracker {
    /// The slots that the job has lately lost.
    pub blocked: Option<Box<Blocked>>,
    /// How many runs in a row were replaced, or for a worker ended soon after their start.
    #[serde(default)]
    pub cut_short: u32,
    #[serde(rename = "episode")]
    incident: Option<Incident>,
    /// When the last incident ended. It is kept for [`FLAP_WINDOW`].
    #[serde(rename = "recovered")]
    recovered_at: Option<Timestamp>,
}

/// The time from the first trouble to the recovery.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incident {
    since: Timestamp,
    /// How often there has been trouble.
    count: u64,
    latest: (Timestamp, Trouble),
    /// The kinds of trouble that have had their alert.
    #[serde(rename = "told")]
    alerted: BTreeSet<Trouble>,
    #[serde(rename = "told_at")]
    last_alert_at: Timestamp,
    /// The kinds that have had a message since a reminder was last due. A target whose `on` has none of them has not
    /// been reminded yet.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    lately_alerted: BTreeSet<Trouble>,
    /// How many reminders have been sent.
    reminders: usize,
    flapping: bool,
}

impl IncidentTracker {
    /// Returns the kind of alert to send and its incident, if one is due. [`Incident::trouble_for`] says who gets it.
    pub fn on_trouble(&mut self, trouble: Trouble, time: Timestamp) -> Option<(AlertState, Incident)> {
        let recovered_at = self.recovered_at.take();
        let incident = self.incident.get_or_insert(Incident {
            since: time,
            count: 0,
            latest: (time, trouble),
            alerted: BTreeSet::new(),
            last_alert_at: time,
            lately_alerted: BTreeSet::new(),
            reminders: 0,
            flapping: recovered_at.is_some_and(|recovered_at| distance(time, recovered_at) < FLAP_WINDOW),
        });
        incident.count += 1;
        incident.latest = (time, trouble);
        let interval = SignedDuration::from_hours(REMINDER_HOURS[incident.reminders.min(REMINDER_HOURS.len() - 1)]);
        let is_new = incident.alerted.insert(trouble);
        let is_reminder_due = distance(time, incident.last_alert_at) >= interval;
        if is_reminder_due {
            incident.lately_alerted.clear();
            incident.reminders += usize::from(!is_new);
        }
        if is_new || is_reminder_due {
            incident.last_alert_at = time;
        } else if incident.lately_alerted.is_empty() || incident.lately_alerted.contains(&trouble) {
            return None;
        }
        incident.lately_alerted.insert(trouble);
        let state = if is_new { AlertState::New } else { AlertState::Reminder };
        Some((state, incident.clone()))
    }

    /// Returns the recovery to send, if this ends an incident.
    pub fn on_success(&mut self, time: Timestamp) -> Option<(AlertState, Incident)> {
        if self.recovered_at.is_some_and(|recovered_at| distance(time, recovered_at) >= FLAP_WINDOW) {
            self.recovered_at = None;
        }
        let Incident { flapping, latest: (last_trouble_at, _), .. } = *self.incident.as_ref()?;
        if flapping && distance(time, last_trouble_at) < FLAP_WINDOW {
            return None;
        }
        self.recover(time)
    }

    /// Ends the incident, even one that is flapping, and returns the recovery to send.
    pub fn recover(&mut self, time: Timestamp) -> Option<(AlertState, Incident)> {
        let incident = self.incident.take()?;
        self.recovered_at = Some(time);
        Some((AlertState::Recovered, incident))
    }

    /// The time and kind of the latest trouble, during an incident.
    pub fn latest_trouble(&self) -> Option<(Timestamp, Trouble)> {
        Some(self.incident.as_ref()?.latest)
    }

    /// The earliest time from `time` on at which a success would end the incident. None if there is no incident.
    pub fn recovery_from(&self, time: Timestamp) -> Option<Timestamp> {
        let Incident { flapping, latest: (last_trouble_at, _), .. } = *self.incident.as_ref()?;
        let must_wait = flapping && distance(time, last_trouble_at) < FLAP_WINDOW;
        Some(if must_wait { last_trouble_at + FLAP_WINDOW } else { time })
    }

    /// Whether there is nothing to remember.
    pub fn is_empty(&self) -> bool {
        self.blocked.is_none() && self.cut_short == 0 && self.incident.is_none() && self.recovered_at.is_none()
    }
}

impl Incident {
    /// An alert about this incident, which names no job or file yet.
    pub fn alert(&self, state: AlertState, time: Timestamp, host: &str, detail: String) -> Alert {
        let Self { since, count, latest: (_, trouble), .. } = *self;
        Alert {
            time,
            state,
            trouble,
            host: host.into(),
            job: None,
            file: None,
            store: None,
            since,
            count,
            detail,
            event: None,
            rerun: None,
            holds_up: Vec::new(),
            others: Vec::new(),
        }
    }

    /// The trouble that an address is to be told of in the alert that is due, or None if it does not get that alert.
    pub fn trouble_for(&self, address: &Address, state: AlertState) -> Option<Trouble> {
        let (_, latest) = self.latest;
        let is_wanted = |trouble: &Trouble| address.wants(*trouble);
        let is_reminded = self.lately_alerted.iter().any(|other| *other != latest && is_wanted(other));
        match state {
            AlertState::Recovered => [latest].iter().chain(&self.alerted).copied().find(is_wanted),
            AlertState::Reminder if is_reminded => None,
            _ => Some(latest).filter(is_wanted),
        }
    }
}

fn distance(a: Timestamp, b: Timestamp) -> SignedDuration {
    a.duration_since(b).abs()
}
