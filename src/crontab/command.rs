//! The command of a crontab line: what `%` does to it, and what in it is probably a mistake.

/// Splits at the first unescaped `%` into command and standard input. Debian's cron also makes one backslash of two.
pub fn split_at_percent(text: &str, debian: bool) -> (String, Option<String>) {
    let mut command = String::with_capacity(text.len());
    let mut chars = text.chars();
    while let Some(c) = chars.next() {
        match c {
            '%' => return (command, Some(stdin(chars.as_str()))),
            '\\' => match chars.next() {
                Some('%') => command.push('%'),
                Some('\\') if debian => command.push('\\'),
                next => {
                    command.push('\\');
                    command.extend(next);
                }
            },
            _ => command.push(c),
        }
    }
    (command, None)
}

/// Unlike in the command, a backslash here does not escape a backslash.
fn stdin(text: &str) -> String {
    let mut input = text.split("\\%").map(|part| part.replace('%', "\n")).collect::<Vec<_>>().join("%");
    if !input.is_empty() && !input.ends_with('\n') {
        input.push('\n');
    }
    input
}

/// The characters of shell text that are outside quotes, with their offsets, and the offset at which its comment starts.
fn unquoted(text: &str) -> (Vec<(usize, char)>, usize) {
    let (mut bare, mut quote) = (Vec::new(), None);
    let mut chars = text.char_indices();
    while let Some((at, c)) = chars.next() {
        match (c, quote) {
            ('\\', None | Some('"')) => {
                chars.next();
            }
            ('\'' | '"', None) => quote = Some(c),
            ('#', None) if text[..at].ends_with([' ', '\t']) => return (bare, at),
            (_, None) => bare.push((at, c)),
            (_, Some(open)) if c == open => quote = None,
            _ => {}
        }
    }
    (bare, text.len())
}

/// Shell text without the comment at its end.
pub fn before_comment(text: &str) -> &str {
    &text[..unquoted(text).1]
}

/// The text by which commands are compared. The comment is dropped, unless nested quoting may make the `#` part of a word.
pub fn comparable_text(text: &str) -> &str {
    let code = before_comment(text);
    let may_nest = ["$(", "${", "$'", "`", "\\"].iter().any(|opening| code.contains(opening));
    str::trim_end(if may_nest { text } else { code })
}

pub const TYPOGRAPHIC_QUOTES: [char; 5] = ['“', '”', '‘', '’', '„'];

/// The first character that a word processor or web page put in place of the one that the shell needs.
pub fn find_lookalike(text: &str) -> Option<(usize, &'static str)> {
    if text.is_ascii() {
        return None;
    }
    unquoted(text).0.into_iter().find_map(|(at, c)| {
        let remark = match c {
            _ if TYPOGRAPHIC_QUOTES.contains(&c) => {
                "the shell takes typographic quotes for letters; use plain ones (\" or ')"
            }
            _ if c.is_whitespace() && !c.is_ascii() => {
                "the shell takes a non-breaking or wide space for a letter; use a plain one"
            }
            '–' | '—' if text[..at].ends_with(' ') => "this long dash starts no option; use `-` or `--`",
            _ => return None,
        };
        Some((at, remark))
    })
}

/// Whether shell text is a single command with arguments and redirections, so that a wrapper at its front covers it all.
pub fn is_simple(text: &str) -> bool {
    let joins = |(at, c): (usize, char)| ";|()`\n".contains(c) || c == '&' && !text[..at].ends_with(['>', '<']);
    !unquoted(text).0.into_iter().any(joins)
}
