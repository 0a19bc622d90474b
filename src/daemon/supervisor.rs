//! Follows each runner's reports and output to the end of its run, and notices if it dies before that.

use std::cell::Cell;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::console::OutputLines;
use super::event_feed::EventFeed;
use super::fleet_message::{RunnerSocket, ToFleet};
use super::launcher::{Launcher, RunnerProcess};
use super::ledger_sync::LedgerSync;
use super::orphans::Orphans;
use super::pacer::Ticket;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use super::watchdog::Watchdog;
use crate::control::{self, Attach, Frame, Reply, Report};
use crate::engine::{Input, OpenRun};
use crate::model::{Event, EventKind, Holder, Job, RunId, RunSpec, Trigger};
use crate::state::Follower;
use crate::store::Grant;
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;
use crate::sys::signal::Signal;

/// How long the runners of an earlier daemon get to attach. One that takes longer is still guarded by its lock.
const ATTACH_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Supervisor {
    pub scheduler: Rc<Scheduler>,
    pub launcher: Rc<Launcher>,
    pub ledger: Rc<LedgerSync>,
    pub events: Rc<EventFeed>,
    pub orphans: Rc<Orphans>,
    pub reporter: Rc<Reporter>,
}

/// A runner that is being followed.
struct Followed {
    runner: ProcessId,
    spec: RunSpec,
    /// None for a job that has left the table.
    job: Option<Arc<Job>>,
    /// None for a runner of an earlier daemon.
    ticket: Option<Ticket>,
    /// Set when the [`Watchdog`] has killed it.
    was_frozen: Rc<Cell<bool>>,
    /// A position in the log before all of its events.
    log_position: Follower,
    /// The events that it has reported while they waited for the disk.
    unwritten: Vec<Event>,
    /// The run goes on without it, and may have another runner by now.
    has_let_go: bool,
}

impl Supervisor {
    /// Follows a runner that has just been told to go.
    pub fn follow(self: &Rc<Self>, runner: RunnerProcess, job: Arc<Job>, spec: RunSpec, ticket: Ticket) {
        let (supervisor, followed) = (self.clone(), self.register(runner.id, spec, Some(job), Some(ticket)));
        spawn_local(async move { supervisor.read_reports(runner.socket, followed, None).await });
    }

    /// Follows a runner that an earlier daemon started, and that has connected to this one.
    pub async fn attach(&self, socket: UnixStream, attach: Attach) {
        let Attach { runner, spec, lock, fingerprints, holder, grant, .. } = attach;
        let followed = self.register(runner, spec.clone(), self.scheduler.table().job(&spec.job).cloned(), None);
        self.scheduler.input(Input::Adopt { spec, lock, fingerprints, holder });
        self.read_reports(socket, followed, grant).await;
    }

    pub async fn wait_for_earlier_runners(&self) {
        let is_expected = |(run, open): (&RunId, &OpenRun)| {
            open.start.trigger != Trigger::Lock && !self.scheduler.runs().is_active(*run) && open.runner.is_alive()
        };
        let deadline = uptime() + ATTACH_TIMEOUT;
        while uptime() < deadline && self.scheduler.engine().ledger().open_runs().iter().any(is_expected) {
            sleep(Duration::from_millis(10)).await;
        }
        let open_runs = self.scheduler.engine().ledger().open_runs().clone();
        for (_, open) in open_runs.iter().filter(|run| is_expected(*run) && run.1.start.trigger != Trigger::Manual) {
            self.keep_place_in_pool(open);
        }
    }

    /// Counts a run against its pool until its runner attaches or has gone. No lock guards a pool.
    fn keep_place_in_pool(&self, open: &OpenRun) {
        let (OpenRun { start, pid, runner, .. }, scheduler) = (open.clone(), self.scheduler.clone());
        let Some(job) = scheduler.table().job(&start.job).filter(|job| job.locking.pool.is_some()).cloned() else {
            return;
        };
        let (run, spec) = (start.run, RunSpec::of(&start, uptime()));
        let (host, since) = (Some(start.host), Some(start.time));
        let holder = Holder { host, pid: Some(pid), since, job: Some(start.job), run: Some(run), ..Holder::default() };
        // It is closed when the runner attaches.
        let placeholder = scheduler.runs().set_runner(run, runner, job.settings.clone());
        scheduler.input(Input::Adopt { spec, lock: None, fingerprints: job.fingerprints(), holder });
        spawn_local(async move {
            while placeholder.has_changed().is_ok() {
                if !runner.is_alive() || !scheduler.engine().ledger().open_runs().contains_key(&run) {
                    return scheduler.end_run(run);
                }
                sleep(ATTACH_TIMEOUT).await;
            }
        });
    }

    fn register(&self, runner: ProcessId, spec: RunSpec, job: Option<Arc<Job>>, ticket: Option<Ticket>) -> Followed {
        let settings = job.as_ref().map(|job| job.settings.clone()).unwrap_or_default();
        let (run, has_killed_runner) = (spec.run, Rc::<Cell<bool>>::default());
        let (scheduler, kill_at) = (self.scheduler.clone(), self.scheduler.runs().set_runner(run, runner, settings));
        spawn_local(Watchdog { scheduler, run, runner, kill_at, has_killed_runner: has_killed_runner.clone() }.run());
        let log_position = self.events.follower().clone();
        Followed {
            runner,
            spec,
            job,
            ticket,
            was_frozen: has_killed_runner,
            log_position,
            unwritten: Vec::new(),
            has_let_go: false,
        }
    }

    /// Reads a runner's reports until it is idle or exits, which is after its run has ended if detached processes go on printing.
    async fn read_reports(&self, socket: UnixStream, mut followed: Followed, grant: Option<Box<Grant>>) {
        let (run, console) = (followed.spec.run, &self.reporter.console);
        // Dropping the last handle to this half would end the runner's side too, so one is kept to the end.
        let (socket, to_runner) = socket.into_split();
        let to_runner = RunnerSocket(Rc::new(to_runner));
        self.scheduler.tell_fleet(|| ToFleet::Runner(run, to_runner.clone(), grant));
        let (mut socket, mut lines) =
            (tokio::io::BufReader::with_capacity(1024, socket), OutputLines::of(followed.job.clone()));
        let mut has_detached = false;
        loop {
            let caller = self.scheduler.runs().caller(run);
            let Ok(frame) = control::read_async(&mut socket).await else { break };
            match &frame {
                Frame::Output(stream, bytes) => lines.show(console, &followed.spec, *stream, bytes).await,
                Frame::Message(Report::Idle) => {
                    // One of an earlier daemon may be of another version.
                    if followed.ticket.is_some()
                        && let Some(to_runner) = Rc::into_inner(to_runner.0)
                        && let Ok(socket) = socket.into_inner().reunite(to_runner)
                    {
                        self.launcher.idle.add(RunnerProcess { socket, id: followed.runner });
                    }
                    break;
                }
                Frame::Message(report) => {
                    if let Report::Event { event, .. } = report
                        && let EventKind::Exit(exit) = &event.kind
                    {
                        has_detached |= exit.detached > 0;
                        lines.finish(console, &followed.spec).await;
                    }
                    self.handle_report(&mut followed, report);
                }
            }
            if let Some(caller) = caller {
                forward(&caller, frame).await;
            }
        }
        lines.finish(console, &followed.spec).await;
        if !followed.unwritten.is_empty() {
            self.scheduler.log_missing(followed.log_position.clone(), std::mem::take(&mut followed.unwritten));
        }
        if has_detached {
            self.orphans.needs_sweep.notify_one();
        }
        if followed.has_let_go {
            // Its next attempt is taken up once it has exited.
            return self.ledger.read_log_once_exited(followed.runner).await;
        }
        let is_active = self.scheduler.runs().is_active(run);
        if is_active {
            // Most runs never need this future, which is a large one.
            Box::pin(self.handle_dead_runner(followed)).await;
        }
        self.scheduler.runs().remove_caller(run);
    }

    fn handle_report(&self, followed: &mut Followed, report: &Report) {
        let run = followed.spec.run;
        match (report, &followed.ticket) {
            (Report::CannotFork(cause), Some(ticket)) => ticket.note_cannot_fork(cause.clone()),
            (Report::Event { .. } | Report::Waiting(_) | Report::Holding(_), Some(ticket)) => ticket.note_started(),
            _ => {}
        }
        match report {
            Report::Event { event, unlogged } => {
                self.scheduler.announce(event, unlogged.as_deref());
                self.scheduler.tell_fleet(|| ToFleet::Event(event.clone().into()));
                if event.kind.is_final() {
                    self.scheduler.runs().remove_caller(run);
                    self.scheduler.end_run(run);
                }
            }
            Report::Blocked { wait, holder, queued } => {
                followed.has_let_go = true;
                self.scheduler.take_back(run, wait.clone(), holder.clone(), *queued);
            }
            Report::Released => {
                followed.has_let_go = true;
                self.scheduler.end_run(run);
            }
            Report::Waiting(holder) => self.scheduler.input(Input::Waiting(run, holder.clone())),
            Report::Holding(holder) => self.scheduler.input(Input::Holding(run, holder.clone())),
            Report::Notice(notice) => self.reporter.console.notice(notice),
            Report::Stuck => self.scheduler.mark_stuck(run),
            Report::KillAt(at) => {
                if let Some(runner) = self.scheduler.runs().runner(run) {
                    runner.kill_at.send_replace(*at);
                }
            }
            Report::Unwritten(event) => followed.unwritten.push(event.clone()),
            Report::AllWritten => followed.unwritten.clear(),
            Report::CannotFork(_) => self.launcher.free_reserves(),
            Report::Idle => {}
        }
    }

    /// Ends a run whose runner has gone without reporting its end.
    async fn handle_dead_runner(&self, followed: Followed) {
        let Followed { runner, spec, job, ticket, was_frozen, .. } = followed;
        let is_ours = ticket.is_some();
        drop(ticket);
        let status = async { if is_ours { self.launcher.death_of(runner).await } else { None } };
        // It may have died between logging the end and reporting it.
        let (status, _) = tokio::join!(status, self.ledger.read_new_events());
        let logged_end = self.scheduler.runs().runner(spec.run).map(|runner| runner.logged_end.take());
        let is_between_attempts = spec.trigger.has_slots()
            && self.scheduler.engine().ledger().open_runs().get(&spec.run).is_some_and(|open| {
                open.retry_after
                    .as_ref()
                    .is_some_and(|exit| matches!(&exit.kind, EventKind::Exit(exit) if exit.attempt >= spec.attempt))
            });
        let was_waiting = self.scheduler.engine().registry().is_waiting_in_runner(spec.run)
            && self.scheduler.engine().ledger().owed_run(spec.run).is_some();
        match logged_end {
            Some(None) if is_between_attempts => {}
            Some(None) if was_waiting => {
                // Should it have started its command at the last moment, the next runner finds its lock and its claim.
                self.scheduler.end_run(spec.run);
                self.ledger.may_have_orphans.notify_one();
                return self.scheduler.input(Input::Retry(spec.run));
            }
            Some(None) => self.scheduler.log_lost(&spec, cause_of_death(status, was_frozen.get())),
            // A runner that crashes logs that itself.
            Some(Some(event)) if event.kind.is_lost() => self.reporter.console.event(&event),
            Some(Some(_)) | None => return self.scheduler.end_run(spec.run),
        }
        let stops = self.scheduler.runs().set_orphaned(spec.run);
        self.orphans.follow(spec.run, job, stops).await;
    }
}

fn cause_of_death(status: Option<ExitStatus>, was_frozen: bool) -> String {
    match (status.and_then(|status| Signal::try_from(status.signal()?).ok()), status.and_then(|status| status.code())) {
        _ if was_frozen => "its runner was frozen past the run's deadline, and was killed".into(),
        (Some(signal), _) => format!("its runner was killed by {signal}"),
        (_, Some(code)) => format!("its runner failed with status {code}"),
        _ => "its runner was killed".into(),
    }
}

/// Passes a runner's frame on to the command that asked for the run, and waits while that command is behind.
async fn forward(caller: &mpsc::Sender<Vec<u8>>, frame: Frame<Report>) {
    let encoded = match frame {
        Frame::Output(stream, bytes) => Ok(control::encode_output(stream, &bytes)),
        Frame::Message(report) if report.is_for_daemon_only() => return,
        Frame::Message(report) => control::encode(&Reply::Report(report)),
    };
    if let Ok(encoded) = encoded {
        // A caller that has gone is noticed by the task that serves it.
        let _ = caller.send(encoded).await;
    }
}
