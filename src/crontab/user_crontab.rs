//! The way to one user's crontab: root goes to the spool, and everyone else through the daemon.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::User;

use super::host::spool::Spool;
use super::load;
use crate::control::{self, Client, CrontabRequest, Frame, MAX_MESSAGE_BYTES, PUBLIC_SOCKET, Request};
use crate::model::{Sources, Stream};
use crate::state::{LastTable, StateDir};
use crate::sys::user;

pub struct UserCrontab {
    pub user: User,
    /// Those of root's daemon, as far as they can be known.
    pub sources: Sources,
    state: StateDir,
    /// For root only.
    spool: Option<Spool>,
}

impl UserCrontab {
    pub fn new(state: StateDir, name: Option<&str>) -> Result<Self> {
        let uid = user::uid();
        let user = match name {
            Some(name) => User::from_name(name)?.with_context(|| format!("there is no user {name}"))?,
            None => User::from_uid(uid.into())?.with_context(|| format!("your uid {uid} has no account"))?,
        };
        ensure!(uid == 0 || user.uid.as_raw() == uid, "only root can use -u for another user");
        let last = LastTable::load(&state).map(|last| last.sources);
        let sources = last.filter(|sources| sources.system && uid == 0).unwrap_or_default();
        let spool = (uid == 0).then(|| Spool::of(&load::layout(&sources), user.clone())).transpose()?;
        Ok(Self { user, sources, state, spool })
    }

    pub fn read(&self) -> Result<Option<Vec<u8>>> {
        self.spool.as_ref().map_or_else(|| ask(CrontabRequest::List, None), Spool::read)
    }

    pub fn install(&self, bytes: &[u8]) -> Result<()> {
        let Some(spool) = &self.spool else {
            ensure!(bytes.len() <= MAX_MESSAGE_BYTES, "the crontab is larger than a user's limit of 1 MiB");
            return ask(CrontabRequest::Install, Some(bytes)).map(drop);
        };
        load::install(&self.sources, spool, bytes).inspect(|()| self.reload())
    }

    /// Says whether there was one.
    pub fn remove(&self) -> Result<bool> {
        match &self.spool {
            Some(spool) => spool.remove().inspect(|_| self.reload()),
            None => Ok(ask(CrontabRequest::Remove, None)?.is_some()),
        }
    }

    /// Puts a change in force before the command returns. Failing that, the daemon sees it moments later.
    fn reload(&self) {
        if let Ok(Some(daemon)) = Client::connect(&control::socket_path(&self.state)) {
            let _ = self.sources.system.then(|| daemon.ask(&Request::Reload, drop));
        }
    }
}

/// Returns the output in the answer, if it has any. `body` is sent when the daemon is ready for it.
fn ask(request: CrontabRequest, mut body: Option<&[u8]>) -> Result<Option<Vec<u8>>> {
    let daemon = Client::connect(Path::new(PUBLIC_SOCKET))?.with_context(|| {
        format!(
            "solocron's daemon, which keeps users' crontabs, is not running at {PUBLIC_SOCKET}; ask root to start it"
        )
    })?;
    let mut output: Option<Vec<u8>> = None;
    daemon.ask(&Request::Crontab(request), |frame| {
        if let Frame::Output(_, bytes) = frame {
            output.get_or_insert_default().extend(bytes);
        }
        // If this fails, so does the answer.
        let _ = body.take().map(|body| (&daemon.0).write_all(&control::encode_output(Stream::Stdout, body)));
    })?;
    Ok(output)
}
