//! Collects the problems of one crontab, and records whether they keep the whole file from running.

use std::fmt::Display;
use std::ops::Range;

use crate::crontab::debian;
use crate::model::Problem;
use crate::table::Source;

/// Past this many problems in a file, the rest are not reported.
const MAX_PROBLEMS: usize = 1000;

/// The slice of the file's text to underline, and the message.
pub type LineError<'a> = (&'a str, String);

pub struct Diagnostics<'a> {
    source: &'a Source<'a>,
    pub problems: Vec<Problem>,
    pub is_rejected: bool,
    pub ignored_by_cron: bool,
    /// The file has passed a limit on its size, so the rest of it is not read.
    pub past_limit: bool,
}

impl<'a> Diagnostics<'a> {
    pub fn new(source: &'a Source<'a>) -> Self {
        Self { source, problems: Vec::new(), is_rejected: false, ignored_by_cron: false, past_limit: false }
    }

    /// Where `part`, which must be a slice of the file's text, is in that text.
    pub fn span(&self, part: &str) -> Range<usize> {
        let start = part.as_ptr().addr() - self.source.text.as_ptr().addr();
        start..start + part.len()
    }

    fn add_problem(&mut self, problem: impl FnOnce(&Source, Range<usize>) -> Problem, part: &str) {
        if self.problems.len() < MAX_PROBLEMS {
            self.problems.push(problem(self.source, self.span(part)));
        } else if self.problems.len() == MAX_PROBLEMS {
            let text = "this file has more than 1,000 problems; fix these to see the others";
            self.problems.push(Problem::error(self.source.path.clone(), text));
        }
    }

    pub fn warn(&mut self, part: &str, text: impl Display) {
        self.add_problem(|source, span| source.warning(span, text), part);
    }

    /// Reports an error that affects only its own line.
    pub fn error(&mut self, part: &str, text: impl Display) {
        self.add_problem(|source, span| source.error(span, text), part);
    }

    /// Keeps the whole file from running.
    pub fn reject(&mut self, part: &str, text: impl Display) {
        self.is_rejected = true;
        self.error(part, text);
    }

    pub fn reject_as_debian(&mut self, part: &str, cause: impl Display) {
        self.ignored_by_cron = true;
        self.reject(part, debian::rejection_message(cause));
    }

    pub fn stop_at_limit(&mut self, part: &str, text: &str) {
        if !self.past_limit {
            self.past_limit = true;
            self.is_rejected = true;
            self.problems.push(self.source.error(self.span(part), text));
        }
    }
}
