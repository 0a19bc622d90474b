//! `solocron why`: explains why a job did or did not run.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::Serialize;

use super::context::{Context, TableArgs};
use super::screen::{Screen, fold};
use super::{history, job_name, job_stores, print, roots_daemon};
use crate::history::why::{self, Answer, JobInfo};
use crate::history::{FleetHistory, TimeSpan, visibility};
use crate::model::{Name, Table};
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The job, or the name of a lock
    job: String,
    /// A time in the job's zone: 03:00, yesterday 03:00, 2027-01-15 03:00, or RFC 3339 [default: its latest slot]
    #[arg(long, value_name = "TIME", num_args = 1..=4)]
    at: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let context = Context::new(state, &args.table)?;
    if roots_daemon::is_for_roots_history_of(&context, Some(&args.job))? {
        return roots_daemon::forward(&context);
    }
    let name = job_stores::present_name(&context, job_name::resolve_in_history(&context, &args.job)?);
    let table = context.load();
    let health = context.health();
    let status = |name: &Name| context.status(Some(name)).ok()?.jobs.pop();
    let stores = job_stores::find_in(&context, &table, &with_upstreams(&table.table, &name));
    let fleet = FleetHistory::read_for_slots(&stores, &table.table, &name);
    let job = JobInfo::gather(name, &context.state, &context.sources, table, health, status);
    let job = JobInfo { is_for_other_user: context.viewer.is_some(), ..job };
    let mut span = None;
    if !args.at.is_empty() {
        match TimeSpan::parse(&args.at.join(" "), &job.zone, job.now) {
            Ok(parsed) => span = Some(parsed),
            Err(error) => return Ok(history::usage_error(&error)),
        }
    }
    if job.is_absent_from_valid_table() {
        history::check_known(&context, &fleet, &job.name)?;
    }
    let answer = fleet.query(&context.state, |history| why::explain(history, &fleet, &job, span))?;
    if let Some(viewer) = &context.viewer {
        let own = fleet.query(&context.state, |history| visibility::own_events(history, viewer, &answer.events))?;
        ensure!(own.len() == answer.events.len(), "that run is not known to have run as you, so only root can see it");
    }
    let mut screen = Screen::new();
    if args.json {
        print::json(&mut screen.out, &JsonAnswer { job: &job.name, at: span.map(|span| span.from), answer: &answer })?;
    } else {
        print_text(&mut screen, &answer)?;
    }
    screen.out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// A job, and all that it runs after, however indirectly.
fn with_upstreams(table: &Table, job: &Name) -> Vec<Name> {
    let (mut found, mut to_visit) = (BTreeSet::new(), vec![job]);
    while let Some(name) = to_visit.pop() {
        if found.insert(name.clone()) {
            to_visit.extend(table.job(name).into_iter().flat_map(|job| &job.timing.after));
        }
    }
    found.into_iter().collect()
}

#[derive(Serialize)]
struct JsonAnswer<'a> {
    job: &'a Name,
    at: Option<Timestamp>,
    #[serde(flatten)]
    answer: &'a Answer,
}

fn print_text(screen: &mut Screen, answer: &Answer) -> io::Result<()> {
    let width = screen.columns().min(100);
    let paragraphs: Vec<String> = answer.explanation.iter().map(|text| fold(text, width, 0)).collect();
    writeln!(screen.out, "{}", paragraphs.join("\n\n"))?;
    if !answer.advice.is_empty() {
        writeln!(screen.out, "\nWhat to do:")?;
    }
    for advice in &answer.advice {
        writeln!(screen.out, "{}", fold(&format!("- {advice}"), width, 2))?;
    }
    Ok(())
}
