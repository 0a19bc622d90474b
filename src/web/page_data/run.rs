//! The run that is open on the page: what happened to it, its neighbours, and its output.

use std::sync::Arc;

use anyhow::{Result, bail};
use jiff::Timestamp;
use serde_json::json;

use super::output::{self, Output};
use super::run_list::{Direction, listed_classes, runs_beside};
use super::waits::waits_of;
use super::zone;
use crate::history::why::{self, JobInfo, Timing};
use crate::history::{self, History};
use crate::model::{Event, EventKind, Health, Job, Name, RunId, Table};
use crate::state::StateDir;
use crate::sys::hostname;
use crate::web::fleet_cache::FleetCache;

pub struct RunQuery {
    pub run: RunId,
    /// A store is asked by job, so without this another host's run is found only while the page shows it.
    pub job: Option<Name>,
    /// Its neighbours are the nearest runs that did not succeed.
    pub only_unsuccessful: bool,
    pub zone: String,
}

/// One run as JSON. None if history does not have it.
pub fn run(
    state: &StateDir,
    cache: &mut FleetCache,
    table: &Arc<Table>,
    daemon: Health,
    query: &RunQuery,
) -> Result<Option<String>> {
    let run = query.run;
    let own = history::query(state, |history| history.run(run))?.pop().map(|event| event.job);
    let is_own = own.is_some();
    let Some(name) = own.or_else(|| cache.job_of(run)).or(query.job.clone()) else { return Ok(None) };
    let job = table.job(&name).map(Arc::as_ref);
    let info = JobInfo {
        name: name.clone(),
        zone: zone::chosen(&query.zone),
        timing: job.map(|job| timing_of(job, table)),
        // The page shows no part of a command.
        wrappers: Vec::new(),
        status: None,
        daemon,
        horizon: None,
        uncertain_until: None,
        left_to_cron_until: None,
        now: Timestamp::now(),
        is_for_other_user: false,
    };
    let fleet = cache.opened(table, &name);
    let neighbour = |history: &History, events: &[Event], direction| -> Result<Option<RunId>> {
        let runs = runs_beside(history, &name, listed_classes(query.only_unsuccessful), events, direction, 1)?;
        Ok(runs.first().map(|events| events[0].run))
    };
    let (answer, previous, next) = fleet.query(state, |history| {
        let answer = why::explain_run(history, fleet, &info, run)?;
        let previous = neighbour(history, &answer.events, Direction::Earlier)?;
        let next = neighbour(history, &answer.events, Direction::Later)?;
        Ok((answer, previous, next))
    })?;
    let events = &answer.events;
    let Some(last) = events.last() else {
        if let Some(error) = fleet.error_of(&name) {
            bail!("this host has no such run, and the store cannot be asked: {error}");
        }
        return Ok(None);
    };
    let host = (!is_own).then_some(last.host.as_str());
    let output = match host {
        None => Output::from_disk(state, run)?,
        Some(_) => Output::from_pieces(cache.output(table, &name, run).into_iter().flatten().map(Ok))?,
    };
    let opened = json!({
        "job": name,
        "run": run,
        "host": host,
        "has_store": job.is_some_and(Job::has_store),
        "answer": answer,
        "waits": waits_of(events),
        "holder": blocking_run(events),
        "previous": previous,
        "next": next,
        "output": output,
        "no_output": output.is_none().then(|| output::explain_absence(events, job)),
    });
    Ok(Some(opened.to_string()))
}

fn timing_of(job: &Job, table: &Table) -> Timing {
    let heads = table.chain_heads(job).into_iter().map(|head| head.name.clone());
    Timing {
        schedules: job.schedules.to_vec(),
        after: job.timing.after.clone(),
        chain_heads: heads.filter(|head| *head != job.name).collect(),
        enabled: job.timing.enabled,
        jitter: job.jitter_on(hostname()),
    }
}

/// The run that held this one's lock, with its job.
fn blocking_run(events: &[Event]) -> Option<serde_json::Value> {
    events.iter().rev().find_map(|event| {
        let holder = match &event.kind {
            EventKind::Queue { holder, .. } => holder,
            EventKind::Skip(skip) => skip.holder.as_ref()?,
            _ => return None,
        };
        Some(json!({ "run": holder.run?, "job": holder.job }))
    })
}
