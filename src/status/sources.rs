//! The two places from which a command gets the status.

use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::fleet::add_fleet_state;
use super::jobs::assemble;
use crate::control::{Client, Frame, Reply, Request};
use crate::crontab::edits;
use crate::engine::{Engine, Input, Now};
use crate::model::{Health, Job, Name, Problem, Status, unknown_job};
use crate::run;
use crate::state::checkpoint::{self, Restored};
use crate::state::{StateDir, pauses};
use crate::sys::clock::uptime;
use crate::sys::{hostname, random_generator};
use crate::table::{InvalidTable, Loaded};

/// Asks a daemon, with [`Request::Status`] or, for its health alone, [`Request::Health`].
pub fn from_daemon(daemon: &Client, request: &Request) -> Result<Status> {
    let mut status = Status::default();
    daemon.ask(request, |frame| match frame {
        Frame::Message(Reply::Health(health)) => status.daemon = health,
        Frame::Message(Reply::Job(job)) => status.jobs.push(*job),
        _ => {}
    })?;
    Ok(status)
}

/// The status of one job or of all, with no daemon. It restores an engine as a starting daemon would, and writes nothing.
pub fn from_state_folder(state: &StateDir, mut loaded: Loaded, name: Option<&Name>) -> Result<Status> {
    if loaded.rejected {
        return Err(InvalidTable(loaded.problems).into());
    }
    edits::follow_last_daemon(state, &mut loaded.table);
    let table = Arc::new(loaded.table);
    let Restored { ledger, warning, .. } = checkpoint::restore(state)?;
    let mut engine = Engine::new(table.clone(), ledger, hostname(), random_generator());
    let now = Now { wall: Timestamp::now(), uptime: uptime() };
    engine.step(now, Input::Pauses(pauses::load(state)?));
    engine.step(now, Input::FleetPause(pauses::load_fleet(state)?));
    for orphan in run::orphaned_runs(state, &table, engine.ledger().later_names())?.values() {
        engine.step(now, orphan.adoption());
    }
    let wanted = |job: &Job| name.is_none_or(|name| *name == job.name);
    let jobs: Vec<Arc<Job>> = table.jobs.iter().filter(|job| wanted(job)).cloned().collect();
    let mut problems = loaded.problems;
    problems.extend(warning.map(|warning| Problem::warning(state.root(), warning)));
    let health = Health { problems, ..Health::default() };
    let mut status = assemble(&engine, health, wanted);
    status.include_removed(|job| name.is_none_or(|name| *name == job.job));
    if let (Some(_), [job]) = (name, &jobs[..]) {
        status.show_command(job);
    }
    match name {
        Some(name) if status.jobs.is_empty() => Err(unknown_job(name, table.jobs.iter().map(|job| &job.name))),
        _ => Ok(add_fleet_state(&table, &jobs, status)),
    }
}
