//! The one owner of what the daemon knows of each run beyond the engine's decisions: who supervises it, and which
//! `solocron run` command waits for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, watch};

use super::fleet_message::Launch;
use crate::model::{Event, RunId, RunSpec, Settings, StopMode};
use crate::run::stop;
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;

#[derive(Default)]
pub struct Runs {
    runs: HashMap<RunId, Run>,
    launches: u64,
}

/// A run has an entry for as long as it has either of the first two fields.
#[derive(Default)]
struct Run {
    /// None before the engine has launched the run, and after it has ended.
    supervised_by: Option<SupervisedBy>,
    /// Takes encoded frames for the command that asked for the run.
    caller: Option<mpsc::Sender<Vec<u8>>>,
    /// A process of the run cannot be killed.
    is_stuck: bool,
}

enum SupervisedBy {
    /// It waits for its store or in the launch queue, under the number of its launch.
    Nobody(Box<RunSpec>, u64),
    Runner(RunnerState),
    /// The runner is dead, and a task of the daemon stands in for it.
    Daemon(mpsc::UnboundedSender<StopMode>),
}

pub struct RunnerState {
    id: ProcessId,
    settings: Arc<Settings>,
    /// The uptime by which the run's processes must have been killed. See [`super::watchdog`].
    pub kill_at: watch::Sender<Option<Duration>>,
    /// The run's last event, once that has been read from the log.
    pub logged_end: Option<Box<Event>>,
}

impl Runs {
    /// Returns the number of this launch.
    pub fn set_unlaunched(&mut self, spec: RunSpec) -> u64 {
        let run = spec.run;
        self.launches += 1;
        self.runs.entry(run).or_default().supervised_by = Some(SupervisedBy::Nobody(spec.into(), self.launches));
        self.launches
    }

    /// Whether a launch still waits for its runner, and has been neither stopped nor taken back.
    pub fn is_pending(&self, launch: &Launch) -> bool {
        matches!(self.supervised_by(launch.spec.run), Some(SupervisedBy::Nobody(_, number)) if *number == launch.number)
    }

    /// The run, if it still waits for a runner.
    pub fn unlaunched(&self, run: RunId) -> Option<&RunSpec> {
        if let Some(SupervisedBy::Nobody(spec, _)) = self.supervised_by(run) { Some(spec) } else { None }
    }

    /// Returns the receiver of [`RunnerState::kill_at`], which is closed when the run has ended.
    pub fn set_runner(
        &mut self,
        run: RunId,
        id: ProcessId,
        settings: Arc<Settings>,
    ) -> watch::Receiver<Option<Duration>> {
        let (kill_at, receiver) = watch::channel(None);
        let runner = RunnerState { id, settings, kill_at, logged_end: None };
        self.runs.entry(run).or_default().supervised_by = Some(SupervisedBy::Runner(runner));
        receiver
    }

    /// Notes that the daemon stands in for the run's runner. Returns the requests to stop the run.
    pub fn set_orphaned(&mut self, run: RunId) -> mpsc::UnboundedReceiver<StopMode> {
        let (sender, stops) = mpsc::unbounded_channel();
        self.runs.entry(run).or_default().supervised_by = Some(SupervisedBy::Daemon(sender));
        stops
    }

    /// Returns the frames for the command that asked for the run.
    pub fn add_caller(&mut self, run: RunId) -> mpsc::Receiver<Vec<u8>> {
        let (sender, frames) = mpsc::channel(2);
        self.runs.entry(run).or_default().caller = Some(sender);
        frames
    }

    pub fn caller(&self, run: RunId) -> Option<mpsc::Sender<Vec<u8>>> {
        self.runs.get(&run)?.caller.clone()
    }

    /// None if the run has not been launched, has ended, or has lost its runner.
    pub fn runner(&mut self, run: RunId) -> Option<&mut RunnerState> {
        match &mut self.runs.get_mut(&run)?.supervised_by {
            Some(SupervisedBy::Runner(runner)) => Some(runner),
            _ => None,
        }
    }

    pub fn is_stuck(&self, run: RunId) -> bool {
        self.runs.get(&run).is_some_and(|run| run.is_stuck && run.supervised_by.is_some())
    }

    pub fn set_stuck(&mut self, run: RunId) {
        self.change(run, |run| run.is_stuck = true);
    }

    /// Whether the run has been launched or adopted, and has not ended.
    pub fn is_active(&self, run: RunId) -> bool {
        self.supervised_by(run).is_some()
    }

    pub fn active(&self) -> impl Iterator<Item = RunId> {
        self.runs.iter().filter(|(_, run)| run.supervised_by.is_some()).map(|(id, _)| *id)
    }

    /// Asks whoever supervises a run to stop it. If that has just gone, its end is noticed anyway.
    pub fn stop(&self, run: RunId, mode: StopMode) {
        match self.supervised_by(run) {
            Some(SupervisedBy::Runner(runner)) => {
                stop::signal(runner.id, run, mode);
                // A runner that acts on the signal replaces this with its own time.
                if let Some(time) = stop::time_to_kill(mode, &runner.settings.supervision) {
                    let latest = uptime() + time;
                    runner.kill_at.send_modify(|at| *at = Some(at.map_or(latest, |at| at.min(latest))));
                }
            }
            Some(SupervisedBy::Daemon(stops)) => {
                let _ = stops.send(mode);
            }
            Some(SupervisedBy::Nobody(..)) | None => {}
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
        self.runs.get(&run)?.supervised_by.as_ref()
    }

    fn change(&mut self, id: RunId, change: impl FnOnce(&mut Run)) {
        let Some(run) = self.runs.get_mut(&id) else { return };
        change(run);
        if run.supervised_by.is_none() && run.caller.is_none() {
            self.runs.remove(&id);
        }
    }
}
