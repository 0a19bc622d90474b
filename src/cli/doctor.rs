//! `solocron doctor`

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use jiff::Timestamp;

use super::context::{Context, TableArgs};
use super::print;
use super::screen::{BAD, GOOD, ODD, Screen};
use crate::crontab::host::cron;
use crate::doctor::{self, Examination, Finding, Tree, trends};
use crate::history::{self, History};
use crate::loader;
use crate::model::text::printable;
use crate::model::{Sources, Table};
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
    let (tree, now) = (Tree::at(&args.root)?, Timestamp::now());
    let mut sources =
        if tree.is_live() { Context::new(state.clone(), &args.table)?.sources } else { args.table.sources()? };
    if !tree.is_live() && sources.config_is_default {
        sources = Sources {
            config: Some(tree.outside("/etc/solocron/solocron.toml")),
            crontabs: sources.crontabs,
            ..sources
        };
    }
    // While another cron is at work, the host's crontabs are its own.
    sources.system &= tree.is_live() && cron::other_crons().is_empty();
    let table = load(sources.clone(), &tree);
    let Examination { mut findings, triggers } = doctor::examine(&tree, &state, &table, &sources, now);
    if tree.is_live() && !table.jobs.is_empty() {
        let trends =
            |history: &History| table.jobs.iter().map(|job| Ok((job.clone(), history.trend(&job.name)?))).collect();
        match history::peek::<Vec<_>>(&state, trends) {
            Ok(trends) => findings.extend(trends::find(&trends, now)),
            Err(error) => print::to_stderr(printable(&format!("history was not examined: {error:#}"))),
        }
    }
    findings.sort();
    findings.dedup();
    for (path, cause) in tree.unseen() {
        print::to_stderr(printable(&format!("{} was not examined: {cause}", path.display())));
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

/// As much of the table as can be read. A host need not have one.
fn load(mut sources: Sources, tree: &Tree) -> Table {
    let is_default = sources.config_is_default;
    sources.config.take_if(|path| is_default && !path.exists());
    // Another host's files have its owners.
    sources.config_is_default &= tree.is_live();
    let loaded = loader::load(&sources);
    if let Some(error) = loaded.errors().next() {
        print::to_stderr(printable(&format!("not all of the table was examined: {error} (see `solocron check`)")));
    }
    loaded.table
}

fn show(screen: &mut Screen, finding: &Finding) -> io::Result<()> {
    screen.line(&printable(&format!("fault: {}", finding.message)), ("fault:", BAD), 7)?;
    for place in &finding.places {
        screen.line(&printable(&format!("   at: {place}")), ("at:", ODD), 7)?;
    }
    screen.line(&printable(&format!("  fix: {}", finding.remedy)), ("fix:", GOOD), 7)?;
    writeln!(screen.out)
}
