//! Parses times as people type them when they ask about the past.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::AmbiguousOffset;
use jiff::{SignedDuration, Timestamp, ToSpan};

use crate::schedule::Zone;
use crate::units::parse_duration;

const SECOND: SignedDuration = SignedDuration::from_secs(1);
const MINUTE: SignedDuration = SignedDuration::from_mins(1);

/// The span of time that was meant: `03:00` is a minute, and `yesterday` a day.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TimeSpan {
    pub from: Timestamp,
    /// The first instant after it.
    pub until: Timestamp,
    pub shift: Option<Shift>,
}

/// What a change of the zone's offset did to the time that was typed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shift {
    /// The clocks jumped over this local time, and the span starts at the end of that jump.
    Gap(DateTime),
    /// The local time came twice. The span starts at the first time, and this is the second.
    Fold(Timestamp),
}

impl TimeSpan {
    pub fn lasting(from: Timestamp, length: SignedDuration) -> Self {
        Self { from, until: from.saturating_add(length).unwrap_or(from), shift: None }
    }

    pub fn second(from: Timestamp) -> Self {
        Self::lasting(from, SECOND)
    }

    /// A time of day or a weekday alone means its latest occurrence. A time with no offset is in `zone`.
    pub fn parse(typed: &str, zone: &Zone, now: Timestamp) -> Result<Self, String> {
        let text = typed.replace(',', " ").split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        // From 1970 to 2200, so that no arithmetic on a span can overflow.
        let plausible = |span: &Self| (-86_400..7_258_118_400).contains(&span.from.as_second());
        Self::parse_absolute(&text, now).or_else(|| Self::parse_civil(&text, zone, now)).filter(plausible).ok_or_else(|| {
            format!(
                "{typed:?} is not a time that can be read in only one way; write it as \"03:00\", \"yesterday 03:00\", \
                 \"2027-01-15 03:00\", \"2027-01-15T03:00:00+01:00\" or \"2h ago\""
            )
        })
    }

    /// The forms that need no zone: `@SECONDS`, a time with an offset, `now`, and `2h ago`.
    fn parse_absolute(text: &str, now: Timestamp) -> Option<Self> {
        let whole_second = |time: Timestamp| Timestamp::from_second(time.as_second()).ok();
        if let Some(seconds) = text.strip_prefix('@') {
            return Timestamp::from_second(seconds.parse().ok()?).ok().map(Self::second);
        }
        let compact = text.replace(" +", "+").replace(" -", "-").replace(" utc", "z").replace(" z", "z");
        if let Ok(time) = compact.parse::<Timestamp>() {
            let has_seconds = compact.split(['+', 'z']).next()?.rsplit('-').any(|part| part.matches(':').count() == 2);
            return Some(Self::lasting(whole_second(time)?, if has_seconds { SECOND } else { MINUTE }));
        }
        // `1:30:00` would parse as a duration, but is meant as a time of day.
        let ago = if text == "now" { "0s" } else { text.strip_suffix(" ago").unwrap_or(text) };
        let ago = parse_duration(ago).ok().filter(|_| !text.contains(':'))?;
        whole_second(now.checked_sub(ago).ok()?).map(Self::second)
    }

    /// A date, a weekday and a time of day, each at most once and in any order.
    fn parse_civil(text: &str, zone: &Zone, now: Timestamp) -> Option<Self> {
        let mut text = text.replace(" am", "am").replace(" pm", "pm");
        if text.as_bytes().get(10) == Some(&b't') && text.starts_with(|first: char| first.is_ascii_digit()) {
            text.replace_range(10..11, " ");
        }
        let today = zone.rules().to_datetime(now).date();
        let mut date = None;
        let mut weekday = None;
        let mut time = None;
        for word in text.split(' ').filter(|word| !["at", "on", "last"].contains(word)) {
            let is_repeated = if let Some(day) = parse_date(word, today) {
                date.replace(day).is_some()
            } else if let Some(day) = last_weekday(word, today) {
                weekday.replace(day).is_some()
            } else {
                time.replace(time_of_day(word)?).is_some()
            };
            if is_repeated {
                return None;
            }
        }
        if text.starts_with("last ") && weekday == Some(today) {
            weekday = today.checked_sub(7.days()).ok();
        }
        let span_on = |date: Date| match time {
            Some((time, length)) => Self::in_zone(date.to_datetime(time), length, zone),
            None => {
                let start = |date: Date| Some(Self::in_zone(date.to_datetime(Time::MIN), SECOND, zone)?.from);
                Some(Self { from: start(date)?, until: start(date.tomorrow().ok()?)?, shift: None })
            }
        };
        let latest_occurrence = |date: Date, period: i64| {
            span_on(date).filter(|span| span.from <= now).or_else(|| span_on(date.checked_sub(period.days()).ok()?))
        };
        match (date, weekday) {
            (Some(date), _) if weekday.is_none_or(|day| day.weekday() == date.weekday()) => span_on(date),
            (None, Some(day)) => latest_occurrence(day, 7),
            (None, None) if time.is_some() => latest_occurrence(today, 1),
            _ => None,
        }
    }

    fn in_zone(time: DateTime, length: SignedDuration, zone: &Zone) -> Option<Self> {
        let found = zone.rules().to_ambiguous_timestamp(time);
        let earlier = found.earlier().ok()?;
        let later = found.later().ok()?;
        let (from, shift) = match found.offset() {
            AmbiguousOffset::Unambiguous { .. } => (earlier, None),
            AmbiguousOffset::Fold { .. } => (earlier, Some(Shift::Fold(later))),
            AmbiguousOffset::Gap { .. } => {
                (zone.rules().following(earlier).next()?.timestamp(), Some(Shift::Gap(time)))
            }
        };
        Some(Self { shift, ..Self::lasting(from, length) })
    }
}

fn parse_date(word: &str, today: Date) -> Option<Date> {
    match word {
        "today" => Some(today),
        "yesterday" => today.yesterday().ok(),
        "tomorrow" => today.tomorrow().ok(),
        // Only with the year first: 01/02/27 has three readings.
        _ => Date::strptime("%Y-%m-%d", word.replace(['/', '.'], "-")).ok().filter(|date| date.year() >= 1970),
    }
}

fn last_weekday(word: &str, today: Date) -> Option<Date> {
    let is_named = |day: &Date| word.len() >= 3 && day.strftime("%A").to_string().to_lowercase().starts_with(word);
    today.series(-1.day()).take(7).find(is_named)
}

fn time_of_day(word: &str) -> Option<(Time, SignedDuration)> {
    let word = match word {
        "midnight" => "00:00",
        "noon" => "12:00",
        other => other,
    };
    let forms = ["%H:%M", "%I:%M%p", "%I%p", "%H:%M:%S%.f", "%I:%M:%S%p"];
    let time = forms.iter().find_map(|form| Time::strptime(form, word).ok())?;
    let length = if word.matches(':').count() == 2 { SECOND } else { MINUTE };
    Some((time.with().subsec_nanosecond(0).build().ok()?, length))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As typed on Friday 15 January 2027, at 10:00 in Berlin.
    fn read(text: &str) -> Result<(String, i64), String> {
        let (zone, now) = (Zone::named("Europe/Berlin").unwrap(), "2027-01-15T09:00:00Z".parse().unwrap());
        let span = TimeSpan::parse(text, &zone, now)?;
        Ok((zone.wall_time(span.from), span.until.duration_since(span.from).as_secs()))
    }

    #[test]
    fn times_are_read_as_people_type_them() {
        #[rustfmt::skip]
        let cases: &[(&[&str], &str, i64)] = &[
            (&["03:00", "3:00", " 3am ", "3 AM", "today at 3:00\u{202f}am", "fri 03:00"], "2027-01-15 03:00:00", 60),
            (&["2027-01-15 03:00", "2027/1/15 3:00", "2027-01-15T03:00", "Fri, 2027-01-15 03:00"], "2027-01-15 03:00:00", 60),
            (&["2027-01-15T02:00Z", "2027-01-15 02:00 UTC", "2027-01-14T21:00-05:00"], "2027-01-15 03:00:00", 60),
            (&["03:00:00", "2027-01-15T03:00:00+01:00", "2027-01-15 03:00:00 +0100", "@1799978400"], "2027-01-15 03:00:00", 1),
            (&["2027-01-15T02:00:00.002147Z", "2027-01-14T21:00:00-05:00", "7h", "7 hours ago"], "2027-01-15 03:00:00", 1),
            (&["15:00", "3pm", "Yesterday\u{a0}15:00", "15:00 yesterday", "thursday 3:00pm"], "2027-01-14 15:00:00", 60),
            (&["friday noon", "last friday 12:00"], "2027-01-08 12:00:00", 60),
            (&["yesterday", "2027-01-14", "thu"], "2027-01-14 00:00:00", 86_400),
            (&["2026-03-29"], "2026-03-29 00:00:00", 23 * 3600),
            (&["2026-03-29 02:30"], "2026-03-29 03:00:00", 60),
            (&["now"], "2027-01-15 10:00:00", 1),
        ];
        for (texts, start, length) in cases {
            for text in *texts {
                assert_eq!(read(text), Ok((start.to_string(), *length)), "{text}");
            }
        }
    }

    #[test]
    fn what_has_no_reading_or_several_is_refused() {
        let bad = ["", "at", "3", "25:00", "01/02/2027", "01-02-27", "2027-02-30", "03:00 04:00", "mon 2027-01-15"];
        for text in bad.into_iter().chain(["9999-12-30T00:00:00Z", "@99999999999999", "éééééééééét", "1ééééé3:00"])
        {
            assert!(read(text).is_err(), "{text}: {:?}", read(text));
        }
    }
}
