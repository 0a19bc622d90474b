//! One attempt: from starting the command to the end of the last process that counts.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Context;

use super::Runner;
use super::locks::Holds;
use crate::control::Report;
use crate::model::{Background, Exit, Holder, Level, Outcome, What};
use crate::process::{Ending, Failure, Launch};
use crate::sys::clock::uptime;
use crate::sys::fd;
use crate::sys::proc::ProcessId;
use crate::sys::signal::{Reaped, Signal, reap};

/// How often the processes that the command has left are looked for, where their end sends no signal.
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// What is known of an attempt so far.
#[derive(Default)]
struct Progress {
    status: Option<ExitStatus>,
    cpu: Duration,
    max_rss_kb: u64,
    ending: Option<Ending>,
    /// Why the attempt is being ended, unless only its leftovers are.
    cause: Option<Outcome>,
    /// The leftover that is named as the lock's holder.
    named: Option<ProcessId>,
    stuck: Option<String>,
}

impl Runner<'_> {
    pub(super) fn attempt(&mut self, holds: &Holds, attempt: u32) -> Exit {
        let began = uptime();
        let exit = match self.start(holds, attempt) {
            Ok(pid) => {
                // The exec wakes this process on the command's own processor, in the command's way.
                std::thread::yield_now();
                let waited_ms = if attempt == 1 { began.saturating_sub(self.spec.due).as_millis() as u64 } else { 0 };
                self.record(What::Start { pid, attempt, waited_ms, runner: self.ready.me });
                let holder = self.holder(pid);
                self.hold_as(holds, holder.clone());
                self.supervise(holds, &holder, pid, began)
            }
            Err(Failure { code, message }) => {
                Exit { outcome: Outcome::SpawnFailed, code: Some(code), error: Some(message), ..Exit::default() }
            }
        };
        let duration_ms = (uptime() - began).as_millis() as u64;
        self.pump_rest();
        if exit.detached == 0 {
            self.pipes.close();
        }
        Exit { attempt, duration_ms, output_bytes: std::mem::take(&mut self.pipes.count), ..exit }
    }

    fn start(&mut self, holds: &Holds, attempt: u32) -> Result<i32, Failure> {
        let (job, account) = (&*self.ready.job, self.ready.account());
        let mut environment = self.ready.environment.clone();
        environment.add_job(job, account)?;
        environment.add_run(job, &self.spec, holds.marker, attempt, holds.fence());
        let launch = Launch { job, account, foreground: self.foreground, stdio: [None; 3], lock: holds.descriptor() };
        if self.foreground.is_some() {
            return launch.start(environment);
        }
        let stdin = if job.stdin.is_empty() { File::open("/dev/null") } else { fd::memory_file(job.stdin.as_bytes()) };
        let stdin = stdin.context("cannot prepare its input")?;
        let [stdout, stderr] = self.pipes.writers(self.ready.pipe_owner()).context("cannot prepare its output")?;
        Launch { stdio: [stdin.as_fd(), stdout.as_fd(), stderr.as_fd()].map(Some), ..launch }.start(environment)
    }

    fn supervise(&mut self, holds: &Holds, holder: &Holder, command: i32, began: Duration) -> Exit {
        let mut progress = Progress::default();
        let mut detached = 0;
        // What an earlier attempt detached is no part of this one.
        self.tree.forget();
        while self.reap_all(command, &mut progress) {
            if progress.status.is_some() && progress.ending.is_none() {
                let interrupted =
                    self.ready.signals.was_interrupted() && progress.status.is_some_and(|status| !status.success());
                match self.ready.job.background {
                    Background::Detach => {
                        detached = self.tree.find().len().max(1) as u32;
                        break;
                    }
                    Background::Wait if !interrupted => self.name_leftover(holds, holder, &mut progress),
                    _ => {
                        progress.ending = Some(Ending::begin(
                            &self.tree.find(),
                            Signal::SIGTERM,
                            uptime() + self.ready.job.grace(false),
                        ))
                    }
                }
            }
            let wake = self.enforce(holds, began, &mut progress);
            let look_again =
                (progress.status.is_some() && !self.tree.signals_its_end()).then(|| uptime() + POLL_INTERVAL);
            self.wait(wake.into_iter().chain(look_again).min(), Some(holds));
        }
        let Progress { status, cpu, max_rss_kb, cause, stuck, .. } = progress;
        Exit {
            outcome: cause.unwrap_or(if status.is_some_and(|status| status.success()) {
                Outcome::Success
            } else {
                Outcome::Failure
            }),
            code: status.and_then(|status| status.code()),
            signal: status.and_then(|status| status.signal()),
            cpu_ms: cpu.as_millis() as u64,
            max_rss_kb,
            detached,
            shutdown: cause == Some(Outcome::Stopped) && self.ready.signals.is_shutdown(),
            error: stuck,
            ..Exit::default()
        }
    }

    /// Collects the children that have exited, and says whether any process of the run is left.
    fn reap_all(&mut self, command: i32, progress: &mut Progress) -> bool {
        let mut seemed_empty = false;
        loop {
            match reap() {
                Reaped::Child { pid, status, cpu, max_rss_kb } => {
                    progress.status = progress.status.or((pid == command).then_some(status));
                    progress.cpu += cpu;
                    progress.max_rss_kb = progress.max_rss_kb.max(max_rss_kb);
                    seemed_empty = false;
                }
                Reaped::NoneReady if self.tree.is_all_children() || progress.status.is_none() => return true,
                Reaped::NoChildren if self.tree.signals_its_end() => return false,
                // Only a listing can tell. An empty one holds if no child exited while it was made.
                _ if seemed_empty => return false,
                _ if self.tree.find().is_empty() => seemed_empty = true,
                _ => return true,
            }
        }
    }

    /// Once the command has exited, those who find the lock busy are told of a process that it left.
    fn name_leftover(&mut self, holds: &Holds, holder: &Holder, progress: &mut Progress) {
        if !progress.named.is_some_and(ProcessId::is_alive)
            && let Some(leftover) = self.tree.find().first()
        {
            progress.named = Some(leftover.id);
            let Holder { pid, program, .. } = Holder::of(leftover);
            self.hold_as(holds, Holder { pid, program, background: progress.status.is_some(), ..holder.clone() });
        }
    }

    /// Acts on every deadline that has passed, and returns the next.
    fn enforce(&mut self, holds: &Holds, began: Duration, progress: &mut Progress) -> Option<Duration> {
        let (job, now) = (&self.ready.job, uptime());
        let grace = job.grace(self.ready.signals.is_shutdown());
        let deadlines = [
            holds.expiry().map(|expiry| (expiry.term, Outcome::LockLost, Signal::SIGTERM, expiry.kill)),
            job.timeout.map(|timeout| (began + timeout, Outcome::Timeout, Signal::SIGTERM, now + grace)),
            self.ready.signals.stop(job).map(|(at, signal)| (at, Outcome::Stopped, signal, now + grace)),
        ];
        for (_, cause, signal, kill_at) in deadlines.into_iter().flatten().filter(|(at, ..)| now >= *at) {
            match &mut progress.ending {
                Some(ending) => ending.hasten(kill_at),
                None => {
                    (progress.ending, progress.cause) =
                        (Some(Ending::begin(&self.tree.find(), signal, kill_at)), Some(cause))
                }
            }
        }
        let again = progress.ending.as_ref().map(|ending| ending.advance(now, || self.tree.find()));
        if progress.stuck.is_none()
            && progress.ending.as_ref().is_some_and(|ending| ending.is_stuck(now))
            && let Some(process) = self.tree.find().first()
        {
            let Holder { pid, program, since, .. } = Holder::of(process);
            let text =
                format!("pid={} ({}) could not be ended", process.id.pid, program.as_deref().unwrap_or_default());
            self.notice(Level::Error, format!("{text}, and keeps the lock until it exits"));
            self.hold_as(holds, Holder { pid, program, since, ..self.holder(0) });
            self.link.report(Report::Stuck);
            progress.stuck = Some(text);
        }
        deadlines.into_iter().flatten().map(|(at, ..)| at).filter(|at| now < *at).chain(again).min()
    }
}
