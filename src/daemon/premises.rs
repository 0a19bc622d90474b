//! The daemon's hold on its state folder: the lock that keeps a second daemon out, its sockets, and the note of which
//! table it runs. All of it is put back if the folder is deleted.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use tokio::task::{JoinHandle, spawn_local};

use super::{Daemon, server};
use crate::control::{self, PUBLIC_SOCKET};
use crate::journal::pauses;
use crate::model::{Level, Retention, Sources, StateDir};
use crate::sys::user;

const LOCK: &str = "daemon.lock";
const NOTE: &str = "table.json";

/// What the last daemon in a state folder ran.
#[derive(Serialize, Deserialize)]
pub struct Remembered {
    pub sources: Sources,
    pub retention: Retention,
    /// Its environment named a store.
    #[serde(default)]
    pub store_in_env: bool,
}

pub fn remembered(state: &StateDir) -> Option<Remembered> {
    state.load(NOTE).ok().flatten()
}

pub struct Premises {
    lock: File,
    servers: Vec<JoinHandle<()>>,
}

#[derive(Debug)]
struct Taken(String);

impl std::fmt::Display for Taken {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Taken {}

impl Premises {
    pub async fn claim(state: &StateDir) -> Result<Self> {
        let lock = state
            .open(&state.join(LOCK))
            .with_context(|| format!("cannot use the state folder {}", state.root().display()))?;
        // A daemon that has just been killed may take a moment to let go.
        for _ in 0..25 {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
                tried => {
                    tried.with_context(|| format!("cannot lock {}", state.join(LOCK).display()))?;
                    let _ = lock.write_all_at(format!("{:<10}\n", std::process::id()).as_bytes(), 0);
                    return Ok(Self { lock, servers: Vec::new() });
                }
            }
        }
        let pid = fs::read_to_string(state.join(LOCK)).unwrap_or_default();
        bail!(Taken(format!(
            "a daemon (pid {}) already uses {}; stop it, or give this one another --state-dir",
            pid.trim(),
            state.root().display()
        )))
    }

    /// Starts answering on the sockets.
    pub(super) fn open(mut self, daemon: &Rc<Daemon>) -> Result<Self> {
        self.listen(daemon)?;
        Ok(self)
    }

    fn listen(&mut self, daemon: &Rc<Daemon>) -> Result<()> {
        self.servers.drain(..).for_each(|server| server.abort());
        remember(daemon);
        let mut serve = |path: &Path, mode| -> Result<()> {
            let listener = control::listen(path, mode).and_then(tokio::net::UnixListener::from_std);
            let listener = listener.with_context(|| format!("cannot listen at {}", path.display()))?;
            self.servers.push(spawn_local(server::serve(daemon.clone(), listener)));
            Ok(())
        };
        serve(&control::socket_path(&daemon.state), 0o600)?;
        if user::uid() == 0 && daemon.state.is_default {
            let (socket, open) = (Path::new(PUBLIC_SOCKET), Permissions::from_mode(0o755));
            let folder = socket.parent().unwrap_or(socket);
            // On a read-only root there are no other users to serve.
            if fs::create_dir_all(folder).and_then(|()| fs::set_permissions(folder, open)).is_ok() {
                serve(socket, 0o666)?;
            }
        }
        Ok(())
    }

    /// The files whose disappearance calls for [`Self::restore`].
    pub(super) fn paths(state: &StateDir) -> [PathBuf; 2] {
        [state.join(LOCK), control::socket_path(state)]
    }

    pub(super) async fn restore(&mut self, daemon: &Rc<Daemon>) {
        let [lock, socket] = Self::paths(&daemon.state);
        let inode = |file: std::io::Result<fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let lock_stands = inode(fs::metadata(lock)) == inode(self.lock.metadata());
        if lock_stands && socket.exists() {
            return;
        }
        let restored = async {
            if !lock_stands {
                self.lock = Self::claim(&daemon.state).await?.lock;
            }
            self.listen(daemon)?;
            daemon.notice(Level::Warning, None, "files were deleted from the state folder, and have been made again");
            daemon.checkpoint();
            let held = daemon.engine.borrow().pauses().clone();
            pauses::store(&daemon.state, held).map(drop)
        };
        let error = restored.await.err();
        if error.as_ref().is_some_and(|error| error.is::<Taken>()) {
            daemon.abort(anyhow::anyhow!("another daemon has taken over the state folder, and with it the runs"));
        }
        daemon.fault("the state folder", error.map(|error| format!("{error:#}")));
    }
}

pub(super) fn remember(daemon: &Daemon) {
    // Without the note, commands need `-c`. A full disk is reported by the event log.
    let _ = daemon.state.save(
        NOTE,
        &Remembered {
            sources: daemon.options.sources.clone(),
            retention: daemon.table().retention,
            store_in_env: crate::table::base_settings().lock_store.is_some(),
        },
    );
}
