//! The data behind the status page, from history and the runs' output. All of it blocks.

use std::collections::VecDeque;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::View;
use crate::history::why::{self, Subject};
use crate::history::{self, Class, Density, History, Selection};
use crate::model::{Event, EventKind, Health, JobStatus, Outcome, RunId, Status, Table};
use crate::schedule::Zone;
use crate::state::StateDir;
use crate::state::output::{Piece, Reader};
use crate::sys::hostname;

/// How many jobs the page shows at a time.
const ROWS: usize = 50;
/// A job with more events than this in view is drawn by how many fall in each of `PARTS` parts.
const MOST_EVENTS: u32 = 600;
const PARTS: u32 = 120;
/// How much of the beginning of a run's output is shown, and of its end.
const SHOWN: usize = 128 << 10;

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    status: &'a JobStatus,
    in_trouble: bool,
    events: Vec<Event>,
    density: Vec<Density>,
}

/// `status` has every job that the view's filter matches. All are counted, and one page of them is drawn.
pub fn timeline(state: &StateDir, status: Status, view: &View) -> Result<String> {
    let shown = || status.jobs.iter().skip(view.skip).take(ROWS);
    let rows: Vec<Row> = history::ask(state, |history| shown().map(|job| row(history, job, view)).collect())?;
    let in_trouble = status.jobs.iter().filter(|job| is_in_trouble(job)).count();
    let errors = status.daemon.problems.iter().filter(|problem| problem.is_error()).map(ToString::to_string);
    let errors: Vec<String> = status.daemon.faults.iter().cloned().chain(errors).take(10).collect();
    let page = json!({
        "host": hostname(), "since": status.daemon.since, "errors": errors, "now": Timestamp::now(),
        "from": view.from, "until": view.until, "parts": PARTS, "rows": ROWS, "jobs": rows,
        "total": status.jobs.len(), "in_trouble": in_trouble,
    });
    Ok(page.to_string())
}

/// Whether a job is being kept from running, or its last run failed and no other has started.
fn is_in_trouble(job: &JobStatus) -> bool {
    let has_failed = |event: &Event| matches!(&event.kind, EventKind::Exit(exit) if exit.outcome != Outcome::Success);
    job.blocked.is_some() || job.running.is_empty() && job.last_exit.as_ref().is_some_and(has_failed)
}

fn row<'a>(history: &History, status: &'a JobStatus, view: &View) -> Result<Row<'a>> {
    let (job, View { from, until, .. }) = (&status.job, view);
    let in_trouble = is_in_trouble(status);
    let in_view = Selection::of(Some(job), Class::ALL).between(*from, *until);
    if history.before_latest(in_view, MOST_EVENTS)?.is_some() {
        return Ok(Row {
            status,
            in_trouble,
            events: Vec::new(),
            density: history.density(job, *from, *until, PARTS)?,
        });
    }
    let mut events = history.latest(in_view, MOST_EVENTS)?;
    // What reaches into the view is logged after it: a run when it ends, and missed slots when they are noticed.
    for classes in [Class::EXITS, &[Class::Skipped], &[Class::Start]] {
        events.extend(history.earliest(Selection::of(Some(job), classes).between(*until, Timestamp::MAX), 1)?.0);
    }
    Ok(Row { status, in_trouble, events, density: Vec::new() })
}

pub fn run(state: &StateDir, table: &Table, daemon: Health, run: RunId) -> Result<Option<String>> {
    let found = history::ask(state, |history| {
        let Some(Event { job: name, .. }) = history.run(run)?.pop() else { return Ok(None) };
        let zone = table.job(&name).map_or_else(|| Zone::host().unwrap_or_default(), |job| job.timing.timezone.clone());
        let subject = Subject {
            name,
            zone,
            plan: None,
            status: None,
            daemon: daemon.clone(),
            horizon: None,
            now: Timestamp::now(),
        };
        Ok(Some((why::explain_run(history, &subject, run)?, subject.name)))
    })?;
    let Some((answer, job)) = found else { return Ok(None) };
    let holder = answer.events.iter().rev().find_map(|event| match &event.kind {
        EventKind::Queue { holder, .. } => holder.run,
        EventKind::Skip(skip) => skip.holder.as_ref().filter(|holder| holder.host.as_deref() == Some(hostname()))?.run,
        _ => None,
    });
    let output = Reader::open(state, run).ok().map(ends).transpose()?;
    Ok(Some(json!({ "job": job, "run": run, "answer": answer, "holder": holder, "output": output }).to_string()))
}

#[derive(Serialize)]
struct Output {
    head: String,
    omitted_bytes: u64,
    tail: String,
}

fn ends(mut reader: Reader) -> Result<Output> {
    let (mut head, mut tail, mut omitted_bytes) = (Vec::new(), VecDeque::new(), 0);
    while let Some(piece) = reader.read()? {
        match piece {
            Piece::Bytes(bytes) if omitted_bytes == 0 && head.len() < SHOWN => head.extend(bytes),
            Piece::Bytes(bytes) => {
                tail.extend(bytes);
                omitted_bytes += tail.drain(..tail.len().saturating_sub(SHOWN)).len() as u64;
            }
            Piece::Gap(bytes) => omitted_bytes += bytes + std::mem::take(&mut tail).len() as u64,
        }
    }
    if omitted_bytes == 0 {
        head.extend(std::mem::take(&mut tail));
    }
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Ok(Output { head: text(&head), omitted_bytes, tail: text(tail.make_contiguous()) })
}
