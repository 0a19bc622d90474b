//! What the store must be told, kept in order until it has been. An outage of any length leaves only so much here.

use std::collections::{BTreeMap, VecDeque};

use super::jobs::StoreJobs;
use crate::fleet::{Operation, Work};
use crate::model::{EventKind, Name, RunId};
use crate::store::GapCause;

/// Of more operations for one job, the oldest that can be are dropped, and their slots count as missed.
const MAX_PER_JOB: usize = 20;

#[derive(Default)]
pub struct Reports {
    by_job: BTreeMap<Name, JobReports>,
}

#[derive(Default)]
struct JobReports {
    operations: VecDeque<Operation>,
    has_dropped: bool,
}

impl Reports {
    pub fn is_empty(&self) -> bool {
        self.by_job.is_empty()
    }

    pub fn has_any_of(&self, job: &Name) -> bool {
        self.by_job.contains_key(job)
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.by_job.values().flat_map(|reports| &reports.operations)
    }

    pub fn add(&mut self, operation: Operation) {
        let JobReports { operations, has_dropped } = self.by_job.entry(operation.name.clone()).or_default();
        // A run that waits for the store is given back after each try.
        if let Some(run) = given_back(&operation) {
            operations.retain(|earlier| given_back(earlier) != Some(run));
        }
        operations.push_back(operation);
        if operations.len() > MAX_PER_JOB
            && let Some(oldest) = operations.iter().position(is_droppable)
        {
            operations.remove(oldest);
            *has_dropped = true;
        }
    }

    pub fn extend(&mut self, operation: Option<Operation>) {
        operation.into_iter().for_each(|operation| self.add(operation));
    }

    /// All the operations of some jobs: about `limit`, if there are so many.
    pub fn take(&mut self, limit: usize, jobs: &StoreJobs) -> Vec<Operation> {
        let mut taken = Vec::new();
        while taken.len() < limit
            && let Some((name, JobReports { operations, has_dropped })) = self.by_job.pop_first()
        {
            let account = has_dropped.then(|| jobs.account(&name, jiff::Timestamp::MAX, GapCause::StoreDown));
            taken.extend(account.flatten().into_iter().chain(operations));
        }
        taken
    }

    /// Takes back the operations of a round that has failed. Those that are planned anew for each round are dropped.
    pub fn put_back(&mut self, operations: Vec<Operation>) {
        let later = std::mem::take(&mut self.by_job);
        for operation in operations {
            match &operation.work {
                Work::Account { cause: GapCause::StoreDown, .. } => {
                    self.by_job.entry(operation.name).or_default().has_dropped = true;
                }
                Work::EnterName { .. } | Work::Claim(_) | Work::Check(_) | Work::Renew(_) => {}
                Work::Sweep { delivered, .. } if delivered.is_empty() => {}
                _ => self.add(operation),
            }
        }
        for (name, JobReports { operations, has_dropped }) in later {
            self.by_job.entry(name).or_default().has_dropped |= has_dropped;
            operations.into_iter().for_each(|operation| self.add(operation));
        }
    }
}

fn given_back(operation: &Operation) -> Option<RunId> {
    if let Work::GiveBack(request) = &operation.work { Some(request.run) } else { None }
}

/// Whether it is about a slot that holds nothing in the store.
fn is_droppable(operation: &Operation) -> bool {
    match &operation.work {
        Work::Report(_, event) => !matches!(event.kind, EventKind::Exit(_)),
        Work::GiveBack(_) => true,
        Work::Release(grant) => grant.fence == 0,
        _ => false,
    }
}
