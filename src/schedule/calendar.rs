//! The search for matching dates and times, without zones. This is the one adapter to the `cron` crate.
//!
//! The crate finds times, months and years. Days are judged here, because its rule for the two day fields is not cron's.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::str::FromStr;

use chrono::{Datelike, TimeZone, Timelike, Utc};
use jiff::civil::{Date, DateTime, Time, Weekday};

/// How many of the `cron` crate's schedules are kept. Each takes a kilobyte, which is too much to keep for every job.
const MAX_KEPT_SEARCHES: usize = 128;

/// The fields of an expression as bit sets: bit N stands for the value N.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Calendar {
    pub seconds: u64,
    pub minutes: u64,
    pub hours: u64,
    pub months: u64,
    /// Empty for every year.
    pub years: Box<[u32]>,
    pub days: Days,
    /// Neither the minute nor the hour starts with `*`, which decides what a clock change does to it.
    pub fixed_time: bool,
    /// No date matches, as in `0 0 31 2 *`.
    pub never_matches: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Days {
    pub of_month: u32,
    /// `15W`: the working day nearest to each of these.
    pub nearest_workday: u32,
    /// `L`
    pub last: bool,
    /// `LW`
    pub last_workday: bool,
    /// Sunday is bit 0.
    pub of_week: u8,
    /// `5L`
    pub last_of_week: u8,
    /// `5#2`: for each week of the month, the weekdays.
    pub nth_of_week: [u8; 5],
    /// Whether both day fields must match, or either.
    pub needs_both_fields: bool,
}

impl Days {
    fn matches(&self, date: Date) -> bool {
        let (day, length) = (date.day(), date.days_in_month());
        let is_nearest_workday_to = |target: i8| nearest_workday(date, target) == Some(day);
        let by_month = self.of_month >> day & 1 == 1
            || self.last && day == length
            || self.last_workday && is_nearest_workday_to(length)
            || bits(self.nearest_workday.into()).any(|target| is_nearest_workday_to(target as i8));
        let last_week = if day + 7 > length { self.last_of_week } else { 0 };
        let weekdays = self.of_week | last_week | self.nth_of_week[(day as usize - 1) / 7];
        let by_week = weekdays >> date.weekday().to_sunday_zero_offset() & 1 == 1;
        if self.needs_both_fields { by_month && by_week } else { by_month || by_week }
    }
}

/// The Monday to Friday nearest to a day of `month`'s month, never outside that month.
fn nearest_workday(month: Date, day: i8) -> Option<i8> {
    Some(match Date::new(month.year(), month.month(), day).ok()?.weekday() {
        Weekday::Saturday if day == 1 => 3,
        Weekday::Saturday => day - 1,
        Weekday::Sunday if day == month.days_in_month() => day - 2,
        Weekday::Sunday => day + 1,
        _ => day,
    })
}

/// The numbers of the bits that are set, in ascending order.
pub fn bits(set: u64) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(set), |rest| Some(rest & rest.wrapping_sub(1)))
        .take_while(|rest| *rest != 0)
        .map(u64::trailing_zeros)
}

impl Calendar {
    /// The first match strictly after `after`. The calendar ends with the year 2100.
    pub fn next(&self, mut after: DateTime) -> Option<DateTime> {
        if self.never_matches {
            return None;
        }
        let search = self.search()?;
        loop {
            let [month, day, hour, minute, second] =
                [after.month(), after.day(), after.hour(), after.minute(), after.second()].map(|part| part as u32);
            let from =
                Utc.with_ymd_and_hms(after.year().max(1969).into(), month, day, hour, minute, second).earliest()?;
            let found = search.after(&from).next()?;
            let date = Date::new(found.year() as i16, found.month() as i8, found.day() as i8).ok()?;
            if self.days.matches(date) {
                return Some(date.at(found.hour() as i8, found.minute() as i8, found.second() as i8, 0));
            }
            // Skip to the next matching day of this month, or else to the next month.
            let mut day_before_next = date;
            while day_before_next != date.last_of_month() && !self.days.matches(day_before_next.tomorrow().ok()?) {
                day_before_next = day_before_next.tomorrow().ok()?;
            }
            after = day_before_next.to_datetime(Time::MAX);
        }
    }

    /// Whether any date matches. Weekdays and leap years repeat after 28 years.
    pub fn has_a_date(&self) -> bool {
        let years: Vec<u32> = if self.years.is_empty() { (2001..=2028).collect() } else { self.years.to_vec() };
        let mut months =
            years.into_iter().flat_map(|year| bits(self.months).map(move |month| (year as i16, month as i8)));
        months.any(|(year, month)| {
            (1..=31).filter_map(|day| Date::new(year, month, day).ok()).any(|date| self.days.matches(date))
        })
    }

    /// The `cron` crate's schedule for these times, months and years. It can only be made from text, so it is kept.
    fn search(&self) -> Option<Rc<cron::Schedule>> {
        type Fields = ([u64; 4], Box<[u32]>);
        thread_local!(static KEPT: RefCell<HashMap<Fields, Rc<cron::Schedule>>> = RefCell::default());
        let fields = ([self.seconds, self.minutes, self.hours, self.months], self.years.clone());
        KEPT.with_borrow_mut(|kept| {
            if let Some(search) = kept.get(&fields) {
                return Some(search.clone());
            }
            if kept.len() == MAX_KEPT_SEARCHES {
                kept.clear();
            }
            let search = Rc::new(cron::Schedule::from_str(&self.expression_without_days()).ok()?);
            kept.insert(fields, search.clone());
            Some(search)
        })
    }

    /// The `cron` crate's seven fields, with `*` for both day fields.
    fn expression_without_days(&self) -> String {
        let field = |set: u64, all: u32| if set.count_ones() == all { "*".to_owned() } else { list(bits(set)) };
        let (seconds, minutes) = (field(self.seconds, 60), field(self.minutes, 60));
        let (hours, months) = (field(self.hours, 24), field(self.months, 12));
        let years = list(self.years.iter().copied());
        format!("{seconds} {minutes} {hours} * {months} * {years}")
    }
}

/// The values with commas between them, or `*` for none.
fn list(values: impl Iterator<Item = u32>) -> String {
    let values: Vec<String> = values.map(|value| value.to_string()).collect();
    if values.is_empty() { "*".to_owned() } else { values.join(",") }
}
