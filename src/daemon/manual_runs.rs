//! Carries out `solocron run`, once the caller is known to own the job.

use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::scheduler::Scheduler;
use crate::control::{self, Frame, Reply, send_replies};
use crate::engine::Input;
use crate::history::slots::{self, SlotAttempt};
use crate::model::{Job, ManualRun, RunSpec, SlotChoice, StopMode, Trigger};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::thread::run_blocking;
use crate::units::MAX_DURATION;

pub struct ManualRuns<'a> {
    pub state: &'a StateDir,
    pub scheduler: &'a Scheduler,
}

impl ManualRuns<'_> {
    /// Starts a run, and forwards its frames until it has ended or, if it is to be detached, is under way.
    pub async fn run(&self, job: Arc<Job>, request: ManualRun, socket: &mut UnixStream) -> Result<()> {
        let slot = match request.slot {
            Some(choice) => Some(self.choose_slot(job, choice, socket).await?),
            None => None,
        };
        let run = self.scheduler.engine_mut().new_run();
        let wait = request.wait.map(|wait| wait.min(MAX_DURATION));
        let mut spec = RunSpec::on_request(run, request.job, Trigger::Manual, uptime(), wait);
        spec.is_detached = request.detach;
        if let Some(slot) = slot {
            slot.apply(&mut spec);
        }
        if spec.is_detached {
            self.start_detached(spec, socket).await
        } else {
            self.follow(spec, socket).await
        }
        Ok(())
    }

    pub async fn list_missed(&self, job: Arc<Job>, since: String, socket: &mut UnixStream) -> Result<()> {
        let (state, table) = (self.state.clone(), self.scheduler.table());
        let missed = run_blocking(move || slots::missed(&state, &table, &job, &since)).await?;
        send_replies(socket, [Reply::Missed(missed)]).await
    }

    /// History or a store can be slow, and meanwhile the caller may leave or the name come to mean another user's job.
    async fn choose_slot(&self, job: Arc<Job>, choice: SlotChoice, socket: &UnixStream) -> Result<SlotAttempt> {
        let (state, table, own_job) = (self.state.clone(), self.scheduler.table(), job.clone());
        let slot = run_blocking(move || slots::choose(&state, &table, &own_job, &choice)).await?;
        if socket.try_read(&mut [0]).is_ok() {
            bail!("interrupted before the run could start");
        }
        let is_same = self.scheduler.table().job(&job.name).is_some_and(|now| now.process.user == job.process.user);
        ensure!(is_same, "{} has just been removed, or given to another user", job.name);
        Ok(slot)
    }

    /// The run is stopped if the caller hangs up.
    async fn follow(&self, spec: RunSpec, socket: &mut UnixStream) {
        let run = spec.run;
        let mut frames = self.scheduler.runs().add_caller(run);
        self.scheduler.input(Input::Run(spec));
        let (mut from_caller, mut to_caller) = socket.split();
        let forward = async {
            while let Some(frame) = frames.recv().await {
                // Frames are taken even if the caller has gone, so that the runner is not held up.
                let _ = to_caller.write_all(&frame).await;
            }
        };
        let stop_on_hang_up = async {
            let _ = from_caller.read_u8().await;
            self.scheduler.input(Input::Stop(run, StopMode::Immediate));
            std::future::pending().await
        };
        tokio::select! {
            () = forward => {}
            () = stop_on_hang_up => {}
        }
    }

    async fn start_detached(&self, spec: RunSpec, socket: &mut UnixStream) {
        let run = spec.run;
        let mut frames = self.scheduler.runs().add_caller(run);
        self.scheduler.input(Input::Run(spec));
        let mut is_under_way = false;
        while !is_under_way && let Some(frame) = frames.recv().await {
            if let Ok(Frame::Message(Reply::Report(report))) = control::read(&mut &frame[..]) {
                is_under_way = report.run_under_way().is_some();
                // The run does not depend on its caller.
                let _ = send_replies(socket, [Reply::Report(report)]).await;
            }
        }
        self.scheduler.runs().remove_caller(run);
    }
}
