//! Sends one notification: by HTTP, through sendmail, or to a command. It blocks, and may change this process's user.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::notification::Failure;
use super::payload::{DeliveryRequest, Payload};
use super::{answer, http, mail};
use crate::model::text::printable;
use crate::model::{Command, Event, EventKind, Exit, Job, Limits};
use crate::run::{Environment, Launch, Variables, account_for};
use crate::state::StateDir;
use crate::state::output::{Piece, Reader};
use crate::sys::user::{self, Account};
use crate::sys::{fd, hostname};

/// How long sendmail or a notify command may take.
const PROGRAM_TIMEOUT: Duration = Duration::from_secs(60);
/// How much of a program's standard error is quoted when it fails.
const MAX_STDERR_BYTES: u64 = 300;
/// How long to wait for that after the program has ended. A process that it left behind may hold the pipe open.
const STDERR_TIMEOUT: Duration = Duration::from_secs(1);
const NOBODY_UID: &str = "65534";

/// Returns the answer in words.
pub fn deliver(request: &DeliveryRequest) -> Result<String, Failure> {
    // Only made if it is needed: a webhook must be sent even when the trouble is that the job's user does not exist.
    let context = LazyCell::new(|| JobContext::of(&request.job));
    let variable = |name: &str| Some(context.as_ref().ok()?.environment.get(name)?.to_string_lossy().into_owned());
    let context = || context.as_ref().map_err(Failure::clone);
    match request.payload(|event, max_bytes| read_output(&request.state, event, max_bytes), variable)? {
        None => Ok("there was nothing to send".into()),
        Some(Payload::Http(message)) => {
            if request.job.origin.crontab && user::uid() == 0 {
                become_crontab_user(&request.job).map_err(|error| Failure::temporary(format!("{error:#}")))?;
            }
            answer::judge(&message, &http::send(&message)?)
        }
        Some(Payload::Sendmail { argv, input }) => context()?.run_program(argv, &input, Vec::new(), mail::is_refusal),
        Some(Payload::Command { argv, input, variables }) => context()?.run_program(argv, &input, variables, |_| false),
    }
}

/// A user's crontab can name any URL, and must not use that to reach what a firewall leaves open only to root.
fn become_crontab_user(job: &Job) -> Result<()> {
    let account =
        Account::find(job.process.user.as_deref(), None).or_else(|_| Account::find(Some(NOBODY_UID), None))?;
    Ok(account.assume()?)
}

/// The last `max_bytes` of a run's output, with a note wherever some of it was not kept.
fn read_output(state: &StateDir, event: &Event, max_bytes: usize) -> Vec<u8> {
    let gap = |bytes: u64| format!("\n[solocron: {bytes} bytes of output were not kept]\n").into_bytes();
    let Ok(mut reader) = Reader::open(state, event.run) else {
        return match event.kind {
            // In a fleet, any host may send the alert.
            EventKind::Exit(Exit { output_bytes: 1.., .. }) if event.host != hostname() => {
                format!("[solocron: the output is on {}]", printable(&event.host)).into_bytes()
            }
            EventKind::Exit(Exit { output_bytes: bytes @ 1.., .. }) => gap(bytes),
            _ => Vec::new(),
        };
    };
    let mut tail = VecDeque::new();
    while let Ok(Some(piece)) = reader.read() {
        tail.extend(match piece {
            Piece::Bytes(bytes) => bytes,
            Piece::Gap(bytes) => gap(bytes),
        });
        tail.drain(..tail.len().saturating_sub(max_bytes));
    }
    tail.into()
}

/// The user, folder and variables of a job, in which to run a program for it. A folder or variables that cannot be used
/// are left out, since they may be the very cause of the alert.
struct JobContext {
    job: Job,
    account: Option<Account>,
    environment: Environment,
}

impl JobContext {
    fn of(job: &Job) -> Result<Self, Failure> {
        let account = account_for(job).map_err(|error| Failure::temporary(format!("{error:#}")))?;
        let mut environment = Environment::base(job, account.as_ref());
        let _ = environment.add_job(job, account.as_ref());
        let mut job = job.clone();
        let settings = job.settings_mut();
        // A setting that limits the job must not slow down, or prevent, the alert about it.
        settings.process.nice = None;
        settings.limits = Limits::default();
        if let Some(folder) = &settings.process.directory
            && user::with_rights(account.as_ref(), || folder.join(".").metadata()).is_err()
        {
            settings.process.directory = None;
        }
        Ok(Self { job, account, environment })
    }

    /// Runs a program to its end. `is_refusal` says which of its exit statuses are not worth a retry.
    fn run_program(
        &self,
        argv: Vec<String>,
        input: &[u8],
        variables: Vec<(&str, String)>,
        is_refusal: fn(i32) -> bool,
    ) -> Result<String, Failure> {
        let io_failure = |error: io::Error| Failure::temporary(error.to_string());
        let input = fd::memory_file(input).map_err(io_failure)?;
        let (stderr_reader, stderr) = io::pipe().map_err(io_failure)?;
        let null = File::options().write(true).open("/dev/null").map_err(io_failure)?;
        let mut environment = self.environment.clone();
        for (name, value) in variables {
            environment.set(name, value);
        }
        let program = argv.first().cloned().unwrap_or_default();
        let job = Job { command: Command::Argv(argv.into()), ..self.job.clone() };
        let launch = Launch::beside_runs(&job, self.account.as_ref(), [input.as_fd(), null.as_fd(), stderr.as_fd()]);
        let launched = launch.start(Variables::Complete(environment)).map_err(io_failure)?;
        let pid = Pid::from_raw(launched.pid);
        launched.result().map_err(|failure| Failure::temporary(failure.message))?;
        drop(stderr);

        let stderr_start = read_start_in_background(stderr_reader);
        let (status_sender, status) = mpsc::channel();
        std::thread::spawn(move || status_sender.send(waitpid(pid, None)));
        let (ending, is_permanent) = match status.recv_timeout(PROGRAM_TIMEOUT) {
            Ok(Ok(WaitStatus::Exited(_, 0))) => return Ok(format!("{program} exited with status 0")),
            Ok(Ok(WaitStatus::Exited(_, code))) => (format!("exited with status {code}"), is_refusal(code)),
            Ok(_) => ("was killed".into(), false),
            Err(_) => {
                let _ = killpg(pid, Signal::SIGKILL);
                (format!("did not finish within {}s", PROGRAM_TIMEOUT.as_secs()), false)
            }
        };
        let error_text = stderr_start.recv_timeout(STDERR_TIMEOUT).unwrap_or_default();
        let cause = format!("{program} {ending}: {}", String::from_utf8_lossy(&error_text).trim());
        Err(Failure { cause: cause.trim_end_matches([':', ' ']).to_owned(), is_permanent, retry_after: None })
    }
}

/// Sends the first bytes from a pipe, and discards the rest so that its writer never blocks.
fn read_start_in_background(mut pipe: PipeReader) -> mpsc::Receiver<Vec<u8>> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut start = Vec::new();
        let _ = pipe.by_ref().take(MAX_STDERR_BYTES).read_to_end(&mut start);
        let _ = sender.send(start);
        io::copy(&mut pipe, &mut io::sink())
    });
    receiver
}
