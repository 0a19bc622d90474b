//! Creates the process of one attempt, with its cgroup and its pipes.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::{Context, Result};

use super::cgroups::{AttemptCgroup, Cgroups};
use super::context::RunContext;
use super::environment::{Environment, RunVariables, Variables};
use super::launch::{Launch, Launched};
use super::locks::HeldLocks;
use crate::control::Report;
use crate::model::{Exit, Outcome};
use crate::sys::clock::uptime;
use crate::sys::user::Account;
use crate::sys::{fd, is_shortage};

/// How long a command waits for a process to be free: under the daemon, and for a person or script.
const FORK_TIMEOUT: Duration = Duration::from_secs(60);
const DIRECT_FORK_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_FORK_INTERVAL: Duration = Duration::from_millis(100);

/// What is the same for all runs on this machine.
#[derive(Clone)]
pub struct Host {
    pub cgroups: Cgroups,
    /// See [`crate::sys::proc::oom_score_adjustment`]. With none, the command has the runner's.
    pub command_oom_score: Option<i32>,
}

/// What every attempt of a run starts its command with.
pub struct CommandSetup<'a> {
    pub account: Option<Account>,
    /// The variables before the job's own are added.
    pub environment: Environment,
    /// See [`Launch::foreground`].
    pub foreground: Option<&'a [OsString]>,
    pub host: &'a Host,
}

/// The error is the attempt's exit.
pub fn start_process(
    context: &mut RunContext,
    command: &CommandSetup,
    locks: &HeldLocks,
    attempt: u32,
) -> Result<(Launched, Option<AttemptCgroup>), Box<Exit>> {
    let cgroup = command.host.cgroups.create(&context.job, attempt, locks.marker()).map_err(spawn_failed)?;
    let launched =
        fork_when_possible(context, locks, |context| fork(context, command, locks, attempt, cgroup.as_ref()));
    if let (Err(_), Some(unused)) = (&launched, &cgroup) {
        unused.cgroup.remove_if_empty();
    }
    Ok((launched?, cgroup))
}

/// Tries again at a limit on processes or memory, as a shell does. In a burst, other runs are about to end.
fn fork_when_possible(
    context: &mut RunContext,
    locks: &HeldLocks,
    fork: impl Fn(&mut RunContext) -> Result<Launched>,
) -> Result<Launched, Box<Exit>> {
    let give_up_at = uptime() + if context.link.is_to_daemon() { FORK_TIMEOUT } else { DIRECT_FORK_TIMEOUT };
    let mut interval = None;
    loop {
        // The runner may have been held up since it got the lease.
        if locks.has_expired() {
            return Err(Exit { outcome: Outcome::LockLost, ..Exit::default() }.into());
        }
        let error = match fork(context) {
            Ok(launched) => return Ok(launched),
            Err(error) => error,
        };
        if !error.downcast_ref().is_some_and(is_shortage) || uptime() >= give_up_at {
            return Err(spawn_failed(error));
        }
        if context.signals.is_stopping() {
            let shutdown = context.signals.is_shutdown();
            return Err(Exit { outcome: Outcome::Stopped, shutdown, ..*spawn_failed(error) }.into());
        }
        if interval.is_none() {
            context.report(Report::CannotFork(format!("{error:#}")));
        }
        let delay = interval.map_or(Duration::from_millis(1), |last| MAX_FORK_INTERVAL.min(last * 2));
        interval = Some(delay);
        context.wait(Some(uptime() + delay), [None, None]);
    }
}

fn fork(
    context: &mut RunContext,
    command: &CommandSetup,
    locks: &HeldLocks,
    attempt: u32,
    cgroup: Option<&AttemptCgroup>,
) -> Result<Launched> {
    let (job, account) = (&*context.job, command.account.as_ref());
    let (marker, proof, fence) = (locks.marker(), locks.proof(), locks.fence());
    let run = RunVariables { spec: &context.spec, marker, proof, attempt, fence };
    let variables = Variables::OfRun { base: &command.environment, run };
    let mut launch = Launch {
        job,
        account,
        foreground: command.foreground,
        stdio: None,
        lock: locks.descriptor(),
        cgroup: cgroup.map(|cgroup| (cgroup, &context.worker)),
        oom_score: command.host.command_oom_score,
    };
    let stdin;
    if command.foreground.is_none() {
        let input = &job.process.stdin;
        stdin = if input.is_empty() { File::open("/dev/null") } else { fd::memory_file(input.as_bytes()) }
            .context("cannot prepare its input")?;
        let [stdout, stderr] = context.pipes.writers(account).context("cannot prepare its output")?;
        launch.stdio = Some([stdin.as_fd(), stdout.as_fd(), stderr.as_fd()]);
    }
    launch.start(variables).context("cannot create a process")
}

fn spawn_failed(error: anyhow::Error) -> Box<Exit> {
    Exit { outcome: Outcome::SpawnFailed, code: Some(126), error: Some(format!("{error:#}")), ..Exit::default() }.into()
}
