//! The small pieces that a crontab's lines are made of.

use crate::config::is_variable_name;
use crate::sys::stable_hash;

/// The first word, and what follows it.
pub fn word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()));
    (word, rest.trim_start())
}

/// The first few words as they stand, and what follows them.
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
pub fn keys_of(line: &str) -> Option<&str> {
    let (label, keys) = line.strip_prefix('#')?.split_once([':', '：'])?;
    Some(keys.trim()).filter(|keys| label.trim().eq_ignore_ascii_case("solocron") && keys.contains('='))
}

/// A line without its ending and what stands before its first word.
pub fn tidy(line: &str) -> &str {
    line.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
        .trim_end_matches(['\r', '\n'])
}

/// Puts a value in place of each `a~b`, the same one for the same seed. What is no such range is left for the parser.
pub fn draw(times: &str, seed: u64) -> String {
    let bounds = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 6)];
    let mut count = 0;
    let mut item = |item: &str, (least, most): (u64, u64)| {
        let bound =
            |text: &str, default| if text.is_empty() { Some(default) } else { text.parse::<u8>().ok().map(u64::from) };
        let (first, last) = item.split_once('~')?;
        let (first, last) = (bound(first, least)?, bound(last, most)?);
        count += 1;
        let drawn = stable_hash([seed, count].map(u64::to_le_bytes)) >> 16;
        (least <= first && first <= last && last <= most.max(7))
            .then(|| (first + drawn % (last - first + 1)).to_string())
    };
    let fields = times.split_whitespace().zip(bounds).map(|(field, bounds)| {
        field.split(',').map(|text| item(text, bounds).unwrap_or_else(|| text.into())).collect::<Vec<_>>().join(",")
    });
    fields.collect::<Vec<_>>().join(" ")
}
