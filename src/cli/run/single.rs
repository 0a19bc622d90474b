//! One manual run, through the daemon or in this process.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context as _, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{dup2_stderr, dup2_stdout};

use super::child;
use super::output::Output;
use crate::cli::context::Context;
use crate::cli::exit_status::BUSY;
use crate::cli::print;
use crate::control::{self, Client, Frame, Reply, Report, Request};
use crate::crontab::edits;
use crate::fleet;
use crate::history::{retention, slots};
use crate::lock::{self, RecordedHolder};
use crate::model::{EventKind, Job, ManualRun, Name, RunId, RunSpec, Table, Trigger};
use crate::run::{Caller, Runner, Signals};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::proc::ProcessId;
use crate::sys::{self, random_generator};

pub const NO_DAEMON: &str = "no daemon runs this table, so the job gets this shell's environment";

/// How far a run had come when the command stopped following it.
pub enum Ending {
    /// With its last event.
    Ended(EventKind),
    Detached(RunId),
    Unknown,
}

impl Ending {
    pub fn conclude(self) -> Result<ExitCode> {
        match self {
            Self::Ended(last) => Ok(last.exit_status(BUSY).into()),
            Self::Detached(run) => Ok(writeln!(io::stdout(), "{run}").map(|()| ExitCode::SUCCESS)?),
            Self::Unknown => Ok(ExitCode::FAILURE),
        }
    }
}

pub fn run(context: &Context, request: ManualRun, is_detached_child: bool) -> Result<ExitCode> {
    match context.daemon()? {
        Some(daemon) => through_daemon(daemon, request)?.conclude(),
        None if request.detach && !is_detached_child => child::detach(&request.job),
        None => without_daemon(context, request, || print::to_stderr(NO_DAEMON))?.conclude(),
    }
}

pub fn through_daemon(daemon: Client, request: ManualRun) -> Result<Ending> {
    let (job, detach) = (request.job.clone(), request.detach);
    if !detach {
        stop_on_signal(&daemon)?;
    }
    let request = match request {
        ManualRun { job, wait, slot: None, detach: false } => Request::Run { job, wait },
        request => Request::RunWith(request),
    };
    let (mut latest, mut under_way, mut output) = (None, None, Output::new());
    let answer = daemon.ask(&request, |frame| match frame {
        Frame::Output(stream, bytes) => output.write(stream, &bytes),
        Frame::Message(Reply::Report(report)) => {
            print::report(&report);
            under_way = under_way.or(report.run_under_way());
            if let Report::Event { event, .. } = report {
                latest = Some(event.kind);
            }
        }
        Frame::Message(_) => {}
    });
    match (latest, under_way) {
        (_, Some(run)) if detach => Ok(Ending::Detached(run)),
        (Some(last), _) if last.is_final() => Ok(Ending::Ended(last)),
        (Some(EventKind::Start { .. }), _) => answer
            .map(|_| Ending::Unknown)
            .with_context(|| format!("the run goes on, and `solocron logs {job} -f` follows it")),
        _ => answer.map(|_| Ending::Unknown),
    }
}

/// Has a signal close this side of the socket, which stops the run. Its last frames still arrive.
fn stop_on_signal(daemon: &Client) -> Result<()> {
    let (mut signals, socket) = (Signals::listen(false)?, daemon.0.try_clone()?);
    std::thread::spawn(move || {
        while !signals.is_stopping() {
            let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            signals.read();
        }
        socket.shutdown(Shutdown::Write)
    });
    Ok(())
}

/// `announce` is called once nothing but its locks can keep the job from running.
pub fn without_daemon(context: &Context, request: ManualRun, announce: impl FnOnce()) -> Result<Ending> {
    let ManualRun { job: name, wait, slot, detach } = request;
    let (mut table, mut job) = context.job_in_table_with_store(&name)?;
    for copy in copies_from_before_edit(&context.state, &mut table, &job)? {
        Arc::make_mut(&mut job).handover.get_or_insert_default().running.push(copy);
    }
    // This comes first, since asking a store may start a thread.
    let signals = Signals::listen(false)?;
    let slot = slot.map(|choice| slots::choose(&context.state, &table, &job, &choice)).transpose()?;
    let former = fleet::former_name(&table, &job);
    drop(table);
    announce();
    sys::fd::hide_inherited();
    let runner = Runner::in_this_process(context.state.clone(), job, signals)?;
    // A thread does the printing, so that a reader that stalls cannot delay the timeout.
    let (ours, theirs) = UnixStream::pair()?;
    let null = detach.then(|| File::options().write(true).open("/dev/null")).transpose()?;
    let printer = std::thread::Builder::new().spawn(move || print_frames(ours, null))?;
    // It is not `is_detached`: this process stays with the run, so no daemon may take up its wait.
    let mut spec = RunSpec::on_request(RunId::random(&mut random_generator()), name, Trigger::Manual, uptime(), wait);
    spec.former = former;
    if let Some(slot) = slot {
        slot.apply(&mut spec);
    }
    let last = runner.run(spec, Caller::Thread(theirs));
    let _ = printer.join();
    retention::tidy_now(&context.state);
    Ok(last?.map_or(Ending::Unknown, Ending::Ended))
}

/// The processes of the runs that a crontab line began before it was edited, and that hold the lock of its earlier name.
fn copies_from_before_edit(state: &StateDir, table: &mut Table, job: &Job) -> Result<Vec<ProcessId>> {
    let mut holders = if job.origin.crontab { lock::recorded_holders(state)? } else { Vec::new() };
    let has_left_table = |name: &Name| table.job(name).is_none();
    holders.retain(|held_by| held_by.is_alive() && held_by.holder.job.as_ref().is_some_and(has_left_table));
    if holders.is_empty() {
        return Ok(Vec::new());
    }
    let ledger = edits::restore_ledger(state, table)?;
    holders.retain(|held_by| held_by.holder.job.as_ref().is_some_and(|name| *ledger.present_name(name) == job.name));
    let processes = |held_by: &RecordedHolder| {
        let command = held_by.process.filter(|process| process.is_alive());
        // The runner of a run that detaches outlives its hold on the lock.
        let runner = Some(held_by.marker.runner).filter(|_| !held_by.marker.detaches || command.is_none());
        command.into_iter().chain(runner)
    };
    Ok(holders.iter().flat_map(processes).collect())
}

/// Given `detach_to`, it prints the run's id once the run is under way, and sends all later output to that file.
fn print_frames(runner: UnixStream, mut detach_to: Option<File>) {
    let (mut frames, mut output) = (BufReader::new(runner), Output::new());
    while let Ok(frame) = control::read::<Report>(&mut frames) {
        match frame {
            Frame::Output(stream, bytes) if detach_to.is_none() => output.write(stream, &bytes),
            Frame::Output(..) => {}
            Frame::Message(report) => {
                print::report(&report);
                if let Some(run) = report.run_under_way()
                    && let Some(file) = detach_to.take()
                {
                    // The run goes on, even if its caller has already left.
                    let _ = dup2_stderr(&file);
                    let _ = writeln!(io::stdout(), "{run}");
                    let _ = dup2_stdout(&file);
                }
            }
        }
    }
}
