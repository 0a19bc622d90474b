//! Makes one mail of the lost slots that a `MAILTO` is to hear of. A boot or a shutdown can cost each line of a crontab one.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;
use std::time::Duration;

use super::address::Channel;
use super::alert::Alert;
use super::notification::{Message, Notification};
use crate::model::{Job, Trouble};

/// How long the first alert waits for others.
const GATHER_TIME: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Digest {
    held: Vec<Notification>,
    /// The uptime at which to send them.
    due_at: Option<Duration>,
}

impl Digest {
    /// An alert that the fleet keeps is delivered by itself, since the store must learn of that.
    pub fn takes(notification: &Notification) -> bool {
        let is_lost_slot = |alert: &Alert| matches!(alert.trouble, Trouble::Missed | Trouble::Shutdown | Trouble::Lost);
        notification.channel == Channel::Mailto
            && !notification.is_in_store
            && matches!(&notification.message, Message::Alert(alert) if is_lost_slot(alert))
    }

    pub fn add(&mut self, notification: Notification, uptime: Duration) {
        self.held.push(notification);
        self.due_at.get_or_insert(uptime + GATHER_TIME);
    }

    pub fn held(&self) -> &[Notification] {
        &self.held
    }

    pub fn due_at(&self) -> Option<Duration> {
        self.due_at
    }

    /// One notification for each address and user. sendmail runs as the job's user, who must not see others' jobs.
    pub fn take(&mut self, job_of: impl Fn(&Notification) -> Option<Arc<Job>>) -> Vec<Notification> {
        let mut mails = BTreeMap::new();
        for notification in std::mem::take(self).held {
            let Some(job) = job_of(&notification) else { continue };
            let address = job.alerts.mail.as_ref().map(|mail| mail.to.clone());
            match mails.entry((job.process.user.clone(), address)) {
                Entry::Vacant(entry) => drop(entry.insert(notification)),
                Entry::Occupied(first) => {
                    if let (Message::Alert(first), Message::Alert(alert)) =
                        (&mut first.into_mut().message, notification.message)
                    {
                        first.others.push(alert.text(&job));
                        first.others.extend(alert.others);
                    }
                }
            }
        }
        mails.into_values().collect()
    }
}
