//! Reads an expression. Five fields mean what they mean to Vixie cron.

use std::sync::Arc;

use super::calendar::{Calendar, Days};
use super::{Expression, Rule, Schedule, foreign};
use crate::units::parse_duration;

/// The ways in which crons read the same fields differently.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Syntax {
    /// Six fields start with seconds. A day field that starts with `*` counts as unrestricted.
    #[default]
    Solocron,
    /// Six fields end with a year. Only a lone `*` is unrestricted.
    Supercronic,
    /// A day field is restricted when it leaves a day out, and steps over the days of the month start at 0.
    Busybox,
}

#[derive(Clone, Debug, PartialEq)]
pub struct SyntaxError {
    pub message: String,
    pub remedy: String,
}

impl std::fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}; {}", self.message, self.remedy)
    }
}

impl std::error::Error for SyntaxError {}

pub(super) fn error(message: impl Into<String>, remedy: impl Into<String>) -> SyntaxError {
    SyntaxError { message: message.into(), remedy: remedy.into() }
}

#[derive(Clone, Copy)]
struct Field {
    name: &'static str,
    min: u32,
    max: u32,
    /// How many values there are before it wraps round.
    period: u32,
    names: &'static [&'static str],
}

const MONTHS: [&str; 12] = [
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
];
pub(super) const WEEKDAYS: [&str; 7] = ["sunday", "monday", "tuesday", "wednesday", "thursday", "friday", "saturday"];
const SECOND: Field = Field { name: "second", min: 0, max: 59, period: 60, names: &[] };
const MINUTE: Field = Field { name: "minute", ..SECOND };
const HOUR: Field = Field { name: "hour", min: 0, max: 23, period: 24, names: &[] };
const DAY: Field = Field { name: "day", min: 1, max: 31, period: 31, names: &[] };
const MONTH: Field = Field { name: "month", min: 1, max: 12, period: 12, names: &MONTHS };
const WEEKDAY: Field = Field { name: "weekday", min: 0, max: 7, period: 7, names: &WEEKDAYS };
const YEAR: Field = Field { name: "year", min: 1970, max: 2100, period: 131, names: &[] };

const NICKNAMES: [(&str, &str); 7] = [
    ("@hourly", "0 * * * *"),
    ("@daily", "0 0 * * *"),
    ("@midnight", "0 0 * * *"),
    ("@weekly", "0 0 * * 0"),
    ("@monthly", "0 0 1 * *"),
    ("@yearly", "0 0 1 1 *"),
    ("@annually", "0 0 1 1 *"),
];

impl Schedule {
    /// Parses an expression, and returns with it what is legal in it but probably not meant.
    pub fn parse(text: &str, syntax: Syntax) -> Result<(Self, Vec<SyntaxError>), SyntaxError> {
        let text = tidy(text);
        let mut parser = Parser { syntax, warnings: Vec::new() };
        let rule = parser.rule(&text)?;
        let schedule = Self(Arc::new(Expression { text: text.into(), syntax, rule }));
        if schedule.never_fires() {
            parser
                .warnings
                .push(error(format!("`{schedule}` never fires"), "no such date exists: check the day and month"));
        }
        Ok((schedule, parser.warnings))
    }
}

impl std::str::FromStr for Schedule {
    type Err = SyntaxError;

    fn from_str(text: &str) -> Result<Self, SyntaxError> {
        Ok(Self::parse(text, Syntax::Solocron)?.0)
    }
}

/// Lower case, with one blank between fields. No field starts or ends with `,`, `-` or `/`, so blanks there are stray.
fn tidy(text: &str) -> String {
    let mut tidy = String::with_capacity(text.len());
    for word in text.split_whitespace() {
        if !tidy.is_empty() && !tidy.ends_with([',', '-', '/']) && !word.starts_with([',', '-', '/']) {
            tidy.push(' ');
        }
        tidy.push_str(word);
    }
    tidy.make_ascii_lowercase();
    tidy
}

struct Parser {
    syntax: Syntax,
    warnings: Vec<SyntaxError>,
}

impl Parser {
    fn rule(&mut self, text: &str) -> Result<Rule, SyntaxError> {
        if let Some(interval) = text.strip_prefix("@every") {
            return match parse_duration(interval) {
                Ok(interval) if interval.as_secs() > 0 && interval.subsec_nanos() == 0 => {
                    Ok(Rule::Every(interval.as_secs() as i64))
                }
                Ok(_) => Err(error("`@every` counts in whole seconds", "the shortest is `@every 1s`")),
                Err(cause) => Err(error(cause, "for example `@every 90m`")),
            };
        }
        match NICKNAMES.iter().find(|(nickname, _)| *nickname == text) {
            Some((_, fields)) => self.rule(fields),
            None if text == "@reboot" => Ok(Rule::Reboot),
            None if text.starts_with('@') => Err(error(
                format!("`{text}` is not a schedule"),
                "use @hourly, @daily, @weekly, @monthly, @yearly, @reboot or `@every 90m`",
            )),
            None => self.calendar(text).map(Rule::Calendar),
        }
    }

    fn calendar(&mut self, text: &str) -> Result<Calendar, SyntaxError> {
        match self.syntax {
            Syntax::Solocron => {
                if let Some(refusal) = foreign::refusal(text) {
                    return Err(refusal);
                }
                self.warnings.extend(foreign::quartz_weekdays(text));
            }
            Syntax::Supercronic => self.warnings.extend(foreign::seconds_first(text)),
            Syntax::Busybox => {}
        }
        let text = text.replace('?', "*");
        let mut fields: Vec<&str> = text.split_whitespace().collect();
        let count = fields.len();
        if count == 5 || count == 6 && self.syntax == Syntax::Supercronic {
            fields.insert(0, "0");
        }
        if fields.len() == 6 {
            fields.push("*");
        }
        let [second, minute, hour, day, month, weekday, year] = fields[..] else {
            return Err(error(
                format!("a schedule has 5 fields, and this has {count}"),
                "write minute, hour, day, month and weekday, as in `30 3 * * *`; a sixth field in front is seconds",
            ));
        };
        let mut years = Vec::new();
        for item in year.split(',').filter(|_| year != "*") {
            years.extend(self.range(item, YEAR)?);
            years.sort_unstable();
            years.dedup();
        }
        let mut calendar = Calendar {
            seconds: self.set(second, SECOND)?,
            minutes: self.set(minute, MINUTE)?,
            hours: self.set(hour, HOUR)?,
            days: self.days(day, weekday)?,
            months: self.set(month, MONTH)?,
            years: years.into(),
            fixed_time: !minute.starts_with('*') && !hour.starts_with('*'),
            never: false,
        };
        calendar.never = !calendar.has_a_date();
        Ok(calendar)
    }

    fn days(&mut self, of_month: &str, of_week: &str) -> Result<Days, SyntaxError> {
        let mut days = Days::default();
        for item in of_month.split(',') {
            match (item, item.strip_suffix('w')) {
                ("l", _) => days.last = true,
                ("lw", _) => days.last_workday = true,
                (_, Some(day)) => days.nearest_workday |= 1 << value(day, DAY)?,
                _ if self.syntax == Syntax::Busybox => {
                    days.of_month |= self.set(item, Field { min: 0, period: 32, ..DAY })? as u32
                }
                _ => days.of_month |= self.set(item, DAY)? as u32,
            }
        }
        for item in of_week.split(',') {
            if let Some((weekday, week)) = item.split_once('#') {
                let week = value(week, Field { name: "week", max: 5, ..DAY })?;
                days.nth_of_week[week as usize - 1] |= 1 << (value(weekday, WEEKDAY)? % 7);
            } else if let Some(weekday) = item.strip_suffix('l').filter(|weekday| !weekday.is_empty()) {
                days.last_of_week |= 1 << (value(weekday, WEEKDAY)? % 7);
            } else {
                days.of_week |= self.set(item, WEEKDAY)? as u8;
            }
        }
        days.both = match self.syntax {
            Syntax::Solocron => of_month.starts_with('*') || of_week.starts_with('*'),
            Syntax::Supercronic => of_month == "*" || of_week == "*",
            Syntax::Busybox => days.of_month == u32::MAX || days.of_week == 0x7f,
        };
        Ok(days)
    }

    fn set(&mut self, list: &str, field: Field) -> Result<u64, SyntaxError> {
        list.split(',').try_fold(0, |set, item| Ok(self.range(item, field)?.fold(set, |set, value| set | 1 << value)))
    }

    fn range(&mut self, item: &str, field: Field) -> Result<impl Iterator<Item = u32> + use<>, SyntaxError> {
        let (range, step) = match item.split_once('/') {
            Some((range, step)) => (range, Some(value(step, Field { name: "step", max: 9999, ..DAY })?)),
            None => (item, None),
        };
        let top = field.min + field.period - 1;
        let (first, last) = match range.split_once('-') {
            _ if range == "*" => (field.min, top),
            Some((first, last)) => (value(first, field)?, value(last, field)?),
            None if step.is_some() && self.syntax == Syntax::Busybox => {
                let only = value(range, field)?;
                self.warnings.push(error(
                    format!("to busybox `{item}` means {} {only} only", field.name),
                    format!("for steps write a range, as in `{}`", item.replacen('/', &format!("-{top}/"), 1)),
                ));
                (only, only)
            }
            None => value(range, field).map(|first| (first, if step.is_some() { top.max(first) } else { first }))?,
        };
        if let Some(step) = step.filter(|step| *step > field.period) {
            let name = field.name;
            self.warnings.push(error(
                format!("`{item}` means {name} {first} only, not every {step} {name}s"),
                "for an even interval write `@every`, as in `@every 90m`",
            ));
        }
        let last = if last < first { last + field.period } else { last };
        Ok((first..=last)
            .step_by(step.unwrap_or(1) as usize)
            .map(move |value| (value - field.min) % field.period + field.min))
    }
}

fn value(text: &str, field: Field) -> Result<u32, SyntaxError> {
    let named = field.names.iter().position(|name| text.len() >= 3 && name.starts_with(text));
    let number = text.parse().ok().filter(|_| !text.starts_with('+'));
    let value = named.map(|index| index as u32 + field.min).or(number);
    value.filter(|value| (field.min..=field.max).contains(value)).ok_or_else(|| {
        let Field { name, min, max, .. } = field;
        let names = field.names.first().map(|name| format!(", or a name such as `{}`", &name[..3])).unwrap_or_default();
        let message =
            if text.is_empty() { format!("a {name} is missing") } else { format!("`{text}` is not a valid {name}") };
        error(message, format!("use a number from {min} to {max}{names}"))
    })
}
