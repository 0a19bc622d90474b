//! Lists, measures and rotates the files of the event log and the daemon's log.
//!
//! Writers take no lock, so a file is never truncated or rewritten. A day's file that has grown large is closed
//! instead, by a rename to `LOG.DATE.TIME.jsonl`, and writers begin a new one. Only closed files and past days are
//! removed.

use std::collections::BTreeSet;
use std::fs;
use std::io;
use std::path::PathBuf;

use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;

use super::space;
use crate::history::index::RetainedEvent;
use crate::model::{Event, Notice};
use crate::state::log::{self, file_name};
use crate::state::{Cursor, StateDir};

/// The state files in which the daemon saves how far it has read the event log.
const CURSOR_FILES: [&str; 2] = ["ledger.json", "alerts.json"];

pub struct LogFile {
    pub path: PathBuf,
    pub size: u64,
    /// Everything in it is from before this instant.
    pub end: Timestamp,
    /// A saved cursor has not reached its end, so the daemon's ledger or alerts would miss something if it were
    /// removed.
    pub unread: bool,
}

/// The length of the event log of an instant's day.
pub fn event_log_bytes(state: &StateDir, time: Timestamp) -> u64 {
    fs::metadata(state.log_dir().join(file_name::<Event>(time))).map_or(0, |file| file.len())
}

/// Closes those of today's files that are longer than `max_bytes`.
pub fn rotate_large(state: &StateDir, max_bytes: u64) {
    let now = Timestamp::now();
    for path in [file_name::<Event>(now), file_name::<Notice>(now)].map(|name| state.log_dir().join(name)) {
        if path.metadata().is_ok_and(|file| file.len() > max_bytes) {
            let _ = fs::rename(&path, path.with_extension(format!("{}.jsonl", now.strftime("%H%M%S%6f"))));
        }
    }
}

/// The room that the logs take.
pub fn size(state: &StateDir) -> u64 {
    let logs = [log::files::<Event>(state), log::files::<Notice>(state), log::files::<RetainedEvent>(state)];
    logs.iter().flatten().flatten().map(|(_, file)| space::disk_size(file)).sum()
}

/// The files that are no longer written to, in the order of their ends. After a clock error some end in the future.
pub fn closed(state: &StateDir) -> io::Result<Vec<LogFile>> {
    let unread = unread_files(state)?;
    let now = Timestamp::now();
    let mut files = Vec::new();
    for (file, found) in log::files::<Event>(state)?.into_iter().chain(log::files::<Notice>(state)?) {
        if let Some(end) = end_of(&file).filter(|_| file != file_name::<Event>(now) && file != file_name::<Notice>(now))
        {
            let (size, unread) = (space::disk_size(&found), unread.contains(&file));
            files.push(LogFile { path: state.log_dir().join(file), size, end, unread });
        }
    }
    files.sort_by_key(|file| file.end);
    Ok(files)
}

/// The names of the files that a saved cursor has not read to their end. A damaged state file has read nothing.
fn unread_files(state: &StateDir) -> io::Result<BTreeSet<String>> {
    #[derive(Default, Deserialize)]
    struct Saved {
        cursor: Cursor,
    }
    let mut names = BTreeSet::new();
    for file in CURSOR_FILES {
        let Some(saved) = state.load(file).unwrap_or_else(|_| Some(Saved::default())) else { continue };
        let unread = saved.cursor.saved_in(&state.join(file)).unread::<Event>(state)?;
        names.extend(unread.into_iter().filter(|(_, bytes)| *bytes > 0).map(|(name, _)| name));
    }
    Ok(names)
}

/// The [`LogFile::end`] that a file's name gives. Unlike its modification time, the name survives a backup. None for a
/// name that solocron did not give.
fn end_of(name: &str) -> Option<Timestamp> {
    let (date, time) = match name.split('.').collect::<Vec<_>>()[..] {
        [_, date, _] => (date, Time::MAX),
        [_, date, time, _] => (date, Time::strptime("%H%M%S%f", time).ok()?),
        _ => return None,
    };
    let end = TimeZone::UTC.to_timestamp(date.parse::<Date>().ok()?.to_datetime(time)).ok()?;
    end.checked_add(SignedDuration::from_nanos(1)).ok()
}
