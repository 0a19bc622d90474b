//! The file in the state folder that says that a takeover is in effect, and what undoing it has to reverse.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::state::{Snapshot, StateDir};

const FILE: &str = "takeover.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    masked: Vec<String>,
}

/// The units that takeovers have masked, without any that somebody else masked. None if no takeover is in effect.
pub fn load(state: &StateDir) -> Result<Option<Vec<String>>> {
    let Some(record) = state.load::<Record>(FILE)? else { return Ok(None) };
    ensure!(record.version == VERSION, "{FILE} is from a newer solocron");
    Ok(Some(record.masked))
}

pub fn save(state: &StateDir, masked: &[String]) -> Result<()> {
    Snapshot::of(state, FILE, &Record { version: VERSION, masked: masked.to_vec() }).save()
}

pub fn remove(state: &StateDir) -> Result<()> {
    Snapshot::removal(state, FILE).save()
}
