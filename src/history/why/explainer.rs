//! The answer while it is being written, and the helpers that every part of `why` uses.

use jiff::Timestamp;

use super::answer::{Answer, Cause};
use super::job_info::JobInfo;
use crate::history::database::History;
use crate::history::fleet::FleetHistory;
use crate::model::run_slot_command;
use crate::model::text::printable;

pub struct Explainer<'a> {
    pub history: &'a History,
    pub fleet: &'a FleetHistory,
    pub info: &'a JobInfo,
    pub answer: Answer,
}

impl Explainer<'_> {
    /// Adds a paragraph that gives a cause. The first cause is the answer's.
    pub fn add_cause(&mut self, cause: Cause, text: String) {
        if self.answer.cause == Cause::Unknown {
            self.answer.cause = cause;
        }
        self.add_paragraph(text);
    }

    /// Adds a paragraph. If a quoted error ends in a question mark, the full stop after it is dropped.
    pub fn add_paragraph(&mut self, text: String) {
        self.answer.explanation.push(printable(&text).replace("?.", "?"));
    }

    pub fn advise(&mut self, text: impl Into<String>) {
        let text = text.into();
        if !self.answer.advice.contains(&text) {
            self.answer.advice.push(text);
        }
    }

    pub fn advise_to_check(&mut self) {
        self.advise("Check whether its work was done before you repeat it, since that could be a second run.");
    }

    /// Advises the command that runs a slot, unless the job has left the table.
    pub fn advise_to_run(&mut self, slot: Timestamp) {
        if self.info.timing.is_some() {
            self.advise(format!("`{}` runs that slot now.", run_slot_command(&self.info.name, slot)));
        }
    }

    /// For example, `2027-01-02 03:00:00 CET`.
    pub fn format_time(&self, time: Timestamp) -> String {
        let zone = &self.info.zone;
        format!("{} {}", zone.wall_time(time), zone.rules().to_offset_info(time).abbreviation())
    }
}
