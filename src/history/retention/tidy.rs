//! One pass of tidying: brings history up to date, and removes what has expired or does not fit.
//!
//! Events and output are each guaranteed half of the room, and may use what the other leaves. Of each, the oldest is
//! removed first. A job's last runs are removed only when nothing else is left to remove, and a live run never is.
//! Nothing is removed that solocron did not make, and never a lock file.

use std::fs::TryLockError;

use anyhow::{Context, Result};

use super::due::{self, TidyRecord};
use super::events::{self, EventTrimmer, UnreadLogs};
use super::pass::Pass;
use super::{log_files, other_files, outputs, space};
use crate::history::index;
use crate::model::Retention;
use crate::run::Cgroups;
use crate::state::StateDir;

/// The exit status of `solocron tidy` for [`Tidied::ExceptUnread`].
pub const EXIT_UNREAD_LOGS: u8 = 75;

#[derive(PartialEq)]
pub enum Tidied {
    Fully,
    /// More could be removed once the daemon has saved its cursors in the log.
    ExceptUnread,
}

/// Does nothing while another process is tidying, or if there is no state folder.
pub fn tidy(state: &StateDir, retention: Retention, unread: UnreadLogs) -> Result<Tidied> {
    if !state.log_dir().exists() {
        return Ok(Tidied::Fully);
    }
    let lock = state.open(&state.join("tidy.lock")).context("cannot use the state folder")?;
    if let Err(TryLockError::WouldBlock) = lock.try_lock() {
        return Ok(Tidied::Fully);
    }
    Cgroups::find().remove_stale();
    let horizon = due::horizon(state);
    let limit = space::limit(state, retention);
    log_files::rotate_large(state, limit / 32);
    let record = TidyRecord::new(state, retention, horizon);
    let pass = Pass::new(state, record.time, record.time - retention.keep_history);
    let mut trimmer = EventTrimmer { pass, unread, has_found_unread: false, horizon };
    let trimmed = trim_all(&mut trimmer, limit - space::headroom(limit));
    // Saved after a failure too, or every `solocron lock` would try again.
    let saved = TidyRecord { horizon: trimmer.horizon, ..record }.save(state);
    trimmed.and(saved)?;
    Ok(if trimmer.has_found_unread { Tidied::ExceptUnread } else { Tidied::Fully })
}

/// Shares out `limit`, and trims each part of the folder to its share.
fn trim_all(trimmer: &mut EventTrimmer, limit: u64) -> Result<()> {
    let state = trimmer.pass.state;
    let update_index = || index::change(state, |_| Ok(()));
    // This fails on a full disk, and is then tried again once there is room.
    let is_indexed = update_index().is_ok();
    let other_size = other_files::trim(&trimmer.pass, limit / 4);
    // At least a quarter, so that what someone else has put in the folder does not cost all history.
    let room = limit.saturating_sub(other_size).max(limit / 4);
    let output_size = outputs::trim(&mut trimmer.pass, room.saturating_sub(events::size(state)).max(room / 2))?;
    trimmer.trim(room.saturating_sub(output_size).max(room / 2))?;
    if !is_indexed {
        update_index()?;
    }
    Ok(())
}
