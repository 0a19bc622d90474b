//! What the steps of one pass of tidying share: the age limit, and the runs that must not be removed.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use jiff::Timestamp;

use crate::history::database::History;
use crate::history::index;
use crate::model::{Event, EventKind, Name, RunId};
use crate::run;
use crate::state::StateDir;

/// How many jobs are looked up while the database is locked once. Other processes can use it in between.
const JOBS_PER_BATCH: usize = 100;

pub struct Pass<'a> {
    pub state: &'a StateDir,
    pub now: Timestamp,
    /// What is older than this has expired.
    pub cutoff: Timestamp,
    protected: Option<ProtectedRuns>,
}

pub struct ProtectedRuns {
    /// The runs that never expire, with their job: each job's last runs, and the unfinished ones. Unless they
    /// are live, they are removed if nothing else makes enough room.
    pub retained: HashMap<RunId, Name>,
    /// The runs that are owed, or still have a process. They are never removed.
    pub live: HashSet<RunId>,
}

impl<'a> Pass<'a> {
    pub fn new(state: &'a StateDir, now: Timestamp, cutoff: Timestamp) -> Self {
        Self { state, now, cutoff, protected: None }
    }

    /// They are looked up on first use, since most passes have nothing to remove.
    pub fn protected(&mut self) -> Result<&mut ProtectedRuns> {
        let protected = match self.protected.take() {
            Some(protected) => protected,
            None => ProtectedRuns::find(self.state)?,
        };
        Ok(self.protected.insert(protected))
    }
}

impl ProtectedRuns {
    fn find(state: &StateDir) -> Result<Self> {
        let (names, mut retained) = index::query(state, |history| Ok((history.names()?, unfinished_runs(history)?)))?;
        // The marker in their processes also finds the runs whose runner was killed, or whose start a full disk kept
        // out of the log.
        let live = retained.keys().copied().chain(run::marked_runs()?).collect();
        for names in names.chunks(JOBS_PER_BATCH) {
            let last_runs = index::query(state, |history| {
                names.iter().map(|name| history.last_runs(name)).collect::<Result<Vec<_>>>()
            })?;
            for (name, runs) in names.iter().zip(last_runs) {
                retained.extend(runs.into_iter().map(|run| (run, name.clone())));
            }
        }
        Ok(Self { retained, live })
    }
}

/// The runs that are owed or whose runner is alive, with their job.
pub fn unfinished_runs(history: &History) -> Result<HashMap<RunId, Name>> {
    let is_dead = |latest: &Event| matches!(latest.kind, EventKind::Start { runner, .. } if !runner.is_alive());
    Ok(history.open_runs()?.into_iter().filter(|latest| !is_dead(latest)).map(|it| (it.run, it.job)).collect())
}
