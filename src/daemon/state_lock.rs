//! The daemon's own files in the state folder: the lock that keeps a second daemon out, the control sockets, and the
//! record of which table it runs. All are made again if the folder is deleted.

use std::fmt;
use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use super::disk::Disk;
use super::requests::RequestHandler;
use super::{renames, server};
use crate::control::{self, PUBLIC_SOCKET};
use crate::crontab::edits::Lines;
use crate::model::Level;
use crate::state::{LastTable, Starting, StateDir, pauses};
use crate::sys::clock::uptime;
use crate::sys::{file, user};
use crate::table::StoreVariable;

const LOCK_FILE: &str = "daemon.lock";
/// A daemon that has just been killed may take a moment to release the lock.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);
/// How long the runners of the last daemon get to log whether their slot starts.
const STARTING_TIMEOUT: Duration = Duration::from_secs(2);

/// The flock on `daemon.lock`.
#[derive(Clone)]
pub struct StateLock(Arc<File>);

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
    /// This blocks.
    pub fn acquire(state: &StateDir) -> Result<Self> {
        let path = state.join(LOCK_FILE);
        let file =
            state.open(&path).with_context(|| format!("cannot use the state folder {}", state.root().display()))?;
        let deadline = uptime() + LOCK_TIMEOUT;
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::WouldBlock) if uptime() < deadline => std::thread::sleep(Duration::from_millis(20)),
                Err(TryLockError::WouldBlock) => {
                    let pid = fs::read_to_string(&path).unwrap_or_default().trim().to_owned();
                    bail!(AlreadyInUse { pid, folder: state.root().to_owned() });
                }
                Err(error) => return Err(error).with_context(|| format!("cannot lock {}", path.display())),
            }
        }
        // The PID serves only the message above. It is padded, to cover a longer one.
        let _ = file.write_all_at(format!("{:<10}\n", std::process::id()).as_bytes(), 0);
        // Runners put locks on this folder, which they could not create on a disk that has since filled up.
        let _ = state.create(&state.records_dir());
        Ok(Self(Arc::new(file)))
    }

    fn is_still_at(&self, path: &Path) -> bool {
        file::is_same(fs::metadata(path), self.0.metadata())
    }
}

/// See [`Starting`]. Call it before the log is read.
pub async fn wait_for_starting_runs(state: &StateDir) {
    let deadline = uptime() + STARTING_TIMEOUT;
    while Starting::is_any(state) && uptime() < deadline {
        sleep(Duration::from_millis(10)).await;
    }
}

/// A state folder that this daemon has locked, and on whose sockets it answers.
pub struct LockedState {
    lock: StateLock,
    handler: Rc<RequestHandler>,
    disk: Rc<Disk>,
    servers: Vec<JoinHandle<()>>,
    /// Some file could not be made, and [`Self::restore`] should be called again soon.
    pub is_incomplete: bool,
}

impl LockedState {
    /// On a disk with no room for the socket, jobs run without it.
    pub async fn open(lock: StateLock, handler: Rc<RequestHandler>, disk: Rc<Disk>) -> Result<Self> {
        let mut locked = Self { lock, handler, disk, servers: Vec::new(), is_incomplete: false };
        match locked.listen().await {
            Err(error) if error.downcast_ref().is_some_and(file::is_disk_full) => locked.report(Some(error)),
            listening => listening?,
        }
        Ok(locked)
    }

    /// The files whose deletion calls for [`Self::restore`].
    pub fn paths(&self) -> [PathBuf; 2] {
        [self.handler.state.join(LOCK_FILE), control::socket_path(&self.handler.state)]
    }

    /// Makes the daemon's files again if they have been deleted.
    pub async fn restore(&mut self) {
        let ([lock_file, socket], lock) = (self.paths(), self.lock.clone());
        let look = self.disk.submit(move || (lock.is_still_at(&lock_file), socket.exists()));
        let Some((has_lock, has_socket)) = self.disk.unless_stalled(look).await else { return };
        if has_lock && has_socket && !self.is_incomplete {
            return;
        }
        let error = self.recreate_files(has_lock).await.err();
        if error.as_ref().is_some_and(|error| error.is::<AlreadyInUse>()) {
            self.handler
                .reporter
                .abort(anyhow!("another daemon has taken over the state folder, and with it the runs"));
        }
        self.report(error);
    }

    pub fn save_last_table(&self) {
        let RequestHandler { state, sources, scheduler, .. } = &*self.handler;
        let store_in_env = StoreVariable::read() == StoreVariable::Url;
        let (state, table) = (state.clone(), scheduler.table());
        let has_no_store = table.defaults.store.lock_store.is_none() && !table.jobs.iter().any(|job| job.has_store());
        let last = LastTable { sources: sources.clone(), retention: table.retention, store_in_env, has_no_store };
        // Without this file, commands ask the daemon. A full disk is reported with the next event.
        drop(self.disk.submit(move || last.save(&state)));
    }

    pub fn announce_renames(&self) {
        let RequestHandler { state, scheduler, reporter, .. } = &*self.handler;
        renames::announce(state, &self.disk, reporter, &scheduler.table());
    }

    pub async fn save_renames(&self, absent: Lines) {
        let RequestHandler { state, scheduler, ledger, .. } = &*self.handler;
        renames::save(state, &self.disk, ledger, scheduler.table(), absent).await;
    }

    fn report(&mut self, error: Option<anyhow::Error>) {
        self.is_incomplete = error.is_some();
        self.handler.reporter.set_fault("the state folder", error.map(|error| format!("{error:#}")));
    }

    async fn recreate_files(&mut self, has_lock: bool) -> Result<()> {
        if !has_lock {
            let state = self.handler.state.clone();
            self.lock = self.disk.submit(move || StateLock::acquire(&state)).await?;
        }
        self.listen().await?;
        let RequestHandler { state, scheduler, ledger, reporter, .. } = &*self.handler;
        if !self.is_incomplete {
            reporter.notice(Level::Warning, None, "files were deleted from the state folder, and have been made again");
        }
        ledger.checkpoint().await;
        let pauses = pauses::prepare(state, scheduler.engine().pauses());
        self.disk.submit(|| pauses.save()).await
    }

    async fn listen(&mut self) -> Result<()> {
        for server in self.servers.drain(..) {
            server.abort();
        }
        self.save_last_table();
        let listening = self.listen_at(control::socket_path(&self.handler.state), 0o600).await;
        if user::uid() == 0 && self.handler.state.is_default {
            let socket = Path::new(PUBLIC_SOCKET);
            let folder = socket.parent().unwrap_or(socket);
            // On a read-only root there are no other users to serve.
            if fs::create_dir_all(folder)
                .and_then(|()| fs::set_permissions(folder, Permissions::from_mode(0o755)))
                .is_ok()
            {
                self.listen_at(socket.to_owned(), 0o666).await?;
            }
        }
        listening
    }

    async fn listen_at(&mut self, path: PathBuf, mode: u32) -> Result<()> {
        let failure = format!("cannot listen at {}", path.display());
        let listener = self.disk.submit(move || control::listen(&path, mode)).await;
        let listener = listener.and_then(tokio::net::UnixListener::from_std).context(failure)?;
        self.servers.push(spawn_local(server::run(listener, self.handler.clone())));
        Ok(())
    }
}
