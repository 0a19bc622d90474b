//! `solocron crontab`, which is crontab(1).

mod edit;

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};

use super::print;
use crate::crontab::host::spool::normalize;
use crate::crontab::{self, UserCrontab};
use crate::model::Problem;
use crate::state::StateDir;
use crate::sys::file::read_limited;

#[derive(clap::Args)]
#[group(skip)]
#[command(args_override_self = true)]
pub struct Args {
    /// The crontab to install; `-` is standard input
    #[arg(value_name = "FILE", conflicts_with = "action")]
    file: Option<PathBuf>,
    /// Print the crontab
    #[arg(short, group = "action")]
    list: bool,
    /// Edit the crontab with VISUAL or EDITOR
    #[arg(short, group = "action")]
    edit: bool,
    /// Remove the crontab
    #[arg(short, group = "action")]
    remove: bool,
    /// Ask before removing it
    #[arg(short = 'i')]
    ask: bool,
    /// Only check FILE, as -T does too
    #[arg(short = 'n', short_alias = 'T', conflicts_with = "action")]
    only_check: bool,
    /// Another user's crontab; for root only
    #[arg(short, value_name = "USER")]
    user: Option<String>,
}

pub fn run(state: StateDir, args: Args) -> Result<ExitCode> {
    let keeper = UserCrontab::new(state, args.user.as_deref())?;
    let name = &keeper.user.name;
    let present = if args.list {
        keeper
            .read()?
            .map(|bytes| io::stdout().write_all(&bytes).and_then(|()| io::stdout().flush()))
            .transpose()?
            .is_some()
    } else if args.remove && args.ask && keeper.read()?.is_some() && !confirm(&format!("Remove the crontab of {name}?"))
    {
        true
    } else if args.remove {
        keeper.remove()?
    } else if args.edit {
        edit::run(&keeper).map(|()| true)?
    } else {
        return install(&keeper, args.file.as_deref(), args.only_check);
    };
    if !present {
        // Scripts and configuration tools look for exactly these words.
        let _ = writeln!(io::stderr(), "no crontab for {name}");
    }
    Ok(if present { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn install(keeper: &UserCrontab, file: Option<&Path>, only_check: bool) -> Result<ExitCode> {
    if file.is_none() && io::stdin().is_terminal() {
        print::to_stderr("name a FILE to install, or `-` for standard input; -l lists the crontab and -e edits it");
        return Ok(ExitCode::from(2));
    }
    let file = file.filter(|file| *file != Path::new("-"));
    let bytes = read(keeper, file)?;
    if !is_sound(keeper, file.unwrap_or(Path::new("-")), &bytes, only_check) {
        bail!(if only_check { "the crontab has errors" } else { "the crontab has errors, and is not installed" });
    } else if only_check {
        print::to_stderr("the crontab has no errors");
    } else {
        keeper.install(&bytes)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// Reads a file, or with none standard input.
fn read(keeper: &UserCrontab, file: Option<&Path>) -> Result<Vec<u8>> {
    let limit = crontab::spool_rules(&keeper.sources, &keeper.user).largest_file();
    let read = match file {
        Some(file) => File::open(file).and_then(|file| read_limited(file, limit)),
        None => read_limited(io::stdin(), limit),
    };
    let bytes = read.with_context(|| format!("cannot read {}", file.unwrap_or("standard input".as_ref()).display()))?;
    Ok(normalize(&bytes))
}

/// Shows what is wrong with a crontab, and says whether it can be installed.
fn is_sound(keeper: &UserCrontab, label: &Path, bytes: &[u8], only_check: bool) -> bool {
    let problems = crontab::vet(&keeper.sources, &keeper.user, label, bytes);
    let is_sound = !problems.iter().any(Problem::is_error);
    // Tools that install crontabs take any output for a failure, so warnings are for people only.
    if !is_sound || only_check || io::stderr().is_terminal() {
        print::problems(&problems);
    }
    is_sound
}

fn confirm(question: &str) -> bool {
    let _ = write!(io::stderr(), "{question} (y/n) ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok() && answer.trim_start().starts_with(['y', 'Y'])
}
