//! Feeds history from the logs. Nothing does that ahead of need: whoever has a question first reads what is new.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{History, Turn};
use crate::history;
use crate::model::{Event, Notice};
use crate::state::log::Entry;
use crate::state::{Cursor, StateDir};
use crate::sys::user;

/// Less of the log than this is indexed again sooner than a busy disk syncs, and is left for the next tidying to save.
const WORTH_SAVING: u64 = 2 * super::retention::BACKLOG;

/// An event of a run that never expires, from a file of the event log that has been removed.
#[derive(Serialize, Deserialize)]
#[serde(transparent)]
pub(super) struct Kept(pub Event);

impl Entry for Kept {
    const LOG: &str = "kept";
}

#[derive(Default, Serialize, Deserialize)]
struct Place {
    events: Cursor,
    notices: Cursor,
}

#[derive(Clone, Copy, PartialEq)]
enum Saving {
    Always,
    IfWorthIt,
    Never,
}

/// Asks history, brought up to date. This blocks, and keeps others waiting while `question` runs, which may be more
/// than once. It answers on a full or read-only disk too, and makes no state folder.
pub fn ask<T>(state: &StateDir, question: impl Fn(&History) -> Result<T>) -> Result<T> {
    answer(state, Saving::IfWorthIt, &question)
}

/// The same as [`ask`], but changes nothing on disk.
pub fn peek<T>(state: &StateDir, question: impl Fn(&History) -> Result<T>) -> Result<T> {
    answer(state, Saving::Never, &question)
}

/// Changes history, brought up to date.
pub(super) fn change<T>(state: &StateDir, work: impl Fn(&History) -> Result<T>) -> Result<T> {
    stored(state, &Turn::take(state)?, Saving::Always, &work)
}

fn answer<T>(state: &StateDir, saving: Saving, question: &impl Fn(&History) -> Result<T>) -> Result<T> {
    state.verify()?;
    let exists = |path: PathBuf| fs::exists(&path).with_context(|| format!("cannot read {}", path.display()));
    // Files that root made in a user's folder would lock that user out of them.
    let is_guest = user::uid() == 0 && fs::metadata(state.log_dir()).is_ok_and(|folder| folder.uid() != 0);
    let saving = if is_guest || !exists(state.log_dir())? { Saving::Never } else { saving };
    if (saving != Saving::Never || exists(state.join(history::FILE))?)
        && let Ok(turn) = Turn::take(state)
        && let Ok(answer) =
            stored(state, &turn, saving, question).or_else(|_| stored(state, &turn, Saving::Never, question))
    {
        return Ok(answer);
    }
    fed(state, &History::in_memory()?, Saving::Never, question)
}

fn stored<T>(state: &StateDir, turn: &Turn, saving: Saving, work: &impl Fn(&History) -> Result<T>) -> Result<T> {
    let attempt = || fed(state, &turn.open()?, saving, work);
    match attempt() {
        Err(error) if history::is_damage(&error) && saving != Saving::Never => turn.discard()?,
        result => return result,
    }
    attempt()
}

/// Adds what is new in the logs and does the work, in one transaction.
fn fed<T>(state: &StateDir, history: &History, saving: Saving, work: &impl Fn(&History) -> Result<T>) -> Result<T> {
    let place = history.place::<Place>()?;
    let is_new = place.is_none();
    let mut place = place.unwrap_or_default();
    let unread = place.events.unread::<Event>(state) + place.notices.unread::<Notice>(state);
    let save = saving == Saving::Always || saving == Saving::IfWorthIt && (is_new || unread >= WORTH_SAVING);
    if save { history.begin() } else { history.begin_unsaved() }?;
    if is_new {
        read(state, &mut Cursor::default(), |Kept(event)| history.add_event(&event))?;
    }
    read(state, &mut place.events, |event| history.add_event(&event))?;
    read(state, &mut place.notices, |notice| history.add_notice(&notice))?;
    let result = work(history)?;
    if save {
        history.commit(&place)?;
    }
    Ok(result)
}

fn read<E: Entry>(state: &StateDir, cursor: &mut Cursor, add: impl Fn(E) -> Result<()>) -> Result<()> {
    let mut result = Ok(());
    cursor.read(state, |entry| {
        if result.is_ok() {
            result = add(entry);
        }
    });
    result
}
