//! What the policy remembers of the runs that have started and not ended, and their timers.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::engine::OpenRun;
use crate::model::{Event, EventKind, RunId};
use crate::sys::proc::ProcessId;

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Runs {
    runs: BTreeMap<RunId, Run>,
    /// Each run's timer, in order. They follow from the table, and so are not saved.
    #[serde(skip)]
    timers: BTreeSet<(Timestamp, RunId)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Run {
    /// The first start under its present runner. A run that could not start its command has none.
    pub start: Option<Event>,
    /// The exit of its latest attempt, while the next is owed.
    pub failed: Option<Event>,
    /// It has been reported as slow.
    pub has_warned: bool,
    #[serde(skip)]
    timer: Option<Timestamp>,
}

impl Run {
    fn new() -> Self {
        Self { start: None, failed: None, has_warned: false, timer: None }
    }

    pub fn runner(&self) -> Option<ProcessId> {
        self.start.as_ref()?.runner()
    }
}

impl Runs {
    /// Takes note of an event, and cancels its run's timer. Returns the run if the event ends it.
    pub fn follow(&mut self, event: &Event) -> Option<Run> {
        self.set_timer(event.run, None);
        match event.kind {
            _ if event.kind.is_final() => return self.runs.remove(&event.run),
            EventKind::Start { runner, .. } => {
                let run = self.runs.entry(event.run).or_insert_with(Run::new);
                run.failed = None;
                // The time between two runners, such as a reboot's, does not make a run slow.
                if run.runner() != Some(runner) {
                    run.start = Some(event.clone());
                }
            }
            EventKind::Exit(_) => self.runs.entry(event.run).or_insert_with(Run::new).failed = Some(event.clone()),
            _ => {}
        }
        None
    }

    /// Adds the ledger's runs that began before anything was saved, and forgets those whose end is no longer in the log.
    pub fn agree_with(&mut self, open_runs: &BTreeMap<RunId, OpenRun>) {
        self.runs.retain(|id, _| open_runs.contains_key(id));
        self.timers.retain(|(_, id)| self.runs.contains_key(id));
        for (id, open) in open_runs.iter().filter(|(_, open)| open.start.is_about_job()) {
            let (start, failed) =
                (open.start.runner().map(|_| open.start.clone()), open.retry_after.as_deref().cloned());
            self.runs.entry(*id).or_insert(Run { start, failed, ..Run::new() });
        }
    }

    pub fn get(&self, run: RunId) -> Option<&Run> {
        self.runs.get(&run)
    }

    pub fn get_mut(&mut self, run: RunId) -> Option<&mut Run> {
        self.runs.get_mut(&run)
    }

    pub fn ids(&self) -> Vec<RunId> {
        self.runs.keys().copied().collect()
    }

    pub fn set_timer(&mut self, id: RunId, at: Option<Timestamp>) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut run.timer, at) {
            self.timers.remove(&(old, id));
        }
        self.timers.extend(at.map(|at| (at, id)));
    }

    pub fn next_timer(&self) -> Option<(Timestamp, RunId)> {
        self.timers.first().copied()
    }
}
