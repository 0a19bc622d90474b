//! `solocron takeover`

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::context::TableArgs;
use super::exit_status::INVALID_TABLE;
use super::{check, print};
use crate::model::text::printable;
use crate::state::StateDir;
use crate::takeover::{Outcome, Progress, Step, Takeover, UndoOutcome};
use crate::units::count;

#[derive(clap::Args)]
pub struct Args {
    /// Show what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Hand the crontabs back to cron
    #[arg(long)]
    undo: bool,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let takeover = Takeover { state: &state, dry_run: args.dry_run, report: show_progress };
    if args.undo {
        show_undo(takeover.undo()?);
        return Ok(ExitCode::SUCCESS);
    }
    match takeover.run(|| TableArgs { system: true, ..TableArgs::default() }.sources())? {
        Outcome::Refused(reason) => {
            print::to_stderr(printable(&format!("nothing is changed, since {reason}")));
            return Ok(ExitCode::from(INVALID_TABLE));
        }
        Outcome::DryRun(steps) => show_steps(&steps),
        Outcome::Done { ignored_files } => {
            print_line("solocron runs the host's crontabs. `solocron takeover --undo` goes back.");
            if ignored_files > 0 {
                let files = count(ignored_files as u64, "file");
                print_line(format_args!("It leaves out {files}, as cron did; `solocron check` says why."));
            }
        }
        Outcome::RolledBack(undone) => {
            show_undo(undone);
            bail!("the takeover failed, and has been undone");
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn show_progress(progress: Progress) {
    match progress {
        Progress::Preview(loaded) => {
            let _ = check::show(loaded, false);
        }
        Progress::Step(step) => print_line(format_args!("  {step}")),
        Progress::Warning(text) => print::to_stderr(text),
    }
}

fn show_undo(outcome: UndoOutcome) {
    match outcome {
        UndoOutcome::NothingToUndo => print_line("No takeover is in effect, so there is nothing to undo."),
        UndoOutcome::DryRun(steps) => show_steps(&steps),
        UndoOutcome::CronStarted => print_line(
            "Cron runs the host's crontabs. It does not know of jobs that solocron is still running: see `solocron status`.",
        ),
        UndoOutcome::NoCronToStart => {
            print_line("There is no cron to start, so the host's crontabs run only while solocron does.")
        }
    }
}

fn show_steps(steps: &[Step]) {
    print_line("These steps would be taken:");
    for step in steps {
        print_line(format_args!("  {step}"));
    }
}

/// Ignores errors, since a closed pipe must not end a takeover half-way.
fn print_line(text: impl std::fmt::Display) {
    let _ = writeln!(io::stdout(), "{text}");
}
