//! What is kept in files: the event log, the daemon's own log, runs' output, and pauses.
//!
//! Whoever witnesses an event appends it with one write, so writers need no lock and no daemon.

mod cursor;
pub mod output;
pub mod pauses;

use std::io::{self, Write};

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
        log.build(state.log_dir()).map_err(io::Error::other)?.write_all(&line)
    };
    write().with_context(|| format!("cannot write to the log in {}", state.log_dir().display()))
}
