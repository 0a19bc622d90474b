//! The daemon's signals, and its orderly end.

use std::collections::HashSet;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signalfd::SignalFd;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::time::{Instant, sleep_until, timeout};

use super::alerts::Alerts;
use super::children::Children;
use super::disk::Disk;
use super::fleet::Fleet;
use super::ledger_sync::LedgerSync;
use super::reload_handle::ReloadHandle;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use super::systemd;
use crate::engine::Input;
use crate::model::{Level, Milestone, RunId, StopMode};
use crate::sys::signal::Signal;
use crate::units::count;

/// How long a runner that has not started its command is waited for. It may hang, on a name service for example, but
/// it has been asked to stop and will start nothing.
const UNSTARTED_RUNNER_TIMEOUT: Duration = Duration::from_secs(5);
/// Under `--detach-runs`, how long runners get to log their start. The next daemon would count their slots as missed.
const LAUNCH_TIMEOUT: Duration = Duration::from_secs(2);
/// For how long after the signal a store is tried that lacks the end of a run. With the time for alerts, that fits the
/// ten seconds of `docker stop`.
const RECORD_TIMEOUT: Duration = Duration::from_secs(8);

pub struct Shutdown {
    pub scheduler: Rc<Scheduler>,
    pub ledger: Rc<LedgerSync>,
    pub disk: Rc<Disk>,
    pub alerts: Rc<Alerts>,
    pub fleet: Rc<Fleet>,
    pub children: Rc<Children>,
    pub reloads: ReloadHandle,
    pub reporter: Rc<Reporter>,
    /// Leave the runs running, for the next daemon to follow.
    pub detach_runs: bool,
}

impl Shutdown {
    /// Handles signals until one ends the daemon, and then shuts it down.
    pub async fn run(&self, signals: AsyncFd<SignalFd>) -> Result<()> {
        let signal = self.next_stop_signal(&signals).await?;
        let record_deadline = Instant::now() + RECORD_TIMEOUT;
        systemd::set_stopping();
        self.reporter.console.note_shutdown(signal);
        self.scheduler.input(Input::Shutdown);
        let unlaunched: Vec<RunId> = {
            let runs = self.scheduler.runs();
            runs.active().filter(|run| runs.unlaunched(*run).is_some()).collect()
        };
        for run in unlaunched {
            self.scheduler.stop(run, StopMode::Leave);
        }
        if self.detach_runs {
            let mut changes = self.scheduler.changes();
            let _ = timeout(LAUNCH_TIMEOUT, changes.wait_for(|()| !self.scheduler.engine().registry().is_launching()))
                .await;
        } else if self.active_runs() > 0 {
            let runs = count(self.active_runs(), "run");
            let message =
                format!("{signal}: starting nothing new, and waiting for {runs}; a second signal ends them now");
            self.reporter.notice(Level::Info, None, message);
            self.stop_runs(&signals).await?;
        }
        self.ledger.read_log().await;
        self.scheduler.engine_mut().note_clean_stop();
        self.ledger.checkpoint().await;
        let message = match self.active_runs() {
            0 => format!("stopped by {signal}"),
            runs => format!("stopped by {signal}, leaving {} running", count(runs, "run")),
        };
        self.reporter.milestone(Milestone::DaemonStopped, message);
        tokio::select! {
            () = async {
                // The store gets the runs' ends, which may call for alerts, and then hears that those were sent.
                let has_answered = self.fleet.flush().await;
                self.fleet.record_ends(record_deadline.saturating_duration_since(Instant::now())).await;
                self.alerts.finish().await;
                if has_answered {
                    self.fleet.flush().await;
                }
                // All that was given to the disk's thread before this has then been written.
                self.disk.submit(|| ()).await;
            } => {}
            _ = self.next_stop_signal(&signals) => {}
        }
        // This lets callers of `solocron run` get their last frames.
        tokio::task::yield_now().await;
        Ok(())
    }

    fn active_runs(&self) -> u64 {
        self.scheduler.runs().active().count() as u64
    }

    /// Stops the runs gracefully and waits for them. A second signal stops them at once, and a third ends the wait.
    async fn stop_runs(&self, signals: &AsyncFd<SignalFd>) -> Result<()> {
        let mut changes = self.scheduler.changes();
        let (mut mode, mut asked) = (StopMode::Graceful, HashSet::new());
        let unstarted_deadline = Instant::now() + UNSTARTED_RUNNER_TIMEOUT;
        while self.has_run_to_wait_for(Instant::now() < unstarted_deadline) {
            // A runner of an earlier daemon may still attach, so each round asks those not yet asked.
            let new: Vec<RunId> = self.scheduler.runs().active().filter(|run| asked.insert(*run)).collect();
            for run in new {
                self.scheduler.stop(run, mode);
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(unstarted_deadline), if Instant::now() < unstarted_deadline => {}
                signal = self.next_stop_signal(signals) => {
                    signal?;
                    if mode == StopMode::Hurried {
                        break;
                    }
                    mode = StopMode::Hurried;
                    asked.clear();
                }
            }
        }
        Ok(())
    }

    fn has_run_to_wait_for(&self, include_unstarted: bool) -> bool {
        let (runs, engine) = (self.scheduler.runs(), self.scheduler.engine());
        runs.active().any(|run| !runs.is_stuck(run) && (include_unstarted || engine.registry().is_running(run)))
    }

    /// Handles the other signals until one comes that asks the daemon to end.
    async fn next_stop_signal(&self, signals: &AsyncFd<SignalFd>) -> io::Result<Signal> {
        loop {
            let read = |signals: &SignalFd| signals.read_signal()?.ok_or(io::ErrorKind::WouldBlock.into());
            let info = signals.async_io(Interest::READABLE, read).await?;
            match Signal::try_from(info.ssi_signo as i32)? {
                Signal::SIGCHLD => self.children.reap(),
                Signal::SIGHUP | Signal::SIGUSR2 => drop(self.reloads.request()),
                Signal::SIGUSR1 => {}
                signal => return Ok(signal),
            }
        }
    }
}
