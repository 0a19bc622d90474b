//! Recognises expressions written for other schedulers, which would run at other times here or not at all.

use super::error::{SyntaxError, error};
use super::names::{WEEKDAYS, abbreviate};

/// The error for a lower-case expression that can only be another scheduler's. Its remedy is the equivalent here.
pub fn detect(text: &str) -> Option<SyntaxError> {
    let inside = |function: &str| text.strip_prefix(function)?.strip_prefix('(')?.strip_suffix(')');
    if let Some(rate) = inside("rate") {
        return Some(error("`rate(…)` is AWS's syntax", format!("write `@every {}`", rate.trim())));
    }
    let fields: Vec<&str> = inside("cron").unwrap_or(text).split_whitespace().collect();
    if let Ok(fields) = <[&str; 6]>::try_from(&fields[..])
        && (inside("cron").is_some() || is_minute_first(fields))
    {
        return Some(error(
            format!(
                "`{text}` starts with the minute and ends with a year, as in AWS, but here six fields start with seconds"
            ),
            format!("write `{}`", from_aws(fields)),
        ));
    }
    match fields[..] {
        [zone, ..] if zone.starts_with("tz=") || zone.starts_with("cron_tz=") => Some(error(
            "a schedule cannot name its time zone",
            format!("write `{}`, and set `timezone`", fields[1..].join(" ")),
        )),
        _ if fields.iter().any(|field| *field == "h" || field.starts_with("h/") || field.starts_with("h(")) => Some(
            error("`H` is Jenkins's syntax", "write a number or `*` in its place, and set `jitter` to spread the load"),
        ),
        _ => None,
    }
}

/// Whether six fields start with the minute and end with a year, as in AWS.
///
/// AWS requires `?` in the third or fifth field. With seconds first those would be the hour and the month, where no
/// dialect puts one: the `?` of Quartz and Spring is in the fourth or sixth field.
fn is_minute_first([_, _, day, month, weekday, year]: [&str; 6]) -> bool {
    let names_a_year = year.get(..4).is_some_and(|digits| digits.parse::<u16>().is_ok());
    names_a_year || (day == "?" || weekday == "?") && month != "?" && year != "?"
}

fn from_aws([minute, hour, day, month, weekday, year]: [&str; 6]) -> String {
    // Supercronic's six fields have no `?`, and number the weekdays as cron does.
    let weekday = if day == "?" { weekdays_from_one(weekday) } else { weekday.to_owned() };
    let five = format!("{minute} {hour} {day} {month} {weekday}").replace('?', "*");
    if year == "*" { five } else { format!("0 {five} {year}") }
}

/// Puts names in a weekday field in which 1 is Sunday, as it is to AWS and Quartz.
fn weekdays_from_one(field: &str) -> String {
    let mut named = String::new();
    let mut is_count = false;
    for c in field.chars() {
        match c {
            '1'..='7' if !is_count => named += abbreviate(WEEKDAYS[c as usize - '1' as usize]),
            _ => named.push(c),
        }
        // The number after `/` is a step, and after `#` a week.
        is_count = c != ',' && (is_count || matches!(c, '/' | '#'));
    }
    // Alone, `L` is the last day of the week.
    if named == "l" { "sat".into() } else { named }
}

/// A warning for an expression that is valid here and in Quartz, where it means other days.
///
/// Spring writes the same fields and numbers the weekdays as cron does, so this cannot be refused.
pub fn quartz_weekday_warning(text: &str) -> Option<SyntaxError> {
    let [_, _, _, "?", _, weekday, ..] = text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    let in_quartz = weekdays_from_one(weekday);
    (in_quartz != weekday && !weekday.starts_with('0')).then(|| {
        error(
            format!("in `{text}` weekday 1 is Monday, but to Quartz it is Sunday"),
            format!("write the weekdays by name: Quartz's `{weekday}` is `{in_quartz}`"),
        )
    })
}

/// A warning for Quartz's six fields in a supercronic crontab, where the first field is the minute.
pub fn seconds_first_warning(text: &str) -> Option<SyntaxError> {
    let [_, _, hour, day, _, weekday] = text.split_whitespace().collect::<Vec<_>>()[..] else { return None };
    ((day == "?" || weekday == "?") && hour != "?").then(|| {
        error(
            format!("to supercronic `{text}` starts with the minute and ends with a year"),
            format!("if it starts with seconds, write `{text} *`"),
        )
    })
}
