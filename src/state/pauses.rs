//! The jobs that are paused, in `pauses.json`, and a copy of the fleet's pause for when its store is away.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::dir::StateDir;
use super::snapshot::Snapshot;
use crate::model::{FleetPause, Name, Pause};

const FILE: &str = "pauses.json";
const FLEET_FILE: &str = "fleet-pause.json";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    pauses: BTreeMap<Name, Pause>,
}

pub fn load(state: &StateDir) -> Result<BTreeMap<Name, Pause>> {
    let stored = state.load(FILE).map_err(|error| anyhow!("{error:#}; removing the file resumes every job"))?;
    let Some(Stored { version, pauses }) = stored else { return Ok(BTreeMap::new()) };
    ensure!(version == VERSION, "{} was written by a later version of solocron", state.join(FILE).display());
    Ok(pauses)
}

/// Pauses these jobs, or with no pause resumes them, and returns all pauses as they then stand.
pub fn change<'a>(
    state: &StateDir,
    jobs: impl IntoIterator<Item = &'a Name>,
    pause: Option<&Pause>,
) -> Result<BTreeMap<Name, Pause>> {
    update(state, |pauses| {
        for job in jobs {
            match pause {
                Some(pause) => pauses.insert(job.clone(), pause.clone()),
                None => pauses.remove(job),
            };
        }
    })
}

/// Moves each pause from the first name of a pair to the second.
pub fn rename<'a>(state: &StateDir, renames: impl Iterator<Item = (&'a Name, &'a Name)>) -> Result<()> {
    let mut renames = renames.peekable();
    if renames.peek().is_none() || !state.join(FILE).exists() {
        return Ok(());
    }
    let moved = update(state, |pauses| {
        for (from, to) in renames {
            if let Some(pause) = pauses.remove(from) {
                pauses.insert(to.clone(), pause);
            }
        }
    });
    moved.map(drop)
}

fn update(state: &StateDir, change: impl FnOnce(&mut BTreeMap<Name, Pause>)) -> Result<BTreeMap<Name, Pause>> {
    let lock = state.open(&state.join("pauses.lock"))?;
    lock.lock()?;
    let mut pauses = load(state)?;
    change(&mut pauses);
    pauses.retain(|_, pause| pause.is_active_at(Timestamp::now()));
    prepare(state, &pauses).save()?;
    Ok(pauses)
}

/// This does no I/O.
pub fn prepare(state: &StateDir, pauses: &BTreeMap<Name, Pause>) -> Snapshot {
    Snapshot::of(state, FILE, &Stored { version: VERSION, pauses: pauses.clone() })
}

#[derive(Serialize, Deserialize)]
struct StoredFleetPause {
    version: u32,
    #[serde(flatten)]
    pause: FleetPause,
}

pub fn load_fleet(state: &StateDir) -> Result<Option<FleetPause>> {
    let stored = state.load(FLEET_FILE).map_err(|error| anyhow!("{error:#}; the file can be removed"))?;
    Ok(stored.map(|stored: StoredFleetPause| stored.pause))
}

/// This does no I/O.
pub fn prepare_fleet(state: &StateDir, pause: Option<&FleetPause>) -> Snapshot {
    match pause {
        Some(pause) => Snapshot::of(state, FLEET_FILE, &StoredFleetPause { version: VERSION, pause: pause.clone() }),
        None => Snapshot::removal(state, FLEET_FILE),
    }
}
