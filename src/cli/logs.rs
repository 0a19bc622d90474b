//! `solocron logs`: prints a run's output.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use serde_json::json;

use super::context::{Context, TableArgs};
use super::screen::Screen;
use super::{history, job_name, job_stores, print, roots_daemon};
use crate::history::{Class, FleetHistory, ForeignOutput, FoundRun, OutputSink, RunOutput, Wanted, query, visibility};
use crate::model::text::printable;
use crate::model::{Name, RunId};
use crate::state::StateDir;
use crate::state::output::Piece;

/// A longer line is shown in parts.
const MAX_LINE_BYTES: usize = 64 << 10;
const NO_SUCH_RUN: &str = "there is no such run, or it has expired; `solocron history` lists the runs";

#[derive(clap::Args)]
pub struct Args {
    /// The job
    #[arg(required_unless_present = "run")]
    job: Option<String>,
    /// This run, as `history` names it [default: the latest]
    #[arg(long, value_name = "ID", value_parser = |text: &str| text.trim().trim_start_matches("run=").parse::<RunId>())]
    run: Option<RunId>,
    /// Keep printing until the run has ended
    #[arg(short, long)]
    follow: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let context = Context::new(state.clone(), &args.table)?;
    let is_for_root = match args.run {
        Some(run) => roots_daemon::is_for_roots_history(&context, |own| Ok(!own.run(run)?.is_empty()))?,
        None => roots_daemon::is_for_roots_history_of(&context, args.job.as_deref())?,
    };
    if is_for_root {
        return roots_daemon::forward(&context);
    }
    let name = args.job.as_ref().map(|job| job_name::resolve_in_history(&context, job)).transpose()?;
    let is_own = |run| Ok::<_, anyhow::Error>(!query(&state, |history| history.run(run))?.is_empty());
    let fleet = if args.run.map(is_own).transpose()? == Some(true) {
        FleetHistory::default()
    } else {
        let latest = args.run.is_none().then_some((1, &[Class::Start][..]));
        let stores = job_stores::find(&context, name.as_slice());
        FleetHistory::read(&stores, Wanted { latest, run: args.run, ..Wanted::ALL })
    };
    history::warn_if_incomplete(&fleet);
    if let Some(run) = args.run {
        ensure!(is_of_own_job(&context, &fleet, run)?, NO_SUCH_RUN);
    }
    let Some(found) = RunOutput::find(&state, &fleet, name.as_ref(), args.run, &print::zone())? else {
        ensure!(fleet.errors.is_empty(), "this host has no such run, and it is not known whether another has");
        let (None, Some(job)) = (args.run, &name) else { bail!(NO_SUCH_RUN) };
        history::check_known(&context, &fleet, job)?;
        ensure!(fleet.job(job).is_none(), "history has no run of {job}; `solocron why {job}` tells why");
        bail!("{job} has not run here; `solocron why {job}` tells why");
    };
    let (job, run, limit_key) = match &found {
        FoundRun::Here(output) => (output.job.clone(), output.run, "keep_output"),
        FoundRun::Elsewhere { job, run, .. } => (job.clone(), *run, "store_output"),
    };
    if let Some(viewer) = &context.viewer {
        let is_own = fleet.query(&state, |history| visibility::is_own_run(history, viewer, run))?;
        ensure!(is_own, "run {run} is not known to have run as you, so only root can read its output");
    }
    let mut printer = Printer { screen: Screen::new(), json: args.json, job, run, limit_key, unfinished: Vec::new() };
    let has_output = match found {
        FoundRun::Here(output) => output.copy_to(&mut printer, args.follow)?,
        FoundRun::Elsewhere { job, run, host } => {
            let stores = job_stores::find(&context, std::slice::from_ref(&job));
            let on_wait = || print::to_stderr(format_args!("waiting for run {run} to end on {}", printable(&host)));
            ForeignOutput { job: &job, run, host: &host, stores }.copy_to(&mut printer, args.follow, on_wait)?
        }
    };
    printer.finish()?;
    if !has_output {
        print::to_stderr(format_args!("run {run} has printed nothing"));
    }
    Ok(ExitCode::SUCCESS)
}

/// Always true, unless root's daemon is answering for a user.
fn is_of_own_job(context: &Context, fleet: &FleetHistory, run: RunId) -> Result<bool> {
    let Some(viewer) = &context.viewer else { return Ok(true) };
    context.with_whole_table(|table| {
        fleet.query(&context.state, |history| match history.run(run)?.first() {
            Some(event) => visibility::is_own_job(history, table, viewer, &event.job),
            None => Ok(false),
        })
    })
}

/// Prints output: unchanged to a pipe or a file, without control characters to a terminal, or as JSON.
struct Printer {
    screen: Screen,
    json: bool,
    job: Name,
    run: RunId,
    /// The key that limits how much is kept.
    limit_key: &'static str,
    /// The start of a line whose end has not been read yet.
    unfinished: Vec<u8>,
}

impl OutputSink for Printer {
    fn write(&mut self, piece: Piece) -> io::Result<()> {
        let is_terminal = self.screen.width.is_some();
        match piece {
            Piece::Bytes(bytes) if self.json || is_terminal => self.print_lines(&bytes),
            Piece::Bytes(bytes) => self.screen.out.write_all(&bytes),
            Piece::Gap(bytes) => self.print_gap(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.screen.out.flush()
    }
}

impl Printer {
    fn print_lines(&mut self, bytes: &[u8]) -> io::Result<()> {
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.unfinished.extend(part);
            if part.ends_with(b"\n") || self.unfinished.len() >= MAX_LINE_BYTES {
                self.finish_line()?;
            }
        }
        Ok(())
    }

    fn print_gap(&mut self, bytes: u64) -> io::Result<()> {
        self.finish()?;
        if self.json {
            print::json(&mut self.screen.out, &json!({ "job": self.job, "run": self.run, "omitted_bytes": bytes }))
        } else {
            writeln!(self.screen.out, "\n[solocron: {} not kept; see `{}`]", ByteSize(bytes), self.limit_key)
        }
    }

    fn finish_line(&mut self) -> io::Result<()> {
        let bytes = std::mem::take(&mut self.unfinished);
        let line = String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes));
        if self.json {
            print::json(&mut self.screen.out, &json!({ "job": self.job, "run": self.run, "line": line }))
        } else {
            writeln!(self.screen.out, "{}", printable(line.strip_suffix('\r').unwrap_or(&line)))
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        if !self.unfinished.is_empty() {
            self.finish_line()?;
        }
        self.screen.out.flush()
    }
}
