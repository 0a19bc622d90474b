//! `solocron verify`

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;

use super::context::{Context, TableArgs};
use super::print;
use super::screen::{BAD, GOOD, Screen};
use crate::doctor::verify::verify;
use crate::model::Name;
use crate::model::text::printable;
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The job's name
    job: Name,
    /// Print each check as a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let context = Context::new(state, &args.table)?;
    let (job, mut screen) = (context.jobs_with_store(Some(&args.job))?.remove(0), Screen::new());
    let holds = verify(&context.state, &job, |check| {
        let verdict @ (word, _) = if check.passed { ("ok", GOOD) } else { ("FAILED", BAD) };
        match args.json {
            true => print::json(&mut screen.out, &check)?,
            false => screen.line(&format!("{word:<8}{}", printable(&check.detail)), verdict, 8)?,
        }
        screen.out.flush()
    })?;
    Ok(if holds { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
