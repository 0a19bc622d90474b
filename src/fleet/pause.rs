//! Pauses and resumes jobs, in their stores and on this host.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use crate::model::{FleetPause, Job, Name, Pause, Table};
use crate::state::{StateDir, pauses};
use crate::store::{self, Keys, Session};

/// Each daemon looks at its store at least this often, unless thousands of runs are unsettled.
pub const MAX_VIEW_INTERVAL: Duration = Duration::from_secs(2);

/// This host's pauses as they stand after a change.
pub struct Pauses {
    pub jobs: BTreeMap<Name, Pause>,
    pub fleet: Option<FleetPause>,
}

/// Pauses jobs, or resumes them if `pause` is None. `is_all` is for `--all` from a user who may pause every job.
///
/// The pause of a job with a store is kept there alone, so that any host can lift it. So is `--all`, if there is a store.
pub fn set(state: &StateDir, table: &Table, jobs: &[Arc<Job>], is_all: bool, pause: Option<&Pause>) -> Result<Pauses> {
    let known = pauses::load_fleet(state)?;
    let (mut fleet, mut has_store, mut is_fleet_changed) = (known.clone(), false, false);
    let mut chosen = store::group_by_store(jobs);
    for (key, of_store) in store::group_by_store(&table.jobs) {
        let own = chosen.remove(&key).unwrap_or_default();
        let changes_fleet = is_all || pause.is_none() && (!own.is_empty() || known.is_some());
        if own.is_empty() && !changes_fleet {
            continue;
        }
        let Some(store) = store::Store::of(&of_store[0])? else { continue };
        let mut session = Session::new(store)?.with_retries();
        // Hosts of 0.1.0 know only these.
        let keys: Vec<Keys> = own.iter().map(|job| Keys { job: Some(job.name.clone()), ..Keys::default() }).collect();
        for result in session.update_each(&keys, |_, records| records.set_pause(pause))? {
            result?;
        }
        if changes_fleet {
            let (is_changed, after) = session.update(Keys { changes_fleet, ..Keys::default() }, |records| {
                let before = records.fleet.pause.clone();
                match is_all {
                    true => records.set_fleet_pause(pause),
                    false => records.resume_in_fleet(jobs.iter().map(|job| &job.name)),
                }
                (before != records.fleet.pause, records.fleet_pause())
            })?;
            (fleet, has_store, is_fleet_changed) = (after, true, is_fleet_changed || is_changed);
        }
    }
    // A job with a store is resumed here too, since it may have been paused on this host before it had a store.
    let is_local = |job: &&Arc<Job>| pause.is_none() || !job.has_store() && !has_store;
    let local = pauses::change(state, jobs.iter().filter(is_local).map(|job| &job.name), pause)?;
    if fleet != known {
        pauses::prepare_fleet(state, fleet.as_ref()).save()?;
    }
    if is_fleet_changed && table.jobs.iter().any(|job| !job.has_store()) {
        // Such jobs ask no store before they start, so the other hosts must have looked before this returns.
        std::thread::sleep(MAX_VIEW_INTERVAL + MAX_VIEW_INTERVAL / 4);
    }
    Ok(Pauses { jobs: local, fleet })
}
