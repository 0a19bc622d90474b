//! Recognises a crontab line after an edit of its command has given its job another name.
//!
//! The result is [`Table::earlier_names`]. All that follows a job through an edit goes by that.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::engine::Ledger;
use crate::model::{Job, Name, Table};
use crate::state::{StateDir, checkpoint};
use crate::sys::stable_hash;

/// The lines that the last daemon ran. Without the file, an edit that was made since is not followed.
const FILE: &str = "crontab-lines.json";

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Lines(BTreeMap<Name, Line>);

/// Only hashes, since a line may hold secrets.
#[derive(Clone, Serialize, Deserialize)]
struct Line {
    file: u64,
    /// What an edit may have left as it was, from the most telling to the least.
    traits: [u64; 4],
}

pub struct Rename {
    pub from: Name,
    pub to: Name,
}

impl Lines {
    /// Jobs that are not from a crontab are left out.
    fn of<'a>(jobs: impl Iterator<Item = &'a Arc<Job>>) -> Self {
        let line = |job: &Arc<Job>| (job.name.clone(), Line { file: file_of(job), traits: traits_of(job) });
        Self(jobs.filter(|job| job.origin.crontab).map(line).collect())
    }
}

fn file_of(job: &Job) -> u64 {
    stable_hash([&*job.origin.file.to_string_lossy()])
}

/// Each includes the file and the user, so that no history passes to another user.
fn traits_of(job: &Job) -> [u64; 4] {
    let (file, user) = (job.origin.file.to_string_lossy(), job.process.user.as_deref().unwrap_or_default());
    let (description, schedule) = (job.description.as_deref().unwrap_or_default(), job.schedule_hash().to_string());
    // A generated name is the program and a hash.
    let program = job.name.as_str().rsplit_once('-').map_or("", |(program, _)| program);
    let line = job.origin.line.to_string();
    // A line that was given a name would have kept it through an edit of its command.
    let name = if job.has_generated_name { "" } else { job.name.as_str() };
    [[description, &schedule, ""], [description, "", name], [program, &schedule, name], [&line, &schedule, name]]
        .map(|traits| stable_hash([&*file, user].into_iter().chain(traits)))
}

/// Finds the lines that have been edited since the last daemon ran. Returns the absent lines: those that it had from files
/// that cannot be loaded now, and that may come back edited. This blocks.
pub fn follow_last_daemon(state: &StateDir, table: &mut Table) -> Lines {
    let Ok(Some(last)) = state.load::<Lines>(FILE) else { return Lines::default() };
    let added = Lines::of(table.jobs.iter().filter(|job| !last.0.contains_key(&job.name)));
    follow(last, added, table)
}

/// The same for a table that is to replace the `old` one, which had these `absent` lines.
pub fn follow_reload(old: &Table, mut absent: Lines, table: &mut Table) -> Lines {
    let is_new = |job: &&Arc<Job>| old.job(&job.name).is_none() && !absent.0.contains_key(&job.name);
    let added = Lines::of(table.jobs.iter().filter(is_new));
    absent.0.extend(Lines::of(old.jobs.iter().filter(|job| table.job(&job.name).is_none())).0);
    follow(absent, added, table)
}

fn follow(Lines(mut removed): Lines, Lines(added): Lines, table: &mut Table) -> Lines {
    removed.retain(|name, _| table.job(name).is_none());
    table.earlier_names = pair(&mut removed, added);
    if !table.incomplete || removed.is_empty() {
        return Lines::default();
    }
    let loaded: HashSet<u64> = table.jobs.iter().map(|job| file_of(job)).collect();
    removed.retain(|_, line| !loaded.contains(&line.file));
    Lines(removed)
}

/// Saves a table's lines and its `absent` ones, for the next daemon.
pub fn save(state: &StateDir, table: &Table, absent: Lines) -> Result<()> {
    let mut lines = Lines::of(table.jobs.iter());
    lines.0.extend(absent.0);
    if lines.0.is_empty() && !state.join(FILE).exists() { Ok(()) } else { state.save(FILE, &lines) }
}

/// For a command with no daemon: the ledger as the next daemon would have it, which knows what the job of each run is
/// called now. This writes nothing.
pub fn restore_ledger(state: &StateDir, table: &mut Table) -> io::Result<Ledger> {
    follow_last_daemon(state, table);
    let mut ledger = checkpoint::restore(state)?.ledger;
    ledger.follow_renames(table);
    Ok(ledger)
}

/// The edits that have led from the `old` table to the `new`.
pub fn between(old: &Table, new: &Table) -> Vec<Rename> {
    let renames = new.earlier_names.iter().filter(|(to, _)| old.job(to).is_none());
    renames.map(|(to, from)| Rename { from: from.clone(), to: to.clone() }).collect()
}

/// Pairs each new line with the one that it was, and takes that out of `removed`. A trait pairs two only if no other line
/// on either side has it.
fn pair(removed: &mut BTreeMap<Name, Line>, mut added: BTreeMap<Name, Line>) -> BTreeMap<Name, Name> {
    let mut earlier_names = BTreeMap::new();
    for at in 0..4 {
        let mut by_trait: HashMap<u64, [Vec<Name>; 2]> = HashMap::new();
        for (side, lines) in [&*removed, &added].into_iter().enumerate() {
            for (name, line) in lines {
                by_trait.entry(line.traits[at]).or_default()[side].push(name.clone());
            }
        }
        for [old, new] in by_trait.into_values() {
            if let ([from], [to]) = (&old[..], &new[..]) {
                removed.remove(from);
                added.remove(to);
                earlier_names.insert(to.clone(), from.clone());
            }
        }
    }
    earlier_names
}
