//! Places schedules in a time zone, with cron's rule for daylight saving time.
//!
//! A wildcard schedule follows real time: it has no slots in a gap, and slots in both passes of a repeated hour.
//! A fixed-time schedule fires once at the end of a gap that hid its time, and in the first pass only.

use std::collections::HashMap;

use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};

use super::calendar::{Calendar, bits};
use super::expression::{Rule, Schedule, Syntax};
use super::zone::Zone;

const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// The slots of one job: those of all its schedules together.
#[derive(Clone, Copy)]
pub struct Timetable<'a> {
    schedules: &'a [Schedule],
    zone: &'a TimeZone,
    fixed_after: Timestamp,
}

/// A stretch of consecutive slots.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slots {
    pub count: u64,
    pub first: Timestamp,
    pub last: Timestamp,
}

impl<'a> Timetable<'a> {
    pub fn new(schedules: &'a [Schedule], zone: &'a Zone) -> Self {
        Self { schedules, zone: zone.rules(), fixed_after: Timestamp::MIN }
    }

    /// Leaves out fixed-time slots up to `instant`, so that they are not repeated after the clock has been set back.
    pub fn fixed_after(self, instant: Timestamp) -> Self {
        Self { fixed_after: instant, ..self }
    }

    /// The first slot strictly after `after`.
    pub fn next(&self, after: Timestamp) -> Option<Timestamp> {
        self.schedules.iter().filter_map(|schedule| self.next_of(schedule, after)).min()
    }

    /// The last slot at or before an instant.
    pub fn last_until(&self, time: Timestamp) -> Option<Timestamp> {
        // Looks ever further back. Nine years is enough for a job that runs on 29 February.
        let lookbacks = [1, 24, 32 * 24, 367 * 24, 9 * 366 * 24].map(SignedDuration::from_hours);
        lookbacks.iter().find_map(|lookback| self.between(time - *lookback, time)).map(|slots| slots.last)
    }

    /// Every slot after `after`, in order.
    pub fn after(self, after: Timestamp) -> impl Iterator<Item = Timestamp> + 'a {
        std::iter::successors(self.next(after), move |slot| self.next(*slot))
    }

    /// Whether a fixed-time schedule gives this slot.
    pub fn is_fixed_time(&self, slot: Timestamp) -> bool {
        self.schedules
            .iter()
            .any(|schedule| schedule.is_fixed_time() && self.next_of(schedule, slot - SECOND) == Some(slot))
    }

    /// Counts the slots after `after` up to and including `until`. The cost grows with the days, not the slots.
    pub fn between(&self, after: Timestamp, until: Timestamp) -> Option<Slots> {
        let first = self.next(after).filter(|first| *first <= until)?;
        let mut slots = Slots { count: 0, first, last: first };
        let mut next = Some(first);
        while let Some(start) = next.filter(|start| *start <= until) {
            let time = self.zone.to_datetime(start).time();
            let midnight = start - time.duration_since(Time::MIN);
            let end_of_day = midnight.saturating_add(SignedDuration::from_secs(86_399)).unwrap_or(Timestamp::MAX);
            let before_change =
                self.zone.following(start).next().map_or(Timestamp::MAX, |change| change.timestamp() - SECOND);
            let end = until.min(end_of_day).min(before_change);
            let day = self.slots_by_minute(midnight, start, end);
            slots.count += day.iter().map(|minute| u64::from(minute.count_ones())).sum::<u64>();
            let (minute, seconds) = day.iter().enumerate().rfind(|(_, seconds)| **seconds != 0)?;
            slots.last = midnight + SignedDuration::from_secs(minute as i64 * 60 + i64::from(seconds.ilog2()));
            next = self.next(end);
        }
        Some(slots)
    }

    /// For each minute of a day, a bit set of its seconds that are slots from `start` to `end`. The zone's offset must
    /// not change between the two.
    fn slots_by_minute(&self, midnight: Timestamp, start: Timestamp, end: Timestamp) -> Vec<u64> {
        let second_of = |instant: Timestamp| instant.duration_since(midnight).as_secs() as usize;
        let last = second_of(end);
        let mut day = vec![0; last / 60 + 1];
        for schedule in self.schedules {
            let Some(first) = self.next_of(schedule, start - SECOND).filter(|first| *first <= end).map(second_of)
            else {
                continue;
            };
            day[first / 60] |= 1 << (first % 60);
            match schedule.rule() {
                Rule::Reboot | Rule::Always => {}
                Rule::Every(interval) => {
                    for at in (first..=last).step_by(*interval as usize) {
                        day[at / 60] |= 1 << (at % 60);
                    }
                }
                Rule::Calendar(calendar) => {
                    let minutes = bits(calendar.hours)
                        .flat_map(|hour| bits(calendar.minutes).map(move |minute| (hour * 60 + minute) as usize));
                    for minute in minutes.filter(|minute| (first / 60..=last / 60).contains(minute)) {
                        day[minute] |= calendar.seconds & u64::MAX << first.saturating_sub(minute * 60);
                    }
                }
            }
        }
        // Drop the seconds after `end`.
        day[last / 60] &= (2 << (last % 60)) - 1;
        day
    }

    fn next_of(&self, schedule: &Schedule, after: Timestamp) -> Option<Timestamp> {
        match schedule.rule() {
            Rule::Reboot | Rule::Always => None,
            Rule::Every(interval) => {
                Timestamp::from_second((after.as_second().div_euclid(*interval) + 1) * interval).ok()
            }
            Rule::Calendar(calendar) if calendar.fixed_time => self.next_fixed(calendar, after.max(self.fixed_after)),
            Rule::Calendar(calendar) => self.next_wildcard(calendar, after),
        }
    }

    fn next_fixed(&self, calendar: &Calendar, after: Timestamp) -> Option<Timestamp> {
        // Inside the second pass of a repeated hour, the search starts where the first pass ended.
        let mut from = self.zone.to_datetime(after);
        if let Some(change) =
            self.zone.preceding(after.checked_add(SECOND).ok()?).find(|change| change.timestamp() <= after)
        {
            from = from.max(self.zone.to_datetime(change.timestamp() - SECOND));
        }
        let time = calendar.next(from)?;
        let earliest = self.zone.to_ambiguous_timestamp(time).earlier().ok()?;
        if self.zone.to_datetime(earliest) == time {
            Some(earliest)
        } else {
            // The time is in a gap, so the slot is the end of the gap.
            self.zone.following(earliest).next().map(|gap| gap.timestamp())
        }
    }

    fn next_wildcard(&self, calendar: &Calendar, after: Timestamp) -> Option<Timestamp> {
        let mut start = after;
        let mut from: DateTime = self.zone.to_datetime(after);
        loop {
            let slot = calendar.next(from).and_then(|time| self.zone.to_offset(start).to_timestamp(time).ok());
            let Some(change) = self.zone.following(start).next().map(|change| change.timestamp()) else { return slot };
            // If nothing matches at this offset, a match can still come from an offset change that sets the clock
            // back, but only from one that is hours away.
            if slot.map_or(change.duration_since(start).as_hours() > 48, |slot| slot < change) {
                return slot;
            }
            start = change;
            from = self.zone.to_datetime(change).checked_sub(SECOND).ok()?;
        }
    }
}

/// A cache of next slots by schedule, zone and start, for a large table in which many jobs have the same schedule.
#[derive(Default)]
pub struct SlotCache<'a>(HashMap<(&'a str, &'a str, Timestamp), Option<Timestamp>>);

impl<'a> SlotCache<'a> {
    /// The same as [`Timetable::next`].
    pub fn next(&mut self, timetable: Timetable<'a>, after: Timestamp) -> Option<Timestamp> {
        match (timetable.schedules, timetable.zone.iana_name()) {
            ([schedule], Some(zone)) if timetable.fixed_after <= after && schedule.syntax() == Syntax::Solocron => {
                *self.0.entry((schedule.as_str(), zone, after)).or_insert_with(|| timetable.next(after))
            }
            _ => timetable.next(after),
        }
    }
}
