//! The small process that forks the daemon's runners, and the handle through which it is asked to.
//!
//! It is this program started afresh, with one thread and no table. So a runner costs a fork and no exec, and shares
//! nothing of the daemon's memory. Each request is one end of a socket, over which the new runner then gets its job.
//! The server exits when its daemon has gone. Its runners go on.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, recv, send, socketpair};
use nix::unistd::Pid;

use super::cgroups::Cgroups;
use super::environment::Environment;
use super::serve::{refuse, serve_runs};
use super::signals::Signals;
use super::start::Host;
use crate::model::FORK_SERVER_NAME;
use crate::sys::capacity::Capacity;
use crate::sys::proc::{self, Process, ProcessId};
use crate::sys::signal::{Reaped, Signal, reap_or_find_stopped};
use crate::sys::spawn::{self, ProcessGroup};
use crate::sys::{self, fd, fork};

/// When memory runs out, the kernel kills the largest process. It is told to count each runner as this much larger than
/// it is, and each command as twice this much. So a command goes first, and the daemon last.
const OOM_HANDICAP_BYTES: u64 = 32 << 20;

pub struct ForkServer {
    socket: OwnedFd,
    pub id: ProcessId,
}

impl ForkServer {
    /// `command` is [`spawn::own_program`], with the variables and limits that runners are to have.
    pub fn start(mut command: Command) -> io::Result<Self> {
        let (socket, servers_end) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
        command.arg("runner").stdin(servers_end).stdout(Stdio::null()).stderr(Stdio::null());
        let pid = spawn::start(&mut command, ProcessGroup::NewSession)?;
        let server = Process::try_of(pid)?.ok_or_else(|| io::Error::other("the fork server exited at once"))?;
        Ok(Self { socket, id: server.id })
    }

    /// Asks for a runner, without waiting. It gets `its_end` of a socket.
    pub fn request(&self, its_end: UnixStream) -> io::Result<()> {
        fd::send_descriptor(&self.socket, its_end)
    }

    /// The next runner that has been killed or has crashed, without waiting. None means that the server has exited.
    pub fn next_failure(&self) -> io::Result<Option<(i32, ExitStatus)>> {
        let mut message = [[0; 4]; 2];
        let length = recv(self.socket.as_raw_fd(), message.as_flattened_mut(), MsgFlags::MSG_DONTWAIT)?;
        let [pid, status] = message.map(i32::from_ne_bytes);
        Ok((length > 0).then(|| (pid, ExitStatus::from_raw(status))))
    }
}

impl AsFd for ForkServer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsRawFd for ForkServer {
    fn as_raw_fd(&self) -> i32 {
        self.socket.as_raw_fd()
    }
}

/// The whole life of the server. Its standard input is the socket for requests.
pub fn serve_forks() -> Result<()> {
    let mut signals = Some(Signals::listen(false)?);
    // The name is only for `ps`.
    let _ = nix::sys::prctl::set_name(&CString::new(FORK_SERVER_NAME)?);
    sys::use_one_heap();
    let host = prepare_host();
    let requests = io::stdin();
    loop {
        let own_signals = signals.as_ref().context("only a runner takes the signals")?;
        let mut sources = [requests.as_fd(), own_signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let _ = poll(&mut sources, PollTimeout::NONE);
        let [has_request, has_signal] = sources.map(|source| source.any() == Some(true));
        if has_signal {
            own_signals.discard();
            tend_runners(requests.as_fd());
        }
        if has_request {
            let Some(socket) = fd::receive_descriptor(&requests)?.map(UnixStream::from) else { return Ok(()) };
            let mut socket = Some(socket);
            let forked = fork::fork(|| match (socket.take(), signals.take()) {
                (Some(socket), Some(signals)) => i32::from(serve_runs(socket, signals, host.clone()).is_err()),
                _ => unreachable!("only the child takes them"),
            });
            if let (Err(error), Some(socket)) = (forked, socket) {
                refuse(&socket, anyhow::Error::new(error).context("cannot create a process"));
            }
        }
    }
}

/// Works out once what every runner needs to know of this machine, and puts this process where they belong.
fn prepare_host() -> Host {
    let cgroups = Cgroups::find();
    cgroups.take_charge();
    let memory = Capacity::of(std::process::id() as i32).memory().map(|room| room.limit).min();
    // A score is in thousandths of the memory that has run out.
    let step = memory.map_or(1, |memory| (OOM_HANDICAP_BYTES * 1000 / memory.max(1)).clamp(1, 500)) as i32;
    let own_score = proc::oom_score_adjustment();
    // A daemon that is never to be killed has passed that on to its jobs on purpose.
    let own_score = own_score.filter(|score| *score > -1000);
    if let Some(score) = own_score {
        proc::set_oom_score_adjustment(score + step);
    }
    // These are kept after the first call, so every runner inherits them.
    let _ = (proc::boot_id(), proc::own_pid_namespace(), Environment::inherited());
    Host { cgroups, command_oom_score: own_score.map(|score| score + 2 * step) }
}

/// Reaps the runners that have exited, and continues any that has been stopped, since it has deadlines to keep.
fn tend_runners(daemon: BorrowedFd) {
    while let Reaped::Child { pid, status, .. } = reap_or_find_stopped() {
        if status.stopped_signal().is_some() {
            let _ = nix::sys::signal::kill(Pid::from_raw(pid), Signal::SIGCONT);
        } else if !status.success() {
            let message = [pid, status.into_raw()].map(i32::to_ne_bytes);
            // If the daemon is behind with reading these, it only cannot say how the runner died.
            let _ = send(daemon.as_raw_fd(), message.as_flattened(), MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL);
        }
    }
}
