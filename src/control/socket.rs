//! The daemon's sockets: where they are, and connecting to and listening on them.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use crate::state::StateDir;

/// Where root's daemon answers every user.
pub const PUBLIC_SOCKET: &str = "/run/solocron/control";

/// Where a daemon answers its own user and its runners.
pub fn socket_path(state: &StateDir) -> PathBuf {
    state.join("control")
}

/// Connects to a daemon. None means that none is listening there.
pub fn connect(path: &Path) -> io::Result<Option<UnixStream>> {
    match by_short_path(path, |path| UnixStream::connect(path)) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => Ok(None),
        connected => connected.map(Some),
    }
}

/// Listens at a path, in place of any socket that an earlier daemon left there.
pub fn listen(path: &Path, mode: u32) -> io::Result<UnixListener> {
    let _ = fs::remove_file(path);
    let listener = by_short_path(path, |path| UnixListener::bind(path))?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// A socket's address holds 107 bytes, which a state folder's path can pass.
fn by_short_path<T>(path: &Path, act: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(folder), Some(name), 100..) = (path.parent(), path.file_name(), path.as_os_str().len()) else {
        return act(path);
    };
    let folder = File::open(folder)?;
    act(&Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
}
