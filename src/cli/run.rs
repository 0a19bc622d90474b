//! `solocron run`

use std::io::{self, BufReader, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::ExitCode;
use std::time::Duration;

use anstream::StripStream;
use anstream::stream::{AsLockedWrite, RawStream};
use anyhow::{Context as _, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::context::{Context, TableArgs};
use super::exit_status::BUSY;
use super::print;
use crate::control::{self, Client, Frame, Reply, Report, Request};
use crate::history::retention;
use crate::model::{EventKind, Name, RunId, RunSpec, Stream, Trigger};
use crate::run::{Caller, Runner, Signals};
use crate::state::StateDir;
use crate::sys::clock::uptime;
use crate::sys::{self, random_generator};
use crate::units::parse_duration;

#[derive(clap::Args)]
pub struct Args {
    /// The job's name
    job: Name,
    /// Wait this long for a busy lock, instead of exiting with 75
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let context = Context::new(state, &args.table)?;
    let last = match context.daemon()? {
        Some(daemon) => through_daemon(daemon, args)?,
        None => without_daemon(context, args)?,
    };
    Ok(last.map_or(ExitCode::FAILURE, |what| what.exit_status(BUSY).into()))
}

fn through_daemon(daemon: Client, Args { job, wait, .. }: Args) -> Result<Option<EventKind>> {
    // A signal closes this side of the socket, which stops the run. Its last frames still arrive.
    let (mut signals, socket) = (Signals::listen(false)?, daemon.0.try_clone()?);
    std::thread::spawn(move || {
        while !signals.is_stopping() {
            let _ = poll(&mut [PollFd::new(signals.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
            signals.read();
        }
        socket.shutdown(Shutdown::Write)
    });
    let (mut latest, mut output) = (None, Output::new());
    let answer = daemon.ask(&Request::Run { job: job.clone(), wait }, |frame| match frame {
        Frame::Output(stream, bytes) => output.write(stream, &bytes),
        Frame::Message(Reply::Report(report)) => {
            print::report(&report);
            if let Report::Event { event, .. } = report {
                latest = Some(event.kind);
            }
        }
        Frame::Message(_) => {}
    });
    match latest {
        Some(what) if what.is_final() => Ok(Some(what)),
        Some(EventKind::Start { .. }) => {
            answer.map(|_| None).with_context(|| format!("the run goes on, and `solocron logs {job} -f` follows it"))
        }
        _ => answer.map(|_| None),
    }
}

fn without_daemon(context: Context, args: Args) -> Result<Option<EventKind>> {
    let job = context.jobs_with_store(Some(&args.job))?.remove(0);
    print::to_stderr("no daemon runs this table, so the job gets this shell's environment");
    sys::fd::hide_inherited();
    let runner = Runner::in_this_process(context.state.clone(), job, Signals::listen(false)?)?;
    // A thread does the printing, so that a reader that stalls cannot delay the timeout.
    let (ours, theirs) = UnixStream::pair()?;
    let printer = std::thread::Builder::new().spawn(move || {
        let (mut frames, mut output) = (BufReader::new(ours), Output::new());
        while let Ok(frame) = control::read(&mut frames) {
            match frame {
                Frame::Output(stream, bytes) => output.write(stream, &bytes),
                Frame::Message(report) => print::report(&report),
            }
        }
    })?;
    let spec =
        RunSpec::on_request(RunId::random(&mut random_generator()), args.job, Trigger::Manual, uptime(), args.wait);
    let last = runner.run(spec, Caller::Thread(theirs));
    let _ = printer.join();
    retention::tidy_now(&context.state);
    last
}

/// Passes a job's output on: unchanged to a pipe or file, and to a terminal without escape sequences, since the
/// job may be another user's.
struct Output([Box<dyn Write + Send>; 2]);

impl Output {
    fn new() -> Self {
        fn for_stream<S: RawStream + AsLockedWrite + Send + 'static>(stream: S) -> Box<dyn Write + Send> {
            if stream.is_terminal() { Box::new(StripStream::new(stream)) } else { Box::new(stream) }
        }
        Self([for_stream(io::stdout()), for_stream(io::stderr())])
    }

    /// A closed pipe is no reason to stop a job, whose output is kept on disk anyway.
    fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let target = &mut self.0[stream as usize];
        let _ = target.write_all(bytes).and_then(|()| target.flush());
    }
}
