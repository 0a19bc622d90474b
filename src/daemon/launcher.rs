//! Starts runner processes, and keeps those that were started ahead of their slot.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::children::Children;
use crate::control::{self, RunnerCommand};
use crate::model::{Job, Name, RunSpec};
use crate::state::StateDir;
use crate::sys::proc::{Process, ProcessId};
use crate::sys::spawn::ProcessGroup;

/// A runner reads its commands at once, so writing one blocks only for a very large job, and briefly.
const WRITE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Launcher {
    state: StateDir,
    children: Rc<Children>,
    /// Runners that wait for their job's next slot.
    prestarted: RefCell<HashMap<Name, RunnerProcess>>,
}

/// A runner that has been given its job. If this is dropped before the runner is told to go, the runner exits.
pub struct RunnerProcess {
    pub socket: UnixStream,
    pub id: ProcessId,
}

impl RunnerProcess {
    fn send(&mut self, command: &RunnerCommand) -> io::Result<()> {
        self.socket.write_all(&control::encode(command)?)
    }
}

impl Launcher {
    pub fn new(state: &StateDir, children: Rc<Children>) -> Self {
        Self { state: state.clone(), children, prestarted: RefCell::default() }
    }

    /// Tells the job's prestarted runner to go, or else a new one. `burst_size` is how many runs start at this instant.
    pub fn launch(&self, job: &Arc<Job>, spec: &RunSpec, burst_size: u32) -> Result<RunnerProcess> {
        let go = RunnerCommand::Go { spec: spec.clone(), burst_size };
        let prestarted = self.prestarted.borrow_mut().remove(&job.name);
        if let Some(mut runner) = prestarted
            && runner.send(&go).is_ok()
        {
            return Ok(runner);
        }
        let mut runner = self.start_runner(job, false)?;
        runner.send(&go)?;
        Ok(runner)
    }

    pub fn prestart(&self, job: &Arc<Job>) -> Result<()> {
        let runner = self.start_runner(job, true)?;
        self.prestarted.borrow_mut().insert(job.name.clone(), runner);
        Ok(())
    }

    pub fn has_prestarted(&self) -> bool {
        !self.prestarted.borrow().is_empty()
    }

    pub fn cancel_prestarted(&self) {
        self.prestarted.borrow_mut().clear();
    }

    fn start_runner(&self, job: &Arc<Job>, is_early: bool) -> Result<RunnerProcess> {
        let (socket, runners_end) = UnixStream::pair()?;
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        let pid = self.children.start(&["runner"], [Some(runners_end.as_fd()), None], ProcessGroup::NewSession)?;
        let mut runner = RunnerProcess { socket, id: Process::of(pid).context("it exited at once")?.id };
        drop(runners_end);
        runner.send(&RunnerCommand::Prepare { state: self.state.clone(), job: job.clone(), is_early })?;
        Ok(runner)
    }
}
