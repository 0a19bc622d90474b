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
    has_failed_late: bool,
    /// An event has been reported that was not in the log.
    pub has_unlogged: bool,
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
        if let (Report::Event { event, unlogged }, Some(pending)) = (report, &append) {
            match pending.take() {
                Some(error) => {
                    self.has_unlogged |= error.is_some();
                    *unlogged = error;
                }
                None if may_have_stalled && worker.is_stalled() => {
                    self.has_unlogged = true;
                    self.unfinished.extend(append.take());
                    return Some(Report::Unwritten(event.clone()));
                }
                None => return None,
            }
        }
        self.waiting.pop_front().map(|(report, _)| report)
    }

    /// Follows up the events that were reported during a stall, and returns the errors of those that have failed since.
    pub fn take_late_errors(&mut self) -> Vec<String> {
        let (mut errors, was_waiting) = (Vec::new(), !self.unfinished.is_empty());
        self.unfinished.retain(|append| append.take().map(|error| errors.extend(error)).is_none());
        self.has_failed_late |= !errors.is_empty();
        if was_waiting && self.unfinished.is_empty() && !self.has_failed_late {
            self.push(Report::AllWritten, None);
        }
        errors
    }
}
