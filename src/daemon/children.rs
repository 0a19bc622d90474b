//! The daemon's child processes. Only this module waits for any, so that as PID 1 it can reap every orphan.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::ExitStatus;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::oneshot;

use crate::model::Marker;
use crate::sys::signal::{Reaped, reap};
use crate::sys::spawn::{self, ProcessGroup, SELF, Spawn, SpawnError};

/// Variables that are about the daemon itself and would mislead a job.
const DAEMON_ONLY_VARIABLES: [&str; 5] =
    ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM", Marker::VARIABLE];

pub struct Children {
    env: Vec<OsString>,
    null: File,
    /// The limit that the daemon was started with, and that jobs get.
    open_files: (u64, u64),
    awaited: RefCell<HashMap<i32, oneshot::Sender<ExitStatus>>>,
}

impl Children {
    pub fn new() -> io::Result<Self> {
        // Each run costs the daemon one descriptor.
        let open_files @ (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        let env = spawn::entries(
            std::env::vars_os().filter(|(name, _)| !DAEMON_ONLY_VARIABLES.iter().any(|own| name == own)),
        );
        Ok(Self {
            env,
            null: File::options().read(true).write(true).open("/dev/null")?,
            open_files,
            awaited: RefCell::default(),
        })
    }

    /// Starts this program again, with `stdio` as its input and output. Its other streams are /dev/null and
    /// never the console, which it might outlive.
    pub fn start(
        &self,
        arguments: &[&str],
        stdio: [Option<BorrowedFd>; 2],
        process_group: ProcessGroup,
    ) -> Result<i32, SpawnError> {
        let argv: Vec<OsString> = ["solocron"].iter().chain(arguments).map(OsString::from).collect();
        let stdio = [stdio[0], stdio[1], None].map(|fd| fd.or(Some(self.null.as_fd())));
        Spawn {
            argv: &argv,
            env: &self.env,
            stdio,
            open_files: Some(self.open_files),
            process_group,
            ..Spawn::default()
        }
        .start(SELF.as_ref())
    }

    /// The status of a child. Call it before the next `await` after starting that child.
    pub fn exit_of(&self, pid: i32) -> oneshot::Receiver<ExitStatus> {
        let (sender, status) = oneshot::channel();
        self.awaited.borrow_mut().insert(pid, sender);
        status
    }

    pub fn reap(&self) {
        while let Reaped::Child { pid, status, .. } = reap() {
            if let Some(sender) = self.awaited.borrow_mut().remove(&pid) {
                let _ = sender.send(status);
            }
        }
    }
}
