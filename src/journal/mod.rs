//! What is kept in files: the event log, the daemon's own log, runs' output, and pauses.
//!
//! Whoever witnesses an event appends it with one write, so writers need no lock and no daemon.

mod cursor;
pub mod output;
pub mod pauses;

use std::io::{self, Write};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
pub use cursor::{Cursor, files};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing_appender::rolling::{RollingFileAppender, Rotation};

use crate::model::{Event, Notice, StateDir};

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
