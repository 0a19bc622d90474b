//! When a trigger fires, and when two fire together.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};

use crate::schedule::names::{WEEKDAYS, abbreviate};
use crate::schedule::{Schedule, Timetable, Zone};

const SECOND: SignedDuration = SignedDuration::from_secs(1);
const EVERY_DAY: u8 = 0x7f;
/// How many slots are tried in the search for a collision.
const MAX_SEARCH_STEPS: usize = 400;

/// One schedule. systemd wants both the weekday and the date to match, which a cron expression cannot always say.
#[derive(Clone)]
pub struct ZonedSchedule {
    schedule: Schedule,
    zone: Zone,
    /// A bit for each day from Monday.
    weekdays: u8,
    minutes: OnceCell<BTreeSet<i64>>,
}

#[derive(Clone, Default)]
pub struct FiringTimes {
    pub schedules: Vec<ZonedSchedule>,
    /// It also fires at times that cannot be predicted, as under anacron.
    pub is_irregular: bool,
}

impl ZonedSchedule {
    fn new(schedule: Schedule, zone: Zone, weekdays: u8) -> Self {
        Self { schedule, zone, weekdays, minutes: OnceCell::new() }
    }

    /// The minutes of the day at which it fires, which are the same on each of its days.
    fn minutes(&self, now: Timestamp) -> &BTreeSet<i64> {
        self.minutes.get_or_init(|| {
            let (utc, schedules) = (Zone::default(), std::slice::from_ref(&self.schedule));
            let after = |minute: &i64| {
                let end = Timestamp::from_second(minute * 60 + 59).ok()?;
                Some(Timetable::new(schedules, &utc).next(end)?.as_second() / 60)
            };
            let slots = std::iter::successors(after(&(now.as_second() / 60)), after);
            let mut minutes = BTreeSet::new();
            for minute in slots {
                // A minute of the day that comes again means that a whole day has been seen.
                if !minutes.insert(minute % 1440) {
                    break;
                }
            }
            minutes
        })
    }

    /// False where their times of day alone keep two schedules apart, which spares a long search.
    fn may_collide(&self, other: &Self, now: Timestamp) -> bool {
        let is_interval = |zoned: &Self| zoned.schedule.as_str().starts_with("@every");
        is_interval(self)
            || is_interval(other)
            || self.zone.name() != other.zone.name()
            || !self.minutes(now).is_disjoint(other.minutes(now))
    }

    pub fn next(&self, after: Timestamp) -> Option<Timestamp> {
        let timetable = Timetable::new(std::slice::from_ref(&self.schedule), &self.zone);
        let mut slot = timetable.next(after)?;
        for _ in 0..MAX_SEARCH_STEPS {
            let local = slot.to_zoned_datetime(self.zone.rules().clone());
            if self.weekdays >> local.weekday().to_monday_zero_offset() & 1 == 1 {
                return Some(slot);
            }
            slot = timetable.next(local.tomorrow().ok()?.start_of_day().ok()?.timestamp() - SECOND)?;
        }
        None
    }
}

impl FiringTimes {
    pub fn of(schedules: &[Schedule], zone: &Zone) -> Self {
        let recurring = schedules.iter().filter(|schedule| schedule.has_slots() && !schedule.is_reboot());
        let zoned = |schedule: &Schedule| ZonedSchedule::new(schedule.clone(), zone.clone(), EVERY_DAY);
        Self { schedules: recurring.map(zoned).collect(), is_irregular: schedules.iter().any(Schedule::is_always) }
    }

    pub fn recurs(&self) -> bool {
        self.is_irregular || !self.schedules.is_empty()
    }

    fn next(&self, after: Timestamp) -> Option<Timestamp> {
        self.schedules.iter().filter_map(|zoned| zoned.next(after)).min()
    }

    /// The start of the next minute in which both fire.
    pub fn collision(&self, other: &Self, mut after: Timestamp) -> Option<Timestamp> {
        let minute = |slot: Timestamp| Timestamp::from_second(slot.as_second().div_euclid(60) * 60).ok();
        let may_collide =
            |now| self.schedules.iter().any(|ours| other.schedules.iter().any(|theirs| ours.may_collide(theirs, now)));
        for tries in 0..MAX_SEARCH_STEPS {
            // Most collisions are found at once, so the costlier test waits for two misses.
            if tries == 2 && !may_collide(after) {
                break;
            }
            let (ours, theirs) = (minute(self.next(after)?)?, minute(other.next(after)?)?);
            if ours == theirs {
                return Some(ours);
            }
            after = ours.max(theirs) - SECOND;
        }
        None
    }
}

/// Reads an `OnCalendar=` value of systemd.time(7). None for the few forms that cron's fields cannot hold.
pub fn on_calendar(text: &str, host: &Zone) -> Option<ZonedSchedule> {
    let mut parts: Vec<&str> = text.split_whitespace().collect();
    let zone = parts.last().filter(|_| parts.len() > 1).and_then(|name| Zone::named(name).ok());
    parts.truncate(parts.len() - usize::from(zone.is_some()));
    let text = parts.join(" ").to_lowercase();
    let text = match text.as_str() {
        "minutely" => "*:*",
        "hourly" => "*:0",
        "daily" => "0:0",
        "weekly" => "mon",
        "monthly" => "*-1",
        "quarterly" => "1,4,7,10-1",
        "semiannually" => "1,7-1",
        "yearly" | "annually" => "1-1",
        text => text,
    };
    let (mut weekdays, mut date, mut time) = (EVERY_DAY, vec!["*"; 3], vec!["0"; 3]);
    for part in text.split(' ') {
        let (part, is_last_day) =
            part.strip_suffix("~01").or(part.strip_suffix("~1")).map_or((part, false), |rest| (rest, true));
        if part.starts_with(char::is_alphabetic) {
            weekdays = weekday_bits(part)?;
        } else if part.contains(':') {
            time = part.split(':').chain(["0"]).take(3).collect();
        } else {
            date.extend(part.split('-'));
            if is_last_day {
                date.push("L");
            }
        }
    }
    let (&[.., year, month, day], &[hour, minute, second]) = (&date[..], &time[..]) else { return None };
    let fields = [second, minute, hour, day, month, "*", year].join(" ").replace("..", "-");
    let schedule = fields.parse().ok().filter(|_| !fields.contains('~'))?;
    Some(ZonedSchedule::new(schedule, zone.unwrap_or_else(|| host.clone()), weekdays))
}

/// Reads weekdays such as `mon..wed,fri` as a bit for each day from Monday.
fn weekday_bits(list: &str) -> Option<u8> {
    let day = |name: &str| {
        WEEKDAYS.iter().position(|day| name.starts_with(abbreviate(day))).map(|from_sunday| (from_sunday + 6) % 7)
    };
    list.split_terminator(',').try_fold(0, |weekday_bits, range| {
        let (first, last) = range.split_once("..").or(range.split_once('-')).unwrap_or((range, range));
        Some((day(first)?..=day(last)?).fold(weekday_bits, |weekday_bits, day| weekday_bits | 1 << day))
    })
}
