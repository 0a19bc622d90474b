//! Reads and writes an ordinary user's spool file for crontab(1), which therefore needs no setuid or setgid bit.

use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::User;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::server::Peer;
use super::{Daemon, offload};
use crate::control::crontab::CrontabRequest;
use crate::control::{self, Frame, LARGEST_MESSAGE, Request};
use crate::host::spool::Spool;
use crate::model::{Level, Stream};
use crate::table::crontabs;

const PATIENCE: Duration = Duration::from_secs(10);

pub async fn answer(
    daemon: &Rc<Daemon>,
    peer: &Peer,
    request: CrontabRequest,
    socket: &mut UnixStream,
) -> Result<String> {
    let (sources, uid) = (daemon.options.sources.clone(), peer.uid);
    ensure!(sources.system, "the daemon does not run users' crontabs; root must start it with --system");
    let for_layout = sources.clone();
    let spool = offload(move || {
        let user = User::from_uid(uid.into())?.with_context(|| format!("your uid {uid} has no account"))?;
        let spool = Spool::of(&crontabs::layout(&for_layout), user)?;
        spool.ensure_allowed().map(|()| spool)
    });
    let spool = spool.await?;
    let name = spool.user.name.clone();
    let verb = match request {
        CrontabRequest::List => {
            if let Some(bytes) = offload(move || spool.read()).await? {
                for piece in bytes.chunks(LARGEST_MESSAGE).chain([&[][..]]) {
                    send(socket, piece).await?;
                }
            }
            return Ok(String::new());
        }
        CrontabRequest::Install => {
            send(socket, &[]).await?;
            let Frame::<Request>::Output(_, bytes) = timeout(PATIENCE, control::read_async(socket)).await?? else {
                bail!("a crontab was expected");
            };
            offload(move || crontabs::install(&sources, &spool, &bytes)).await?;
            "installed a"
        }
        CrontabRequest::Remove => {
            if !offload(move || spool.remove()).await? {
                return Ok(String::new());
            }
            send(socket, &[]).await?;
            "removed their"
        }
    };
    daemon.notice(Level::Info, None, format!("user {name} {verb} crontab"));
    // The change is in force when crontab(1) returns.
    daemon.reload().await;
    Ok(String::new())
}

async fn send(socket: &mut UnixStream, bytes: &[u8]) -> Result<()> {
    Ok(timeout(PATIENCE, socket.write_all(&control::encode_output(Stream::Stdout, bytes))).await??)
}
