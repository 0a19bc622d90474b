//! The jobs that are paused, in `pauses.json`.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::dir::StateDir;
use super::snapshot::Snapshot;
use crate::model::{Name, Pause};

const FILE: &str = "pauses.json";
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
    let lock = state.open(&state.join("pauses.lock"))?;
    lock.lock()?;
    let mut pauses = load(state)?;
    for job in jobs {
        match pause {
            Some(pause) => pauses.insert(job.clone(), pause.clone()),
            None => pauses.remove(job),
        };
    }
    pauses.retain(|_, pause| pause.is_active_at(Timestamp::now()));
    prepare(state, &pauses).save()?;
    Ok(pauses)
}

/// This does no I/O.
pub fn prepare(state: &StateDir, pauses: &BTreeMap<Name, Pause>) -> Snapshot {
    Snapshot::of(state, FILE, &Stored { version: VERSION, pauses: pauses.clone() })
}
