//! Finds each run a runner, an idle one or a new one from the fork server, and keeps those that were started ahead of their slot.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::io;
use std::os::fd::AsRawFd;
use std::process::ExitStatus;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::children::Children;
use super::idle_runners::IdleRunners;
use crate::control::{self, Frame, FromStore, Readiness, RunnerCommand};
use crate::model::{Job, Name, RunSpec};
use crate::run::ForkServer;
use crate::state::StateDir;
use crate::sys::fd;
use crate::sys::proc::ProcessId;
use crate::sys::signal::Signal;

/// A fork server that has not answered by the first of these may have been stopped, and is continued. By the second it
/// is replaced.
const SLOW_ANSWER: Duration = Duration::from_millis(100);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// Each run costs the daemon a descriptor. This many, or a quarter of all, are left for its own work.
const RESERVED_DESCRIPTORS: u64 = 64;
/// How long the fork server gets to say how a runner has died, and how many such reports are kept.
const DEATH_REPORT_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_DEATHS: usize = 4096;

pub struct Launcher {
    state: StateDir,
    children: Rc<Children>,
    /// Started when it is first needed, and again if it has gone.
    server: Rc<RefCell<Option<Rc<AsyncFd<ForkServer>>>>>,
    /// The runners that have been killed or have crashed, the latest last.
    deaths: watch::Sender<VecDeque<(i32, ExitStatus)>>,
    /// Runners that wait for their job's next slot.
    prestarted: RefCell<HashMap<Name, (Arc<Job>, RunnerProcess)>>,
    pub idle: Rc<IdleRunners<RunnerProcess>>,
}

/// If this is dropped while the runner has no run, or has not been told to go, the runner exits.
pub struct RunnerProcess {
    pub socket: UnixStream,
    pub id: ProcessId,
}

/// Why there is no runner. Nothing has been claimed, so it is safe to try again.
pub struct NoRunner {
    pub cause: String,
    /// It is worth trying again.
    pub may_pass: bool,
}

impl From<io::Error> for NoRunner {
    fn from(error: io::Error) -> Self {
        Self { cause: error.to_string(), may_pass: true }
    }
}

impl RunnerProcess {
    /// Fails only if the runner has died, without having seen this.
    pub fn go(&self, spec: &RunSpec, store: Option<FromStore>) -> io::Result<()> {
        // The runner has read all that was sent before, so the socket has room.
        let frame = control::encode(&RunnerCommand::Go { spec: spec.clone().into(), store })?;
        Ok(nix::unistd::write(&self.socket, &frame).map(drop)?)
    }
}

impl Launcher {
    pub fn new(state: &StateDir, children: Rc<Children>) -> Self {
        let (server, deaths) = (Rc::default(), watch::Sender::default());
        Self {
            state: state.clone(),
            children,
            server,
            deaths,
            prestarted: RefCell::default(),
            idle: IdleRunners::start(),
        }
    }

    /// A runner that is ready to be told to go. `is_early` is set ahead of the slot.
    pub async fn start_runner(&self, job: &Arc<Job>, is_early: bool) -> Result<RunnerProcess, NoRunner> {
        let prepare =
            control::encode(&RunnerCommand::Prepare { state: self.state.clone(), job: job.clone(), is_early })
                .map_err(|error| NoRunner { cause: error.to_string(), may_pass: false })?;
        // A command's process has its runner's memory until the exec, and another user's must not have other jobs in it.
        let may_reuse = job.process.user.as_deref().is_none_or(|user| user == "root");
        if may_reuse
            && let Some(mut runner) = self.idle.take()
            && let Ok(Ok(Frame::Message(Readiness::Ready(_)))) =
                timeout(SLOW_ANSWER, ask(&mut runner.socket, &prepare)).await
        {
            return Ok(runner);
        }
        let server = self.server()?;
        let (mut socket, runners_end) = socket_pair(is_early)?;
        server.get_ref().request(runners_end)?;
        let mut answer = Box::pin(ask(&mut socket, &prepare));
        let mut answered = timeout(SLOW_ANSWER, &mut answer).await;
        if answered.is_err() {
            server.get_ref().id.signal(Signal::SIGCONT);
            answered = timeout(ANSWER_TIMEOUT, &mut answer).await;
        }
        drop(answer);
        match answered {
            Ok(Ok(Frame::Message(Readiness::Ready(id)))) => Ok(RunnerProcess { socket, id }),
            Ok(Ok(Frame::Message(Readiness::Failed { cause, is_shortage }))) => {
                Err(NoRunner { cause, may_pass: is_shortage })
            }
            Ok(_) => Err(io::Error::other("it was killed as it started").into()),
            Err(_) => {
                server.get_ref().id.signal(Signal::SIGKILL);
                self.server.borrow_mut().take_if(|current| Rc::ptr_eq(current, &server));
                Err(io::Error::other("the fork server does not answer").into())
            }
        }
    }

    pub async fn prestart(&self, job: &Arc<Job>) -> Result<(), NoRunner> {
        let runner = self.start_runner(job, true).await?;
        self.prestarted.borrow_mut().insert(job.name.clone(), (job.clone(), runner));
        Ok(())
    }

    pub fn take_prestarted(&self, job: &Arc<Job>) -> Option<RunnerProcess> {
        let (its_job, runner) = self.prestarted.borrow_mut().remove(&job.name)?;
        // The table may have been replaced while the runner was starting.
        Arc::ptr_eq(&its_job, job).then_some(runner)
    }

    pub fn has_prestarted(&self) -> bool {
        !self.prestarted.borrow().is_empty()
    }

    pub fn cancel_prestarted(&self) {
        self.prestarted.take();
    }

    /// Ends every runner that has no run.
    pub fn free_reserves(&self) {
        self.cancel_prestarted();
        self.idle.clear();
    }

    /// The PID of the process whose limits the runners have.
    pub fn runners_parent(&self) -> i32 {
        self.server.borrow().as_ref().map_or(std::process::id() as i32, |server| server.get_ref().id.pid)
    }

    /// How a runner has died that has just closed its socket, if the fork server knows.
    pub async fn death_of(&self, runner: ProcessId) -> Option<ExitStatus> {
        let position = |deaths: &VecDeque<(i32, ExitStatus)>| deaths.iter().rposition(|(pid, _)| *pid == runner.pid);
        let mut deaths = self.deaths.subscribe();
        let _ = timeout(DEATH_REPORT_TIMEOUT, deaths.wait_for(|deaths| position(deaths).is_some())).await;
        let mut status = None;
        self.deaths.send_if_modified(|deaths| {
            status = position(deaths).and_then(|at| deaths.remove(at)).map(|(_, status)| status);
            false
        });
        status
    }

    fn server(&self) -> io::Result<Rc<AsyncFd<ForkServer>>> {
        if let Some(server) = self.server.borrow().clone() {
            return Ok(server);
        }
        let started = ForkServer::start(self.children.command());
        let started = started.map_err(|error| io::Error::other(format!("cannot create a process: {error}")))?;
        let server = Rc::new(fd::watched(started)?);
        self.server.replace(Some(server.clone()));
        let (followed, current, deaths) = (server.clone(), self.server.clone(), self.deaths.clone());
        spawn_local(async move {
            while let Ok(Some(death)) = followed.async_io(Interest::READABLE, ForkServer::next_failure).await {
                deaths.send_modify(|deaths| {
                    deaths.push_back(death);
                    deaths.drain(..deaths.len().saturating_sub(MAX_DEATHS));
                });
            }
            current.borrow_mut().take_if(|current| Rc::ptr_eq(current, &followed));
        });
        Ok(server)
    }
}

/// Gives a runner its job, and waits for the answer.
async fn ask(socket: &mut UnixStream, prepare: &[u8]) -> io::Result<Frame<Readiness>> {
    // If the fork has failed nobody reads this, and the answer says why.
    let _ = socket.write_all(prepare).await;
    control::read_async(socket).await
}

/// The daemon's end and the runner's. A runner that is early may use only the first half of the descriptors.
fn socket_pair(is_early: bool) -> io::Result<(UnixStream, std::os::unix::net::UnixStream)> {
    let (socket, runners_end) = std::os::unix::net::UnixStream::pair()?;
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let reserved = if is_early { limit / 2 } else { RESERVED_DESCRIPTORS.min(limit / 4) };
    // A new descriptor has the lowest number that is free.
    if socket.as_raw_fd() as u64 >= limit - reserved {
        return Err(io::Error::other(format!("the daemon is near its limit of {limit} open files")));
    }
    socket.set_nonblocking(true)?;
    Ok((UnixStream::from_std(socket)?, runners_end))
}
