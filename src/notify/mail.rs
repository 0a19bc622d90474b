//! Formats mail and the arguments for sendmail.

use std::fmt::Write;
use std::path::PathBuf;

use nix::unistd::{AccessFlags, access};

/// The longest header value. With the header's name, the line stays within the 998 bytes that mail allows.
const MAX_HEADER_VALUE_BYTES: usize = 900;

/// The first sendmail on this process's `PATH` or in the usual places.
pub fn sendmail() -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).filter(|folder| folder.has_root());
    let mut files = folders.chain(["/usr/sbin".into(), "/usr/lib".into()]).map(|folder| folder.join("sendmail"));
    files.find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
}

/// Whether an exit status of sendmail means that a retry cannot help: EX_USAGE, EX_DATAERR or EX_NOUSER of sysexits.h.
pub fn is_refusal(code: i32) -> bool {
    matches!(code, 64 | 65 | 67)
}

#[derive(Default)]
pub(super) struct Mail<'a> {
    pub to: &'a str,
    pub from: Option<&'a str>,
    /// The sender where there is no `from`.
    pub default_from: String,
    pub subject: String,
    pub content_type: Option<&'a str>,
    pub headers: Vec<(&'static str, String)>,
}

impl Mail<'_> {
    /// sendmail's arguments, with only options that every sendmail takes, busybox's too. None if there is no recipient.
    pub fn arguments(&self) -> Option<Vec<String>> {
        let recipients: Vec<&str> = addresses(self.to).collect();
        if recipients.is_empty() {
            return None;
        }
        let mut arguments = vec!["-i", "-oem"];
        if let Some(sender) = self.from.and_then(|from| addresses(from).next()) {
            arguments.extend(["-f", sender]);
        }
        arguments.extend(recipients);
        Some(arguments.into_iter().map(str::to_owned).collect())
    }

    /// The whole message, with its headers.
    pub fn with_body(&self, body: &[u8]) -> Vec<u8> {
        let content_type = self.content_type.unwrap_or("text/plain; charset=UTF-8");
        let (encoding, body) = if is_composite(content_type) {
            ("8bit", body.to_vec())
        } else {
            ("quoted-printable", quoted_printable_lines(body).into_bytes())
        };
        let standard = [
            ("From", one_line(self.from.unwrap_or(&self.default_from))),
            ("To", fold_addresses(self.to)),
            ("Subject", encode_header(&one_line(&self.subject))),
            ("MIME-Version", "1.0".into()),
            ("Content-Type", one_line(content_type)),
            ("Content-Transfer-Encoding", encoding.into()),
            ("Auto-Submitted", "auto-generated".into()),
        ];
        let extra = self.headers.iter().map(|(name, value)| (*name, encode_header(&one_line(value))));
        let head: String =
            standard.into_iter().chain(extra).map(|(name, value)| format!("{name}: {value}\n")).collect();
        [head.as_bytes(), b"\n", &body].concat()
    }
}

/// Whether a body of this type has headers of its own. RFC 2045 forbids encoding it: its author encodes each part.
fn is_composite(content_type: &str) -> bool {
    let content_type = content_type.trim().to_lowercase();
    content_type.starts_with("multipart/") || content_type.starts_with("message/")
}

/// Any bytes as short lines of ASCII. Mail servers refuse or alter a line of over 998 bytes, a NUL and a bare CR.
fn quoted_printable_lines(body: &[u8]) -> String {
    let lines: Vec<String> = body.split(|byte| *byte == b'\n').map(quoted_printable::encode_to_str).collect();
    // The library breaks a long line with CR LF, and sendmail takes lines that end in LF.
    lines.join("\n").replace("\r\n", "\n")
}

/// The bare addresses in `a, Name <b>` or `a b`, leaving out any that sendmail would take for an option.
fn addresses(list: &str) -> impl Iterator<Item = &str> {
    let mut entries = Vec::new();
    let mut start = 0;
    let mut is_quoted = false;
    for (index, c) in list.char_indices() {
        match c {
            '"' => is_quoted = !is_quoted,
            ',' | ';' if !is_quoted => {
                entries.push(&list[start..index]);
                start = index + 1;
            }
            _ => {}
        }
    }
    entries.push(&list[start..]);
    let bare = entries
        .into_iter()
        .map(|entry| entry.rsplit_once('<').map_or(entry, |(_, rest)| rest.trim().trim_end_matches('>')));
    bare.flat_map(str::split_whitespace).filter(|address| !address.starts_with('-'))
}

/// A header's value, cut to fit one line.
fn one_line(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_HEADER_VALUE_BYTES)].replace(char::is_control, " ")
}

/// A list of addresses on as many lines as it needs. Cutting it short would leave half an address.
fn fold_addresses(list: &str) -> String {
    let mut lines = vec![String::new()];
    for entry in list.split_inclusive([',', ';', ' ']).map(one_line) {
        match lines.last_mut() {
            Some(line) if line.len() + entry.len() <= MAX_HEADER_VALUE_BYTES => line.push_str(&entry),
            _ => lines.push(entry),
        }
    }
    // A blank line would end the headers.
    lines.retain(|line| !line.trim().is_empty());
    lines.join("\n ")
}

/// Text as RFC 2047 words, unless it is plain ASCII.
fn encode_header(text: &str) -> String {
    if text.is_ascii() {
        return text.into();
    }
    let mut words = vec![String::new()];
    for c in text.chars() {
        if words.last().is_some_and(|word| word.len() > 42) {
            words.push(String::new());
        }
        let word = words.last_mut().expect("there is always a word");
        match c {
            ' ' => word.push('_'),
            _ if c.is_ascii_alphanumeric() => word.push(c),
            _ => {
                for byte in c.to_string().bytes() {
                    let _ = write!(word, "={byte:02X}");
                }
            }
        }
    }
    words.iter().map(|word| format!("=?UTF-8?Q?{word}?=")).collect::<Vec<_>>().join("\n ")
}
