//! Reads a crontab line by line, decides what each line is, and enforces the limits on the whole file.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;

use super::diagnostics::{Diagnostics, LineError};
use super::job_line::JobLineParser;
use super::variables::Assignments;
use crate::crontab::debian;
use crate::crontab::parsed::{Crontab, Entry};
use crate::crontab::rules::Rules;
use crate::crontab::syntax::{self, assignment, comment_keys, trim_line};
use crate::model::{Dialect, Table};
use crate::schedule::Schedule;
use crate::table::Source;

/// The most jobs in the crontab of a user other than root.
const MAX_USER_JOBS: usize = 1000;

/// Parses a crontab. Its errors and warnings are in the result.
pub fn parse(path: &Path, bytes: &[u8], rules: Rules) -> Crontab {
    let joined = (rules.dialect == Dialect::Busybox).then(|| syntax::join_continued(bytes));
    let bytes = joined.as_deref().unwrap_or(bytes);
    let text = String::from_utf8_lossy(bytes).into_owned();
    let source = Source::new(path, &text);
    let mut parser = Parser::new(&source, rules);
    if !text.trim_end().contains('\n') && text.trim_end().contains('\r') {
        parser.diagnostics.reject(&text[..0], "the lines end in CR alone; save the file with LF line endings");
    }
    let lines = text.split_inclusive('\n').zip(bytes.split_inclusive(|byte| *byte == b'\n'));
    for ((line, raw), number) in lines.zip(1..) {
        parser.read(number, line, line.as_bytes() == raw);
    }
    let parsed = parser.finish();
    Crontab { text, ..parsed }
}

struct Parser<'a> {
    source: &'a Source<'a>,
    rules: Rules,
    entries: Vec<Entry>,
    diagnostics: Diagnostics<'a>,
    variables: Assignments<'a>,
    /// The memory that the jobs so far would take if each had its own copy of the variables.
    total_variables_bytes: usize,
    /// The `# solocron:` comments since the last job.
    keys: Vec<Range<usize>>,
    schedules: HashMap<String, Schedule>,
}

impl<'a> Parser<'a> {
    fn new(source: &'a Source<'a>, rules: Rules) -> Self {
        Self {
            source,
            rules,
            entries: Vec::new(),
            diagnostics: Diagnostics::new(source),
            variables: Assignments::new(rules),
            total_variables_bytes: 0,
            keys: Vec::new(),
            schedules: HashMap::new(),
        }
    }

    /// `raw` is a line of the source with its ending, and `is_utf8` is false if invalid bytes in it were replaced.
    fn read(&mut self, number: u32, raw: &'a str, is_utf8: bool) {
        let line = trim_line(raw);
        if self.diagnostics.past_limit {
            return;
        }
        if self.rules.debian && number == debian::MAX_LINES + 1 {
            self.diagnostics.reject_as_debian(line, "more than 10,000 lines");
        }
        let is_debian_variable = self.rules.debian && debian::is_assignment(raw, self.rules.empty_values);
        let is_blank_or_comment = !is_debian_variable && (line.is_empty() || line.starts_with('#'));
        let variable = if is_debian_variable {
            assignment(raw.trim_start_matches(debian::BLANKS))
        } else if is_blank_or_comment {
            None
        } else {
            assignment(line)
        };
        let debian_may_reject = self.rules.debian && !is_debian_variable && (is_blank_or_comment || variable.is_some());
        if debian_may_reject && let Some(cause) = debian::rejection_of_other_line(raw, variable.map(|(_, value)| value))
        {
            return self.diagnostics.reject_as_debian(line, cause);
        }
        if is_blank_or_comment {
            if let Some(keys) = comment_keys(line) {
                self.keys.push(self.diagnostics.span(keys));
            }
            return;
        }
        if self.rules.debian && !raw.ends_with('\n') {
            self.diagnostics.reject_as_debian(&line[line.len()..], "a last line with no newline");
        }
        let read = match variable {
            _ if line.contains('\0') => Err((line, "this line has a NUL byte; save the file as UTF-8 text".into())),
            Some((name, value)) => self.variables.assign(&mut self.diagnostics, number, name, value, is_utf8),
            None if is_debian_variable => {
                Err((line, "this variable's name is empty or has an invisible character; type the name again".into()))
            }
            None => self.job_line(number, raw, is_utf8),
        };
        if let Err((part, text)) = read {
            self.diagnostics.error(part, text);
        }
    }

    /// Returns the crontab with an empty `text`, since the text is still borrowed here.
    fn finish(mut self) -> Crontab {
        for span in std::mem::take(&mut self.keys) {
            self.diagnostics.warn(&self.source.text[span], "no job follows these keys; put the comment above its line");
        }
        if self.rules.dialect == Dialect::Supercronic {
            // To supercronic, every variable applies to every job, wherever it is in the file.
            for entry in &mut self.entries {
                entry.variables = self.variables.values.clone();
            }
            self.total_variables_bytes = self.variables.bytes * self.entries.len();
            self.check_variables_size(&self.source.text[..0]);
            if let Some(line) = self.variables.invalid_line() {
                self.diagnostics
                    .reject(&self.source.text[..0], format!("no job here can run without the variable on line {line}"));
            }
        }
        let Self { source, rules, entries, diagnostics, .. } = self;
        let Diagnostics { problems, is_rejected, ignored_by_cron, .. } = diagnostics;
        Crontab {
            last_variables: self.variables.values.clone(),
            path: source.path.clone(),
            rules,
            text: String::new(),
            entries,
            problems,
            is_rejected,
            ignored_by_cron,
        }
    }

    /// Each job may need its own copy of the variables, so a small file could otherwise fill the daemon's memory.
    fn check_variables_size(&mut self, part: &str) {
        let max_bytes = self.rules.max_file_bytes() as usize * 4;
        if self.total_variables_bytes > max_bytes {
            let limit = format!("the variables, counted once for each job, pass the limit of {} MiB", max_bytes >> 20);
            self.diagnostics.stop_at_limit(part, &format!("{limit}; move them to an `env_file`"));
        }
    }

    fn job_line(&mut self, number: u32, raw: &'a str, is_utf8: bool) -> Result<(), LineError<'a>> {
        let keys = std::mem::take(&mut self.keys);
        let mut parser = JobLineParser {
            rules: self.rules,
            diagnostics: &mut self.diagnostics,
            variables: &self.variables,
            schedules: &mut self.schedules,
        };
        if let Some(entry) = parser.parse(number, raw, is_utf8)? {
            self.entries.push(Entry { keys, ..entry });
        }
        self.check_limits(trim_line(raw));
        Ok(())
    }

    fn check_limits(&mut self, line: &str) {
        self.total_variables_bytes += self.variables.bytes;
        self.check_variables_size(line);
        if self.rules.restricted && self.entries.len() > MAX_USER_JOBS {
            self.diagnostics.stop_at_limit(
                line,
                "there are more jobs than a user's limit of 1,000; let one script do the work of several",
            );
        } else if self.entries.len() > Table::MAX_JOBS {
            self.diagnostics
                .stop_at_limit(line, "there are more jobs than the limit of 100,000; split them between daemons");
        }
    }
}
