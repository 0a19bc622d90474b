//! Reads the crontabs to import, and has their jobs written as TOML.

use std::sync::Arc;

use anyhow::{Result, anyhow};

use super::writer::to_toml;
use crate::crontab::load::read;
use crate::model::{Job, Problem, Secret, Settings, Sources, Timing};
use crate::schedule::Zone;
use crate::sys::user::Account;
use crate::table::Loaded;

pub struct Import {
    pub toml: String,
    /// What is wrong with the crontabs. A line with an error is in `toml` as a comment.
    pub problems: Vec<Problem>,
}

pub fn import(sources: &Sources) -> Result<Import> {
    let zone = Zone::host().map_err(|error| anyhow!(error))?;
    let mut loaded = Loaded::default();
    loaded.table.defaults =
        Arc::new(Settings { timing: Timing { timezone: zone.clone(), ..Timing::default() }, ..Settings::default() });
    let mut found = read(sources, &mut loaded);
    for merged in found.jobs.iter_mut().filter(|merged| merged.job.process.fresh_env) {
        add_root_login_settings(&mut merged.job);
    }
    Ok(Import { toml: to_toml(&found.crontabs, found.jobs, &zone), problems: loaded.problems })
}

/// Writes out the variables and folder that cron gives a job of root.
/// In a table, a job of root would otherwise have the daemon's variables and folder.
fn add_root_login_settings(job: &mut Job) {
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
