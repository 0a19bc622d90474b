//! `solocron history`

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::context::{Context, TableArgs};
use super::print;
use super::screen::{Screen, style_of};
use crate::history::{self, Class, Mark, Selection, TimeSpan};
use crate::model::text::printable;
use crate::model::{Name, unknown_job};
use crate::state::StateDir;

/// How many events are listed when nothing says how far back to go.
const USUAL: u32 = 50;
/// How many events are fetched at a time. History is free for others in between, however slow the reader.
const PAGE: u32 = 5000;

#[derive(clap::Args)]
pub struct Args {
    /// Only this job, or this name of `solocron lock`
    job: Option<Name>,
    /// Only from this time on: 2h, yesterday, 03:00, 2027-01-15 03:00, or RFC 3339
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only exits other than success
    #[arg(long)]
    failed: bool,
    /// Only skips and missed slots
    #[arg(long)]
    skipped: bool,
    /// Only the last so many events [default: 50, or all with --since]
    #[arg(short = 'n', value_name = "COUNT")]
    count: Option<u32>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let zone = print::zone();
    let classes = match (args.failed, args.skipped) {
        (false, false) => Class::ALL,
        (true, false) => &[Class::Failed],
        (false, true) => &[Class::Skipped],
        (true, true) => &[Class::Failed, Class::Skipped],
    };
    let mut selection = Selection::of(args.job.as_ref(), classes);
    match args.since.as_ref().map(|text| TimeSpan::parse(text, &zone, Timestamp::now())) {
        Some(Ok(since)) => selection.from = Mark::at(since.from),
        Some(Err(error)) => return Ok(misused(&error)),
        None => {}
    }
    let count = args.count.or(args.since.is_none().then_some(USUAL));
    let mut left = count.unwrap_or(u32::MAX);
    let (cut, (mut events, mut next)) = history::ask(&state, |history| {
        let cut = count.map(|count| history.before_latest(selection, count)).transpose()?.flatten();
        Ok((cut, history.earliest(Selection { from: cut.unwrap_or(selection.from), ..selection }, left.min(PAGE))?))
    })?;
    if events.is_empty() && left > 0 {
        args.job.iter().try_for_each(|job| check_known(&Context::new(state.clone(), &args.table)?, job))?;
        print::to_stderr(format_args!("no such events in {}", state.root().display()));
    } else if cut.is_some() && args.count.is_none() {
        print::to_stderr(format_args!("these are the last {USUAL} events; -n or --since lists more"));
    }
    let mut screen = Screen::new();
    loop {
        for event in &events {
            match args.json {
                true => print::json(&mut screen.out, event)?,
                false => screen.line(&event.line(&zone), (event.kind.name(), style_of(Class::of(&event.kind))), 27)?,
            }
        }
        left -= events.len() as u32;
        if events.len() < PAGE as usize {
            screen.out.flush()?;
            return Ok(ExitCode::SUCCESS);
        }
        (events, next) =
            history::ask(&state, |history| history.earliest(Selection { from: next, ..selection }, left.min(PAGE)))?;
    }
}

/// Reports a bad argument that could not be judged while parsing.
pub fn misused(error: &str) -> ExitCode {
    print::to_stderr(printable(error));
    ExitCode::from(2)
}

/// Whether the table meant is root's, of which this user sees their own jobs.
pub fn is_roots(context: &Context) -> Result<bool> {
    Ok(context.daemon()?.is_some() && context.any_daemon()?.is_none())
}

/// Fails for a name that neither history nor the table has.
pub fn check_known(context: &Context, name: &Name) -> Result<()> {
    let known = history::ask(&context.state, |history| match history.last(Selection::of(Some(name), Class::ALL))? {
        Some(_) => Ok(None),
        None => history.names().map(Some),
    })?;
    let Some(known) = known else { return Ok(()) };
    ensure!(
        !is_roots(context)?,
        "your jobs run under root's daemon, whose history only root can read; use sudo, or `solocron status {name}`"
    );
    let table = context.load().table;
    match table.job(name) {
        Some(_) => Ok(()),
        None => Err(unknown_job(name, known.iter().chain(table.jobs.iter().map(|job| &job.name)))),
    }
}
