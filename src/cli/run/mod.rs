//! `solocron run`: a job, one of its slots, or all the slots that it has missed.
//!
//! With no daemon this process is the runner, which takes every process below it for part of its run. So each of
//! several runs, and a run that is to outlive the command, has a child: the same command line with a hidden flag added.

mod child;
mod missed;
mod output;
mod single;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, TableArgs};
use super::exit_status::BUSY;
use super::{history, job_name, job_stores, print};
use crate::model::text::printable;
use crate::model::{ManualRun, Name, Refusal, SlotChoice};
use crate::state::StateDir;
use crate::units::parse_duration;

/// The status of a run whose lock could not be used.
const LOCK_ERROR: u8 = 125;

#[derive(clap::Args)]
pub struct Args {
    /// The job's name, or a unique part of its name or description
    job: String,
    /// Wait this long for a busy lock or a full pool, instead of exiting with 75
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait: Option<Duration>,
    /// Run this slot, unless it has succeeded or is running: 03:00, yesterday 03:00, 2027-01-15 03:00, or RFC 3339
    #[arg(long, value_name = "TIME", num_args = 1..=4)]
    slot: Vec<String>,
    /// Run the slot although it has succeeded, or may have
    #[arg(long, requires = "slot", conflicts_with = "missed")]
    again: bool,
    /// Run each slot that has not succeeded, oldest first and at most 1000, and stop at a failure
    #[arg(long, requires = "since", conflicts_with_all = ["slot", "detach"])]
    missed: bool,
    /// How far back `--missed` looks: 03:00, yesterday, 3d ago, 2027-01-15, or RFC 3339
    #[arg(long, value_name = "TIME", num_args = 1..=4, requires = "missed", conflicts_with_all = ["slot", "detach"])]
    since: Vec<String>,
    /// List the slots that `--missed` would run
    #[arg(long, requires = "missed", conflicts_with_all = ["slot", "detach"])]
    dry_run: bool,
    /// Print the run's id and return; the run outlives the terminal
    #[arg(long)]
    detach: bool,
    /// This is the child of `--missed` that runs this slot
    #[arg(long, hide = true, requires = "missed")]
    child_for_slot: Option<Timestamp>,
    /// For such a child, the job that its parent has found
    #[arg(long, hide = true)]
    child_job: Option<Name>,
    /// This is the child of `--detach`
    #[arg(long, hide = true, requires = "detach")]
    detached_child: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let context = Context::new(state, &args.table)?;
    let slot = (!args.slot.is_empty()).then(|| SlotChoice { time: args.slot.join(" "), again: args.again });
    let job = args.child_job.map_or_else(|| job_name::resolve(&context, &args.job), Ok)?;
    // An alert names the job as it was called when its slot was due.
    let job = if slot.is_some() || args.missed { job_stores::present_name(&context, job) } else { job };
    let request = ManualRun { job, wait: args.wait, slot, detach: args.detach };
    let result = match args.child_for_slot {
        Some(slot) => missed::run_slot(&context, request, slot),
        None if args.missed => missed::run_all(&context, &request.job, args.since.join(" "), args.dry_run),
        None => single::run(&context, request, args.detached_child),
    };
    result.or_else(|error| Ok(refuse(&error.downcast()?)))
}

fn refuse(refusal: &Refusal) -> ExitCode {
    let status = match refusal {
        Refusal::BadTime(message) => return history::usage_error(message),
        Refusal::NotNeeded(_) => BUSY,
        Refusal::Store(_) => LOCK_ERROR,
    };
    print::to_stderr(printable(&refusal.to_string()));
    status.into()
}
