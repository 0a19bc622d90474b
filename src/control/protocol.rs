//! The messages. After an upgrade an old runner talks to a new daemon, so `Attach` and `Report` may only gain
//! optional fields and new variants, unless `VERSION` changes.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::{Event, Health, Holder, Job, JobStatus, Name, Notice, Problem, RunId, RunSpec, Sources};
use crate::state::StateDir;
use crate::sys::proc::ProcessId;

pub const VERSION: u32 = 1;

/// From the daemon to a runner that it has started. `Go` may come much later, or never.
#[derive(Debug, Serialize, Deserialize)]
pub enum RunnerCommand {
    /// `is_early` is set for a runner that is started ahead of its slot.
    Prepare {
        state: StateDir,
        job: Arc<Job>,
        is_early: bool,
    },
    Go(RunSpec),
}

/// The answer to `Prepare`. Until a runner is told to go it has claimed nothing, so another can be tried in its place.
#[derive(Debug, Serialize, Deserialize)]
pub enum Readiness {
    Ready(ProcessId),
    /// `is_shortage` means that processes or memory have run out, which may pass.
    Failed {
        cause: String,
        is_shortage: bool,
    },
}

/// From a runner, between its frames of output.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// `unlogged` says why the event is not in the event log.
    Event {
        event: Event,
        unlogged: Option<String>,
    },
    /// The run waits for this holder, whom the daemon does not know.
    Waiting(Holder),
    /// The run holds its lock, and this is how to name it to those who find it busy.
    Holding(Holder),
    Notice(Notice),
    /// Something in the run cannot be ended, so a shutdown need not wait for it.
    Stuck,
    /// The uptime by which the run's processes must have been killed. If the runner is silent then, the daemon does it.
    KillAt(Option<Duration>),
    /// The run holds its lock, and waits until a process can be created for its command.
    CannotFork(String),
    /// This event is about to be reported although it still waits for the disk. If the runner dies before it has sent
    /// `AllWritten`, the daemon sees to it that the event is logged.
    Unwritten(Event),
    AllWritten,
}

impl Report {
    pub fn is_for_daemon_only(&self) -> bool {
        matches!(self, Self::KillAt(_) | Self::CannotFork(_) | Self::Unwritten(_) | Self::AllWritten)
    }
}

/// From a runner that has lost its daemon, to the next one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attach {
    pub version: u32,
    pub runner: ProcessId,
    pub spec: RunSpec,
    /// None under `overlap = "allow"`.
    pub lock: Option<Name>,
    /// See [`Job::fingerprints`].
    #[serde(rename = "kin")]
    pub fingerprints: Vec<u64>,
    pub holder: Holder,
}

/// The first and only message on a connection to the daemon. With no job named, it is about all of the caller's jobs.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status {
        job: Option<Name>,
    },
    Health,
    /// Which table the daemon runs.
    Sources,
    Reload,
    /// The run is stopped when the caller closes its side.
    Run {
        job: Name,
        wait: Option<Duration>,
    },
    Stop {
        job: Option<Name>,
        graceful: bool,
    },
    Pause {
        job: Option<Name>,
        duration: Option<Duration>,
    },
    Resume {
        job: Option<Name>,
    },
    Crontab(CrontabRequest),
    Attach(Box<Attach>),
}

/// An answer is any number of these, of which the last is `Done` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Health(Health),
    Sources(Sources),
    Job(Box<JobStatus>),
    Problem(Problem),
    Report(Report),
    /// This run has been asked to stop.
    Stopping(RunId),
    Done(String),
    Failed(String),
}

/// What crontab(1) asks of the daemon on behalf of an ordinary user. It is always about the caller's own crontab.
///
/// A crontab travels in frames of output, since it need not be UTF-8.
#[derive(Debug, Serialize, Deserialize)]
pub enum CrontabRequest {
    /// The answer has at least one frame of output if there is a crontab.
    List,
    /// The daemon sends an empty frame of output, and the caller then sends the crontab in one.
    Install,
    /// The answer has an empty frame of output if there was a crontab.
    Remove,
}
