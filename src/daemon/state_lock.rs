//! The daemon's own files in the state folder: the lock that keeps a second daemon out, the control sockets, and the
//! record of which table it runs. All are made again if the folder is deleted.

use std::fs::{self, File, Metadata, Permissions, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, anyhow, bail};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use super::requests::RequestHandler;
use super::server;
use crate::control::{self, PUBLIC_SOCKET};
use crate::model::Level;
use crate::state::{LastTable, StateDir, pauses};
use crate::sys::clock::uptime;
use crate::sys::user;
use crate::table::StoreVariable;

const LOCK_FILE: &str = "daemon.lock";
/// A daemon that has just been killed may take a moment to release the lock.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// The flock on `daemon.lock`.
pub struct StateLock(File);

/// Another daemon has the lock.
#[derive(Debug)]
struct AlreadyInUse {
    pid: String,
    folder: PathBuf,
}

impl fmt::Display for AlreadyInUse {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (pid, folder) = (&self.pid, self.folder.display());
        write!(f, "a daemon (pid {pid}) already uses {folder}; stop it, or give this one another --state-dir")
    }
}

impl std::error::Error for AlreadyInUse {}

impl StateLock {
    pub async fn acquire(state: &StateDir) -> Result<Self> {
        let path = state.join(LOCK_FILE);
        let file =
            state.open(&path).with_context(|| format!("cannot use the state folder {}", state.root().display()))?;
        let deadline = uptime() + LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if uptime() < deadline => sleep(Duration::from_millis(20)).await,
                Err(TryLockError::WouldBlock) => {
                    let pid = fs::read_to_string(&path).unwrap_or_default().trim().to_owned();
                    bail!(AlreadyInUse { pid, folder: state.root().to_owned() });
                }
                Err(error) => return Err(error).with_context(|| format!("cannot lock {}", path.display())),
            }
        }
        // The PID serves only the message above. It is padded, to cover a longer one.
        let _ = file.write_all_at(format!("{:<10}\n", std::process::id()).as_bytes(), 0);
        Ok(Self(file))
    }

    fn is_still_at(&self, path: &Path) -> bool {
        let inode = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        inode(fs::metadata(path)) == inode(self.0.metadata())
    }
}

/// A state folder that this daemon has locked, and on whose sockets it answers.
pub struct LockedState {
    lock: StateLock,
    handler: Rc<RequestHandler>,
    servers: Vec<JoinHandle<()>>,
}

impl LockedState {
    pub fn open(lock: StateLock, handler: Rc<RequestHandler>) -> Result<Self> {
        let mut locked = Self { lock, handler, servers: Vec::new() };
        locked.listen()?;
        Ok(locked)
    }

    /// The files whose deletion calls for [`Self::restore`].
    pub fn paths(&self) -> [PathBuf; 2] {
        [self.handler.state.join(LOCK_FILE), control::socket_path(&self.handler.state)]
    }

    /// Makes the daemon's files again if they have been deleted.
    pub async fn restore(&mut self) {
        let [lock_file, socket] = self.paths();
        let has_lock = self.lock.is_still_at(&lock_file);
        if has_lock && socket.exists() {
            return;
        }
        let error = self.recreate_files(has_lock).await.err();
        let reporter = &self.handler.reporter;
        if error.as_ref().is_some_and(|error| error.is::<AlreadyInUse>()) {
            reporter.abort(anyhow!("another daemon has taken over the state folder, and with it the runs"));
        }
        reporter.set_fault("the state folder", error.map(|error| format!("{error:#}")));
    }

    pub fn save_last_table(&self) {
        let RequestHandler { state, sources, scheduler, .. } = &*self.handler;
        let store_in_env = StoreVariable::read() == StoreVariable::Url;
        // Without this file, commands ask the daemon. A full disk is reported with the next event.
        let _ =
            LastTable { sources: sources.clone(), retention: scheduler.table().retention, store_in_env }.save(state);
    }

    async fn recreate_files(&mut self, has_lock: bool) -> Result<()> {
        if !has_lock {
            self.lock = StateLock::acquire(&self.handler.state).await?;
        }
        self.listen()?;
        let RequestHandler { state, scheduler, reporter, .. } = &*self.handler;
        reporter.notice(Level::Warning, None, "files were deleted from the state folder, and have been made again");
        scheduler.checkpoint();
        pauses::prepare(state, scheduler.engine().pauses()).save()?;
        Ok(())
    }

    fn listen(&mut self) -> Result<()> {
        for server in self.servers.drain(..) {
            server.abort();
        }
        self.save_last_table();
        self.listen_at(&control::socket_path(&self.handler.state), 0o600)?;
        if user::uid() == 0 && self.handler.state.is_default {
            let socket = Path::new(PUBLIC_SOCKET);
            let folder = socket.parent().unwrap_or(socket);
            // On a read-only root there are no other users to serve.
            if fs::create_dir_all(folder)
                .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))
                .is_ok()
            {
                self.listen_at(socket, 0o666)?;
            }
        }
        Ok(())
    }

    fn listen_at(&mut self, path: &Path, mode: u32) -> Result<()> {
        let listener = control::listen(path, mode).and_then(tokio::net::UnixListener::from_std);
        let listener = listener.with_context(|| format!("cannot listen at {}", path.display()))?;
        self.servers.push(spawn_local(server::run(listener, self.handler.clone())));
        Ok(())
    }
}
