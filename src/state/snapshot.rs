//! Saves a state file so that a power cut loses nothing that was saved.
//!
//! It has two steps, so that the daemon can take the snapshot on its own thread and leave the disk to another.

use std::fs;
use std::io;

use anyhow::{Context, Result};
use serde::Serialize;

use super::dir::{StateDir, sync_folder};
use super::{log, unlogged};

/// The contents of a state file, which are not on disk yet. Snapshots of one file must be saved one at a time, in the
/// order in which they were taken.
#[must_use = "nothing is written until it is saved"]
pub struct Snapshot {
    state: StateDir,
    file: &'static str,
    /// None removes the file.
    json: Option<serde_json::Result<Vec<u8>>>,
    has_cursor: bool,
}

impl Snapshot {
    pub fn of(state: &StateDir, file: &'static str, value: &impl Serialize) -> Self {
        Self { state: state.clone(), file, json: Some(serde_json::to_vec(value)), has_cursor: false }
    }

    /// For a value with a position in the log. The log is synced first, so that the position cannot outlast its events.
    pub fn with_cursor(state: &StateDir, file: &'static str, value: &impl Serialize) -> Self {
        Self { has_cursor: true, ..Self::of(state, file, value) }
    }

    pub fn removal(state: &StateDir, file: &'static str) -> Self {
        Self { state: state.clone(), file, json: None, has_cursor: false }
    }

    /// Does all the I/O, and waits for the disk.
    pub fn save(self) -> Result<()> {
        let Self { state, file, json, has_cursor } = self;
        let path = state.join(file);
        let write = || -> io::Result<()> {
            if has_cursor {
                log::sync(&state)?;
                unlogged::prepare(&state);
            }
            match json {
                Some(json) => state.replace(&path, &json?, fs::File::sync_data)?,
                None if !fs::exists(&path)? => return Ok(()),
                None => fs::remove_file(&path)?,
            }
            sync_folder(state.root())
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
