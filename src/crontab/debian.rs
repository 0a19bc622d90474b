//! What Debian's cron makes of a line, so that switching over starts nothing that it never ran.
//!
//! It ignores a whole file for one line that it cannot read. Within a time field it reads as far as it can and drops
//! the rest, and a range that wraps round matches nothing.

use super::syntax::unquote;

pub const BLANKS: [char; 2] = [' ', '\t'];
const MAX_COMMAND_BYTES: usize = 998;
/// 10,000, and the three that crontab(1) puts at the top.
pub const MOST_LINES: u32 = 10_003;

const NICKNAMES: [&str; 8] =
    ["@reboot", "@yearly", "@annually", "@monthly", "@weekly", "@daily", "@midnight", "@hourly"];
pub const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
pub const WEEKDAYS: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];

/// The name, the least and greatest value, and the names of values.
type Field = (&'static str, u32, u32, &'static [&'static str]);
const FIELDS: [Field; 5] = [
    ("minute", 0, 59, &[]),
    ("hour", 0, 23, &[]),
    ("day", 1, 31, &[]),
    ("month", 1, 12, &MONTHS),
    ("weekday", 0, 7, &WEEKDAYS),
];

/// Says why a file is not loaded. Whether jobs from an earlier version of it still run is for the daemon to say.
pub fn refusal(cause: impl std::fmt::Display) -> String {
    format!("Debian's cron ignores this whole file because of {cause}, so it is not loaded; fix that line")
}

/// Whether it takes a line for a variable. It allows any name without a blank, even one with a byte order mark.
pub fn is_assignment(line: &str, empty_values: bool) -> bool {
    const SPACES: [char; 6] = [' ', '\t', '\n', '\x0b', '\x0c', '\r'];
    let Some((name, value)) = line.trim_start_matches(BLANKS).split_once('=') else { return false };
    let (name, value) = (name.trim_end_matches(SPACES), value.trim_matches(SPACES));
    let has_quote = |text: &str| text.starts_with(['"', '\'']);
    let is_enclosed = |text: &str| unquote(text).is_some_and(|inner| !inner.contains(&text[..1]));
    let name_is_good = if has_quote(name) { is_enclosed(name) } else { !name.contains(SPACES) };
    let value_is_good = if has_quote(value) { is_enclosed(value) } else { empty_values || !value.is_empty() };
    !name.starts_with('#') && name_is_good && value_is_good
}

/// What it cannot read in a line that other crons take for blank, a comment or a variable, and it does not.
pub fn refuses_other(line: &str, value: Option<&str>) -> Option<&'static str> {
    let start = line.trim_start_matches(BLANKS);
    if start.starts_with('\u{feff}') {
        Some("the byte order mark")
    } else if start.starts_with('\r') {
        Some("an empty line that ends in CRLF")
    } else if start.starts_with(|first: char| first.is_whitespace() && first != '\n') {
        Some("a non-breaking or wide space")
    } else {
        match value? {
            "" => Some("an empty value that is not written \"\""),
            _ => Some("quotes round only part of a name or value"),
        }
    }
}

/// The schedule of a job's line as it reads it, or None for one that it never runs. The error is what it cannot read.
pub fn schedule(line: &str, user_column: bool) -> Result<Option<String>, String> {
    if let Some(cause) = refuses_other(line, None) {
        return Err(cause.into());
    }
    let mut rest = line.trim_start_matches(BLANKS).trim_end_matches('\n');
    let nickname = rest.starts_with('@');
    let mut word = || {
        let (word, after) = rest.split_once(BLANKS).unwrap_or((rest, ""));
        rest = after.trim_start_matches(BLANKS);
        word
    };
    let schedule = if nickname {
        let word = word();
        Some(NICKNAMES.contains(&word).then(|| word.to_owned()).ok_or_else(|| format!("`{word}`"))?)
    } else {
        let read = |field: Field| {
            let word = word();
            list(word, field).ok_or_else(|| format!("`{}` as a {}", word.escape_debug(), field.0))
        };
        without_empty_fields(FIELDS.into_iter().map(read).collect::<Result<_, _>>()?)
    };
    if user_column {
        word();
    }
    match rest {
        _ if rest.starts_with('*') => Err("a command that starts with `*`".into()),
        "" if user_column => Err("a line with no command".into()),
        _ if rest.len() > MAX_COMMAND_BYTES => Err(format!("a command of more than {MAX_COMMAND_BYTES} bytes")),
        _ => Ok(schedule),
    }
}

/// Where either day field may match, one that matches nothing leaves the other in charge.
fn without_empty_fields(mut fields: Vec<String>) -> Option<String> {
    for (this, other) in [(2, 4), (4, 2)] {
        if fields[this].is_empty() && fields[other].starts_with(char::is_alphanumeric) {
            fields[this] = "*".into();
        }
    }
    fields.iter().all(|field| !field.is_empty()).then(|| fields.join(" "))
}

/// The items of a field that match anything.
fn list(mut text: &str, field @ (_, least, most, _): Field) -> Option<String> {
    let mut items = Vec::new();
    loop {
        let start = text;
        let (first, last, single) = if skip(&mut text, '*') {
            (least, most, false)
        } else {
            let first = number(&mut text, field)?;
            if skip(&mut text, '-') { (first, number(&mut text, field)?, false) } else { (first, first, true) }
        };
        if skip(&mut text, '/') && (single || number(&mut text, ("", 0, 0, &[]))? == 0) {
            return None;
        }
        if ![first, last].iter().all(|value| (least..=most).contains(value)) {
            return None;
        }
        items.extend((first <= last).then(|| &start[..start.len() - text.len()]));
        if !skip(&mut text, ',') {
            return Some(items.join(","));
        }
    }
}

fn skip(text: &mut &str, c: char) -> bool {
    text.strip_prefix(c).map(|rest| *text = rest).is_some()
}

fn number(text: &mut &str, (_, least, _, names): Field) -> Option<u32> {
    let word;
    (word, *text) = text.split_at(text.find(|c: char| !c.is_ascii_alphanumeric()).unwrap_or(text.len()));
    let named = names.iter().position(|name| name.eq_ignore_ascii_case(word));
    named.map(|index| least + index as u32).or_else(|| word.parse().ok())
}
