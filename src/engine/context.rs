//! What every part of the engine works with during a step.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::interface::{Action, Now};
use crate::model::{EventKind, FleetPause, Job, Name, Pause, Reason, RunSpec, Skip, Table, Trigger, wall_time_of};

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Before [`super::Input::Start`].
    Recovering,
    Running,
    /// After [`super::Input::Shutdown`].
    Stopping,
}

pub struct Context {
    pub stage: Stage,
    pub is_booting: bool,
    pub pauses: BTreeMap<Name, Pause>,
    pub fleet_pause: Option<FleetPause>,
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

    pub fn pause_of(&self, job: &Name) -> Option<&Pause> {
        self.pause_at(job, self.now.wall)
    }

    pub fn pause_at(&self, job: &Name, now: Timestamp) -> Option<&Pause> {
        let has_no_store = || self.table.job(job).is_some_and(|job| !job.has_store());
        let of_fleet = self.fleet_pause.as_ref().filter(|_| has_no_store()).and_then(|fleet| fleet.of(job));
        self.pauses.get(job).into_iter().chain(of_fleet).find(|pause| pause.is_active_at(now))
    }

    /// The event for a run that its job's pause forbids, if it does. A manual run is never paused.
    pub fn skip_if_paused(&self, spec: &RunSpec) -> Option<EventKind> {
        let pause = self.pause_of(&spec.job).filter(|_| spec.trigger != Trigger::Manual)?;
        Some(EventKind::Skip(Skip { pause: Some(Box::new(pause.to_owned())), ..Skip::because(Reason::Paused) }))
    }

    pub fn wall_time_of(&self, uptime: Duration) -> Timestamp {
        wall_time_of(uptime, (self.now.wall, self.now.uptime))
    }

    /// The uptime at a wall time, but no further ahead than `at_most`: the clock may have been set back since that time
    /// was written down.
    pub fn uptime_of(&self, wall: Timestamp, at_most: Duration) -> Duration {
        match Duration::try_from(wall.duration_since(self.now.wall)) {
            Ok(ahead) => self.now.uptime + ahead.min(at_most),
            Err(_) => self.now.uptime.saturating_sub(self.now.wall.duration_since(wall).unsigned_abs()),
        }
    }

    /// The latest slot of a job that can be due at an instant, given the job's jitter.
    pub fn latest_due(&self, job: &Job, at: Timestamp) -> Timestamp {
        at - job.jitter_on(&self.host)
    }
}
