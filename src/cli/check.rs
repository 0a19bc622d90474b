//! `solocron check`

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::context::{Context, TableArgs};
use super::exit_status::INVALID_TABLE;
use super::print;
use crate::control::{Client, Request};
use crate::crontab::host::pam;
use crate::loader;
use crate::model::{Health, Job, Name, Problem, Sources};
use crate::run::{Environment, account_for};
use crate::schedule::{Searches, tzdb_in_use};
use crate::state::StateDir;
use crate::sys::proc;
use crate::sys::spawn::SELF;
use crate::sys::user::{self, Account};
use crate::table::{self, Loaded};
use crate::units::count;

#[derive(clap::Args)]
pub struct Args {
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// Only check that restarting the daemon would lose none of its jobs
    #[arg(long, conflicts_with = "json")]
    restart: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let context = Context::new(state, &args.table)?;
    if args.restart {
        return check_restart(&context);
    }
    let mut loaded = loader::load(&Sources { preview: true, ..context.sources });
    let printed = show(&mut loaded, args.json);
    let valid = loaded.errors().next().is_none();
    let status = if valid { printed.map(|()| ExitCode::SUCCESS)? } else { ExitCode::from(INVALID_TABLE) };
    // Freeing a large table takes longer than the exit that follows.
    std::mem::forget(loaded);
    Ok(status)
}

/// A running daemon keeps the last good jobs of a broken file, which a new daemon would not have.
///
/// The files are read by this program and not by the daemon, which during an upgrade is an older release.
fn check_restart(context: &Context) -> Result<ExitCode> {
    let (health, in_force) = match context.daemon()? {
        Some(daemon) => jobs_in_force(&daemon)?,
        None => Default::default(),
    };
    if let Some(pid) = health.pid {
        adopt_daemons_variables(pid as i32)?;
    }
    let mut loaded = context.load();
    loaded.require_store();
    if loaded.rejected {
        print::problems(&loaded.problems);
        print::to_stderr("a new daemon would not start; fix the errors above first");
        return Ok(ExitCode::from(INVALID_TABLE));
    }
    let lost: Vec<&str> = in_force.iter().filter(|name| loaded.table.job(name).is_none()).map(Name::as_str).collect();
    // If every file is good, a missing job has been removed on purpose, and the daemon has yet to reload.
    let is_all_good = loaded.failed.is_empty() && loaded.errors().next().is_none();
    if lost.is_empty() || is_all_good {
        writeln!(std::io::stdout(), "a restart would lose no job")?;
        return Ok(ExitCode::SUCCESS);
    }
    print::problems(&loaded.problems);
    let names = lost[..lost.len().min(20)].join(", ") + if lost.len() > 20 { ", …" } else { "" };
    print::to_stderr(format_args!(
        "a restart would stop {} that the daemon still runs ({names}); fix the files above first",
        count(lost.len() as u64, "job")
    ));
    Ok(ExitCode::from(INVALID_TABLE))
}

/// If the daemon has store variables that this process lacks, runs this command again with them and does not return.
/// Some tables are valid only with them, and they are usually set in the daemon's unit alone.
fn adopt_daemons_variables(daemon: i32) -> Result<()> {
    let variables = ["SOLOCRON_LOCK_STORE", "SOLOCRON_FLEET"].map(|name| (name, proc::variable(daemon, name)));
    let missing = variables.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    let missing: Vec<(&str, String)> = missing.filter_map(|(name, value)| Some((name, value?))).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let error = Command::new(SELF).arg0("solocron").args(std::env::args_os().skip(1)).envs(missing).exec();
    Err(anyhow::Error::new(error).context("cannot run the check with the daemon's variables"))
}

/// The daemon's state, and the names of the jobs in its table.
pub fn jobs_in_force(daemon: &Client) -> Result<(Health, BTreeSet<Name>)> {
    let status = crate::status::from_daemon(daemon, &Request::Status { job: None })?;
    Ok((status.daemon, status.jobs.into_iter().map(|status| status.job).collect()))
}

/// Adds the warnings that depend on this machine, and prints the problems and the jobs.
pub fn show(loaded: &mut Loaded, json: bool) -> std::io::Result<()> {
    if let Some(error) = table::missing_store(&loaded.table) {
        let text = format!("the daemon would not start here: {error}");
        loaded.problems.push(Problem::warning(std::path::Path::new("the environment"), text));
    }
    let jobs = if loaded.rejected { &[][..] } else { &loaded.table.jobs };
    let (mut seen, mut accounts) = (HashSet::new(), BTreeMap::new());
    for job in jobs.iter().filter(|job| seen.insert(std::sync::Arc::as_ptr(&job.settings))) {
        let account = accounts
            .entry((job.process.fresh_env, &job.process.user, &job.process.group))
            .or_insert_with(|| account(job));
        let error = match account {
            Ok(None) => continue,
            Ok(Some(account)) => could_start(job, account.as_ref()).err().map(|error| format!("{error:#}")),
            Err(error) => Some(format!("{error:#}")),
        };
        let text = error.map(|error| format!("job `{}` would not start here now: {error}", job.name));
        loaded
            .problems
            .extend(text.map(|text| Problem::warning(job.origin.file.clone(), text).on_line(job.origin.line)));
    }
    let of_host = accounts.into_iter().filter(|((fresh_env, ..), _)| *fresh_env);
    let of_host: Vec<Account> = of_host.filter_map(|(_, account)| account.ok()??).collect();
    if !of_host.is_empty() {
        loaded.problems.extend(pam::unapplied_rules(&of_host));
    }
    if !json {
        print::problems(&loaded.problems);
    }
    list(jobs, json.then_some(&loaded.problems))
}

/// What [`account_for`] gives, or None for a job of another user that only root could look into.
fn account(job: &Job) -> Result<Option<Option<Account>>> {
    if user::uid() != 0 && Account::find(job.process.user.as_deref(), job.process.group.as_deref())?.is_other() {
        return Ok(None);
    }
    account_for(job).map(Some)
}

/// These are warnings only, since a table is often checked on another machine than the one that runs it.
pub fn could_start(job: &Job, account: Option<&Account>) -> Result<()> {
    if let Some(directory) = &job.process.directory {
        anyhow::ensure!(directory.is_dir(), "{} is not a folder", directory.display());
    }
    Environment::default().add_job(job, account)
}

fn list(jobs: &[std::sync::Arc<Job>], json_after: Option<&[Problem]>) -> std::io::Result<()> {
    let (mut out, now, mut searches) = (print::stdout(), Timestamp::now(), Searches::default());
    let next =
        jobs.iter().map(|job| (job, searches.next(job.timetable(), now).map(|slot| job.timing.timezone.rfc3339(slot))));
    if let Some(problems) = json_after {
        problems.iter().try_for_each(|problem| print::json(&mut out, problem))?;
        for (job, next) in next {
            print::json(
                &mut out,
                &json!({ "job": job.name, "next": next, "timezone": job.timing.timezone.name(), "origin": job.origin.to_string() }),
            )?;
        }
    } else if !jobs.is_empty() {
        let without_slot = |job: &Job| match () {
            () if !job.timing.enabled => "disabled",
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
