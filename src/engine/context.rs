//! What every part of the engine works with during a step.

use std::sync::Arc;

use jiff::Timestamp;

use super::interface::{Action, Now};
use crate::model::{EventKind, Job, RunSpec, Table};

pub struct Context {
    pub table: Arc<Table>,
    pub host: String,
    pub now: Now,
    /// What the step has decided so far.
    pub actions: Vec<Action>,
}

impl Context {
    pub fn log(&mut self, spec: &RunSpec, kind: EventKind) {
        self.actions.push(Action::Log(spec.event(self.now.wall, &self.host, kind)));
    }

    /// The latest slot of a job that can be due at an instant, given the job's jitter.
    pub fn latest_due(&self, job: &Job, at: Timestamp) -> Timestamp {
        at - job.jitter_on(&self.host)
    }
}
