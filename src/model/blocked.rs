//! A job that keeps being skipped.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::event::{Event, EventKind, Reason, Skip};

/// How many busy skips in a row need attention. A lock error does at once.
const SKIPS_TO_REPORT: u32 = 3;

/// A series of skips with no start between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blocked {
    pub skips: u32,
    pub since: Timestamp,
    pub latest: Event,
}

impl Blocked {
    /// Extends or ends a job's series by one of its events. Returns the series if the event has extended it.
    pub fn follow<'a>(series: &'a mut Option<Box<Self>>, event: &Event) -> Option<&'a Self> {
        match &event.kind {
            EventKind::Skip(skip) if skip.reason.is_busy() || skip.reason == Reason::LockError => {
                if !is_running_elsewhere(event, skip) {
                    let (skips, since) = series.as_ref().map_or((0, event.time), |series| (series.skips, series.since));
                    return Some(series.insert(Box::new(Self {
                        skips: skips.saturating_add(1),
                        since,
                        latest: event.clone(),
                    })));
                }
                *series = None;
            }
            EventKind::Skip(skip) if skip.reason == Reason::Claimed => *series = None,
            EventKind::Start { .. } => *series = None,
            _ => {}
        }
        None
    }

    pub fn needs_attention(&self) -> bool {
        self.skips >= SKIPS_TO_REPORT
            || matches!(&self.latest.kind, EventKind::Skip(skip) if skip.reason == Reason::LockError)
    }
}

/// Whether the lock was busy because another host had just started this very slot, which is no trouble.
fn is_running_elsewhere(event: &Event, skip: &Skip) -> bool {
    skip.holder.as_ref().is_some_and(|holder| {
        holder.host.as_ref().is_some_and(|host| *host != event.host)
            && holder.job.as_ref() == Some(&event.job)
            && holder.since >= event.slot
    })
}
