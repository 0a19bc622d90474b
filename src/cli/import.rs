//! `solocron import`

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;

use anyhow::Result;

use super::exit_status::INVALID_TABLE;
use super::print;
use crate::crontab::{self, Import};
use crate::model::{Dialect, Problem, Sources};
use crate::state::StateDir;

#[derive(clap::Args)]
pub struct Args {
    /// The crontabs [default: standard input]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The crontab dialect [default: user, or system under /etc]
    #[arg(long, ignore_case = true)]
    dialect: Option<Dialect>,
    /// Import the host's crontabs: /etc/crontab, /etc/cron.d and the users'
    #[arg(long)]
    system: bool,
}

pub fn run(_state: StateDir, Args { mut files, dialect, system }: Args) -> Result<ExitCode> {
    if files.is_empty() && !system {
        if io::stdin().is_terminal() {
            print::to_stderr("name a crontab or --system, or pipe one in, as in `crontab -l | solocron import`");
            return Ok(ExitCode::from(2));
        }
        files.push("-".into());
    }
    let path = |file: &PathBuf| absolute(if file == Path::new("-") { Path::new("/dev/stdin") } else { file });
    let sources =
        Sources { crontabs: files.iter().map(path).collect::<Result<_, _>>()?, dialect, system, ..Sources::default() };
    let Import { toml, problems } = crontab::import(&sources)?;
    print::problems(&problems);
    let mut out = print::stdout();
    out.write_all(toml.as_bytes())?;
    out.flush()?;
    Ok(if problems.iter().any(Problem::is_error) { ExitCode::from(INVALID_TABLE) } else { ExitCode::SUCCESS })
}
