//! Keeps one run of each worker going, which is a job with the schedule `@always`.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::active::{ActiveRun, Phase};
use super::context::Stage;
use super::dispatch::Dispatch;
use super::interface::Action;
use crate::model::{Job, Name, RunId, RunSpec, StopMode, Trigger, Wait};

/// The delay before a restart doubles between these, and starts over after a run that has lasted for the longer one.
const RESTART_DELAY: (Duration, Duration) = (Duration::from_secs(1), Job::WORKER_SETTLES_AFTER);
/// A worker waits for its lock for ever. This is still far from the end of either clock.
const FOR_EVER: Duration = Duration::from_secs(100 * 365 * 86_400);

#[derive(Default)]
pub struct Workers {
    last_delay: HashMap<Name, Duration>,
}

impl Workers {
    /// Starts the table's workers that have no run, and stops the runs of those that it no longer has.
    pub fn follow_table(&mut self, mut dispatch: Dispatch) {
        let table = dispatch.context.table.clone();
        let is_wanted = |name: &Name| table.job(name).is_some_and(|job| job.is_worker() && job.timing.enabled);
        self.last_delay.retain(|name, _| is_wanted(name));
        let mut going = HashSet::new();
        for run in dispatch.registry.active.ids(|run| run.spec.trigger == Trigger::Always) {
            let Some(ActiveRun { spec, phase, .. }) = dispatch.registry.active.get(run) else { continue };
            // A file that cannot be read at start-up removes no job.
            let may_return = table.incomplete && table.job(&spec.job).is_none() && matches!(phase, Phase::Running(_));
            if !is_wanted(&spec.job) && !may_return {
                dispatch.context.actions.push(Action::Stop(run, StopMode::Immediate));
            }
            going.insert(spec.job.clone());
        }
        for job in table.jobs.iter().filter(|job| is_wanted(&job.name) && !going.contains(&job.name)) {
            start(&mut dispatch, &job.name, Duration::ZERO);
        }
    }

    pub fn restart(&mut self, mut dispatch: Dispatch, ended: &ActiveRun) {
        let (job, now) = (&ended.spec.job, dispatch.context.now.uptime);
        if ended.spec.trigger != Trigger::Always {
            return;
        }
        let has_lasted = ended.started.is_some_and(|started| now.saturating_sub(started) >= RESTART_DELAY.1);
        let last = self.last_delay.get(job).filter(|_| !has_lasted);
        let delay = last.map_or(RESTART_DELAY.0, |last| RESTART_DELAY.1.min(*last * 2));
        self.last_delay.insert(job.clone(), delay);
        start(&mut dispatch, job, delay);
    }
}

fn start(dispatch: &mut Dispatch, job: &Name, delay: Duration) {
    let Dispatch { context, ledger, registry, random } = dispatch;
    if context.stage != Stage::Running || registry.has_waiting_worker(job) {
        return;
    }
    let (due, wait) = (context.now.uptime + delay, Wait::Restart { at: context.now.wall + delay });
    let spec = RunSpec::on_request(RunId::random(random), job.clone(), Trigger::Always, due, Some(FOR_EVER));
    registry.resume(context, ledger, spec, wait, due);
}
