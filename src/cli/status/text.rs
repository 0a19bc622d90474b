//! `status` for people: a table that fits the terminal, and under it what needs attention.

use std::collections::BTreeMap;
use std::io::{self, Write};

use clap::builder::styling::Style;
use jiff::Timestamp;
use unicode_width::UnicodeWidthStr;

use crate::cli::print;
use crate::cli::screen::{ERROR, FAINT, Screen, WARNING, fold, style_of};
use crate::history::Class;
use crate::model::lookup::about;
use crate::model::text::printable;
use crate::model::{EventKind, Health, JobState, JobStatus, Problem, Running, Status, Waiting};
use crate::schedule::Zone;
use crate::units::{count, format_age};

const MAX_STATE_WIDTH: usize = 36;
/// A longer name in `after` is left to `status JOB`.
const MAX_UPSTREAM_WIDTH: usize = 16;
const MAX_WAITS_SHOWN: usize = 10;
const PLAIN: (&str, Style) = ("", Style::new());

pub fn daemon(screen: &mut Screen, health: &Health, now: Timestamp) -> io::Result<()> {
    match (health.pid, health.since) {
        (Some(pid), Some(since)) => writeln!(screen.out, "daemon: running, pid {pid}, up {}", format_age(since, now))?,
        _ => screen.line("daemon: not running, so no job starts on schedule", ("not running", ERROR), 2)?,
    }
    for fault in &health.faults {
        screen.line(&format!("error: {}", printable(fault)), ("error", ERROR), 2)?;
    }
    for problem in &health.problems {
        let (level, style) = (problem.level.as_str(), if problem.is_error() { ERROR } else { WARNING });
        screen.line(&format!("{level}: {}", printable(&problem.to_string())), (level, style), 2)?;
    }
    if let Some(page) = &health.page {
        writeln!(screen.out, "page: {page}")?;
    }
    Ok(())
}

pub fn status(screen: &mut Screen, status: &Status, in_detail: bool, now: Timestamp) -> io::Result<()> {
    let zone = print::zone();
    let mut health = status.daemon.clone();
    if in_detail {
        health.problems.retain(|problem| status.jobs.iter().any(|job| is_shown_with(job, problem)));
    }
    daemon(screen, &health, now)?;
    if let hidden @ 1.. = (status.daemon.problems.len() - health.problems.len()) as u64 {
        writeln!(screen.out, "`solocron status` shows {} about other lines", count(hidden, "warning"))?;
    }
    if status.jobs.is_empty() {
        return writeln!(screen.out, "\nThe table has no jobs.");
    }
    writeln!(screen.out)?;
    table(screen, &status.jobs, in_detail, now)?;
    if !in_detail {
        pauses(screen, &status.jobs, &zone)?;
    }
    for job in &status.jobs {
        if in_detail {
            details(screen, job, &zone)?;
        }
        if let Some(blocked) = &job.blocked {
            let since = zone.wall_time(blocked.since);
            let series = match (blocked.summary(), &blocked.latest.kind) {
                (Some(_), _) if blocked.is_persistent() && !blocked.missed => {
                    format!("skipped {} times in a row since {since}", blocked.skips)
                }
                (Some(summary), _) => summary,
                (None, EventKind::Missed { .. }) => "missed its schedule".into(),
                (None, _) => format!("skipped at {since}"),
            };
            writeln!(screen.out)?;
            screen.line(&format!("error: {}: {series}", job.job), ("error", ERROR), 2)?;
            screen.line(&format!("  {}", blocked.latest.detail(&zone)), PLAIN, 2)?;
        }
        if let Some(exit) = job.last_exit.as_ref().filter(|exit| exit.is_interrupted_slot() && job.running.is_empty()) {
            writeln!(screen.out)?;
            screen.line(&format!("error: {}: its last run was cut short", job.job), ("error", ERROR), 2)?;
            screen.line(&format!("  {}", exit.detail(&zone)), PLAIN, 2)?;
        }
    }
    Ok(())
}

/// The status of one job leaves out the warnings about other lines.
fn is_shown_with(job: &JobStatus, problem: &Problem) -> bool {
    let is_own = |line| job.origin == Some(format!("{}:{line}", problem.file.display()));
    problem.is_error() || problem.line.is_none_or(is_own)
}

/// Who paused which jobs, and why. The jobs of one `pause --all` share a line.
fn pauses(screen: &mut Screen, jobs: &[JobStatus], zone: &Zone) -> io::Result<()> {
    let mut by_pause: BTreeMap<String, Vec<&JobStatus>> = BTreeMap::new();
    for job in jobs {
        if let Some(pause) = job.pause.as_ref().filter(|pause| pause.by.is_some()) {
            by_pause.entry(pause.describe(zone)).or_default().push(job);
        }
    }
    if !by_pause.is_empty() {
        writeln!(screen.out)?;
    }
    for (pause, jobs) in by_pause {
        let subject = if let [job] = jobs[..] { job.job.to_string() } else { count(jobs.len() as u64, "job") };
        screen.line(&format!("{subject}: {pause}"), PLAIN, 2)?;
    }
    Ok(())
}

struct Row {
    name: String,
    /// A job can be running, queued and paused at once. Each gets a line.
    states: Vec<String>,
    last: (String, Style),
    next: String,
    /// The job's description and place, if it has a description.
    about: Option<String>,
}

/// No name is ever cut. One that leaves the other columns no room gets a line of its own.
fn table(screen: &mut Screen, jobs: &[JobStatus], in_detail: bool, now: Timestamp) -> io::Result<()> {
    let head = Row {
        name: "JOB".into(),
        states: vec!["STATE".into()],
        last: ("LAST RUN".into(), Style::new()),
        next: "NEXT RUN".into(),
        about: None,
    };
    let rows: Vec<Row> = [head].into_iter().chain(jobs.iter().map(|job| row(job, now))).collect();
    let widest = |width: &dyn Fn(&Row) -> usize| rows.iter().map(width).max().unwrap_or(0);
    let states = widest(&|row| row.states.iter().map(|state| state.width()).max().unwrap_or(0)) + 2;
    let lasts = widest(&|row| row.last.0.len()) + 2;
    let room = screen.columns().saturating_sub(states + lasts + widest(&|row| row.next.len())).max(5);
    let names = widest(&|row| Some(row.name.width() + 2).filter(|width| *width <= room).unwrap_or(0));
    for Row { name, states: parts, last, next, about } in &rows {
        match names.checked_sub(name.width()).filter(|gap| *gap >= 2) {
            Some(gap) => write!(screen.out, "{name}{:gap$}", "")?,
            None => write!(screen.out, "{name}\n{:names$}", "")?,
        }
        let last = screen.paint(last.1, &format!("{:lasts$}", last.0));
        writeln!(screen.out, "{:states$}{last}{next}", parts[0])?;
        parts[1..].iter().try_for_each(|part| writeln!(screen.out, "{:names$}{part}", ""))?;
        if let Some(about) = about.as_ref().filter(|_| !in_detail) {
            screen.line(&format!("  {about}"), (about, FAINT), 4)?;
        }
    }
    Ok(())
}

fn row(job: &JobStatus, now: Timestamp) -> Row {
    let mut states = match &job.running[..] {
        [] => Vec::new(),
        [run] => vec![format!("running {}, pid {}{}", format_age(run.since, now), run.pid, host_suffix(run))],
        runs => vec![format!("{} running", runs.len())],
    };
    if let Some(copy) = &job.started_by_cron {
        states.push(format!("running {}, pid {}", format_age(copy.since, now), copy.pid));
        states.push("started by cron".into());
    }
    match (job.waiting.first(), job.queued) {
        (_, 0) => {}
        (Some(first), 1) => states.push(first.reason.clone()),
        (Some(first), runs) => states.push(format!("{runs} queued; the first: {}", first.reason)),
        (None, runs) => states.push(format!("{runs} queued")),
    }
    if job.removed {
        states.push("no longer in the table".into());
    }
    if let Some(pause) = &job.pause {
        states.push(pause.until.map_or("paused".into(), |until| format!("paused for {}", format_age(now, until))));
    }
    if job.state == JobState::Disabled {
        states.push("disabled".into());
    }
    if states.is_empty() {
        states.push("idle".into());
    }
    let lines_of = |state: &String| -> Vec<String> {
        fold(&printable(state), MAX_STATE_WIDTH, 0).lines().map(str::to_owned).collect()
    };
    let states = states.iter().flat_map(lines_of).collect();
    let last = job.last_exit.as_ref().and_then(|event| match &event.kind {
        EventKind::Exit(exit) => {
            Some((format!("{} {} ago", exit.outcome, format_age(event.time, now)), style_of(Class::of(&event.kind))))
        }
        _ => None,
    });
    Row {
        name: job.job.to_string(),
        states,
        last: last.unwrap_or(("-".into(), Style::new())),
        next: next_run(job, now),
        about: job.description.as_ref().map(|text| about(text, job.origin.as_deref().unwrap_or_default())),
    }
}

fn next_run(job: &JobStatus, now: Timestamp) -> String {
    match (job.next, &job.after[..]) {
        (Some(next), _) => format!("in {}", format_age(now, next)),
        _ if job.state == JobState::Disabled => "-".into(),
        (None, []) => if job.is_worker() { "@always" } else { "-" }.into(),
        (None, [upstream]) if upstream.as_str().width() <= MAX_UPSTREAM_WIDTH => format!("after {upstream}"),
        (None, upstreams) => format!("after {}", count(upstreams.len() as u64, "job")),
    }
}

/// Names the host of a run that only the store knows of.
fn host_suffix(run: &Running) -> String {
    run.host.as_ref().map(|host| format!(" on {}", printable(host))).unwrap_or_default()
}

fn details(screen: &mut Screen, job: &JobStatus, zone: &Zone) -> io::Result<()> {
    let mut facts = Vec::new();
    if let Some(description) = &job.description {
        facts.push(("about", printable(description).into_owned()));
    }
    facts.extend(job.origin.as_ref().map(|origin| ("file", printable(origin).into_owned())));
    facts.extend(job.command.as_ref().map(|command| ("command", printable(command).into_owned())));
    let schedule = match job.describe_schedule() {
        _ if job.removed => "none; the job has been removed or renamed".into(),
        None => "none; it runs only with `solocron run`".into(),
        Some(schedule) if job.is_worker() || !job.after.is_empty() => schedule,
        Some(schedule) => format!("{schedule} ({})", job.timezone),
    };
    facts.push(("schedule", schedule));
    facts.extend(job.pool.as_ref().map(|pool| ("pool", pool.to_string())));
    for run in &job.running {
        facts.push((
            "running",
            format!(
                "{} pid={}{} run={} trigger={}",
                zone.wall_time(run.since),
                run.pid,
                host_suffix(run),
                run.run,
                run.trigger
            ),
        ));
    }
    for Waiting { run, reason } in job.waiting.iter().take(MAX_WAITS_SHOWN) {
        let slot = run.slot.map(|slot| format!(" for {}", zone.wall_time(slot))).unwrap_or_default();
        let until = run.until.map(|until| format!("; gives up at {}", zone.wall_time(until))).unwrap_or_default();
        facts.push(("queued", format!("run={}{slot}: {}{until}", run.run, printable(reason))));
    }
    if let more @ 1.. = job.queued as usize - job.waiting.len().min(MAX_WAITS_SHOWN) {
        facts.push(("queued", format!("{more} more")));
    }
    if let Some(pause) = &job.pause {
        facts.push(("pause", pause.describe(zone)));
    }
    if let Some(exit) = &job.last_exit {
        facts.push(("last run", format!("{} {}", zone.wall_time(exit.time), exit.detail(zone))));
    }
    if let Some(next) = job.next {
        facts.push(("next run", zone.wall_time(next)));
    }
    writeln!(screen.out)?;
    facts.iter().try_for_each(|(label, text)| screen.line(&format!("{label:9} {text}"), PLAIN, 10))
}
