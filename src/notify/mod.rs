//! Telling people and monitors what has happened: alerts, pings, and a crontab's mail.
//!
//! The `policy` turns events into letters, which wait in the `outbox`. Both are pure, and are saved in the state
//! folder, so a letter names its address only by reference. A `parcel` is a letter made ready to send.

mod alert;
mod deliver;
pub mod http;
pub mod mail;
mod notifier;
mod outbox;
mod payload;
mod policy;
mod proxy;

use std::sync::Arc;

pub use alert::{Alert, AlertState, Trouble};
pub use deliver::deliver;
use jiff::Timestamp;
pub use notifier::{Delivery, Notifier};
pub use outbox::{Loss, Outbox};
pub use payload::{DeliveryRequest, Payload};
pub use policy::Policy;
use serde::{Deserialize, Serialize};

use crate::model::{Event, Job, Name, Notify, Secret};
use crate::sys::stable_hash;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Alert(Box<Alert>),
    /// A start or an end, for the job's monitor.
    Ping(Box<Event>),
    /// The exit of a run whose output is to be mailed.
    Output(Box<Event>),
}

/// One of a job's addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    /// An entry of `notify`. Its mark finds it after the list is reordered, and its place after a typo in it is fixed.
    Notify {
        place: usize,
        mark: u32,
    },
    Ping,
    Mailto,
}

/// Where a letter goes, as the table has it now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Address {
    Notify(Notify),
    Ping(Secret),
    Mailto(crate::model::Mail),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Notification {
    /// The job whose address it goes to. None stands for `[defaults]`.
    pub owner: Option<Name>,
    pub channel: Channel,
    pub message: Message,
    /// The owner as it was, in case it leaves the table.
    #[serde(skip)]
    pub job: Option<Arc<Job>>,
}

/// Why a delivery did not succeed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: String,
    /// Trying again would not help.
    pub is_final: bool,
}

impl Failure {
    pub fn temporary(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), is_final: false }
    }

    pub fn permanent(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), is_final: true }
    }
}

impl Message {
    fn time(&self) -> Timestamp {
        match self {
            Self::Alert(alert) => alert.time,
            Self::Ping(event) | Self::Output(event) => event.time,
        }
    }
}

impl Channel {
    /// A channel for each entry of a `notify` list.
    fn all(notify: &[Notify]) -> impl Iterator<Item = Self> {
        notify.iter().enumerate().map(|(place, entry)| Self::Notify { place, mark: mark(entry) })
    }

    pub fn address(self, settings: &crate::model::Settings) -> Option<Address> {
        match self {
            Self::Notify { place, mark: wanted } => {
                let list = &settings.alerts.notify;
                list.iter().find(|entry| mark(entry) == wanted).or(list.get(place)).cloned().map(Address::Notify)
            }
            Self::Ping => settings.alerts.ping.clone().map(Address::Ping),
            Self::Mailto => settings.alerts.mail.clone().map(Address::Mailto),
        }
    }
}

/// Tells one entry from another. It is too short to give a secret away.
fn mark(entry: &Notify) -> u32 {
    stable_hash(serde_json::to_vec(entry)) as u32
}

impl Address {
    /// What to call it in the log, where no URL may appear.
    pub fn label(&self) -> String {
        match self {
            Self::Notify(Notify::Webhook { .. }) => "the webhook".into(),
            Self::Notify(Notify::Command(_)) => "the notify command".into(),
            Self::Notify(Notify::Mail(to)) | Self::Mailto(crate::model::Mail { to, .. }) => to.clone(),
            Self::Ping(_) => "the ping URL".into(),
        }
    }

    /// The same for addresses that are likely to be slow together: one server, one command, one user's sendmail.
    pub fn destination(&self, job: &Job) -> u64 {
        let user = job.process.user.as_deref().unwrap_or("root");
        match self {
            // However many servers a user's crontab names, it cannot crowd out the others.
            Self::Notify(Notify::Webhook { .. }) | Self::Ping(_) if job.origin.crontab && user != "root" => {
                stable_hash([user])
            }
            Self::Notify(Notify::Webhook { url, .. }) | Self::Ping(url) => match url {
                Secret::Text(url) => stable_hash(url.split(['/', '?']).take(3)),
                reference => stable_hash(serde_json::to_vec(reference)),
            },
            Self::Notify(Notify::Command(argv)) => stable_hash(argv.iter().map(String::as_str).chain([user])),
            Self::Notify(Notify::Mail(_)) | Self::Mailto(_) => stable_hash(["sendmail", user]),
        }
    }
}

/// Whether anybody is to hear of what becomes of a job with these settings.
pub fn is_wanted(settings: &crate::model::Settings) -> bool {
    !settings.alerts.notify.is_empty() || settings.alerts.ping.is_some() || settings.alerts.mail.is_some()
}
