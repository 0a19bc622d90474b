//! A job's slots that were settled without having run, and the one rule for when they need attention. Alerts, the
//! console, `status`, the page and the metrics all follow it.

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::event::{Event, EventKind, Reason, Skip, Trigger};
use super::job::Job;
use super::table::Table;
use crate::units::count;

/// How many of a job's latest slots are remembered. Half of them need attention.
const RECENT_SLOTS: u32 = 10;
/// A job whose next slot is this far away needs attention at the first slot that it loses.
const LONG_GAP: SignedDuration = SignedDuration::from_hours(1);

/// The slots that a job has lately lost.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocked {
    /// How many in a row, with no start since.
    pub skips: u32,
    /// When the first of the latest series was settled.
    pub since: Timestamp,
    pub latest: Event,
    /// A bit for each of the last ten slots, set if it was lost. The lowest is the latest slot.
    #[serde(default)]
    recent: u16,
    /// Some of the series were missed, not skipped.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub missed: bool,
}

impl Blocked {
    /// How many in a row need attention, however frequent the job is.
    pub const SERIES: u32 = 3;

    /// Updates a job's record with one of its events. Returns the record if the event has added to it.
    pub fn follow<'a>(record: &'a mut Option<Box<Self>>, event: &Event) -> Option<&'a Self> {
        let lost = match &event.kind {
            EventKind::Missed { count, .. } => u32::try_from(*count).unwrap_or(u32::MAX),
            EventKind::Skip(skip) if event.is_taken_elsewhere(skip) => 0,
            EventKind::Skip(skip) if skip.is_intended() => return None,
            EventKind::Skip(_) => 1,
            // A retry is no further slot, but it too ends a series.
            EventKind::Start { attempt: 2.., .. }
                if event.trigger != Trigger::Manual && record.as_ref().is_none_or(|record| record.skips == 0) =>
            {
                return None;
            }
            EventKind::Start { .. } => 0,
            EventKind::Queue { .. } | EventKind::Exit(_) => return None,
        };
        if lost == 0 {
            *record = record.take().and_then(|record| record.after_start(event));
            return None;
        }
        let (skips, since, recent) = match record.as_deref() {
            Some(Self { skips: 0, recent, .. }) => (0, event.time, *recent),
            Some(Self { skips, since, recent, .. }) => (*skips, *since, *recent),
            None => (0, event.time, 0),
        };
        let recent = (0..lost.min(RECENT_SLOTS)).fold(recent, |recent, _| shifted(recent) | 1);
        let missed =
            matches!(event.kind, EventKind::Missed { .. }) || skips > 0 && record.as_ref().is_some_and(|it| it.missed);
        Some(record.insert(Box::new(Self {
            skips: skips.saturating_add(lost),
            since,
            latest: event.clone(),
            recent,
            missed,
        })))
    }

    /// A series that has had its own report is forgotten with its end. So is all that a person has seen to by hand.
    fn after_start(mut self: Box<Self>, start: &Event) -> Option<Box<Self>> {
        let is_dealt_with = self.is_persistent() || start.is_slot_run_by_hand();
        self.skips = 0;
        self.recent = shifted(self.recent);
        (!is_dealt_with && self.recent != 0).then_some(self)
    }

    pub fn needs_attention(&self, job: &Job, table: &Table) -> bool {
        if is_infrequent(job, table, &self.latest) { self.skips > 0 } else { self.is_persistent() || self.is_half() }
    }

    /// Whether the present series is long, or ends in a lock error, which does not pass by itself.
    pub fn is_persistent(&self) -> bool {
        let is_lock_error = matches!(&self.latest.kind, EventKind::Skip(skip) if skip.reason == Reason::LockError);
        self.skips >= Self::SERIES || self.skips > 0 && is_lock_error
    }

    /// Whether half of the last ten slots were lost.
    pub fn is_half(&self) -> bool {
        self.recent.count_ones() >= RECENT_SLOTS / 2
    }

    /// As `3 skips in a row` or `5 of its last 10 slots were skipped or missed`. None for a single slot.
    pub fn summary(&self) -> Option<String> {
        match self.skips {
            ..Self::SERIES if self.is_half() => {
                Some(format!("{} of its last {RECENT_SLOTS} slots were skipped or missed", self.recent.count_ones()))
            }
            ..2 => None,
            skips if self.missed => Some(format!("{skips} slots in a row were skipped or missed")),
            skips => Some(format!("{} in a row", count(skips, "skip"))),
        }
    }
}

fn shifted(recent: u16) -> u16 {
    (recent << 1) & ((1 << RECENT_SLOTS) - 1)
}

/// Whether the job's next slot is an hour or more after an event or its slot, or never comes.
///
/// The slot counts since an hourly job is skipped a moment after it, and the event since a wait may end long after it.
pub fn is_infrequent(job: &Job, table: &Table, event: &Event) -> bool {
    let heads = table.chain_heads(job);
    let is_far_from = |time: Timestamp| {
        // A job with `after` needs a slot of each head.
        heads.is_empty()
            || heads.iter().any(|head| head.slots().next(time).is_none_or(|next| next.duration_since(time) >= LONG_GAP))
    };
    event.slot.is_some_and(is_far_from) || is_far_from(event.time)
}

impl Skip {
    /// Whether the slot was meant not to run: it was paused or stopped, or had become unnecessary.
    pub fn is_intended(&self) -> bool {
        self.stopped
            || matches!(self.reason, Reason::Paused | Reason::Superseded)
            || self.upstream.as_ref().is_some_and(|upstream| upstream.paused)
    }
}

impl Event {
    /// Whether this skip is because the slot was claimed, or because another host had just started it.
    pub fn is_taken_elsewhere(&self, skip: &Skip) -> bool {
        skip.reason == Reason::Claimed
            || skip.holder.as_ref().is_some_and(|holder| {
                holder.host.as_ref().is_some_and(|host| *host != self.host)
                    && holder.job.as_ref() == Some(&self.job)
                    && holder.since >= self.slot
            })
    }
}
