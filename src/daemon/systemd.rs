//! Tells systemd that the daemon is ready, alive or stopping, as sd_notify(3) describes. Outside a `Type=notify` unit
//! this does nothing.
//!
//! The `sd-notify` crate would not do: it blocks while systemd's queue is full, and knows no abstract sockets.

use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::rc::Rc;
use std::time::Duration;

use super::reporter::Reporter;
use crate::model::Level;
use crate::units::count;

/// The task that reports readiness, and then answers systemd's watchdog. `jobs` is the size of the table.
pub async fn run(jobs: usize, reporter: Rc<Reporter>) {
    if let Err(error) = send(&format!("READY=1\n{}", status_line(jobs, &reporter))).await {
        reporter.notice(Level::Warning, None, format!("cannot reach systemd at NOTIFY_SOCKET: {error}"));
    }
    let Some(limit) = watchdog() else { return };
    // The pings come from the thread that starts jobs, so they stop when that does.
    loop {
        tokio::time::sleep(limit / 2).await;
        let _ = send("WATCHDOG=1").await;
    }
}

/// Sets the line that `systemctl status` shows.
pub fn set_status(jobs: usize, reporter: &Reporter) {
    try_send(&status_line(jobs, reporter));
}

pub fn set_stopping() {
    try_send("STOPPING=1");
}

fn status_line(jobs: usize, reporter: &Reporter) -> String {
    let jobs = count(jobs as u64, "job");
    match reporter.table_errors() {
        0 => format!("STATUS={jobs}"),
        errors => format!("STATUS={jobs}; {}, which `solocron status` lists", count(errors as u64, "error")),
    }
}

/// How long systemd waits for a ping, if it expects any from this process.
fn watchdog() -> Option<Duration> {
    let number = |name| std::env::var(name).ok()?.parse::<u64>().ok();
    let is_ours = number("WATCHDOG_PID").is_none_or(|pid| pid == u64::from(std::process::id()));
    number("WATCHDOG_USEC").filter(|limit| is_ours && *limit > 0).map(Duration::from_micros)
}

/// Sends a message that systemd acts on, waiting for room in its queue, which fills at boot.
async fn send(message: &str) -> io::Result<()> {
    if let Some(socket) = connect()? {
        tokio::net::UnixDatagram::from_std(socket)?.send(message.as_bytes()).await?;
    }
    Ok(())
}

/// Sends a message that systemd only displays, unless its queue is full.
fn try_send(message: &str) {
    if let Ok(Some(socket)) = connect() {
        let _ = socket.send(message.as_bytes());
    }
}

/// Each message has a connection of its own, since systemd may have been re-executed since the last.
fn connect() -> io::Result<Option<UnixDatagram>> {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else { return Ok(None) };
    let address = match name.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        path => SocketAddr::from_pathname(OsStr::from_bytes(path))?,
    };
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.connect_addr(&address)?;
    Ok(Some(socket))
}
