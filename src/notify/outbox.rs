//! The letters that have not been delivered: which goes next, when it is tried again, and when it is given up.
//!
//! Each of a job's addresses is a lane, whose letters go one at a time and in order. Lanes do not wait for each other.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::{Channel, Failure, Message, Notification};
use crate::model::Name;

const MOST_LETTERS: usize = 10_000;
const MOST_IN_LANE: usize = 100;
/// A monitor that comes back needs the latest news, and would refuse a flood.
const MOST_FAILED_PINGS: usize = 4;
/// Deliveries under way: to one destination, of pings, and in all. Neither of the first two can use up the third.
const AT_ONCE: (usize, usize, usize) = (8, 24, 48);
const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_secs(600);

type Key = (Option<Name>, Channel);

#[derive(Default)]
pub struct Outbox {
    lanes: BTreeMap<Key, Lane>,
    size: usize,
    losses: Vec<Loss>,
}

#[derive(Default)]
struct Lane {
    notifications: VecDeque<Notification>,
    /// The destination of the first letter, while it is under way.
    sending: Option<u64>,
    /// How often the first letter has failed, and the latest cause.
    failed: Option<(u32, String)>,
    /// The uptime before which it is not tried again.
    due: Duration,
}

/// A letter that will never be delivered.
#[derive(Debug)]
pub struct Loss {
    pub notification: Notification,
    pub cause: String,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_sending(&self) -> bool {
        self.lanes.values().any(|lane| lane.sending.is_some())
    }

    pub fn notifications(&self) -> impl Iterator<Item = &Notification> {
        self.lanes.values().flat_map(|lane| &lane.notifications)
    }

    /// What has been given up since the last call.
    pub fn losses(&mut self) -> Vec<Loss> {
        std::mem::take(&mut self.losses)
    }

    /// Where there is no room, an old letter of the same lane makes way. A lane always takes its first letter, so a
    /// flood elsewhere never costs a job its alert.
    pub fn add(&mut self, notification: Notification) {
        let lane = self.lanes.entry((notification.owner.clone(), notification.channel)).or_default();
        let is_stale = notification.channel == Channel::Ping && lane.failed.is_some();
        let most = if is_stale { MOST_FAILED_PINGS } else { MOST_IN_LANE };
        let oldest = usize::from(lane.sending.is_some());
        while (lane.notifications.len() >= most || self.size >= MOST_LETTERS)
            && let Some(notification) = lane.notifications.remove(oldest)
        {
            self.size -= 1;
            self.losses.extend((!is_stale).then(|| Loss { notification, cause: "too many are waiting".into() }));
        }
        lane.notifications.push_back(notification);
        self.size += 1;
    }

    /// The letters to send now, each to be answered with [`Self::settle`]. `route` gives a letter's destination and
    /// what is needed to send it, or None where nobody wants it any more.
    pub fn take<T>(
        &mut self,
        wall: Timestamp,
        uptime: Duration,
        mut route: impl FnMut(&Notification) -> Option<(u64, T)>,
    ) -> Vec<(Notification, T)> {
        let (mut by_destination, mut pings, mut all) = (HashMap::<u64, usize>::new(), 0, 0);
        for ((_, channel), lane) in &self.lanes {
            if let Some(destination) = lane.sending {
                *by_destination.entry(destination).or_default() += 1;
                (pings, all) = (pings + usize::from(*channel == Channel::Ping), all + 1);
            }
        }
        let is_ready = |lane: &&mut Lane| lane.sending.is_none() && lane.due <= uptime;
        let mut ready: Vec<&mut Lane> = self.lanes.values_mut().filter(is_ready).collect();
        // Fresh letters go before retries, and otherwise the oldest first, so that no lane starves.
        ready.sort_by_key(|lane| {
            (lane.failed.is_some(), lane.notifications.front().map(|notification| notification.message.time()))
        });
        let mut taken = Vec::new();
        for lane in ready {
            while let Some(notification) = lane.notifications.front() {
                let is_ping = notification.channel == Channel::Ping;
                if all >= AT_ONCE.2 || is_ping && pings >= AT_ONCE.1 {
                    break;
                }
                if has_expired(notification, lane.failed.is_some(), wall) {
                    let cause = lane.failed.as_ref().map_or("it is too old", |(_, cause)| cause).to_owned();
                    self.losses.push(Loss { notification: notification.clone(), cause });
                } else if let Some((destination, means)) = route(notification) {
                    let load = by_destination.entry(destination).or_default();
                    if *load < AT_ONCE.0 {
                        (*load, pings, all) = (*load + 1, pings + usize::from(is_ping), all + 1);
                        lane.sending = Some(destination);
                        taken.push((notification.clone(), means));
                    }
                    break;
                }
                lane.notifications.pop_front();
                self.size -= 1;
            }
        }
        self.lanes.retain(|_, lane| !lane.notifications.is_empty());
        taken
    }

    /// Takes in the result of a delivery, of which there may be `most_tries`. Says whether it is the first to have
    /// failed for now.
    pub fn settle(
        &mut self,
        sent: &Notification,
        result: Result<(), Failure>,
        most_tries: u32,
        uptime: Duration,
    ) -> bool {
        let key = (sent.owner.clone(), sent.channel);
        let Some(lane) = self.lanes.get_mut(&key) else { return false };
        let tries = lane.failed.take().map_or(0, |(tries, _)| tries) + 1;
        lane.sending = None;
        match result {
            Err(Failure { cause, is_final: false }) if tries < most_tries => {
                lane.due = uptime + FIRST_RETRY.saturating_mul(2_u32.saturating_pow(tries - 1)).min(LONGEST_RETRY);
                lane.failed = Some((tries, cause));
                return tries == 1;
            }
            Err(Failure { cause, .. }) => self.losses.push(Loss { notification: sent.clone(), cause }),
            Ok(()) => {}
        }
        lane.notifications.pop_front();
        self.size -= 1;
        if lane.notifications.is_empty() {
            self.lanes.remove(&key);
        }
        false
    }

    /// The uptime of the next retry. What is due already waits for a delivery to end, not for a timer.
    pub fn wake(&self, uptime: Duration) -> Option<Duration> {
        self.lanes.values().map(|lane| lane.due).filter(|due| *due > uptime).min()
    }

    /// Makes every retry due.
    pub fn hurry(&mut self) {
        self.lanes.values_mut().for_each(|lane| lane.due = Duration::ZERO);
    }
}

/// A late ping would tell the monitor that the job is running now. Any other letter gets one try, however old it is.
fn has_expired(notification: &Notification, has_failed: bool, now: Timestamp) -> bool {
    let age = now.duration_since(notification.message.time());
    match notification.message {
        Message::Ping(_) => age > SignedDuration::from_hours(1),
        _ => has_failed && age > SignedDuration::from_hours(24),
    }
}
