//! The daemon's child processes. Only this module waits for any, so that as PID 1 it can reap every orphan.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::process::{Command, ExitStatus, Stdio};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use tokio::sync::oneshot;

use crate::model::Marker;
use crate::sys::signal::{Reaped, reap};
use crate::sys::spawn;

/// Variables that are about the daemon itself and would mislead a job.
const DAEMON_ONLY_VARIABLES: [&str; 5] =
    ["NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID", "JOURNAL_STREAM", Marker::VARIABLE];

pub struct Children {
    /// The limit that the daemon was started with, and that jobs get.
    open_files: (u64, u64),
    awaited: RefCell<HashMap<i32, oneshot::Sender<ExitStatus>>>,
}

impl Children {
    pub fn new() -> io::Result<Self> {
        // Each run costs the daemon one descriptor.
        let open_files @ (_, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, hard, hard);
        Ok(Self { open_files, awaited: RefCell::default() })
    }

    /// This program, to be started again. Its streams are /dev/null and never the console, which it might outlive.
    pub fn command(&self) -> Command {
        let mut command = spawn::own_program();
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        for name in DAEMON_ONLY_VARIABLES {
            command.env_remove(name);
        }
        spawn::limit_open_files(&mut command, self.open_files);
        command
    }

    /// The status of a child. Call it before the next `await` after starting that child.
    pub fn exit_of(&self, pid: i32) -> oneshot::Receiver<ExitStatus> {
        let (sender, status) = oneshot::channel();
        self.awaited.borrow_mut().insert(pid, sender);
        status
    }

    /// The same, and it does the reaping itself, so it works before the daemon handles signals.
    pub async fn wait_for(&self, pid: i32) {
        let mut status = self.exit_of(pid);
        while tokio::time::timeout(std::time::Duration::from_millis(5), &mut status).await.is_err() {
            self.reap();
        }
    }

    pub fn reap(&self) {
        while let Reaped::Child { pid, status, .. } = reap() {
            if let Some(sender) = self.awaited.borrow_mut().remove(&pid) {
                let _ = sender.send(status);
            }
        }
    }
}
