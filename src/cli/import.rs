//! `solocron import`

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf, absolute};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::exit_status::INVALID_TABLE;
use super::print;
use crate::crontab::{self, to_toml};
use crate::model::{Dialect, Job, Secret, Settings, Sources, Timing};
use crate::schedule::Zone;
use crate::state::StateDir;
use crate::sys::user::Account;
use crate::table::Loaded;

#[derive(clap::Args)]
pub struct Args {
    /// The crontabs [default: standard input]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Whose rules they are read by [default: user, or system under /etc]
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
    let (mut loaded, zone) = (Loaded::default(), Zone::host().map_err(|error| anyhow!(error))?);
    loaded.table.defaults =
        Arc::new(Settings { timing: Timing { timezone: zone.clone(), ..Timing::default() }, ..Settings::default() });
    let mut found = crontab::read(&sources, &mut loaded);
    for merged in found.jobs.iter_mut().filter(|merged| merged.job.process.fresh_env) {
        spell_out_login(&mut merged.job);
    }
    print::problems(&loaded.problems);
    let mut out = print::stdout();
    out.write_all(to_toml(&found.crontabs, found.jobs, &zone).as_bytes()).and_then(|()| out.flush())?;
    Ok(if loaded.errors().next().is_some() { ExitCode::from(INVALID_TABLE) } else { ExitCode::SUCCESS })
}

/// In a table, a job of root would otherwise have the daemon's variables and folder.
fn spell_out_login(job: &mut Job) {
    let Some(root) = Account::find(job.process.user.as_deref(), None).ok().filter(|account| account.uid == 0) else {
        return;
    };
    let settings = job.settings_mut();
    let (home, shell) = (root.home.to_string_lossy(), settings.process.shell.to_string_lossy());
    for (name, value) in [("HOME", &*home), ("LOGNAME", &root.name), ("USER", &root.name), ("SHELL", &shell)] {
        settings.process.env.entry(name.into()).or_insert_with(|| Secret::Text(value.into()));
    }
    settings.process.directory.get_or_insert_with(|| if root.home.is_dir() { root.home.clone() } else { "/".into() });
}
