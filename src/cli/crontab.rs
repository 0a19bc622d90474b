//! `solocron crontab`, which is crontab(1).

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};

use super::print;
use crate::crontab::UserCrontab;
use crate::crontab::editor::{self, Decision, Edited};
use crate::model::Problem;
use crate::state::StateDir;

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
    let crontab = UserCrontab::new(state, args.user.as_deref())?;
    if args.list {
        list(&crontab)
    } else if args.remove {
        remove(&crontab, args.ask)
    } else if args.edit {
        edit(&crontab)
    } else {
        install(&crontab, args.file.as_deref(), args.only_check)
    }
}

fn list(crontab: &UserCrontab) -> Result<ExitCode> {
    let Some(bytes) = crontab.read()? else { return Ok(no_crontab(crontab)) };
    io::stdout().write_all(&bytes)?;
    io::stdout().flush()?;
    Ok(ExitCode::SUCCESS)
}

fn remove(crontab: &UserCrontab, ask: bool) -> Result<ExitCode> {
    if ask && crontab.read()?.is_some() && !confirm(&format!("Remove the crontab of {}?", crontab.user.name)) {
        return Ok(ExitCode::SUCCESS);
    }
    Ok(if crontab.remove()? { ExitCode::SUCCESS } else { no_crontab(crontab) })
}

fn no_crontab(crontab: &UserCrontab) -> ExitCode {
    // Scripts and configuration tools look for exactly these words.
    let _ = writeln!(io::stderr(), "no crontab for {}", crontab.user.name);
    ExitCode::FAILURE
}

fn edit(crontab: &UserCrontab) -> Result<ExitCode> {
    let review = |problems: &[Problem]| {
        print::problems(problems);
        if !problems.iter().any(Problem::is_error) {
            return Ok(Decision::Install);
        }
        ensure!(io::stdin().is_terminal() && confirm("Edit it again?"), "the crontab has errors, and is not installed");
        Ok(Decision::EditAgain)
    };
    match editor::edit(crontab, review)? {
        Edited::Unchanged => print::to_stderr("no changes made"),
        Edited::Installed => print::to_stderr("the new crontab is installed"),
    }
    Ok(ExitCode::SUCCESS)
}

fn install(crontab: &UserCrontab, file: Option<&Path>, only_check: bool) -> Result<ExitCode> {
    if file.is_none() && io::stdin().is_terminal() {
        print::to_stderr("name a FILE to install, or `-` for standard input; -l lists the crontab and -e edits it");
        return Ok(ExitCode::from(2));
    }
    let file = file.filter(|file| *file != Path::new("-"));
    let bytes = crontab.read_input(file)?;
    let problems = crontab.validate(file.unwrap_or(Path::new("-")), &bytes);
    show_problems(&problems, only_check);
    if problems.iter().any(Problem::is_error) {
        bail!(if only_check { "the crontab has errors" } else { "the crontab has errors, and is not installed" });
    } else if only_check {
        print::to_stderr("the crontab has no errors");
    } else {
        crontab.install(&bytes)?;
    }
    Ok(ExitCode::SUCCESS)
}

fn show_problems(problems: &[Problem], only_check: bool) {
    // Tools that install crontabs take any output for a failure, so warnings alone are shown only to people.
    if problems.iter().any(Problem::is_error) || only_check || io::stderr().is_terminal() {
        print::problems(problems);
    }
}

fn confirm(question: &str) -> bool {
    let _ = write!(io::stderr(), "{question} (y/n) ");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).is_ok() && answer.trim_start().starts_with(['y', 'Y'])
}
