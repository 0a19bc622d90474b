//! What an armed runner does while it waits for its slot.
//!
//! In a new process, most of the time from the word to go until the exec is spent on page faults, in code and memory
//! that are being used for the first time. Going through the motions beforehand takes those out of the way.

use std::sync::Arc;
use std::time::Duration;

use super::Prepared;
use crate::control::{self, Order};
use crate::model::{Command, Job, Marker, RunId, RunSpec, Trigger};
use crate::process::Launch;

impl Prepared {
    /// Holds, claims and runs nothing. Whatever fails here is met again, and reported, at the slot.
    pub(super) fn rehearse(&mut self) {
        let run = RunId::draw(&mut RunId::generator());
        let spec = RunSpec {
            slot: Some(jiff::Timestamp::now()),
            ..RunSpec::on_request(run, self.job.name.clone(), Trigger::Schedule, Duration::ZERO, None)
        };
        let _ = control::encode(&Order::Go { spec: spec.clone(), crowd: 1 })
            .and_then(|frame| control::read::<Order>(&mut &frame[..]));
        let _ = self.pipes.writers(self.pipe_owner());

        let mut environment = self.environment.clone();
        let marker = Marker { lock: 0, run, runner: self.me, exclusive: false, detaches: true };
        environment.add_run(&self.job, &spec, marker, 1, None);
        // A folder cannot be executed, so this gets as far as the exec and no further. It has nothing of the job's.
        let origin = self.job.origin.clone();
        let stand_in = Job::new(spec.job, Command::Argv(["/".into()].into()), origin, Arc::default());
        let launch = Launch { job: &stand_in, account: None, foreground: None, stdio: [None; 3], lock: None };
        let _ = launch.start(environment);
    }
}
