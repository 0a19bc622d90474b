//! Enforces a run's deadline in place of a runner that is frozen, or is stopped and kept from continuing.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::run::stop::kill_in_place_of;
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;
use crate::sys::signal::Signal;

/// How long a runner must have been silent. Its next report may be on its way, with a later time.
const SILENCE: Duration = Duration::from_millis(50);
const KILL_INTERVAL: Duration = Duration::from_millis(100);
/// How long a runner gets to report the end of processes that have been killed. It is then killed too.
const RUNNER_TIMEOUT: Duration = Duration::from_secs(5);
/// How long after that it counts as one that cannot be ended.
const STUCK_AFTER: Duration = Duration::from_secs(1);

pub struct Watchdog {
    runner: ProcessId,
    kill_at: watch::Receiver<Option<Duration>>,
    pub has_killed_runner: bool,
}

impl Watchdog {
    pub fn new(runner: ProcessId, kill_at: watch::Receiver<Option<Duration>>) -> Self {
        Self { runner, kill_at, has_killed_runner: false }
    }

    /// Run this while the runner's next frame is awaited, and drop it when that comes. It never returns. `on_stuck` is
    /// called if the run cannot be ended.
    pub async fn watch(&mut self, on_stuck: impl FnOnce()) -> std::convert::Infallible {
        self.wait_until_overdue().await;
        let began = uptime();
        let mut has_processes = true;
        while uptime() - began < RUNNER_TIMEOUT {
            has_processes = kill_in_place_of(self.runner);
            sleep(KILL_INTERVAL).await;
        }
        if !has_processes {
            self.has_killed_runner = self.runner.signal(Signal::SIGKILL);
            sleep(STUCK_AFTER).await;
        }
        on_stuck();
        std::future::pending().await
    }

    async fn wait_until_overdue(&mut self) {
        loop {
            let has_ended = self.kill_at.has_changed().is_err();
            let kill_at = *self.kill_at.borrow_and_update();
            match kill_at {
                _ if has_ended => std::future::pending().await,
                None => drop(self.kill_at.changed().await),
                Some(at) => {
                    if timeout(at.saturating_sub(uptime()) + SILENCE, self.kill_at.changed()).await.is_err() {
                        return;
                    }
                }
            }
        }
    }
}
