//! Sends one notification: by HTTP, through sendmail, or to a command. It blocks, and may change this process's user.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::payload::{DeliveryRequest, Payload};
use super::{Failure, http, mail};
use crate::model::{Command, Event, EventKind, Exit, Job};
use crate::run::{Environment, Launch, account_for};
use crate::state::StateDir;
use crate::state::output::{Piece, Reader};
use crate::sys::fd;
use crate::sys::user::{self, Account};

/// How long sendmail or a notify command may take.
const PATIENCE: Duration = Duration::from_secs(60);

pub fn deliver(request: &DeliveryRequest) -> Result<(), Failure> {
    // A webhook must go out even when the trouble is that the job's user does not exist.
    let setting = std::cell::LazyCell::new(|| Setting::of(&request.job));
    let variable = |name: &str| Some(setting.as_ref().ok()?.environment.get(name)?.to_string_lossy().into_owned());
    let setting = || setting.as_ref().map_err(Failure::clone);
    match request.pack(|event, most| output(&request.state, event, most), variable)? {
        None => Ok(()),
        Some(Payload::Post { url, content_type, body }) => {
            if request.job.origin.crontab && user::uid() == 0 {
                // A user's crontab can name a URL, and must not reach through it what a firewall leaves open to root alone.
                let account = Account::find(request.job.process.user.as_deref(), None)
                    .or_else(|_| Account::find(Some("65534"), None));
                account
                    .and_then(|account| Ok(account.assume()?))
                    .map_err(|error| Failure::temporary(format!("{error:#}")))?;
            }
            http::post(&url, content_type, &body)
        }
        Some(Payload::Sendmail { argv, input }) => setting()?.call(argv, &input, Vec::new(), mail::is_refusal),
        Some(Payload::Command { argv, input, variables }) => setting()?.call(argv, &input, variables, |_| false),
    }
}

/// The last `most` bytes of a run's output, saying where some of it was not kept.
fn output(state: &StateDir, event: &Event, most: usize) -> Vec<u8> {
    let gap = |bytes: u64| format!("\n[solocron: {bytes} bytes of output were not kept]\n").into_bytes();
    let Ok(mut reader) = Reader::open(state, event.run) else {
        return if let EventKind::Exit(Exit { output_bytes: bytes @ 1.., .. }) = event.kind {
            gap(bytes)
        } else {
            Vec::new()
        };
    };
    let mut kept = VecDeque::new();
    while let Ok(Some(piece)) = reader.read() {
        kept.extend(match piece {
            Piece::Bytes(bytes) => bytes,
            Piece::Gap(bytes) => gap(bytes),
        });
        kept.drain(..kept.len().saturating_sub(most));
    }
    kept.into()
}

/// The user, folder and variables of a job, as far as they work: one of them may be why there is an alert.
struct Setting {
    job: Job,
    account: Option<Account>,
    environment: Environment,
}

impl Setting {
    fn of(job: &Job) -> Result<Self, Failure> {
        let account = account_for(job).map_err(|error| Failure::temporary(format!("{error:#}")))?;
        let mut environment = Environment::base(job, account.as_ref());
        let _ = environment.add_job(job, account.as_ref());
        let mut job = job.clone();
        let settings = job.settings_mut();
        settings.process.nice = None;
        settings
            .process
            .directory
            .take_if(|folder| user::with_rights(account.as_ref(), || folder.join(".").metadata()).is_err());
        Ok(Self { job, account, environment })
    }

    fn call(
        &self,
        argv: Vec<String>,
        input: &[u8],
        variables: Vec<(&str, String)>,
        is_refusal: fn(i32) -> bool,
    ) -> Result<(), Failure> {
        let broken = |error: io::Error| Failure::temporary(error.to_string());
        let (input, (mut errors, stderr)) = (fd::memory_file(input).map_err(broken)?, io::pipe().map_err(broken)?);
        let null = File::options().write(true).open("/dev/null").map_err(broken)?;
        let mut environment = self.environment.clone();
        variables.into_iter().for_each(|(name, value)| environment.set(name, value));
        let job = Job { command: Command::Argv(argv.into()), ..self.job.clone() };
        let stdio = [input.as_fd(), null.as_fd(), stderr.as_fd()].map(Some);
        let launch = Launch { job: &job, account: self.account.as_ref(), foreground: None, stdio, lock: None };
        let pid = Pid::from_raw(launch.start(environment).map_err(|failure| Failure::temporary(failure.message))?);
        drop(stderr);

        let ((said, complaint), (ended, status)) = (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || {
            let mut first = Vec::new();
            let _ = errors.by_ref().take(300).read_to_end(&mut first);
            let _ = said.send(first);
            io::copy(&mut errors, &mut io::sink())
        });
        std::thread::spawn(move || ended.send(waitpid(pid, None)));
        let (end, is_final) = match status.recv_timeout(PATIENCE) {
            Ok(Ok(WaitStatus::Exited(_, 0))) => return Ok(()),
            Ok(Ok(WaitStatus::Exited(_, code))) => (format!("exited with status {code}"), is_refusal(code)),
            Ok(_) => ("was killed".into(), false),
            Err(_) => {
                let _ = killpg(pid, Signal::SIGKILL);
                (format!("did not finish within {}s", PATIENCE.as_secs()), false)
            }
        };
        // A process that it left behind may hold the pipe open.
        let complaint = complaint.recv_timeout(Duration::from_secs(1)).unwrap_or_default();
        let cause = format!("{} {end}: {}", job.program(), String::from_utf8_lossy(&complaint).trim());
        Err(Failure { cause: cause.trim_end_matches([':', ' ']).to_owned(), is_final })
    }
}
