//! The one owner of what the daemon knows of each run beyond the engine's decisions: who supervises it, and which
//! `solocron run` command waits for it.

use std::collections::HashMap;

use tokio::sync::mpsc;

use crate::model::{RunId, StopMode};
use crate::sys::proc::ProcessId;

#[derive(Default)]
pub struct Runs(HashMap<RunId, Run>);

/// A run has an entry for as long as it has either field.
#[derive(Default)]
struct Run {
    /// None before the run is launched and after it has ended.
    supervised_by: Option<SupervisedBy>,
    /// Takes encoded frames for the command that asked for the run.
    caller: Option<mpsc::Sender<Vec<u8>>>,
}

enum SupervisedBy {
    Runner(RunnerState),
    /// The runner is dead, and a task of the daemon stands in for it.
    Daemon(mpsc::UnboundedSender<StopMode>),
}

pub struct RunnerState {
    id: ProcessId,
    /// The log has the run's last event, so the run is not lost whatever happens to the runner.
    pub has_logged_end: bool,
    /// A process of the run cannot be killed.
    pub is_stuck: bool,
}

impl Runs {
    pub fn set_runner(&mut self, run: RunId, id: ProcessId) {
        let runner = RunnerState { id, has_logged_end: false, is_stuck: false };
        self.0.entry(run).or_default().supervised_by = Some(SupervisedBy::Runner(runner));
    }

    /// Notes that the daemon stands in for the run's runner. Returns the requests to stop the run.
    pub fn set_orphaned(&mut self, run: RunId) -> mpsc::UnboundedReceiver<StopMode> {
        let (sender, stops) = mpsc::unbounded_channel();
        self.0.entry(run).or_default().supervised_by = Some(SupervisedBy::Daemon(sender));
        stops
    }

    /// Returns the frames for the command that asked for the run.
    pub fn add_caller(&mut self, run: RunId) -> mpsc::Receiver<Vec<u8>> {
        let (sender, frames) = mpsc::channel(2);
        self.0.entry(run).or_default().caller = Some(sender);
        frames
    }

    pub fn caller(&self, run: RunId) -> Option<mpsc::Sender<Vec<u8>>> {
        self.0.get(&run)?.caller.clone()
    }

    /// None if the run has not been launched, has ended, or has lost its runner.
    pub fn runner(&mut self, run: RunId) -> Option<&mut RunnerState> {
        match &mut self.0.get_mut(&run)?.supervised_by {
            Some(SupervisedBy::Runner(runner)) => Some(runner),
            _ => None,
        }
    }

    pub fn is_stuck(&self, run: RunId) -> bool {
        matches!(self.supervised_by(run), Some(SupervisedBy::Runner(runner)) if runner.is_stuck)
    }

    /// Whether the run has been launched or adopted, and has not ended.
    pub fn is_active(&self, run: RunId) -> bool {
        self.supervised_by(run).is_some()
    }

    pub fn active(&self) -> impl Iterator<Item = RunId> {
        self.0.iter().filter(|(_, run)| run.supervised_by.is_some()).map(|(id, _)| *id)
    }

    /// Asks whoever supervises a run to stop it. If that has just gone, its end is noticed anyway.
    pub fn stop(&self, run: RunId, mode: StopMode) {
        match self.supervised_by(run) {
            Some(SupervisedBy::Runner(runner)) => {
                runner.id.signal(mode.signal());
            }
            Some(SupervisedBy::Daemon(stops)) => {
                let _ = stops.send(mode);
            }
            None => {}
        }
    }

    pub fn end(&mut self, run: RunId) {
        self.change(run, |run| run.supervised_by = None);
    }

    /// Ends the frames for the run's caller, once those on their way have arrived.
    pub fn remove_caller(&mut self, run: RunId) {
        self.change(run, |run| run.caller = None);
    }

    fn supervised_by(&self, run: RunId) -> Option<&SupervisedBy> {
        self.0.get(&run)?.supervised_by.as_ref()
    }

    fn change(&mut self, id: RunId, change: impl FnOnce(&mut Run)) {
        let Some(run) = self.0.get_mut(&id) else { return };
        change(run);
        if run.supervised_by.is_none() && run.caller.is_none() {
            self.0.remove(&id);
        }
    }
}
