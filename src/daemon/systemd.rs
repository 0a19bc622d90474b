//! Tells systemd that the daemon is ready, alive or stopping. Outside a `Type=notify` unit this does nothing.

use std::rc::Rc;

use sd_notify::{NotifyState, notify};

use super::Daemon;
use crate::model::units::count;

pub async fn serve(daemon: Rc<Daemon>) {
    status(&daemon);
    let _ = notify(&[NotifyState::Ready]);
    // The pings come from the thread that starts jobs, so they stop when that does.
    while let Some(limit) = sd_notify::watchdog_enabled() {
        tokio::time::sleep(limit / 2).await;
        let _ = notify(&[NotifyState::Watchdog]);
    }
}

pub fn status(daemon: &Daemon) {
    let _ = notify(&[NotifyState::Status(&count(daemon.table().jobs.len() as u64, "job"))]);
}

pub fn stopping() {
    let _ = notify(&[NotifyState::Stopping]);
}
