//! The saved ledger, in `ledger.json`, with the position in the event log that it has reached.

use std::io;

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::dir::StateDir;
use super::follower::Follower;
use super::snapshot::Snapshot;
use super::unlogged;
use crate::engine::Ledger;
use crate::model::{Event, Trigger};
use crate::sys::proc::{self, Process};

pub const FILE: &str = "ledger.json";
const VERSION: u32 = 1;
/// How much of the log's end is read when no ledger has been saved.
const RECENT_BYTES: u64 = 1 << 20;

/// The parameters are owned types for loading, and references for saving.
#[derive(Serialize, Deserialize)]
struct Checkpoint<C, L> {
    version: u32,
    cursor: C,
    ledger: L,
}

pub struct Restored {
    /// It is up to date with the log.
    pub ledger: Ledger,
    /// For the events to come.
    pub follower: Follower,
    /// Set if the saved ledger could not be used.
    pub warning: Option<String>,
}

/// Loads the ledger and applies the events logged since it was saved. This writes nothing.
pub fn restore(state: &StateDir) -> io::Result<Restored> {
    let mut restored = match state.load::<Checkpoint<Cursor, Ledger>>(FILE) {
        Ok(Some(Checkpoint { version: VERSION, cursor, mut ledger })) => {
            ledger.mark_runs_between_attempts();
            catch_up(state, ledger, cursor.saved_in(&state.join(FILE)))?
        }
        Ok(None) => catch_up(state, Ledger::default(), Cursor::near_end::<Event>(state, RECENT_BYTES)?)?,
        Ok(Some(_)) => rebuild(state, format!("{} is from a later version", state.join(FILE).display()))?,
        Err(error) => rebuild(state, format!("{error:#}"))?,
    };
    if let Some(time) = unlogged::last_time(state)? {
        restored.ledger.note_unlogged_start(time);
    }
    Ok(restored)
}

fn catch_up(state: &StateDir, mut ledger: Ledger, mut cursor: Cursor) -> io::Result<Restored> {
    cursor.read(state, |event| {
        ledger.apply(&event);
    })?;
    Ok(Restored { ledger, follower: Follower::resume(state, cursor), warning: None })
}

/// Makes a ledger from the whole log.
fn rebuild(state: &StateDir, cause: String) -> io::Result<Restored> {
    let (mut ledger, mut cursor) = (Ledger::default(), Cursor::default());
    let booted = Process::of(1).map(|init| init.since());
    let mut has_run_boot_jobs = false;
    cursor.read(state, |event: Event| {
        has_run_boot_jobs |= event.trigger == Trigger::Boot && booted.is_some_and(|booted| event.time >= booted);
        ledger.rebuild_with(&event);
    })?;
    if has_run_boot_jobs {
        ledger.note_boot_jobs_ran(proc::container_boot_id());
    }
    let warning =
        format!("{cause}; the ledger is rebuilt from the event log, and a job with no slot there counts as new");
    Ok(Restored { ledger, follower: Follower::resume(state, cursor), warning: Some(warning) })
}

/// `cursor` is how far the log's events have been applied to the ledger. This does no I/O.
pub fn prepare(state: &StateDir, ledger: &Ledger, cursor: &Cursor) -> Snapshot {
    Snapshot::with_cursor(state, FILE, &Checkpoint { version: VERSION, cursor, ledger })
}
