//! The hidden commands that solocron starts for its runs: `solocron runner` and `solocron drain`.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;

use super::context::log_event;
use super::link::Caller;
use super::runner::Runner;
use super::signals::Signals;
use crate::control::{self, Frame, RunnerCommand};
use crate::model::{EventKind, Outcome, RUNNER_NAME};
use crate::sys::{self, hostname};

/// How long a runner in a burst delays its exit for each other run of the burst, and for how many at most.
const EXIT_DELAY_PER_RUN: Duration = Duration::from_micros(600);
const MAX_RUNS_AWAITED: u32 = 1000;

/// The whole life of a runner that the daemon has started. Its standard input is a socket to the daemon.
pub fn serve() -> Result<()> {
    let signals = Signals::listen(false)?;
    // The name is only for `ps`.
    let _ = nix::sys::prctl::set_name(&std::ffi::CString::new(RUNNER_NAME)?);
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    // Standard output is /dev/null.
    nix::unistd::dup2_stdin(io::stdout())?;

    let mut commands = io::BufReader::with_capacity(2048, &socket);
    let Frame::Message(RunnerCommand::Prepare { state, job, is_early }) = control::read(&mut commands)? else {
        bail!("no job was given")
    };
    let runner = Runner::new(state.clone(), job, signals);
    if is_early && let Ok(runner) = &runner {
        runner.prepare_lock();
    }
    // The daemon cancels a run by closing the socket.
    let Ok(Frame::Message(RunnerCommand::Go { spec, burst_size })) = control::read(&mut commands) else {
        return Ok(());
    };
    drop(commands);
    match runner {
        Ok(runner) => {
            runner.run(spec, Caller::Daemon(socket))?;
        }
        // This process has no standard error, so the run's event is the only place for the cause.
        Err(error) => {
            let failed = EventKind::failed(Outcome::SpawnFailed, format!("{error:#}"));
            let report = log_event(&state, &spec.event(Timestamp::now(), hostname(), failed));
            (&socket).write_all(&control::encode(&report)?)?;
        }
    }
    // Tearing a process down costs as much as the rest of its run, so in a burst that waits until all have started.
    std::thread::sleep(EXIT_DELAY_PER_RUN * burst_size.saturating_sub(1).min(MAX_RUNS_AWAITED));
    Ok(())
}

/// Reads standard input to its end and discards it.
pub fn drain() -> io::Result<()> {
    sys::signal::unblock_all();
    sys::fd::set_blocking(io::stdin(), true)?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
