//! A daemon's look at its fleet. It costs two small queries while nothing is unsettled, however many jobs there are.

use std::collections::HashMap;

use anyhow::Result;

use crate::model::{Event, Name};
use crate::store::{Keys, Records, Session};

/// How many of a job's settled runs are read at the first look, and at most at a later one.
const MAX_CHAIN_RUNS: u64 = 16;
const MAX_NEW_CHAIN_RUNS: u64 = 500;

pub struct View {
    /// Has the fleet's own record, and the store's clock.
    pub fleet: Records,
    /// The jobs with something unsettled, and their records of runs.
    pub unsettled: Vec<(Name, Records)>,
    /// The same for the jobs in chains, and the events of their newly settled runs, oldest first.
    pub chains: Vec<(Name, Records)>,
    pub chain_events: Vec<Event>,
}

impl View {
    /// `chains` has each job in a chain, with the number of its first run that has not been seen.
    pub fn take(session: &mut Session, chains: &[(Name, Option<u64>)]) -> Result<Self> {
        // As an update, it notices and records that the store has lost its data.
        let fleet = session.update(Keys::default(), |records| records.clone())?;
        let unsettled = session.unsettled_jobs()?;
        let unsettled = read_runs(session, unsettled)?;
        let seen: HashMap<&Name, Option<u64>> = chains.iter().map(|(job, seen)| (job, *seen)).collect();
        let chains = read_runs(session, chains.iter().map(|(job, _)| job.clone()).collect())?;
        let (mut chain_events, mut wanted) = (Vec::new(), Vec::new());
        for (job, Records { runs, .. }) in &chains {
            let from = match seen[job].filter(|seen| *seen <= runs.settled) {
                Some(seen) => seen.max(runs.settled.saturating_sub(MAX_NEW_CHAIN_RUNS)),
                None => {
                    chain_events.extend(runs.unsettled.iter().flat_map(|entry| entry.events.clone()));
                    runs.settled.saturating_sub(MAX_CHAIN_RUNS)
                }
            };
            wanted.push((job.clone(), from..runs.settled));
        }
        chain_events.extend(session.settled_runs(&wanted)?.into_iter().flatten().flat_map(|run| run.events));
        chain_events.sort_by_key(|event| event.time);
        Ok(Self { fleet, unsettled, chains, chain_events })
    }
}

/// A record that cannot be read is left out. Its job's own slots report that.
fn read_runs(session: &mut Session, jobs: Vec<Name>) -> Result<Vec<(Name, Records)>> {
    let records = session.read_each(&jobs.iter().map(Keys::of_runs).collect::<Vec<_>>())?;
    Ok(jobs.into_iter().zip(records).filter_map(|(job, records)| Some((job, records.ok()?))).collect())
}
