//! The life of a runner that has been forked for the daemon, and the hidden command `solocron drain`.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;

use super::resources::Resources;
use super::runner::Runner;
use super::signals::Signals;
use super::start::Host;
use crate::control::{self, Frame, Readiness, Report, RunnerCommand};
use crate::model::RUNNER_NAME;
use crate::sys;

/// A runner exits after this many runs, so that nothing builds up in it.
const MAX_RUNS: u32 = 100;

pub fn serve_runs(mut socket: UnixStream, signals: Signals, host: Host) -> Result<()> {
    // Standard input is the fork server's socket, and standard output is /dev/null.
    nix::unistd::dup2_stdin(io::stdout())?;
    nix::unistd::setsid()?;
    // The name is only for `ps`.
    let _ = nix::sys::prctl::set_name(&std::ffi::CString::new(RUNNER_NAME)?);
    let mut resources = match Resources::new(signals, host) {
        Ok(resources) => resources,
        Err(error) => {
            refuse(&socket, error);
            return Ok(());
        }
    };
    for count in 1..=MAX_RUNS {
        // The daemon cancels a run, and dismisses an idle runner, by closing the socket.
        let Ok(Frame::Message(RunnerCommand::Prepare { state, job, is_early })) = control::read(&mut &socket) else {
            break;
        };
        // Signals for the last run are dropped here. Any other must not be taken for a stop of the next run.
        resources.signals.read();
        if resources.signals.cancel_reason().is_some() {
            break;
        }
        let runner = Runner::for_daemon(state, job, resources, is_early);
        socket.write_all(&control::encode(&Readiness::Ready(runner.id()))?)?;
        let Ok(Frame::Message(RunnerCommand::Go { spec, store })) = control::read(&mut &socket) else { break };
        let Some(kept) = runner.run_for_daemon(*spec, socket, store)?.filter(|_| count < MAX_RUNS) else { break };
        (resources, socket) = kept;
        socket.set_nonblocking(false)?;
        socket.write_all(&control::encode(&Report::Idle)?)?;
    }
    Ok(())
}

/// Tells the daemon why it gets no runner. There is no standard error to say it on.
pub fn refuse(mut socket: &UnixStream, error: anyhow::Error) {
    let is_shortage = error.chain().filter_map(|cause| cause.downcast_ref()).any(sys::is_shortage);
    let answer = Readiness::Failed { cause: format!("{error:#}"), is_shortage };
    let _ = socket.write_all(&control::encode(&answer).unwrap_or_default());
}

/// Reads standard input to its end and discards it.
pub fn drain() -> io::Result<()> {
    sys::signal::unblock_all();
    sys::fd::set_blocking(io::stdin(), true)?;
    io::copy(&mut io::stdin(), &mut io::sink()).map(drop)
}
