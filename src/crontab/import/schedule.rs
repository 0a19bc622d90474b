//! Rewrites a schedule of any crontab dialect so that it gives the same slots in a TOML table.

use jiff::Timestamp;

use crate::model::Dialect;
use crate::schedule::{Schedule, Timetable, Zone};

pub fn table_expression(schedule: &Schedule, dialect: Dialect) -> String {
    let text = schedule.as_str().replace('?', "*");
    let mut fields: Vec<&str> = text.split(' ').collect();
    // supercronic's sixth field is the year, while in a table six fields start with seconds.
    if fields.len() == 6 {
        fields.insert(0, "0");
    }
    if fields.len() < 5 || matches!(dialect, Dialect::User | Dialect::System) {
        return fields.join(" ");
    }
    // The other dialects differ in which day fields count as `*`, and busybox counts days of the month from 0.
    let is_busybox = dialect == Dialect::Busybox;
    let day = fields.len() - if fields.len() == 7 { 4 } else { 3 };
    let weekday = day + 2;
    let of_month =
        if is_busybox { busybox_days(schedule, fields[day]) } else { replace_wildcards(fields[day], "1-31", false) };
    let of_week = replace_wildcards(fields[weekday], "0-6", false);
    let is_every_weekday = is_busybox && count_weekdays(&of_week) == 7;
    match &*of_month {
        // It has only the day 0, which never comes. Nor does this date.
        "" if is_every_weekday => (fields[day], fields[day + 1]) = ("31", "2"),
        "" => fields[day] = "*",
        days => fields[day] = days,
    }
    fields[weekday] = if is_every_weekday { "*" } else { &of_week };
    fields.join(" ")
}

/// A day field without busybox's day 0. Where dropping that from the text would give other days, they are listed.
fn busybox_days(schedule: &Schedule, field: &str) -> String {
    let mut days = schedule.days_of_month();
    if days.len() == 32 {
        return "*".into();
    }
    days.retain(|day| *day != 0);
    let rewritten = replace_wildcards(field, "0-31", true);
    if format!("0 0 {rewritten} * *").parse::<Schedule>().is_ok_and(|it| it.days_of_month() == days) {
        return rewritten;
    }
    let not_by_number = field.split(',').filter(|item| item.contains(['l', 'w'])).map(str::to_owned);
    days.iter().map(u32::to_string).chain(not_by_number).collect::<Vec<_>>().join(",")
}

/// Writes `full_range` for each `*` that is not the whole field. With `skip_zero`, a range from 0 starts at its second value.
fn replace_wildcards(field: &str, full_range: &str, skip_zero: bool) -> String {
    if field == "*" {
        return field.to_owned();
    }
    let replace = |item: &str| {
        let item = item.replace('*', full_range);
        match item.strip_prefix("0-") {
            Some(rest) if skip_zero => format!("{}-{rest}", rest.split_once('/').map_or("1", |(_, step)| step)),
            _ => item,
        }
    };
    field.split(',').map(replace).collect::<Vec<_>>().join(",")
}

/// How many days of the week a field matches.
fn count_weekdays(field: &str) -> u64 {
    let [from, until] = [0, 7 * 86_400].map(|second| Timestamp::constant(second, 0));
    let schedules: Vec<Schedule> = format!("0 12 * * {field}").parse().into_iter().collect();
    Timetable::new(&schedules, &Zone::default()).between(from, until).map_or(0, |slots| slots.count)
}
