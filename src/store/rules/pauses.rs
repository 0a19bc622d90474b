//! Pauses of one job and of the whole fleet.

use jiff::Timestamp;

use crate::model::{FleetPause, Name, Pause};
use crate::store::records::Records;

impl Records {
    /// Pauses the job, or resumes it if `pause` is None.
    pub fn set_pause(&mut self, pause: Option<&Pause>) {
        let (now, pause) = (self.now, pause.map(|pause| shifted(pause, |time| self.to_store_time(time))));
        match (pause, &mut self.job.pause) {
            (Some(pause), stored) => *stored = Some(pause),
            (None, Some(stored)) => end(stored, now),
            (None, None) => {}
        }
    }

    /// The same for every job that the fleet has or will have.
    pub fn set_fleet_pause(&mut self, pause: Option<&Pause>) {
        let (now, pause) = (self.now, pause.map(|pause| shifted(pause, |time| self.to_store_time(time))));
        match (pause, &mut self.fleet.pause) {
            (Some(pause), stored) => *stored = Some(FleetPause { pause, resumed: Default::default() }),
            (None, Some(stored)) => end(&mut stored.pause, now),
            (None, None) => {}
        }
    }

    /// Leaves jobs out of the fleet's pause, if there is one.
    pub fn resume_in_fleet<'a>(&mut self, jobs: impl Iterator<Item = &'a Name>) {
        if let Some(fleet) = self.fleet.pause.as_mut().filter(|fleet| fleet.pause.is_active_at(self.now)) {
            fleet.resumed.extend(jobs.cloned());
        }
    }

    /// Gives a renamed job the pause that it has under its former name, once.
    pub fn inherit_pause(&mut self) {
        if self.job.pause.is_none() {
            self.job.pause = self.former.job.pause.clone().filter(|pause| pause.is_active_at(self.now));
        }
    }

    /// The pause that holds a job, on this host's clock.
    pub fn pause(&self, job: &Name) -> Option<Pause> {
        let pause = self.pauses(job).find(|pause| pause.is_active_at(self.now))?;
        Some(shifted(pause, |time| self.to_local_time(time)))
    }

    /// The fleet's pause if it is in force, on this host's clock.
    pub fn fleet_pause(&self) -> Option<FleetPause> {
        let FleetPause { pause, resumed } = self.fleet.pause.as_ref().filter(|it| it.pause.is_active_at(self.now))?;
        Some(FleetPause { pause: shifted(pause, |time| self.to_local_time(time)), resumed: resumed.clone() })
    }

    /// The job's latest pause and the fleet's, even if they have ended.
    pub(super) fn pauses(&self, job: &Name) -> impl Iterator<Item = &Pause> {
        self.job.pause.iter().chain(self.fleet.pause.as_ref().and_then(|fleet| fleet.of(job)))
    }
}

fn end(pause: &mut Pause, now: Timestamp) {
    if pause.is_active_at(now) {
        pause.until = Some(now);
    }
}

fn shifted(pause: &Pause, shift: impl Fn(Timestamp) -> Timestamp) -> Pause {
    Pause { since: shift(pause.since), until: pause.until.map(shift), ..pause.clone() }
}
