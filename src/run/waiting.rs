//! Waits for the steps before a command starts, any of which may hang: a look-up, a lock, a PID file, a store.

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::anyhow;
use nix::poll::{PollFd, PollFlags};

use super::context::RunContext;
use crate::model::{Job, Reason};
use crate::sys::clock::uptime;
use crate::sys::worker::{Pending, STALL_CHECK_INTERVAL, Worker};
use crate::units::format_duration;

/// A step that hangs is given up on after the job's timeout, but within these.
const HANG_TIMEOUT: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(60));
/// How long a run that is cancelled still waits for a step, so that it can give back what that has taken.
const CANCEL_GRACE: Duration = Duration::from_secs(1);

/// Why a run does not get as far as its command.
pub enum Interrupted {
    Cancelled(Reason),
    Failed(anyhow::Error),
    /// The store cannot be reached just now.
    StoreDown(anyhow::Error),
    /// A run that was taken up from the log has found its own claim. It may have started just before a crash.
    MayHaveRun,
}

impl From<anyhow::Error> for Interrupted {
    fn from(error: anyhow::Error) -> Self {
        Self::Failed(error)
    }
}

/// A step, and how long it may take.
pub struct Step {
    /// The start of the error if it hangs.
    failure: String,
    began: Duration,
    timeout: Duration,
    cancelled_at: Option<Duration>,
    check_at: Duration,
}

impl Step {
    pub fn new(job: &Job, failure: impl Into<String>) -> Self {
        let timeout = job.supervision.timeout.unwrap_or(Duration::MAX).clamp(HANG_TIMEOUT.0, HANG_TIMEOUT.1);
        let began = uptime();
        Self { failure: failure.into(), began, timeout, cancelled_at: None, check_at: began + Duration::from_millis(5) }
    }

    /// For a step that has time limits of its own, which add up to this.
    pub fn taking_up_to(self, time: Duration) -> Self {
        Self { timeout: time + HANG_TIMEOUT.1, ..self }
    }

    /// Waits for a task of the run's own worker. None means that it has stalled, and this may be called again.
    pub fn until_stalled<T>(&mut self, context: &mut RunContext, task: &Pending<T>) -> Result<Option<T>, Interrupted> {
        self.wait(context, None, task, |_| {})
    }

    /// Waits for a task of the run's own worker, even through a stall.
    pub fn finish<T>(&mut self, context: &mut RunContext, task: &Pending<T>) -> Result<T, Interrupted> {
        loop {
            if let Some(result) = self.until_stalled(context, task)? {
                return Ok(result);
            }
        }
    }

    /// Does a task on a thread of its own, where it neither waits for the state disk nor keeps events from being logged.
    /// `meanwhile` is called at intervals.
    pub fn run_aside<T: Send + 'static>(
        &mut self,
        context: &mut RunContext,
        task: impl FnOnce() -> T + Send + 'static,
        mut meanwhile: impl FnMut(&mut RunContext),
    ) -> Result<T, Interrupted> {
        let worker = loop {
            match Worker::start() {
                Ok(worker) => break worker,
                // At a limit on processes, other runs are about to end.
                Err(error) if uptime() - self.began >= self.timeout || context.signals.is_stopping() => {
                    return Err(anyhow::Error::new(error).context(self.failure.clone()).into());
                }
                Err(_) => context.wait(Some(uptime() + STALL_CHECK_INTERVAL), [None, None]),
            }
        };
        let task = worker.submit(task);
        loop {
            if let Some(result) = self.wait(context, Some(&worker), &task, &mut meanwhile)? {
                return Ok(result);
            }
        }
    }

    /// `aside` is the task's worker, unless that is the run's own.
    fn wait<T>(
        &mut self,
        context: &mut RunContext,
        aside: Option<&Worker>,
        task: &Pending<T>,
        mut meanwhile: impl FnMut(&mut RunContext),
    ) -> Result<Option<T>, Interrupted> {
        loop {
            meanwhile(context);
            if let Some(result) = task.take() {
                return Ok(Some(result));
            }
            let now = uptime();
            if let Some(reason) = context.signals.cancel_reason()
                && now - *self.cancelled_at.get_or_insert(now) >= CANCEL_GRACE
            {
                return Err(Interrupted::Cancelled(reason));
            }
            if now >= self.check_at {
                self.check_at = now + STALL_CHECK_INTERVAL;
                match aside.unwrap_or(&context.worker).is_stalled() {
                    true if now - self.began >= self.timeout => {
                        return Err(
                            anyhow!("{}: no answer within {}", self.failure, format_duration(self.timeout)).into()
                        );
                    }
                    true => return Ok(None),
                    false => {}
                }
            }
            let has_finished = aside.map(|worker| PollFd::new(worker.as_fd(), PollFlags::POLLIN));
            context.wait(Some(self.check_at), [has_finished, None]);
        }
    }
}
