//! Reads a crontab, line by line, in one of four dialects. A bad line costs only itself.
//!
//! [`parse`] gives the lines as they stand, [`Jobs`] makes jobs of them across files, and [`to_toml`] writes those out.

mod base_settings;
mod command;
mod debian;
mod handover;
pub mod host;
mod import;
mod jobs;
mod line;
mod load;
mod requests;
mod restrict;
mod syntax;
mod user_crontab;
mod wrappers;

pub use load::{host_rules, install, is_left_to_cron, layout, load, read, refreshed, spool_rules, vet};
pub use requests::answer_request;
pub use user_crontab::UserCrontab;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use crate::model::{Dialect, Problem, Table};
use crate::schedule::Schedule;
use crate::table::Source;

pub use debian::refusal as debian_refusal;
pub use import::to_toml;
pub use jobs::{Jobs, MergedJob};

/// How a crontab is read.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub dialect: Dialect,
    /// It is one of a Debian host's own, in which only what Debian's cron would run may run.
    pub debian: bool,
    /// `NAME=` sets an empty value. Only Debian's cron before 3.0pl1-187 takes it for a bad line.
    pub empty_values: bool,
    /// It is the crontab of a user other than root, for whom root runs it.
    pub restricted: bool,
}

impl From<Dialect> for Rules {
    fn from(dialect: Dialect) -> Self {
        Self { dialect, debian: false, empty_values: true, restricted: false }
    }
}

impl Rules {
    pub fn largest_file(self) -> u64 {
        if self.restricted { 1 << 20 } else { Table::MAX_FILE_BYTES }
    }

    /// Whether `%` is special and output is mailed even without `MAILTO`.
    pub fn is_vixie(self) -> bool {
        matches!(self.dialect, Dialect::User | Dialect::System)
    }

    /// Whether `RANDOM_DELAY`, `a~b`, a leading `-` and `-n` mean what they do to cronie.
    fn is_cronie(self) -> bool {
        self.is_vixie() && !self.debian
    }

    /// Whether `CRON_TZ` sets the zone of schedules.
    fn reads_zone(self) -> bool {
        self.is_cronie() || self.dialect == Dialect::Supercronic
    }
}

pub type Variables = Arc<BTreeMap<String, String>>;

/// A line that schedules a command.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub line: u32,
    pub schedule: Schedule,
    /// The user column, which only the `system` dialect has.
    pub user: Option<String>,
    /// What the shell gets.
    pub command: String,
    /// What followed `%`.
    pub stdin: String,
    pub variables: Variables,
    /// cronie's `-n`.
    pub mail_only_on_failure: bool,
    /// Where the keys of the `# solocron:` comments above it are in the text.
    pub keys: Vec<Range<usize>>,
}

#[derive(Debug)]
pub struct Crontab {
    pub path: Arc<Path>,
    pub rules: Rules,
    /// With U+FFFD for what was not UTF-8.
    pub text: String,
    pub entries: Vec<Entry>,
    pub problems: Vec<Problem>,
    /// None of it may run: it is past a limit, or Debian's cron ignores it whole.
    pub held: bool,
    /// It is held for the second of these reasons.
    pub ignored_by_cron: bool,
}

/// Past this many problems in a file, the rest are not reported.
const MOST_PROBLEMS: usize = 1000;

pub fn parse(path: &Path, bytes: &[u8], rules: Rules) -> Crontab {
    let joined = (rules.dialect == Dialect::Busybox).then(|| syntax::join_continued(bytes));
    let bytes = joined.as_deref().unwrap_or(bytes);
    let text = String::from_utf8_lossy(bytes).into_owned();
    let source = Source::new(path, &text);
    let mut reader = line::Reader::new(&source, rules);
    if !text.trim_end().contains('\n') && text.trim_end().contains('\r') {
        reader.hold(&text[..0], "the lines end in CR alone; save the file with LF line endings");
    }
    let lines = text.split_inclusive('\n').zip(bytes.split_inclusive(|byte| *byte == b'\n'));
    for ((line, raw), number) in lines.zip(1..) {
        reader.read(number, line, line.as_bytes() == raw);
    }
    let read = reader.finish();
    Crontab { text, ..read }
}

/// The value of `RANDOM_DELAY`.
fn random_delay(minutes: &str) -> Option<Duration> {
    minutes.parse().ok().filter(|minutes| *minutes <= 1440).map(Duration::from_mins)
}

/// Whether text can be neither an option of sendmail nor a further header.
fn is_address(text: &str) -> bool {
    !text.contains(char::is_control) && !text.split([',', ' ']).any(|address| address.starts_with('-'))
}
