//! `solocron logs`

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use bytesize::ByteSize;
use serde_json::json;

use super::context::{Context, TableArgs};
use super::screen::Screen;
use super::{history, print};
use crate::history::{Class, History, Selection};
use crate::model::text::printable;
use crate::model::{Event, EventKind, Name, Outcome, RunId, Trigger};
use crate::state::output::{Piece, Reader};
use crate::state::{Follower, StateDir};

/// A longer line is shown in parts.
const LONGEST_LINE: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Args {
    /// The job
    #[arg(required_unless_present = "run")]
    job: Option<Name>,
    /// This run, as `history` names it [default: the latest]
    #[arg(long, value_name = "ID", value_parser = |text: &str| text.trim().trim_start_matches("run=").parse::<RunId>())]
    run: Option<RunId>,
    /// Go on printing until the run has ended
    #[arg(short, long)]
    follow: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    // Placed before history is asked, so that the run's end is in one or the other.
    let mut log = Follower::from_now(&state);
    let events = crate::history::ask(&state, |history| find(history, &args))?;
    let Some(last) = events.last() else {
        let (None, Some(job)) = (args.run, &args.job) else {
            bail!("there is no such run, or it has expired; `solocron history` lists the runs")
        };
        history::check_known(&Context::new(state, &args.table)?, job)?;
        bail!("{job} has not run here; `solocron why {job}` tells why");
    };
    let (run, job) = (last.run, &last.job);
    ensure!(args.job.as_ref().is_none_or(|asked| asked == job), "run {run} is a run of {job}");
    ensure!(
        last.trigger != Trigger::Lock,
        "run {run} was made by `solocron lock`, whose output goes to its caller and is not kept"
    );
    let runner = events.iter().rev().find_map(|event| match event.kind {
        EventKind::Start { runner, .. } => Some(runner),
        _ => None,
    });
    let Some(runner) = runner else { bail!("run {run} has not started: {}", last.detail(&print::zone())) };

    let mut printer = Printer { screen: Screen::new(), json: args.json.then_some(last), unfinished: Vec::new() };
    let (mut reader, mut ended) = (None, last.kind.is_final());
    loop {
        // Asked before reading, so that nothing written before the end is left unread.
        log.read(|event| ended |= event.run == run && event.kind.is_final());
        ended |= !runner.is_alive();
        if reader.is_none() {
            reader = match Reader::open(&state, run) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                opened => Some(opened.context("cannot read the output")?),
            };
        }
        while let Some(piece) = reader.as_mut().map(Reader::read).transpose()?.flatten() {
            printer.print(piece)?;
        }
        if ended || !args.follow {
            break;
        }
        printer.screen.out.flush()?;
        std::thread::sleep(Duration::from_millis(100));
    }
    printer.finish()?;
    if reader.is_none() {
        let printed = events.iter().any(|event| matches!(&event.kind, EventKind::Exit(exit) if exit.output_bytes > 0));
        ensure!(
            !printed,
            "the output of run {run} is not kept; see `keep_output`, `keep_history` and `max_state_size`"
        );
        print::to_stderr(format_args!("run {run} has printed nothing"));
    }
    Ok(ExitCode::SUCCESS)
}

/// The events of the run that is meant.
fn find(history: &History, args: &Args) -> Result<Vec<Event>> {
    if let Some(run) = args.run {
        return history.run(run);
    }
    // A command that could not be started has an exit alone.
    let tried = history.latest(Selection::of(args.job.as_ref(), &[Class::Start, Class::Failed]), 200)?;
    let begins = |event: &&Event| !matches!(&event.kind, EventKind::Exit(exit) if exit.outcome != Outcome::SpawnFailed);
    let latest = tried.iter().filter(begins).max_by_key(|event| event.trigger != Trigger::Lock);
    latest.map_or(Ok(Vec::new()), |event| history.run(event.run))
}

/// Gives a pipe or a file the very bytes, and a terminal only text.
struct Printer<'a> {
    screen: Screen,
    /// For JSON, an event of the run.
    json: Option<&'a Event>,
    unfinished: Vec<u8>,
}

impl Printer<'_> {
    fn print(&mut self, piece: Piece) -> io::Result<()> {
        match piece {
            Piece::Bytes(bytes) if self.json.is_none() && self.screen.width.is_none() => {
                self.screen.out.write_all(&bytes)
            }
            Piece::Bytes(bytes) => bytes.split_inclusive(|byte| *byte == b'\n').try_for_each(|part| {
                self.unfinished.extend(part);
                if part.ends_with(b"\n") || self.unfinished.len() >= LONGEST_LINE { self.finish_line() } else { Ok(()) }
            }),
            Piece::Gap(bytes) => {
                self.finish()?;
                match self.json {
                    Some(Event { job, run, .. }) => {
                        print::json(&mut self.screen.out, &json!({ "job": job, "run": run, "omitted_bytes": bytes }))
                    }
                    None => writeln!(self.screen.out, "\n[solocron: {} not kept; see `keep_output`]", ByteSize(bytes)),
                }
            }
        }
    }

    fn finish_line(&mut self) -> io::Result<()> {
        let bytes = std::mem::take(&mut self.unfinished);
        let line = String::from_utf8_lossy(bytes.strip_suffix(b"\n").unwrap_or(&bytes));
        match self.json {
            Some(Event { job, run, .. }) => {
                print::json(&mut self.screen.out, &json!({ "job": job, "run": run, "line": line }))
            }
            None => writeln!(self.screen.out, "{}", printable(line.strip_suffix('\r').unwrap_or(&line))),
        }
    }

    fn finish(&mut self) -> io::Result<()> {
        if !self.unfinished.is_empty() {
            self.finish_line()?;
        }
        self.screen.out.flush()
    }
}
