//! Splits a crontab's lines into words, assignments and comments, and interprets a few special values.

use std::time::Duration;

use crate::schedule::names::{MONTHS, WEEKDAYS, index_of_abbreviation};
use crate::sys::stable_hash;
use crate::table::is_variable_name;

/// The first word, and what follows it.
pub fn word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()));
    (word, rest.trim_start())
}

/// The first `count` words as they are written, and what follows them.
pub fn words(text: &str, count: usize) -> (&str, &str) {
    let rest = (0..count).fold(text, |rest, _| word(rest).1);
    (text[..text.len() - rest.len()].trim_end(), rest)
}

pub fn unquote(text: &str) -> Option<&str> {
    ['"', '\''].into_iter().find_map(|quote| text.strip_prefix(quote)?.strip_suffix(quote))
}

/// The name and the value as written.
pub fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=')?;
    let name = name.trim_end();
    let quoted = unquote(name).filter(|name| is_variable_name(&name.replace(' ', "_")));
    Some((quoted.or(is_variable_name(name).then_some(name))?, value.trim()))
}

/// What follows the label of a `# solocron:` comment.
pub fn comment_keys(line: &str) -> Option<&str> {
    let (label, keys) = line.strip_prefix('#')?.split_once([':', '：'])?;
    Some(keys.trim()).filter(|keys| label.trim().eq_ignore_ascii_case("solocron") && keys.contains('='))
}

/// A line without its line ending, leading blanks or byte order mark.
pub fn trim_line(line: &str) -> &str {
    line.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}').trim_end_matches(['\r', '\n'])
}

/// Replaces each of cronie's `a~b` with a value in that range, the same one for the same seed. An invalid range is
/// left for the schedule parser to report.
pub fn resolve_random_ranges(times: &str, seed: u64) -> String {
    let bounds = [(0, 59, &[][..]), (0, 23, &[]), (1, 31, &[]), (1, 12, &MONTHS), (0, 6, &WEEKDAYS)];
    let mut count = 0;
    let mut item = |item: &str, (min, max, names): (u64, u64, &[&str])| {
        let bound = |text: &str, default| match index_of_abbreviation(names, text) {
            Some(index) => Some(min + index as u64),
            None if text.is_empty() => Some(default),
            None => text.parse::<u8>().ok().map(u64::from),
        };
        let (first, last) = item.split_once('~')?;
        let (first, last) = (bound(first, min)?, bound(last, max)?);
        count += 1;
        let random = stable_hash([seed, count].map(u64::to_le_bytes)) >> 16;
        (min <= first && first <= last && last <= max.max(7)).then(|| (first + random % (last - first + 1)).to_string())
    };
    let fields = times.split_whitespace().zip(bounds).map(|(field, bounds)| {
        field.split(',').map(|text| item(text, bounds).unwrap_or_else(|| text.into())).collect::<Vec<_>>().join(",")
    });
    fields.collect::<Vec<_>>().join(" ")
}

/// Puts values in place of `$NAME` and `${NAME}`. None if that makes more than a mail header holds.
pub fn expand<'a>(text: &str, value_of: impl Fn(&str) -> &'a str) -> Option<String> {
    let mut parts = text.split('$');
    let mut expanded = parts.next()?.to_owned();
    for part in parts {
        let end = part.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(part.len());
        let (name, rest) = part.strip_prefix('{').and_then(|part| part.split_once('}')).unwrap_or(part.split_at(end));
        expanded.extend([if name.is_empty() { "$" } else { value_of(name) }, rest]);
        if expanded.len() > 900 {
            return None;
        }
    }
    Some(expanded)
}

/// Joins each line that ends in a backslash to the next, as busybox does. Empty lines follow, to keep the numbering.
pub fn join_continued(bytes: &[u8]) -> Vec<u8> {
    let (mut joined, mut removed_newlines) = (Vec::with_capacity(bytes.len()), 0);
    for line in bytes.split_inclusive(|byte| *byte == b'\n') {
        match [&b"\\\n"[..], b"\\\r\n", b"\\"].iter().find_map(|ending| line.strip_suffix(*ending)) {
            Some(start) => {
                joined.extend(start);
                removed_newlines += 1;
            }
            None => {
                joined.extend(line);
                joined.extend(std::iter::repeat_n(b'\n', removed_newlines));
                removed_newlines = 0;
            }
        }
    }
    joined
}

/// The value of `RANDOM_DELAY`.
pub fn random_delay(minutes: &str) -> Option<Duration> {
    minutes.parse().ok().filter(|minutes| *minutes <= 1440).map(Duration::from_mins)
}

/// Whether text is safe as a mail address: sendmail cannot take it for an option, and it cannot add a header.
pub fn is_safe_address(text: &str) -> bool {
    !text.contains(char::is_control) && !text.split([',', ' ']).any(|address| address.starts_with('-'))
}
