//! Turns events into alerts, pings and mail.

use std::rc::Rc;

use super::Daemon;

pub async fn serve(_daemon: Rc<Daemon>) {}

/// The daemon's last act before it exits.
pub async fn finish(_daemon: &Rc<Daemon>) {}
