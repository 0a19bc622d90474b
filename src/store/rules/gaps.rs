//! Finds the slots that no host has spoken for, and settles them as missed.

use jiff::Timestamp;

use super::locking::MAX_CLOCK_SKEW;
use super::request::{Request, settle_delay};
use crate::model::{Event, EventKind, Job, OnStoreDown, RunId, Trigger};
use crate::schedule::Slots;
use crate::store::records::{Gap, GapCause, Records};
use crate::units::NANOSECOND;

impl Records {
    /// Accounts for a job's slots up to `until`: those that no host has spoken for become a gap. `after` is where this
    /// host's own knowledge ends, for a store that has none.
    pub fn account(&mut self, job: &Job, after: Timestamp, until: Timestamp, cause: GapCause) {
        let (schedule, now) = (job.schedule_hash(), self.now);
        self.runs.since.get_or_insert(now);
        self.inherit_pause();
        // A time from under a wrong clock would hide every skip until then.
        let through = match self.runs.through.filter(|through| *through <= now + 2 * MAX_CLOCK_SKEW) {
            // It is not known when the schedule changed, so its earlier slots may never have been due.
            Some(through) if self.runs.schedule != schedule => through.max(until),
            Some(through) => through,
            None => after.min(until),
        };
        (self.runs.through, self.runs.schedule) = (Some(through), schedule);
        let Some(Slots { last, .. }) = (through < until).then(|| job.timetable().between(through, until)).flatten()
        else {
            return;
        };
        let settle_at = now.max(last + job.timing.jitter.unwrap_or_default()) + settle_delay(job.store.lease);
        self.runs.gaps.push(Gap {
            after: through,
            last,
            schedule,
            except: Vec::new(),
            found_at: now,
            settle_at,
            cause,
        });
        self.runs.through = Some(last);
    }

    /// Accounts for the slots before one that has fallen due by the job's schedule.
    pub fn account_before(&mut self, job: &Job, request: &Request) {
        if let Some(slot) = request.slot.filter(|_| matches!(request.trigger, Trigger::Schedule | Trigger::CatchUp)) {
            self.account(job, slot - NANOSECOND, slot - NANOSECOND, GapCause::NoHost);
        }
    }

    /// The instant up to which the fleet has dealt with a job's slots, by a run, a skip or a pause. None if that is
    /// not known for its present schedule.
    pub fn dealt_with_until(&self, job: &Job) -> Option<Timestamp> {
        if self.runs.through.is_some() && self.runs.schedule != job.schedule_hash() {
            return None;
        }
        let latest_claim = self.job.claims.latest().max(self.former.job.claims.latest());
        let claimed = latest_claim.and_then(|second| Timestamp::from_second(second).ok());
        let paused = self.pauses(&job.name).map(|pause| pause.until.unwrap_or(self.now).min(self.now)).max();
        // A host that has found a gap may not have lived to act on it.
        let through = self.runs.gaps.iter().map(|gap| gap.after).chain(self.runs.through).min();
        claimed.max(through).map(|until| paused.map_or(until, |paused| paused.max(until)))
    }

    /// Settles the next stretch of missed slots in a gap, and returns its event. With none left it removes the gap.
    pub(super) fn settle_gap(&mut self, position: usize, job: &Job, host: &str, run: RunId) -> Option<Event> {
        let gap = &self.runs.gaps[position];
        let (found_at, cause) = (gap.found_at, gap.cause);
        let Some(Slots { count, first, last }) = self.first_missed(gap, job) else {
            self.runs.gaps.remove(position);
            return None;
        };
        self.runs.gaps[position].after = last;
        self.note_missed(first, last);
        let uncertain = cause == GapCause::Uncertain
            || cause == GapCause::StoreDown && job.store.on_store_down == OnStoreDown::Run
            || self.is_claim_unknown(first);
        let event = Event {
            time: self.to_local_time(found_at),
            kind: EventKind::Missed { count, first, last, uncertain },
            job: job.name.clone(),
            host: host.to_owned(),
            run,
            trigger: Trigger::Schedule,
            slot: Some(last),
        };
        if cause != GapCause::StoreDown {
            self.judge_later(&event);
        }
        self.archive_events(vec![event.clone()]);
        Some(event)
    }

    /// The first consecutive slots of a gap that are neither claimed, nor spoken for, nor in a pause.
    fn first_missed(&self, gap: &Gap, job: &Job) -> Option<Slots> {
        let time = |second| Timestamp::from_second(second).unwrap_or(Timestamp::MAX);
        let claims = self.job.claims.stretches().chain(self.former.job.claims.stretches());
        let pauses = self.pauses(&job.name).map(|pause| (pause.since, pause.until.unwrap_or(Timestamp::MAX)));
        let mut taken: Vec<(Timestamp, Timestamp)> = claims.map(|(first, last)| (time(first), time(last))).collect();
        taken.extend(pauses.chain(gap.except.iter().map(|slot| (*slot, *slot))));
        taken.retain(|(first, last)| *last > gap.after && *first <= gap.last);
        taken.push((gap.last + NANOSECOND, gap.last));
        taken.sort_unstable();
        let mut after = gap.after;
        for (first, last) in taken {
            let until = first - NANOSECOND;
            if let Some(slots) = (after < until).then(|| job.timetable().between(after, until)).flatten() {
                return Some(slots);
            }
            after = after.max(last);
        }
        None
    }
}
