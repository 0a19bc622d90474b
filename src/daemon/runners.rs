//! Starts runners, and follows each until its run is over, including those that an earlier daemon started.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, BufReader};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::output::Lines;
use super::{Daemon, survivors};
use crate::control::{self, Attach, Frame, Order, Reply, Report};
use crate::engine::{Input, OpenRun};
use crate::model::{Halt, Job, Outcome, RunId, RunSpec, Trigger, What};
use crate::sys::proc::{Process, ProcessId};
use crate::sys::spawn::Standing;

/// A runner that has its job and waits for the word to go. Dropping this calls it off.
pub struct Connection {
    socket: UnixStream,
    runner: ProcessId,
}

/// How to reach a run.
pub enum Handle {
    Runner {
        runner: ProcessId,
        /// The log has its last event, so it is not lost whatever becomes of the runner.
        finished: bool,
        stuck: bool,
    },
    /// Its runner is dead, and a task of the daemon watches what is left.
    Survivors(mpsc::UnboundedSender<Halt>),
}

impl Handle {
    fn of(runner: ProcessId) -> Self {
        Self::Runner { runner, finished: false, stuck: false }
    }
}

impl Connection {
    fn send(&mut self, order: &Order) -> io::Result<()> {
        self.socket.write_all(&control::encode(order)?)
    }
}

impl Daemon {
    pub(super) fn start_runner(&self, job: &Arc<Job>, ahead: bool) -> Result<Connection> {
        let (socket, theirs) = UnixStream::pair()?;
        // A runner reads its orders at once, so writing blocks only for a very large job, and briefly.
        socket.set_write_timeout(Some(Duration::from_secs(2)))?;
        let pid = self.children.start(&["runner"], [Some(theirs.as_fd()), None], Standing::OwnSession)?;
        let mut connection = Connection { socket, runner: Process::of(pid).context("it exited at once")?.id };
        drop(theirs);
        connection.send(&Order::Prepare { state: self.state.clone(), job: job.clone(), ahead })?;
        Ok(connection)
    }

    /// Fails with the run, logged as over, if no runner could be had for it.
    pub(super) fn launch(self: &Rc<Self>, job: &Arc<Job>, spec: &RunSpec, crowd: u32) -> Result<(), RunId> {
        let go = |mut connection: Connection| -> Result<_> {
            connection.send(&Order::Go { spec: spec.clone(), crowd })?;
            Ok(connection)
        };
        let armed = self.armed.borrow_mut().remove(&job.name);
        let started =
            armed.and_then(|armed| go(armed).ok()).map_or_else(|| self.start_runner(job, false).and_then(go), Ok);
        match started {
            Ok(Connection { socket, runner }) => {
                self.runs.borrow_mut().insert(spec.run, Handle::of(runner));
                let (daemon, job, spec) = (self.clone(), job.clone(), spec.clone());
                spawn_local(async move {
                    match socket.set_nonblocking(true).and_then(|()| tokio::net::UnixStream::from_std(socket)) {
                        Ok(socket) => daemon.follow(socket, spec, Some(job)).await,
                        // The runner takes the closed socket for a lost daemon, and attaches again.
                        Err(_) => daemon.end(spec.run),
                    }
                });
                self.fault("starting runs", None);
                Ok(())
            }
            Err(error) => {
                let message = format!("cannot start a runner: {error:#}");
                self.fault("starting runs", Some(message.clone()));
                self.log_for(spec, What::failed(Outcome::SpawnFailed, message));
                Err(spec.run)
            }
        }
    }

    pub(super) async fn attach(self: &Rc<Self>, socket: tokio::net::UnixStream, attach: Attach) {
        let Attach { runner, spec, lock, kin, holder, .. } = attach;
        self.runs.borrow_mut().insert(spec.run, Handle::of(runner));
        self.input(Input::Adopt { spec: spec.clone(), lock, kin, holder });
        let job = self.table().job(&spec.job).cloned();
        self.follow(socket, spec, job).await;
    }

    pub(super) fn halt(&self, run: RunId, halt: Halt) {
        match self.runs.borrow().get(&run) {
            Some(Handle::Runner { runner, .. }) => drop(runner.signal(halt.signal())),
            Some(Handle::Survivors(watcher)) => drop(watcher.send(halt)),
            None => {}
        }
    }

    pub(super) fn end(self: &Rc<Self>, run: RunId) {
        self.runs.borrow_mut().remove(&run);
        self.input(Input::Ended(run));
    }

    pub(super) fn finished_in_log(self: &Rc<Self>, run: RunId) {
        let mut runs = self.runs.borrow_mut();
        let Some(Handle::Runner { finished, .. }) = runs.get_mut(&run) else { return };
        *finished = true;
        if self.callers.borrow().contains_key(&run) {
            // A caller that has stopped reading, as a pager does, holds up the report but must not hold up the job.
            let daemon = self.clone();
            spawn_local(async move {
                tokio::time::sleep(Duration::from_secs(1)).await;
                daemon.end(run);
            });
        }
    }

    /// Reads a runner's reports to their end, which comes after the run's if detached processes go on printing.
    async fn follow(self: &Rc<Self>, socket: impl AsyncRead + Unpin, spec: RunSpec, job: Option<Arc<Job>>) {
        let (mut socket, mut lines, run) = (BufReader::with_capacity(1024, socket), Lines::default(), spec.run);
        loop {
            let caller = self.callers.borrow().get(&run).cloned();
            let relayed = match control::read_async(&mut socket).await {
                Ok(Frame::Output(stream, bytes)) => {
                    lines.show(&self.console, &spec, stream, &bytes).await;
                    caller.is_some().then(|| control::encode_output(stream, &bytes))
                }
                Ok(Frame::Message(report)) => {
                    if matches!(&report, Report::Event { event, .. } if matches!(event.what, What::Exit(_))) {
                        lines.finish(&self.console, &spec).await;
                    }
                    self.take_report(run, &report);
                    caller.as_ref().and_then(|_| control::encode(&Reply::Report(report)).ok())
                }
                Err(_) => break,
            };
            if let (Some(caller), Some(frame)) = (caller, relayed) {
                let _ = caller.send(frame).await;
            }
        }
        lines.finish(&self.console, &spec).await;
        if self.runs.borrow().contains_key(&run) {
            self.read_new_events();
            if matches!(self.runs.borrow().get(&run), Some(Handle::Runner { finished: false, .. })) {
                self.log_lost(&spec);
                survivors::watch(self, run, job).await;
            }
            self.end(run);
        }
        self.callers.borrow_mut().remove(&run);
    }

    fn take_report(self: &Rc<Self>, run: RunId, report: &Report) {
        match report {
            Report::Event { event, unlogged } => {
                self.witness(event, unlogged.as_deref());
                if event.what.is_final() {
                    self.callers.borrow_mut().remove(&run);
                    self.end(run);
                }
            }
            Report::Waiting(holder) => self.input(Input::Waiting(run, holder.clone())),
            Report::Holding(holder) => self.input(Input::Holding(run, holder.clone())),
            Report::Notice(notice) => self.console.notice(notice),
            Report::Stuck => {
                if let Some(Handle::Runner { stuck, .. }) = self.runs.borrow_mut().get_mut(&run) {
                    *stuck = true;
                }
                self.stepped.send_replace(());
            }
        }
    }
}

/// Gives the runners of an earlier daemon a moment to attach, so that the first slots meet a full registry.
/// One that takes longer is still guarded by its lock.
pub async fn await_earlier(daemon: &Rc<Daemon>) {
    let expected = |run: &RunId, open: &OpenRun| {
        open.start.trigger != Trigger::Lock && !daemon.runs.borrow().contains_key(run) && open.runner.is_alive()
    };
    for _ in 0..50 {
        if !daemon.engine.borrow().ledger.open_runs().iter().any(|(run, open)| expected(run, open)) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}
