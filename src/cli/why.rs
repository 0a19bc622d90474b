//! `solocron why`

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::context::{Context, TableArgs};
use super::screen::{Screen, fold};
use super::{history, print};
use crate::history::why::{self, Answer, Plan, Subject};
use crate::history::{TimeSpan, retention};
use crate::model::{Health, JobState, Name};
use crate::schedule::Zone;
use crate::state::StateDir;
use crate::sys::hostname;

#[derive(clap::Args)]
pub struct Args {
    /// The job, or the name of a lock
    job: Name,
    /// A time in the job's zone: 03:00, yesterday 03:00, 2027-01-15 03:00, or RFC 3339 [default: its latest slot]
    #[arg(long, value_name = "TIME", num_args = 1..=4)]
    at: Vec<String>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let context = Context::new(state, &args.table)?;
    let subject = subject(&context, args.job);
    let typed = Some(args.at.join(" ")).filter(|_| !args.at.is_empty());
    let moment = typed.map(|text| TimeSpan::parse(&text, &subject.zone, subject.now)).transpose();
    let moment = match moment {
        Ok(moment) => moment,
        Err(error) => return Ok(history::misused(&error)),
    };
    let is_broken = subject.daemon.problems.iter().any(|problem| problem.is_error());
    if subject.plan.is_none() && !is_broken || history::is_roots(&context)? {
        history::check_known(&context, &subject.name)?;
    }
    let answer = crate::history::ask(&context.state, |history| why::explain(history, &subject, moment))?;
    let mut screen = Screen::new();
    let width = screen.columns().min(100);
    if args.json {
        #[derive(Serialize)]
        struct Line<'a> {
            job: &'a Name,
            at: Option<Timestamp>,
            #[serde(flatten)]
            answer: &'a Answer,
        }
        print::json(
            &mut screen.out,
            &Line { job: &subject.name, at: moment.map(|moment| moment.from), answer: &answer },
        )?;
    } else {
        let paragraphs: Vec<String> = answer.explanation.iter().map(|text| fold(text, width, 0)).collect();
        writeln!(screen.out, "{}", paragraphs.join("\n\n"))?;
        if !answer.advice.is_empty() {
            writeln!(screen.out, "\nWhat to do:")?;
        }
        answer.advice.iter().try_for_each(|text| writeln!(screen.out, "{}", fold(&format!("- {text}"), width, 2)))?;
    }
    screen.out.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// Makes do with what can be had: the question is asked most when the table is broken or the daemon hangs.
fn subject(context: &Context, name: Name) -> Subject {
    let loaded = context.load();
    let daemon = match context.health() {
        Ok(Some(health)) => health,
        // Someone who only uses `lock` has no table, which is no error of theirs.
        Ok(None) if context.sources.config.as_ref().is_some_and(|path| !path.exists()) => Health::default(),
        Ok(None) => Health { problems: loaded.problems.clone(), ..Health::default() },
        Err(error) => Health { faults: vec![format!("{error:#}")], ..Health::default() },
    };
    let hangs = daemon.pid.is_none() && !daemon.faults.is_empty();
    let status = (!hangs).then(|| context.status(Some(&name)).ok()?.jobs.pop()).flatten();
    let (zone, plan) = match (loaded.table.job(&name), &status) {
        (Some(job), _) if !loaded.rejected => {
            let plan = Plan {
                schedules: job.schedules.to_vec(),
                enabled: job.timing.enabled,
                delay: job.jitter_on(hostname()),
            };
            (job.timing.timezone.clone(), Some(plan))
        }
        // Only the daemon still has the last good table.
        (_, Some(status)) => {
            let schedules = status.schedule.iter().filter_map(|text| text.parse().ok()).collect();
            let plan = Plan { schedules, enabled: status.state != JobState::Disabled, delay: Default::default() };
            (Zone::named(&status.timezone).unwrap_or_else(|_| print::zone()), Some(plan))
        }
        (job, None) => (job.map_or_else(print::zone, |job| job.timing.timezone.clone()), None),
    };
    Subject { name, zone, plan, status, daemon, horizon: retention::horizon(&context.state), now: Timestamp::now() }
}
