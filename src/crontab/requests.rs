//! Reads and writes an ordinary user's spool file for crontab(1), which therefore needs no setuid or setgid bit.

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::User;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::collector::layout;
use super::host::spool::Spool;
use super::install::install;
use crate::control::{self, CrontabRequest, Frame, MAX_MESSAGE_BYTES, Request};
use crate::model::Sources;
use crate::sys::thread::run_blocking;

/// Answers a request on the daemon's socket from the user `uid`. Returns a message if the crontab has changed.
pub async fn answer_request(
    sources: Sources,
    uid: u32,
    request: CrontabRequest,
    socket: &mut UnixStream,
) -> Result<Option<String>> {
    ensure!(sources.system, "the daemon does not run users' crontabs; root must start it with --system");
    let for_layout = sources.clone();
    let spool = run_blocking(move || {
        let user = User::from_uid(uid.into())?.with_context(|| format!("your uid {uid} has no account"))?;
        let spool = Spool::of(&layout(&for_layout), user)?;
        spool.ensure_allowed()?;
        anyhow::Ok(spool)
    });
    let spool = spool.await?;
    let name = spool.user.name.clone();
    let verb = match request {
        CrontabRequest::List => {
            if let Some(bytes) = run_blocking(move || spool.read()).await? {
                // The empty piece at the end tells an empty crontab from none.
                for piece in bytes.chunks(MAX_MESSAGE_BYTES).chain([&[][..]]) {
                    control::send_output(socket, piece).await?;
                }
            }
            return Ok(None);
        }
        CrontabRequest::Install => {
            // Empty output tells the client to send the crontab.
            control::send_output(socket, &[]).await?;
            let Frame::<Request>::Output(_, bytes) =
                timeout(control::CLIENT_TIMEOUT, control::read_async(socket)).await??
            else {
                bail!("a crontab was expected");
            };
            run_blocking(move || install(&sources, &spool, &bytes)).await?;
            "installed a"
        }
        CrontabRequest::Remove => {
            if !run_blocking(move || spool.remove()).await? {
                return Ok(None);
            }
            // Empty output tells the client that there was a crontab.
            control::send_output(socket, &[]).await?;
            "removed their"
        }
    };
    Ok(Some(format!("user {name} {verb} crontab")))
}
