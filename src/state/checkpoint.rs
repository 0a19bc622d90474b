//! The saved ledger, in `ledger.json`, with the position in the event log that it has reached.

use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::dir::StateDir;
use super::follower::Follower;
use crate::engine::Ledger;

pub const FILE: &str = "ledger.json";
const VERSION: u32 = 1;

/// The parameters are owned types for loading, and references for saving.
#[derive(Serialize, Deserialize)]
struct Checkpoint<C, L> {
    version: u32,
    cursor: C,
    ledger: L,
}

/// The ledger, brought up to date with the events logged since it was saved, and a follower for the events to come.
/// This writes nothing.
pub fn restore(state: &StateDir) -> (Ledger, Follower) {
    let saved = state.load::<Checkpoint<Cursor, Ledger>>(FILE).ok().flatten().filter(|saved| saved.version == VERSION);
    let (cursor, ledger) = saved.map(|saved| (saved.cursor, saved.ledger)).unzip();
    let (mut ledger, mut follower) = (ledger.unwrap_or_default(), Follower::resume(state, cursor));
    follower.read(|event| {
        ledger.apply(&event);
    });
    (ledger, follower)
}

/// `cursor` is how far the log's events have been applied to the ledger.
pub fn save(state: &StateDir, ledger: &Ledger, cursor: &Cursor) -> anyhow::Result<()> {
    state.save(FILE, &Checkpoint { version: VERSION, cursor, ledger })
}
