//! The messages. After an upgrade an old runner talks to a new daemon, so `Attach` and `Report` may only gain
//! optional fields and new variants, unless `VERSION` changes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::model::lookup::Match;
use crate::model::{
    Event, EventKind, Health, Holder, Job, JobStatus, ManualRun, MissedSlots, Name, Notice, Problem, Refusal, RunId,
    RunSpec, Sources, TestReport, Wait,
};
use crate::state::StateDir;
use crate::store::Grant;
use crate::sys::proc::ProcessId;

pub const VERSION: u32 = 1;

/// From the daemon to a runner that it has started. `Go` may come much later, or never.
#[derive(Debug, Serialize, Deserialize)]
pub enum RunnerCommand {
    /// `is_early` is set for a runner that is started ahead of its slot.
    Prepare { state: StateDir, job: Arc<Job>, is_early: bool },
    /// `store` is set for a job that has one.
    Go { spec: Box<RunSpec>, store: Option<FromStore> },
    /// The daemon has renewed the run's lease, so that it counts from this uptime.
    Renewed(Duration),
    /// The daemon has heard of the run's end, and will release its lease.
    Released,
}

/// What the daemon has had from a run's store.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum FromStore {
    Granted(Box<Grant>),
    /// This error, and the job has `on_store_down = "run"`.
    Unavailable(String),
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
    /// The run has not started, and is the daemon's again. See [`crate::engine::Input::Blocked`].
    Blocked {
        wait: Wait,
        holder: Option<Holder>,
        queued: bool,
    },
    /// The run's locks are free, and its next attempt is left to a new runner.
    Released,
    /// The uptime by which the run's processes must have been killed. If the runner is silent then, the daemon does it.
    KillAt(Option<Duration>),
    /// The run holds its lock, and waits until a process can be created for its command.
    CannotFork(String),
    /// This event is about to be reported although it still waits for the disk. If the runner dies before it has sent
    /// `AllWritten`, the daemon sees to it that the event is logged.
    Unwritten(Event),
    AllWritten,
    /// The run has left nothing behind. The runner waits for another `Prepare`, or for the socket to be closed.
    Idle,
}

impl Report {
    /// The run, if this shows that it has started, or is owed through any restart.
    pub fn run_under_way(&self) -> Option<RunId> {
        let Self::Event { event, unlogged } = self else { return None };
        let is_under_way = match &event.kind {
            EventKind::Start { .. } => true,
            EventKind::Queue { until, .. } => until.is_some() && unlogged.is_none(),
            EventKind::Exit(exit) => exit.retry_in_ms.is_some(),
            EventKind::Skip(_) | EventKind::Missed { .. } => false,
        };
        is_under_way.then_some(event.run)
    }

    pub fn is_for_daemon_only(&self) -> bool {
        matches!(
            self,
            Self::Blocked { .. }
                | Self::Released
                | Self::KillAt(_)
                | Self::CannotFork(_)
                | Self::Unwritten(_)
                | Self::AllWritten
                | Self::Idle
        )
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
    #[serde(default)]
    pub grant: Option<Box<Grant>>,
}

/// The first and only message on a connection to the daemon. With no job named, it is about all of the caller's jobs.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status {
        job: Option<Name>,
    },
    Health,
    /// The same, once the daemon has looked for the table's secrets.
    Readiness,
    /// Which table the daemon runs.
    Sources,
    Reload,
    /// The run is stopped when the caller closes its side.
    Run {
        job: Name,
        wait: Option<Duration>,
    },
    /// A run with a slot, or one to detach. These are no fields of `Run`, which an earlier daemon would ignore.
    RunWith(ManualRun),
    /// Which slots have not succeeded since a time, given as it was typed.
    Missed {
        job: Name,
        since: String,
    },
    Stop {
        job: Option<Name>,
        graceful: bool,
        /// Only this host's runs.
        #[serde(default)]
        local: bool,
    },
    Pause {
        job: Option<Name>,
        duration: Option<Duration>,
        reason: Option<String>,
        /// The caller's `SUDO_USER`.
        sudo_user: Option<String>,
    },
    Resume {
        job: Option<Name>,
        sudo_user: Option<String>,
    },
    /// See [`crate::model::lookup::matches`].
    Find(String),
    /// See [`crate::model::lookup::crontab_lines`].
    Describe(BTreeSet<Name>),
    /// Has a command that reads the state folder run for a user who cannot. The answer is its output, then `Exited`.
    OnBehalf(UsersCommand),
    /// Sends a test to each target of alerts.
    TestAlerts {
        job: Option<Name>,
    },
    Crontab(CrontabRequest),
    Attach(Box<Attach>),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UsersCommand {
    /// As the user typed them, from the command's name on.
    pub arguments: Vec<String>,
    pub terminal: Terminal,
}

/// How the user's own process would have printed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terminal {
    /// None for a pipe or a file.
    pub width: Option<usize>,
    pub colour: bool,
    pub zone: String,
}

/// An answer is any number of these, of which the last is `Done`, `Refused` or `Failed`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Health(Health),
    Sources(Sources),
    Job(Box<JobStatus>),
    Problem(Problem),
    Report(Report),
    /// This run has been asked to stop.
    Stopping(RunId),
    Missed(MissedSlots),
    Found(Vec<Match>),
    Exited(u8),
    Tested(TestReport),
    Done(String),
    Refused(Refusal),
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
