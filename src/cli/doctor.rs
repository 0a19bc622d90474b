//! `solocron doctor`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, TableArgs};
use super::print;
use super::screen::{ERROR, SUCCESS, Screen, WARNING};
use crate::doctor::{self, Finding, HostFiles, Report};
use crate::model::text::printable;
use crate::state::StateDir;
use crate::units::count;

#[derive(clap::Args)]
pub struct Args {
    /// Examine the files of another host, mounted or unpacked here; processes, stores and history are left out
    #[arg(long, value_name = "DIR", default_value = "/", hide_default_value = true)]
    root: PathBuf,
    /// Print each finding as a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let (host, now) = (HostFiles::at(&args.root)?, Timestamp::now());
    let sources =
        if host.is_live() { Context::new(state.clone(), &args.table)?.sources } else { args.table.sources()? };
    let Report { findings, triggers, warnings } = doctor::examine(&host, &state, sources, now);
    for warning in &warnings {
        print::to_stderr(printable(warning));
    }
    let mut screen = Screen::new();
    for finding in &findings {
        if args.json { print::json(&mut screen.out, finding)? } else { show(&mut screen, finding)? }
    }
    if !args.json {
        let found = if findings.is_empty() { "no faults".into() } else { count(findings.len() as u64, "fault") };
        writeln!(screen.out, "{found} found in {}", count(triggers as u64, "scheduled command"))?;
    }
    screen.out.flush()?;
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn show(screen: &mut Screen, finding: &Finding) -> io::Result<()> {
    screen.line(&printable(&format!("fault: {}", finding.message)), ("fault:", ERROR), 7)?;
    for place in &finding.places {
        screen.line(&printable(&format!("   at: {place}")), ("at:", WARNING), 7)?;
    }
    screen.line(&printable(&format!("  fix: {}", finding.remedy)), ("fix:", SUCCESS), 7)?;
    writeln!(screen.out)
}
