//! Follows each run to its end: by its runner's reports, or by standing in for a runner that has been killed.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::output::OutputLines;
use super::reporter::Reporter;
use super::scheduler::{Scheduler, ToSupervise};
use crate::control::{self, Attach, Frame, Reply, Report};
use crate::engine::{Input, OpenRun};
use crate::lock::holder_of;
use crate::model::{EventKind, Holder, Job, Level, RunId, RunSpec, StopMode, Trigger};
use crate::run::{OrphanedRun, tree};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::thread::run_blocking;

/// How long the runners of an earlier daemon get to attach. One that takes longer is still guarded by its lock.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Supervisor {
    state: StateDir,
    scheduler: Rc<Scheduler>,
    reporter: Rc<Reporter>,
}

impl Supervisor {
    pub fn new(state: &StateDir, scheduler: Rc<Scheduler>, reporter: Rc<Reporter>) -> Self {
        Self { state: state.clone(), scheduler, reporter }
    }

    /// The task that starts a task for each run that the scheduler hands over.
    pub async fn run(self: Rc<Self>, mut work: mpsc::UnboundedReceiver<ToSupervise>) {
        while let Some(work) = work.recv().await {
            let supervisor = self.clone();
            spawn_local(async move {
                match work {
                    ToSupervise::Launched { socket, job, spec } => {
                        match socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)) {
                            Ok(socket) => supervisor.follow_runner(socket, spec, Some(job)).await,
                            // The runner takes the closed socket for a lost daemon, and attaches again.
                            Err(_) => supervisor.scheduler.end_run(spec.run),
                        }
                    }
                    ToSupervise::Orphans => supervisor.adopt_orphans().await,
                }
            });
        }
    }

    /// Follows a runner that an earlier daemon started, and that has connected to this one.
    pub async fn attach(&self, socket: UnixStream, attach: Attach) {
        let Attach { runner, spec, lock, fingerprints, holder, .. } = attach;
        self.scheduler.runs().set_runner(spec.run, runner);
        self.scheduler.input(Input::Adopt { spec: spec.clone(), lock, fingerprints, holder });
        let job = self.scheduler.table().job(&spec.job).cloned();
        self.follow_runner(socket, spec, job).await;
    }

    pub async fn wait_for_earlier_runners(&self) {
        let is_expected = |(run, open): (&RunId, &OpenRun)| {
            open.start.trigger != Trigger::Lock && !self.scheduler.runs().is_active(*run) && open.runner.is_alive()
        };
        let deadline = uptime() + ATTACH_TIMEOUT;
        while uptime() < deadline && self.scheduler.engine().ledger().open_runs().iter().any(is_expected) {
            sleep(Duration::from_millis(10)).await;
        }
    }

    /// Adds to the registry the runs that still have processes, and whose runner died while no daemon followed it.
    pub async fn adopt_orphans(self: &Rc<Self>) {
        let (state, table) = (self.state.clone(), self.scheduler.table());
        for (run, orphan) in run_blocking(move || tree::orphaned_runs(&state, &table)).await {
            if self.scheduler.runs().is_active(run) {
                continue;
            }
            let stops = self.scheduler.runs().set_orphaned(run);
            self.scheduler.input(orphan.adoption());
            let supervisor = self.clone();
            spawn_local(async move {
                supervisor.follow_orphan(run, Some(orphan.job), stops).await;
                supervisor.scheduler.end_run(run);
            });
        }
    }

    /// Reads a runner's reports until it exits, which is after its run has ended if detached processes go on printing.
    async fn follow_runner(&self, socket: UnixStream, spec: RunSpec, job: Option<Arc<Job>>) {
        let (run, console) = (spec.run, &self.reporter.console);
        let (mut socket, mut lines) = (tokio::io::BufReader::with_capacity(1024, socket), OutputLines::default());
        loop {
            let caller = self.scheduler.runs().caller(run);
            let Ok(frame) = control::read_async(&mut socket).await else { break };
            match &frame {
                Frame::Output(stream, bytes) => lines.show(console, &spec, *stream, bytes).await,
                Frame::Message(report) => {
                    if matches!(report, Report::Event { event, .. } if matches!(event.kind, EventKind::Exit(_))) {
                        lines.finish(console, &spec).await;
                    }
                    self.handle_report(run, report);
                }
            }
            if let Some(caller) = caller {
                forward(&caller, frame).await;
            }
        }
        lines.finish(console, &spec).await;
        let is_active = self.scheduler.runs().is_active(run);
        if is_active {
            self.handle_dead_runner(&spec, job).await;
        }
        self.scheduler.runs().remove_caller(run);
    }

    fn handle_report(&self, run: RunId, report: &Report) {
        match report {
            Report::Event { event, unlogged } => {
                self.scheduler.announce(event, unlogged.as_deref());
                if event.kind.is_final() {
                    self.scheduler.runs().remove_caller(run);
                    self.scheduler.end_run(run);
                }
            }
            Report::Waiting(holder) => self.scheduler.input(Input::Waiting(run, holder.clone())),
            Report::Holding(holder) => self.scheduler.input(Input::Holding(run, holder.clone())),
            Report::Notice(notice) => self.reporter.console.notice(notice),
            Report::Stuck => self.scheduler.mark_stuck(run),
        }
    }

    /// Ends a run whose runner has gone without reporting its end.
    async fn handle_dead_runner(&self, spec: &RunSpec, job: Option<Arc<Job>>) {
        // It may have died between logging the end and reporting it.
        self.scheduler.read_new_events();
        let is_lost = self.scheduler.runs().runner(spec.run).is_some_and(|runner| !runner.has_logged_end);
        if is_lost {
            self.scheduler.log_lost(spec);
            let stops = self.scheduler.runs().set_orphaned(spec.run);
            self.follow_orphan(spec.run, job, stops).await;
        }
        self.scheduler.end_run(spec.run);
    }

    /// Returns when no process of the run is left.
    async fn follow_orphan(&self, run: RunId, job: Option<Arc<Job>>, mut stops: mpsc::UnboundedReceiver<StopMode>) {
        let (state, name) = (self.state.clone(), job.as_ref().map(|job| job.name.clone()));
        let mut orphan = run_blocking(move || OrphanedRun::find(&state, run, job)).await;
        let mut named = None;
        while let Some(oldest) = orphan.oldest() {
            if named != Some(oldest.id) {
                named = Some(oldest.id);
                let holder = Holder { job: name.clone(), run: Some(run), ..holder_of(oldest) };
                self.scheduler.input(Input::Holding(run, holder));
            }
            let was_terminating = orphan.is_terminating();
            // The first poll comes at once for a run that is already overdue.
            if was_terminating || !orphan.needs_poll() {
                match timeout(OrphanedRun::POLL_INTERVAL, stops.recv()).await {
                    Ok(Some(mode)) => orphan.stop(mode),
                    // The run has been ended by other means.
                    Ok(None) => return,
                    Err(_elapsed) => {}
                }
            }
            if orphan.needs_poll() {
                orphan = run_blocking(move || {
                    orphan.poll();
                    orphan
                })
                .await;
            }
            if orphan.is_terminating() && !was_terminating {
                let message = format!("ending what is left of run {run}, whose runner was killed");
                self.reporter.notice(Level::Warning, name.as_ref(), message);
            }
        }
    }
}

/// Passes a runner's frame on to the command that asked for the run, and waits while that command is behind.
async fn forward(caller: &mpsc::Sender<Vec<u8>>, frame: Frame<Report>) {
    let encoded = match frame {
        Frame::Output(stream, bytes) => Ok(control::encode_output(stream, &bytes)),
        Frame::Message(report) => control::encode(&Reply::Report(report)),
    };
    if let Ok(encoded) = encoded {
        // A caller that has gone is noticed by the task that serves it.
        let _ = caller.send(encoded).await;
    }
}
