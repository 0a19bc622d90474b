//! Where notifications go: a job's addresses, and the references to them that can be saved.

use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::model::{Command, Job, Mail, Name, Notify, Origin, Secret, Settings, Table, Target, Trouble, Webhook};
use crate::sys::stable_hash;

/// A reference to one of a job's addresses. It is saved in place of the address, which may be a secret and may change
/// while a notification waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Channel {
    /// An entry of `notify`. It is found by its fingerprint, which survives a reordering of the list, or else by its
    /// index, which survives a fix to the entry.
    Notify {
        #[serde(rename = "place")]
        index: usize,
        #[serde(rename = "mark")]
        fingerprint: u32,
    },
    Ping,
    Mailto,
}

/// Where a notification goes, as the table has it now.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Address {
    Notify(Notify),
    Ping(Secret),
    Mailto(Mail),
}

impl Channel {
    /// Where alerts can go: each entry of `notify`, and then `MAILTO`.
    pub(super) fn for_alerts(settings: &Settings) -> impl Iterator<Item = (Self, Address)> {
        let entries = settings.alerts.notify.iter().enumerate().map(|(index, entry)| {
            (Self::Notify { index, fingerprint: fingerprint(entry) }, Address::Notify(entry.clone()))
        });
        entries.chain(settings.alerts.mail.clone().map(|mail| (Self::Mailto, Address::Mailto(mail))))
    }

    /// Looks the address up. None if the job no longer has it.
    pub fn address(self, settings: &Settings) -> Option<Address> {
        match self {
            Self::Notify { index, fingerprint: wanted } => {
                let list = &settings.alerts.notify;
                list.iter().find(|entry| fingerprint(entry) == wanted).or(list.get(index)).cloned().map(Address::Notify)
            }
            Self::Ping => settings.alerts.ping.clone().map(Address::Ping),
            Self::Mailto => settings.alerts.mail.clone().map(Address::Mailto),
        }
    }
}

/// A hash that identifies an entry. It is too short to reveal a secret in it.
fn fingerprint(entry: &Notify) -> u32 {
    stable_hash(serde_json::to_vec(entry)) as u32
}

impl Address {
    /// Whether it gets alerts of this kind. `MAILTO` gets only those that the mailed output would not show.
    pub fn wants(&self, trouble: Trouble) -> bool {
        match self {
            Self::Notify(entry) => entry.wants(trouble),
            Self::Mailto(_) => trouble.is_silent(),
            Self::Ping(_) => false,
        }
    }

    /// What is equal for addresses that get the same request, whichever troubles they want.
    pub(super) fn identity(&self) -> Option<Vec<u8>> {
        let json = match self {
            Self::Notify(entry) => serde_json::to_vec(&entry.target),
            Self::Mailto(mail) => serde_json::to_vec(&Target::Mail(mail.to.clone())),
            Self::Ping(url) => serde_json::to_vec(url),
        };
        json.ok()
    }

    /// What to call one of these settings' addresses where no URL may appear. A number is its place in `notify`.
    pub fn label(&self, settings: &Settings) -> String {
        match self {
            Self::Notify(entry) => {
                let place = 1 + settings.alerts.notify.iter().take_while(|other| *other != entry).count();
                let kind = match &entry.target {
                    Target::Webhook(_) => "webhook",
                    Target::Command(_) => "command",
                    Target::Mail(to) => to,
                };
                format!("notify {place} ({kind})")
            }
            Self::Ping(_) => "ping".into(),
            Self::Mailto(mail) => format!("MAILTO ({})", mail.to),
        }
    }

    /// A key that is equal for addresses which are likely to be slow together: one server, one command, one user's
    /// sendmail. The outbox limits how many deliveries go to each at once.
    pub fn destination(&self, job: &Job) -> u64 {
        let user = job.process.user.as_deref().unwrap_or("root");
        match self {
            // All the URLs in a user's crontab count as one, so that naming many cannot hold up everyone else's.
            Self::Notify(Notify { target: Target::Webhook(_), .. }) | Self::Ping(_)
                if job.origin.crontab && user != "root" =>
            {
                stable_hash([user])
            }
            Self::Notify(Notify { target: Target::Webhook(Webhook { url, .. }), .. }) | Self::Ping(url) => match url {
                Secret::Text(url) => stable_hash(url.split(['/', '?']).take(3)),
                reference => stable_hash(serde_json::to_vec(reference)),
            },
            Self::Notify(Notify { target: Target::Command(argv), .. }) => {
                stable_hash(argv.iter().map(String::as_str).chain([user]))
            }
            Self::Notify(Notify { target: Target::Mail(_), .. }) | Self::Mailto(_) => stable_hash(["sendmail", user]),
        }
    }
}

/// A job that stands for `[defaults]`, on whose behalf its targets are notified of what is about no job.
pub fn defaults_job(table: &Table) -> Arc<Job> {
    let origin = Origin { file: Path::new("").into(), line: 0, crontab: false };
    Arc::new(Job::new(Name::from_lossy("defaults"), Command::Shell("".into()), origin, table.defaults.clone()))
}

/// Whether these settings have any address to notify.
pub fn has_addresses(settings: &Settings) -> bool {
    !settings.alerts.notify.is_empty() || settings.alerts.ping.is_some() || settings.alerts.mail.is_some()
}
