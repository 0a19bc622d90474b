//! Removes events that have expired or do not fit, from the logs and from the database.

use std::collections::HashMap;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::log_files::{self, LogFile};
use super::pass::{Pass, unfinished_runs};
use super::space;
use crate::history::database::{self, History};
use crate::history::index::{self, RetainedEvent};
use crate::history::query::Selection;
use crate::history::row::Class;
use crate::model::{Event, EventKind, Name, RunId};
use crate::state::StateDir;
use crate::state::log::Entry;

/// How many events, or runs, are handled while the database is locked once. Other processes can use it in between.
const EVENTS_PER_BATCH: u32 = 2000;
const RUNS_PER_BATCH: usize = 1000;
const DELAY_BETWEEN_BATCHES: Duration = Duration::from_millis(5);
/// How much longer than `keep_history` a log file waits for a daemon that has not read it.
const UNREAD_GRACE: Duration = Duration::from_secs(30 * 86_400);

/// What to do with a log file that is due to be removed, when the cursor saved with the daemon's ledger or alerts has
/// not reached its end.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum UnreadLogs {
    /// Keep it, and report that: a daemon is running, and can save its cursors first.
    Keep,
    /// Remove it: the daemon has read it, and has just saved its ledger.
    Remove,
    /// Keep it for the next daemon, unless its room is needed.
    KeepUnlessFull,
}

pub struct EventTrimmer<'a> {
    pub pass: Pass<'a>,
    pub unread: UnreadLogs,
    /// Set if a log file that the daemon has not read was due to be removed.
    pub has_found_unread: bool,
    /// Up to this instant, only each job's last runs are left. It moves forward as events are removed.
    pub horizon: Option<Timestamp>,
}

/// The room that events take, in the logs and in the database.
pub fn size(state: &StateDir) -> u64 {
    let database = state.join(database::FILE).metadata().map_or(0, |file| space::disk_size(&file));
    database + log_files::size(state)
}

impl EventTrimmer<'_> {
    /// Removes the log files that have expired, and then the oldest of the others until the events fit in `room`.
    pub fn trim(&mut self, room: u64) -> Result<()> {
        let state = self.pass.state;
        let files = log_files::closed(state)?;
        let mut before = self.pass.cutoff;
        if files.iter().any(|file| file.unread && file.end <= before) {
            self.has_found_unread = true;
        }
        let (mut to_remove, mut rest): (Vec<_>, Vec<_>) = files.into_iter().partition(|file| self.has_expired(file));
        loop {
            self.remove(&to_remove, before)?;
            let size = size(state);
            if size <= room {
                return Ok(());
            }
            // Only the log's share of the excess is removed, since the database shrinks in proportion.
            let excess = (size - room) as f64 * log_files::size(state) as f64 / size as f64;
            let count = self.count_files_to_free(&rest, excess as u64);
            to_remove = rest.drain(..count).collect();
            match to_remove.last() {
                Some(newest) => before = before.max(newest.end),
                None if rest.is_empty() => return self.remove_retained_runs(room, before),
                None => return Ok(()),
            }
        }
    }

    fn has_expired(&self, file: &LogFile) -> bool {
        if file.unread && self.unread != UnreadLogs::Remove {
            file.end <= self.pass.cutoff - UNREAD_GRACE
        } else {
            file.end <= self.pass.cutoff
        }
    }

    /// How many of the oldest files must go to free more than `bytes`. It stops early at one that is to be spared.
    fn count_files_to_free(&mut self, files: &[LogFile], bytes: u64) -> usize {
        let mut freed = 0;
        for (count, file) in files.iter().enumerate() {
            if freed > bytes {
                return count;
            }
            if file.unread && self.unread == UnreadLogs::Keep {
                self.has_found_unread = true;
                return count;
            }
            freed += file.size;
        }
        files.len()
    }

    /// Removes these log files, and from the database the unprotected runs that began before an instant.
    fn remove(&mut self, files: &[LogFile], before: Timestamp) -> Result<()> {
        let old = Selection::of(None, Class::ALL).between(Timestamp::MIN, before);
        if files.is_empty() && index::query(self.pass.state, |history| history.last(old))?.is_none() {
            return Ok(());
        }
        if let Some(newest) = files.last() {
            // This fails on a full disk, which is when the files must go. The database still has those events.
            let _ = self.save_retained(newest.end.max(self.horizon.unwrap_or(Timestamp::MIN)));
            self.advance_horizon(newest.end);
            for file in files {
                let _ = fs::remove_file(&file.path);
            }
        }
        if self.delete_unprotected_runs(old)? {
            self.advance_horizon(before);
        }
        Ok(())
    }

    fn advance_horizon(&mut self, time: Timestamp) {
        self.horizon = self.horizon.max(Some(time.min(self.pass.now)));
    }

    /// Deletes the runs that have an event in `old`, with their output. Returns whether there were any.
    fn delete_unprotected_runs(&mut self, mut old: Selection) -> Result<bool> {
        let state = self.pass.state;
        let protected = &*self.pass.protected()?;
        let mut has_deleted = false;
        loop {
            let (next, deleted) = index::change(state, |history| {
                let (mut events, next) = history.earliest(old, EVENTS_PER_BATCH)?;
                let next = (events.len() == EVENTS_PER_BATCH as usize).then_some(next);
                // Looked up again for each batch, since a run that was queued long ago may have started meanwhile.
                let unfinished = unfinished_runs(history)?;
                events.retain(|Event { run, .. }| {
                    !protected.retained.contains_key(run)
                        && !protected.live.contains(run)
                        && !unfinished.contains_key(run)
                });
                history.delete_runs(events.iter().map(|event| event.run))?;
                history.delete_notices(old.until)?;
                for event in &events {
                    if !matches!(event.kind, EventKind::Skip(_) | EventKind::Missed { .. }) {
                        let _ = fs::remove_file(state.output_file(event.run));
                    }
                }
                Ok((next, events.len()))
            })?;
            has_deleted |= deleted > 0;
            let Some(next) = next else { return Ok(has_deleted) };
            old.from = next;
            std::thread::sleep(DELAY_BETWEEN_BATCHES);
        }
    }

    /// Writes the retained runs' events up to an instant to `kept.jsonl`, so that the database can be rebuilt with them
    /// after their log files are gone.
    fn save_retained(&mut self, until: Timestamp) -> Result<()> {
        let state = self.pass.state;
        let runs: Vec<RunId> = self.pass.protected()?.retained.keys().copied().collect();
        let temporary = state.log_dir().join("kept.new");
        let path = state.log_dir().join(format!("{}.jsonl", RetainedEvent::LOG));
        let result = write_events(state, &temporary, &runs, until).and_then(|()| Ok(fs::rename(&temporary, path)?));
        if result.is_err() {
            let _ = fs::remove_file(&temporary);
        }
        result
    }

    /// The last resort, with so many jobs that their last runs alone do not fit: each keeps fewer of them.
    fn remove_retained_runs(&mut self, room: u64, before: Timestamp) -> Result<()> {
        let state = self.pass.state;
        let mut ranked = self.rank_retained_runs()?;
        while size(state) > room && !ranked.is_empty() {
            let last_eighth = ranked.split_off(ranked.len() * 7 / 8);
            index::change(state, |history| history.delete_runs(last_eighth.iter().copied()))?;
            for run in last_eighth {
                self.pass.protected()?.retained.remove(&run);
                let _ = fs::remove_file(state.output_file(run));
            }
            self.save_retained(before)?;
        }
        Ok(())
    }

    /// The retained runs that are not live: first each job's latest, then each job's second latest, and so on.
    fn rank_retained_runs(&mut self) -> Result<Vec<RunId>> {
        let state = self.pass.state;
        let protected = self.pass.protected()?;
        let runs: Vec<RunId> = protected.retained.keys().copied().collect();
        let mut beginnings = Vec::new();
        for runs in runs.chunks(RUNS_PER_BATCH) {
            for events in index::query(state, |history| events_by_run(history, runs))? {
                if let Some(first) = events.into_iter().next() {
                    beginnings.push((first.time, first.job, first.run));
                }
            }
        }
        beginnings.retain(|(.., run)| !protected.live.contains(run));
        beginnings.sort_unstable();
        let mut newer_by_job: HashMap<Name, u32> = HashMap::new();
        let mut ranked = Vec::new();
        for (_, job, run) in beginnings.into_iter().rev() {
            let newer = newer_by_job.entry(job).or_default();
            ranked.push((*newer, run));
            *newer += 1;
        }
        ranked.sort_by_key(|(newer, _)| *newer);
        Ok(ranked.into_iter().map(|(_, run)| run).collect())
    }
}

fn events_by_run(history: &History, runs: &[RunId]) -> Result<Vec<Vec<Event>>> {
    runs.iter().map(|run| history.run(*run)).collect()
}

/// Writes these runs' events up to an instant to a file, and syncs it.
fn write_events(state: &StateDir, path: &Path, runs: &[RunId], until: Timestamp) -> Result<()> {
    let mut file = BufWriter::new(state.open(path)?);
    file.get_ref().set_len(0)?;
    for runs in runs.chunks(RUNS_PER_BATCH) {
        let events = index::query(state, |history| events_by_run(history, runs))?;
        for event in events.iter().flatten().filter(|event| event.time <= until) {
            serde_json::to_writer(&mut file, event)?;
            file.write_all(b"\n")?;
        }
    }
    Ok(file.into_inner()?.sync_data()?)
}
