//! The event log and the daemon's own log: their files, and appending to them.
//!
//! The process in which an event happens appends it with one write, so writers need no lock and no daemon.

use std::collections::BTreeMap;
use std::fs::{self, Metadata};
use std::io::{self, Write};
use std::os::unix::fs::{DirEntryExt, FileExt};

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing_appender::rolling::{RollingFileAppender, Rotation};

use super::dir::StateDir;
use crate::model::{Event, Notice};

/// A kind of line, kept in `log/LOG.YYYY-MM-DD.jsonl` by the UTC date.
pub trait Entry: Serialize + DeserializeOwned {
    const LOG: &str;
}

impl Entry for Event {
    const LOG: &str = "events";
}

impl Entry for Notice {
    const LOG: &str = "daemon";
}

pub fn append<E: Entry>(state: &StateDir, entry: &E) -> Result<()> {
    let write = || {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        state.verify()?;
        // Opened for each line: an appender that is kept would go on writing to a file that has been deleted.
        let log =
            RollingFileAppender::builder().rotation(Rotation::DAILY).filename_prefix(E::LOG).filename_suffix("jsonl");
        let written = log.build(state.log_dir()).map_err(io::Error::other)?.write(&line)?;
        if written < line.len() {
            blank_out::<E>(state, &line[..written])?;
            return Err(io::Error::from_raw_os_error(libc::ENOSPC));
        }
        Ok(())
    };
    write().with_context(|| format!("cannot write to the log in {}", state.log_dir().display()))
}

/// Overwrites with blanks the part of a line that a full disk took, so that the next line is valid JSON. Cutting the
/// file short instead could cut off another writer's line.
fn blank_out<E: Entry>(state: &StateDir, fragment: &[u8]) -> io::Result<()> {
    let newest = files::<E>(state).into_iter().max_by_key(|(_, found)| found.modified().ok());
    let Some((name, found)) = newest.filter(|_| !fragment.is_empty()) else { return Ok(()) };
    let (file, start) = (state.open(&state.log_dir().join(name))?, found.len().saturating_sub(fragment.len() as u64));
    let mut tail = vec![0; fragment.len()];
    file.read_exact_at(&mut tail, start)?;
    if tail == fragment { file.write_all_at(&vec![b' '; fragment.len()], start) } else { Ok(()) }
}

/// A log's files by name, which is oldest first.
pub fn files<E: Entry>(state: &StateDir) -> BTreeMap<String, Metadata> {
    let names = || -> BTreeMap<String, u64> {
        let entries = state.verify().and_then(|()| fs::read_dir(state.log_dir())).into_iter().flatten().flatten();
        let named = entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.ino())));
        named.filter(|(name, _)| name.starts_with(E::LOG) && name.ends_with(".jsonl")).collect()
    };
    let mut listed = names();
    loop {
        let found = |name: &String| Some((name.clone(), fs::symlink_metadata(state.log_dir().join(name)).ok()?));
        let files = listed.keys().filter_map(found).collect();
        // A file that was renamed meanwhile would be missing, and so be read again from its start.
        let listed_again = names();
        if listed_again == listed {
            return files;
        }
        listed = listed_again;
    }
}
