//! What a store knows that this host does not: pauses, and the runs of other hosts.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::Result;

use super::Daemon;
use crate::journal::pauses;
use crate::model::{Job, Name, Pause, StateDir, Status};

pub(super) async fn serve(_daemon: Rc<Daemon>) {}

/// Pauses or resumes jobs, and returns this host's pauses. It blocks.
pub fn set_pause(state: &StateDir, jobs: &[Arc<Job>], pause: Option<Pause>) -> Result<BTreeMap<Name, Pause>> {
    pauses::change(state, jobs.iter().map(|job| &job.name), pause)
}

/// Adds what the jobs' stores know. It blocks.
pub fn complete(_jobs: &[Arc<Job>], status: Status) -> Status {
    status
}
