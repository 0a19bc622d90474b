//! Gives each run that the engine has launched its runner, in order and at the pace that the [`Pacer`] allows.
//!
//! A run that cannot have one yet waits here, where it costs no process. It is late, and not lost, for as long as its
//! `queue_timeout` allows.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::{spawn_local, yield_now};
use tokio::time::sleep;

use super::fleet_message::Launch;
use super::launcher::{Launcher, NoRunner, RunnerProcess};
use super::ledger_sync::LedgerSync;
use super::pacer::{Pacer, Ticket, Turn};
use super::reporter::Reporter;
use super::scheduler::{Scheduler, ToLaunch};
use super::supervisor::Supervisor;
use crate::control::FromStore;
use crate::engine::Input;
use crate::model::{EventKind, Holder, Outcome, StopMode, Trigger, Wait};
use crate::sys::clock::uptime;

const FAULT: &str = "starting runs";
/// How often the room is looked at while there is none.
const SHORTAGE_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A shortage is reported once a run has waited this long, and the waiting runs are then looked at this often.
const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a manual run waits, since someone is waiting for it.
const MANUAL_TIMEOUT: Duration = Duration::from_secs(60);

pub struct LaunchQueue {
    pub scheduler: Rc<Scheduler>,
    pub launcher: Rc<Launcher>,
    pub pacer: Rc<Pacer>,
    pub ledger: Rc<LedgerSync>,
    pub supervisor: Rc<Supervisor>,
    pub reporter: Rc<Reporter>,
    pub waiting: RefCell<VecDeque<Waiting>>,
    /// The uptime before which a shortage is not reported again.
    pub next_report: Cell<Duration>,
}

pub struct Waiting {
    launch: Launch,
    prestarted: Option<RunnerProcess>,
    from_store: Option<FromStore>,
    /// The uptime at which it began to wait.
    since: Duration,
    /// The engine has been told that it waits.
    is_shown: bool,
}

impl LaunchQueue {
    /// The task.
    pub async fn run(self: Rc<Self>, mut work: mpsc::UnboundedReceiver<ToLaunch>) {
        let mut arrived = Vec::new();
        loop {
            let mut needs_checkpoint = false;
            for work in arrived.drain(..).chain(std::iter::from_fn(|| work.try_recv().ok())) {
                match work {
                    ToLaunch::Run(launch, prestarted, from_store) => self.add(*launch, prestarted, from_store),
                    ToLaunch::Checkpoint => needs_checkpoint = true,
                }
            }
            if needs_checkpoint {
                self.ledger.checkpoint().await;
                continue;
            }
            let delay = self.launch_next();
            if delay == Some(Duration::ZERO) {
                yield_now().await;
                continue;
            }
            tokio::select! {
                next = work.recv() => arrived.extend(next),
                () = self.pacer.changed.notified() => {}
                () = sleep(delay.unwrap_or_default()), if delay.is_some() => {}
            }
        }
    }

    fn add(&self, launch: Launch, prestarted: Option<RunnerProcess>, from_store: Option<FromStore>) {
        let is_manual = launch.spec.trigger == Trigger::Manual;
        let run = Waiting { launch, prestarted, from_store, since: uptime(), is_shown: false };
        let mut waiting = self.waiting.borrow_mut();
        if is_manual { waiting.push_front(run) } else { waiting.push_back(run) }
    }

    /// Launches the runs whose turn has come. Returns how soon to call again, unless none is left.
    fn launch_next(self: &Rc<Self>) -> Option<Duration> {
        // The engine's other work gets its turn between batches.
        for _ in 0..16 {
            let run = self.waiting.borrow_mut().pop_front();
            let Some(run) = run else {
                // A burst leaves no memory behind.
                self.waiting.take();
                return None;
            };
            if !self.is_wanted(&run) {
                continue;
            }
            match self.pacer.turn(run.prestarted.is_some()) {
                Turn::Now => self.launch(run),
                Turn::Later(at) => {
                    self.waiting.borrow_mut().push_front(run);
                    return Some(at.saturating_sub(uptime()));
                }
                Turn::Short(cause) => {
                    self.waiting.borrow_mut().push_front(run);
                    self.bear_shortage(&cause);
                    return Some(SHORTAGE_POLL_INTERVAL);
                }
            }
        }
        Some(Duration::ZERO)
    }

    /// Whether the run has been neither stopped, paused nor removed while it waited. For the last two, this skips it.
    fn is_wanted(&self, run: &Waiting) -> bool {
        if !self.scheduler.runs().is_pending(&run.launch) {
            return false;
        }
        let is_scheduled = run.launch.spec.trigger != Trigger::Manual;
        // A slot that fell due together with a reload belongs to the old table.
        let is_removed = || {
            uptime() >= run.since + REPORT_INTERVAL
                && self.scheduler.table().job(&run.launch.spec.job).is_none_or(|job| !job.timing.enabled)
        };
        if is_scheduled && self.scheduler.engine().is_paused(&run.launch.spec.job) {
            self.scheduler.stop(run.launch.spec.run, StopMode::Pause);
        } else if is_scheduled && is_removed() {
            self.scheduler.stop(run.launch.spec.run, StopMode::IfWaiting);
        }
        self.scheduler.runs().is_pending(&run.launch)
    }

    fn launch(self: &Rc<Self>, mut run: Waiting) {
        let ticket = self.pacer.begin_launch();
        if let Some(runner) = run.prestarted.take() {
            return self.hand_over(run, runner, ticket);
        }
        let queue = self.clone();
        spawn_local(async move {
            match queue.launcher.start_runner(&run.launch.job, false).await {
                Ok(runner) if queue.is_wanted(&run) => queue.hand_over(run, runner, ticket),
                Ok(_) => {}
                Err(NoRunner { cause, may_pass: true }) => {
                    queue.pacer.note_launch(Some(cause));
                    // Dropping the ticket wakes the queue.
                    queue.waiting.borrow_mut().push_front(run);
                }
                Err(NoRunner { cause, may_pass: false }) => queue.give_up(&run, &cause),
            }
        });
    }

    fn hand_over(&self, mut run: Waiting, runner: RunnerProcess, ticket: Ticket) {
        if let Some(spec) = self.scheduler.engine().registry().spec(run.launch.spec.run).filter(|_| run.is_shown) {
            // Its wait has been logged meanwhile.
            run.launch.spec = spec.clone();
        }
        if runner.go(&run.launch.spec, run.from_store.clone()).is_err() {
            return self.waiting.borrow_mut().push_front(run);
        }
        self.pacer.note_launch(None);
        if self.waiting.borrow().front().is_none_or(|next| !next.is_shown) {
            self.reporter.set_fault(FAULT, None);
        }
        self.supervisor.follow(runner, run.launch.job, run.launch.spec, ticket);
    }

    fn give_up(&self, run: &Waiting, cause: &str) {
        let message = format!("cannot start a runner: {cause}");
        self.reporter.set_fault(FAULT, Some(message.clone()));
        if self.scheduler.runs().is_pending(&run.launch) {
            self.scheduler.end_unlaunched(&run.launch.spec, EventKind::failed(Outcome::SpawnFailed, message));
        }
    }

    /// Frees what is only held in reserve, says why runs wait, and gives up on those that have waited for too long.
    fn bear_shortage(&self, cause: &str) {
        self.launcher.free_reserves();
        let now = uptime();
        if now < self.next_report.get() {
            return;
        }
        self.next_report.set(now + REPORT_INTERVAL);
        let mut waiting = self.waiting.take();
        waiting.retain_mut(|run| {
            run.prestarted = None;
            let limit = if run.launch.spec.trigger == Trigger::Manual {
                MANUAL_TIMEOUT
            } else {
                run.launch.job.locking.queue_timeout
            };
            if now >= run.since + limit {
                self.give_up(run, cause);
            } else if now >= run.since + REPORT_INTERVAL && !std::mem::replace(&mut run.is_shown, true) {
                self.reporter.set_fault(FAULT, Some(format!("runs are waiting to be started: {cause}")));
                let wait = Wait::Room { cause: cause.to_owned() };
                match run.from_store {
                    _ if !self.scheduler.runs().is_pending(&run.launch) => {}
                    // Another host may have room.
                    Some(FromStore::Granted(_)) if run.launch.spec.trigger != Trigger::Manual => {
                        self.scheduler.take_back(run.launch.spec.run, wait, None, false);
                    }
                    _ => self.scheduler.input(Input::Delayed(run.launch.spec.run, wait, Holder::default())),
                }
            }
            self.scheduler.runs().is_pending(&run.launch)
        });
        self.waiting.replace(waiting);
    }
}
