//! Starts a program other than a job's command: an editor, or solocron itself.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};

/// This very program, even after an upgrade has replaced its file.
pub const SELF: &str = "/proc/self/exe";

/// The child's process group, which decides whether it shares its parent's terminal and signals.
#[derive(Clone, Copy, PartialEq)]
pub enum ProcessGroup {
    /// In the parent's process group, ignoring the signals that the parent was told to ignore.
    Inherit,
    /// Leading a process group.
    New,
    /// Leading a session, with the parent's blocked signals still blocked, so that none is lost before it listens.
    NewSession,
}

/// This program, under the name `solocron`.
pub fn own_program() -> Command {
    let mut command = Command::new(SELF);
    command.arg0("solocron");
    command
}

/// Gives a command this soft and hard limit on open files.
pub fn limit_open_files(command: &mut Command, (soft, hard): (u64, u64)) {
    // SAFETY: the closure makes one system call, and allocates nothing.
    unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?)) };
}

/// Starts a command with the umask that this process was started with. The caller must reap the PID returned.
pub fn start(command: &mut Command, group: ProcessGroup) -> io::Result<i32> {
    let mask = Mode::from_bits_retain(super::original_umask());
    let blocked = if group == ProcessGroup::NewSession { SigSet::thread_get_mask()? } else { SigSet::empty() };
    let prepare = move || {
        umask(mask);
        match group {
            ProcessGroup::Inherit => {}
            ProcessGroup::New => nix::unistd::setpgid(nix::unistd::Pid::this(), nix::unistd::Pid::this())?,
            ProcessGroup::NewSession => drop(nix::unistd::setsid()?),
        }
        Ok(blocked.thread_set_mask()?)
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    Ok(unsafe { command.pre_exec(prepare) }.spawn()?.id() as i32)
}
