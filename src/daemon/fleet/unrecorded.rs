//! The ends of runs that the store has not heard of, and what a daemon says of them if it has to stop meanwhile.

use crate::fleet::{Operation, Work};
use crate::model::{EventKind, Name, Outcome, RunId};
use crate::units::count;

const MAX_RUNS_NAMED: usize = 20;

#[derive(Clone)]
pub struct UnrecordedEnd {
    job: Name,
    run: RunId,
    outcome: Outcome,
    /// The fleet will make another attempt once it takes this one for lost.
    is_retried: bool,
}

impl UnrecordedEnd {
    /// The end that an operation is to tell the store of.
    pub fn of(operation: &Operation) -> Option<Self> {
        let (request, last, has_lease) = match &operation.work {
            Work::Release(grant) => (&grant.request, grant.events.last()?, grant.fence > 0),
            Work::Report(request, event) => (&**request, &**event, true),
            _ => return None,
        };
        let EventKind::Exit(exit) = &last.kind else { return None };
        let is_retried = has_lease && !exit.without_store && request.retry_after(exit.attempt).is_some();
        Some(Self { job: last.job.clone(), run: last.run, outcome: exit.outcome, is_retried })
    }
}

/// Those that will be repeated come first, since someone may have to prevent that.
pub fn describe(mut ends: Vec<UnrecordedEnd>) -> String {
    ends.sort_by_key(|end| !end.is_retried);
    let named = &ends[..ends.len().min(MAX_RUNS_NAMED)];
    let runs: Vec<String> = named.iter().map(|end| format!("{} ({}, run={})", end.job, end.outcome, end.run)).collect();
    let mut text = format!(
        "this host is stopping, and could not record the end of {}: {}{}; unless a daemon with its state folder reaches the store first, the fleet will take that work for lost",
        count(ends.len() as u64, "run"),
        runs.join(", "),
        if ends.len() > named.len() { " and others" } else { "" }
    );
    let retried: Vec<&str> = named.iter().filter(|end| end.is_retried).map(|end| end.job.as_str()).collect();
    if !retried.is_empty() {
        text += &format!(", and run {} again, as `retries` allows", retried.join(", "));
    }
    text
}
