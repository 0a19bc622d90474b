//! Which table the last daemon in a state folder ran, in `table.json`, for commands that are given no `-c`.

use serde::{Deserialize, Serialize};

use super::dir::StateDir;
use crate::model::{Retention, Sources};

#[derive(Serialize, Deserialize)]
pub struct LastTable {
    pub sources: Sources,
    pub retention: Retention,
    /// The daemon's environment named a store.
    #[serde(default)]
    pub store_in_env: bool,
    /// Neither a job of the table nor its `[defaults]` had a store.
    #[serde(default)]
    pub has_no_store: bool,
}

impl LastTable {
    const FILE: &str = "table.json";

    pub fn load(state: &StateDir) -> Option<Self> {
        state.load(Self::FILE).ok().flatten()
    }

    pub fn save(&self, state: &StateDir) -> anyhow::Result<()> {
        state.save(Self::FILE, self)
    }
}
