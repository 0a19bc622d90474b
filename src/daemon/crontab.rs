//! Reads and writes an ordinary user's spool file for crontab(1).

use std::rc::Rc;

use anyhow::{Result, bail};

use super::Daemon;
use super::server::Peer;
use crate::control::crontab::CrontabRequest;

pub async fn answer(
    _daemon: &Rc<Daemon>,
    _peer: &Peer,
    _request: CrontabRequest,
    _socket: &mut tokio::net::UnixStream,
) -> Result<String> {
    bail!("this build has no crontab command")
}
