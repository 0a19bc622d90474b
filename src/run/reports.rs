//! The reports that wait for the event log.
//!
//! An event is reported once it has been appended, so that whoever hears of it finds it in the log. If the disk has
//! stalled it is reported regardless, and appended when the disk answers.

use std::collections::VecDeque;

use crate::control::Report;
use crate::sys::worker::{Pending, Worker};

/// An event on its way into the log. The result is the error, if it could not be written.
pub type Append = Pending<Option<String>>;

#[derive(Default)]
pub struct Reports {
    /// In the order in which they are sent.
    waiting: VecDeque<(Report, Option<Append>)>,
    /// Those of events that were reported during a stall.
    unfinished: Vec<Append>,
}

impl Reports {
    pub fn push(&mut self, report: Report, append: Option<Append>) {
        self.waiting.push_back((report, append));
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// The next report that can be sent. `may_have_stalled` is false where the worker was given its task just now.
    pub fn pop(&mut self, worker: &Worker, may_have_stalled: bool) -> Option<Report> {
        let (report, append) = self.waiting.front_mut()?;
        if let (Report::Event { unlogged, .. }, Some(pending)) = (report, &append) {
            match pending.take() {
                Some(error) => *unlogged = error,
                None if may_have_stalled && worker.is_stalled() => self.unfinished.extend(append.take()),
                None => return None,
            }
        }
        self.waiting.pop_front().map(|(report, _)| report)
    }

    /// The errors of appends that have failed after their event was reported.
    pub fn take_late_errors(&mut self) -> Vec<String> {
        let mut errors = Vec::new();
        self.unfinished.retain(|append| append.take().map(|error| errors.extend(error)).is_none());
        errors
    }
}
