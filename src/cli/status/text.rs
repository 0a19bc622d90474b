//! `status` for people: a table that fits the terminal, and under it what needs attention.

use std::io::{self, Write};

use clap::builder::styling::Style;
use jiff::Timestamp;
use unicode_width::UnicodeWidthStr;

use crate::cli::print;
use crate::cli::screen::{ERROR, Screen, WARNING, fold, style_of};
use crate::history::Class;
use crate::model::text::printable;
use crate::model::{EventKind, Health, JobState, JobStatus, Running, Status};
use crate::schedule::Zone;
use crate::units::format_age;

const MAX_STATE_WIDTH: usize = 36;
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
    daemon(screen, &status.daemon, now)?;
    if status.jobs.is_empty() {
        return writeln!(screen.out, "\nThe table has no jobs.");
    }
    writeln!(screen.out)?;
    table(screen, &status.jobs, now)?;
    for job in &status.jobs {
        if in_detail {
            details(screen, job, &zone)?;
        }
        if let Some(blocked) = &job.blocked {
            let series = match blocked.skips {
                1 => "skipped at".into(),
                skips => format!("skipped {skips} times in a row since"),
            };
            writeln!(screen.out)?;
            screen.line(
                &format!("error: {}: {series} {}", job.job, zone.wall_time(blocked.since)),
                ("error", ERROR),
                2,
            )?;
            screen.line(&format!("  {}", blocked.latest.detail(&zone)), PLAIN, 2)?;
        }
    }
    Ok(())
}

struct Row {
    name: String,
    /// A job can be running, queued and paused at once. Each gets a line.
    states: Vec<String>,
    last: (String, Style),
    next: String,
}

/// No name is ever cut. One that leaves the other columns no room gets a line of its own.
fn table(screen: &mut Screen, jobs: &[JobStatus], now: Timestamp) -> io::Result<()> {
    let head = Row {
        name: "JOB".into(),
        states: vec!["STATE".into()],
        last: ("LAST RUN".into(), Style::new()),
        next: "NEXT RUN".into(),
    };
    let rows: Vec<Row> = [head].into_iter().chain(jobs.iter().map(|job| row(job, now))).collect();
    let widest = |width: &dyn Fn(&Row) -> usize| rows.iter().map(width).max().unwrap_or(0);
    let states = widest(&|row| row.states.iter().map(String::len).max().unwrap_or(0)) + 2;
    let lasts = widest(&|row| row.last.0.len()) + 2;
    let room = screen.columns().saturating_sub(states + lasts + widest(&|row| row.next.len())).max(5);
    let names = widest(&|row| Some(row.name.width() + 2).filter(|width| *width <= room).unwrap_or(0));
    for Row { name, states: parts, last, next } in &rows {
        match names.checked_sub(name.width()).filter(|gap| *gap >= 2) {
            Some(gap) => write!(screen.out, "{name}{:gap$}", "")?,
            None => write!(screen.out, "{name}\n{:names$}", "")?,
        }
        let last = screen.paint(last.1, &format!("{:lasts$}", last.0));
        writeln!(screen.out, "{:states$}{last}{next}", parts[0])?;
        parts[1..].iter().try_for_each(|part| writeln!(screen.out, "{:names$}{part}", ""))?;
    }
    Ok(())
}

fn row(job: &JobStatus, now: Timestamp) -> Row {
    let mut states = match &job.running[..] {
        [] => Vec::new(),
        [run] => {
            let state = format!("running {}, pid {}{}", format_age(run.since, now), run.pid, host_suffix(run));
            fold(&state, MAX_STATE_WIDTH, 0).lines().map(str::to_owned).collect()
        }
        runs => vec![format!("{} running", runs.len())],
    };
    if job.queued > 0 {
        states.push(format!("{} queued", job.queued));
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
        next: job.next.map_or("-".into(), |next| format!("in {}", format_age(now, next))),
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
    if job.schedule.is_empty() {
        facts.push(("schedule", "none; it runs only with `solocron run`".into()));
    } else {
        facts.push(("schedule", format!("{} ({})", job.schedule.join(", "), job.timezone)));
    }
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
    if let Some(pause) = &job.pause {
        facts.push(("paused", format!("since {}", zone.wall_time(pause.since))));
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
