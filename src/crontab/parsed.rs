//! A parsed crontab: its lines as they are written, before they become jobs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use super::rules::Rules;
use crate::model::Problem;
use crate::schedule::Schedule;

pub type Variables = Arc<BTreeMap<String, String>>;

/// A line that schedules a command.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub line: u32,
    pub schedule: Schedule,
    /// Where the schedule is in the text.
    pub time_fields: Range<usize>,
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
    /// The variables as they are at the end of the file.
    pub last_variables: Variables,
    pub problems: Vec<Problem>,
    /// None of it may run: it is past a limit, or Debian's cron ignores it whole.
    pub is_rejected: bool,
    /// It is rejected because Debian's cron ignores it.
    pub ignored_by_cron: bool,
}
