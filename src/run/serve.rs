//! The life of a runner that has been forked for the daemon, and the hidden command `solocron drain`.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, bail};

use super::link::Caller;
use super::runner::Runner;
use super::signals::Signals;
use super::start::Host;
use crate::control::{self, Frame, Readiness, RunnerCommand};
use crate::model::RUNNER_NAME;
use crate::sys;

pub fn serve_run(socket: UnixStream, signals: Signals, host: Host) -> Result<()> {
    // Standard input is the fork server's socket, and standard output is /dev/null.
    nix::unistd::dup2_stdin(io::stdout())?;
    nix::unistd::setsid()?;
    // The name is only for `ps`.
    let _ = nix::sys::prctl::set_name(&std::ffi::CString::new(RUNNER_NAME)?);

    let mut commands = io::BufReader::with_capacity(2048, &socket);
    let Frame::Message(RunnerCommand::Prepare { state, job, is_early }) = control::read(&mut commands)? else {
        bail!("no job was given")
    };
    let runner = match Runner::for_daemon(state, job, signals, host, is_early) {
        Ok(runner) => runner,
        Err(error) => {
            refuse(&socket, error);
            return Ok(());
        }
    };
    (&socket).write_all(&control::encode(&Readiness::Ready(runner.id()))?)?;
    // The daemon cancels a run by closing the socket.
    // Further commands may follow at once, so this one is read with no buffer.
    drop(commands);
    if let Ok(Frame::Message(RunnerCommand::Go { spec, store })) = control::read(&mut &socket) {
        runner.run(*spec, Caller::Daemon(socket, store))?;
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
