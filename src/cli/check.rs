//! `solocron check`

use std::collections::HashSet;
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::context::{Context, TableArgs};
use super::{INVALID_TABLE, print};
use crate::model::units::count;
use crate::model::{Job, Problem, StateDir};
use crate::process::{Environment, account_for};
use crate::schedule::{Searches, tzdb_in_use};
use crate::sys::user::{self, Account};

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let mut loaded = Context::new(state, &args.table)?.load();
    let valid = loaded.errors().next().is_none();
    let jobs = if loaded.rejected { &[][..] } else { &loaded.table.jobs };
    let mut seen = HashSet::new();
    for job in jobs.iter().filter(|job| seen.insert(std::sync::Arc::as_ptr(&job.settings))) {
        let warning = |error| {
            Problem::warning(job.origin.file.clone(), format!("job `{}` would not start here now: {error:#}", job.name))
        };
        loaded.problems.extend(could_start(job).err().map(|error| warning(error).on_line(job.origin.line)));
    }
    if !args.json {
        print::problems(&loaded.problems);
    }
    let printed = list(jobs, if args.json { Some(&loaded.problems) } else { None });
    let status = if valid { printed.map(|()| ExitCode::SUCCESS)? } else { ExitCode::from(INVALID_TABLE) };
    // Freeing a large table takes longer than the exit that follows.
    std::mem::forget(loaded);
    Ok(status)
}

/// These are warnings only, since a table is often checked on another machine than the one that runs it.
fn could_start(job: &Job) -> Result<()> {
    if user::uid() != 0 && Account::find(job.user.as_deref(), job.group.as_deref())?.is_other() {
        return Ok(());
    }
    let account = account_for(job)?;
    if let Some(directory) = &job.directory {
        anyhow::ensure!(directory.is_dir(), "{} is not a folder", directory.display());
    }
    Environment::default().add_job(job, account.as_ref())
}

fn list(jobs: &[std::sync::Arc<Job>], json_after: Option<&[Problem]>) -> std::io::Result<()> {
    let (mut out, now, mut searches) = (print::stdout(), Timestamp::now(), Searches::default());
    let next = jobs.iter().map(|job| (job, searches.next(job.timetable(), now).map(|slot| job.timezone.rfc3339(slot))));
    if let Some(problems) = json_after {
        problems.iter().try_for_each(|problem| print::json(&mut out, problem))?;
        for (job, next) in next {
            print::json(
                &mut out,
                &json!({ "job": job.name, "next": next, "timezone": job.timezone.name(), "origin": job.origin.to_string() }),
            )?;
        }
    } else if !jobs.is_empty() {
        let without_slot = |job: &Job| match () {
            () if !job.enabled => "disabled",
            () if job.schedules.is_empty() => "manual only",
            () if job.schedules.iter().any(|schedule| schedule.is_reboot()) => "at boot",
            () => "never",
        };
        let rows: Vec<_> =
            next.map(|(job, next)| [job.name.to_string(), next.unwrap_or_else(|| without_slot(job).into())]).collect();
        print::columns(&mut out, &rows)?;
        writeln!(out, "{}; time zones {}", count(jobs.len() as u64, "job"), tzdb_in_use())?;
    }
    out.flush()
}
