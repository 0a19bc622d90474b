//! `solocron history`: lists past events. It also has the checks of a job's name that `logs` and `why` share.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, TableArgs};
use super::screen::{Screen, style_of};
use super::{job_name, job_stores, print, roots_daemon};
use crate::control::Request;
use crate::history::{Class, FleetHistory, Listing, Position, Selection, TimeSpan, Wanted, query, visibility};
use crate::model::lookup::{self, Match};
use crate::model::text::printable;
use crate::model::{Name, unknown_job};
use crate::state::StateDir;
use crate::sys::hostname;

/// How many events are listed when nothing says how far back to go.
const DEFAULT_COUNT: u32 = 50;

#[derive(clap::Args)]
pub struct Args {
    /// Only this job, or this name of `solocron lock`
    job: Option<String>,
    /// Only from this time on: 2h, yesterday, 03:00, 2027-01-15 03:00, or RFC 3339
    #[arg(long, value_name = "TIME")]
    since: Option<String>,
    /// Only exits other than success
    #[arg(long)]
    failed: bool,
    /// Only skips and missed slots
    #[arg(long)]
    skipped: bool,
    /// Only the last COUNT events [default: 50, or all with --since]
    #[arg(short = 'n', value_name = "COUNT")]
    count: Option<u32>,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let zone = print::zone();
    let classes = match (args.failed, args.skipped) {
        (false, false) => Class::ALL,
        (true, false) => &[Class::Failed],
        (false, true) => &[Class::Skipped],
        (true, true) => &[Class::Failed, Class::Skipped],
    };
    let since = match args.since.as_ref().map(|text| TimeSpan::parse(text, &zone, Timestamp::now())) {
        Some(Ok(since)) => since.from,
        Some(Err(error)) => return Ok(usage_error(&error)),
        None => Timestamp::MIN,
    };
    let count = args.count.or(args.since.is_none().then_some(DEFAULT_COUNT));
    let context = Context::new(state.clone(), &args.table)?;
    if roots_daemon::is_for_roots_history_of(&context, args.job.as_deref())? {
        if args.job.is_none() && state.log_dir().exists() {
            let folder = state.root().display();
            print::to_stderr(format_args!(
                "these are your jobs under root's daemon; for your locks, add --state-dir {folder}"
            ));
        }
        return roots_daemon::forward(&context);
    }
    let job = args.job.as_ref().map(|job| job_name::resolve_in_history(&context, job)).transpose()?;
    let own_jobs_of = |viewer| {
        context.with_whole_table(|table| query(&state, |history| visibility::own_jobs(history, table, viewer)))
    };
    let own_jobs = context.viewer.as_ref().filter(|_| job.is_none()).map(own_jobs_of).transpose()?;
    let stores = job_stores::find(&context, job.as_slice());
    let fleet =
        FleetHistory::read(&stores, Wanted { since, classes, latest: count.map(|count| (count, classes)), run: None });
    warn_if_incomplete(&fleet);
    let among = own_jobs.as_deref();
    let selection = Selection { from: Position::at(since), among, ..Selection::of(job.as_ref(), classes) };
    let mut listing = Listing::open(&state, &fleet, selection, count)?;
    if listing.page().is_empty() && count != Some(0) {
        if let Some(job) = &job {
            check_known(&context, &fleet, job)?;
        }
        let in_store = if stores.is_empty() || !fleet.errors.is_empty() { "" } else { " or in the store" };
        print::to_stderr(format_args!("no such events in {}{in_store}", state.root().display()));
    } else if listing.is_truncated() && args.count.is_none() {
        print::to_stderr(format_args!("these are the last {DEFAULT_COUNT} events; -n or --since lists more"));
    }
    let mut screen = Screen::new();
    loop {
        let events = match &context.viewer {
            Some(viewer) => fleet.query(&state, |history| visibility::own_events(history, viewer, listing.page()))?,
            None => listing.page().iter().collect(),
        };
        let started = events.iter().filter(|event| job.is_none() && !args.json && event.runner().is_some());
        let lines = describe_lines(&context, started.map(|event| event.job.clone()).collect());
        for event in events {
            if args.json {
                print::json(&mut screen.out, event)?;
            } else {
                let mut line = event.line(&zone);
                if event.host != hostname() && fleet.job(&event.job).is_some() {
                    line += &format!(" host={}", printable(&event.host));
                }
                if let Some(about) = lines.get(&event.job).filter(|_| event.runner().is_some()) {
                    line += &format!("  {about}");
                }
                screen.line(&line, (event.kind.name(), style_of(Class::of(&event.kind))), 27)?;
            }
        }
        if !listing.next_page()? {
            break;
        }
    }
    screen.out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// What each of these jobs that is a crontab line does, and where it is written. The daemon is asked, which spares loading
/// the table. If it hangs, the files decide.
fn describe_lines(context: &Context, names: BTreeSet<Name>) -> BTreeMap<Name, String> {
    if names.is_empty() {
        return BTreeMap::new();
    }
    let found = job_name::ask_daemon(context, &Request::Describe(names.clone()));
    let from_files = || {
        context.with_whole_table(|table| {
            let jobs = names.iter().filter_map(|name| table.job(name)).map(|job| &**job);
            lookup::crontab_lines(jobs.filter(|job| context.viewer.as_ref().is_none_or(|viewer| viewer.owns(job))))
        })
    };
    found.unwrap_or_else(from_files).into_iter().map(|Match { job, about }| (job, about)).collect()
}

pub fn warn_if_incomplete(fleet: &FleetHistory) {
    for error in &fleet.errors {
        print::to_stderr(format_args!("other hosts' runs may be missing: {}", printable(error)));
    }
}

/// Reports a bad argument that clap could not check, with the exit status that clap would give.
pub fn usage_error(error: &str) -> ExitCode {
    print::to_stderr(printable(error));
    ExitCode::from(2)
}

/// Fails for a name that neither history, the table nor a store has.
pub fn check_known(context: &Context, fleet: &FleetHistory, name: &Name) -> Result<()> {
    if fleet.error_of(name).is_some() || fleet.job(name).is_some_and(|job| job.records.known_since().is_some()) {
        return Ok(());
    }
    let known = fleet
        .query(&context.state, |history| if history.has_name(name)? { Ok(None) } else { history.names().map(Some) })?;
    let Some(known) = known else { return Ok(()) };
    let table = context.load().table;
    match table.job(name) {
        Some(_) => Ok(()),
        None if context.viewer.is_some() => Err(unknown_job(name, [])),
        None => Err(unknown_job(name, known.iter().chain(table.jobs.iter().map(|job| &job.name)))),
    }
}
