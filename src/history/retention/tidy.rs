//! Brings history up to date, and removes what has expired or does not fit.
//!
//! Events and output each have a claim on half of the room, and may use what the other leaves. Each loses its oldest
//! first. The last runs of each job go only when nothing else is left to remove, and a live run's never do. Nothing
//! is removed that solocron did not make, and never a lock file.

use std::collections::{HashMap, HashSet};
use std::fs::{self, TryLockError};
use std::io::{BufWriter, Write};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::due::{self, TidyRecord};
use super::log_files::{self, LogFile};
use super::space::{self, Found};
use crate::history::index::{self, Kept};
use crate::history::query::{Mark, Selection};
use crate::history::row::Class;
use crate::history::{self, History};
use crate::lock;
use crate::model::{Event, EventKind, Name, Retention, RunId};
use crate::run::tree;
use crate::state::StateDir;
use crate::state::log::Entry;

/// The exit status of `tidy` when it has spared files that the daemon has not finished with.
pub const SPARED: u8 = 75;
/// How many events are dealt with in one turn at history, between which others get theirs.
const BATCH: u32 = 2000;
/// How much longer than `keep_history` a file waits for a daemon that has not read it.
const UNREAD_GRACE: Duration = Duration::from_secs(30 * 86_400);
/// A record's claim on a slot matters for the minute in which the slot may still start.
const RECORD_GRACE: Duration = Duration::from_secs(120);

/// What becomes of a file of the log that is due to go, and that the saved ledger or alerts have not reached.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Unread {
    /// It stays, since a running daemon can save its place first.
    Spare,
    /// It goes: the daemon has read it, and has just saved its ledger.
    Remove,
    /// It waits for the next daemon, unless its room is needed.
    Delay,
}

#[derive(PartialEq)]
pub enum Tidied {
    Fully,
    /// More could go, once the daemon has saved its place in the log.
    ExceptUnread,
}

struct Tidying<'a> {
    state: &'a StateDir,
    now: Timestamp,
    /// What is older than this has expired.
    cutoff: Timestamp,
    unread: Unread,
    spared: bool,
    horizon: Option<Timestamp>,
    /// The runs that never expire, with their job. They are looked for only when something is to be removed.
    kept: Option<HashMap<RunId, Name>>,
    live: HashSet<RunId>,
}

/// Does nothing while another process is at it, or where there is no state folder.
pub fn tidy(state: &StateDir, retention: Retention, unread: Unread) -> Result<Tidied> {
    if !state.log_dir().exists() {
        return Ok(Tidied::Fully);
    }
    let turn = state.open(&state.join("tidy.lock")).context("cannot use the state folder")?;
    if let Err(TryLockError::WouldBlock) = turn.try_lock() {
        return Ok(Tidied::Fully);
    }
    let (horizon, limit) = (due::horizon(state), space::limit(state, retention));
    log_files::close_long(state, limit / 32);
    let note = TidyRecord::new(state, retention, horizon);
    let (now, cutoff) = (note.time, note.time - retention.keep_history);
    let mut tidying = Tidying { state, now, cutoff, unread, spared: false, horizon, kept: None, live: HashSet::new() };
    let tidied = tidying.fit(limit - space::headroom(limit));
    // Noted after a failure too, or every `lock` would try again.
    tidied.and(TidyRecord { horizon: tidying.horizon, ..note }.save(state))?;
    Ok(if tidying.spared { Tidied::ExceptUnread } else { Tidied::Fully })
}

impl Tidying<'_> {
    fn fit(&mut self, limit: u64) -> Result<()> {
        // On a full disk this fails, and making room is what will fix that.
        let indexed = index::change(self.state, |_| Ok(()));
        // What someone else has put in the folder must not cost all history.
        let room = limit.saturating_sub(self.sweep_the_rest(limit / 4)).max(limit / 4);
        let outputs = self.outputs();
        let outputs_left = self.trim_outputs(outputs, room.saturating_sub(self.events_size()).max(room / 2))?;
        self.trim_events(room.saturating_sub(outputs_left).max(room / 2))?;
        indexed.or_else(|_| index::change(self.state, |_| Ok(())))
    }

    /// Removes abandoned drafts, and the records of locks out of use. Returns the size of all that has no share.
    fn sweep_the_rest(&self, records_room: u64) -> u64 {
        let (state, mut size) = (self.state, space::BLOCK);
        let is_stale_draft = |file: &Found| {
            file.path.extension().is_some_and(|end| end == "new")
                && file.path.to_string_lossy().rsplit('.').nth(2) == Some("json")
                && file.modified < self.now - Duration::from_secs(3600)
        };
        let mut records = Vec::new();
        for file in space::list(state.root()).chain(space::list(&state.join("records"))) {
            let is_record = file.path.parent() != Some(state.root()) && file.path.extension().is_none();
            if is_record {
                records.push(file);
            } else if !(file.path.ends_with(history::FILE) || is_stale_draft(&file) && remove(&file) > 0) {
                size += file.size;
                if file.is_folder && !["log", "output", "records", "locks"].iter().any(|own| file.path.ends_with(own)) {
                    size += space::list(&file.path).map(|inner| inner.size).sum::<u64>();
                }
            }
        }
        records.sort_by_key(|record| record.modified);
        let mut taken: u64 = records.iter().map(|record| record.size).sum();
        for record in records.iter().take_while(|record| record.modified < self.now - RECORD_GRACE) {
            // With no record, a lock's next run must look through /proc, which a daily job need not pay for.
            let is_stale = record.modified < self.cutoff.min(self.now - Duration::from_secs(2 * 86_400));
            if (is_stale || taken > records_room) && lock::remove_unused_record(&record.path) {
                taken -= record.size;
            }
        }
        size + taken
    }

    /// The runs that never expire, with their job. This also finds the live runs.
    fn kept(&mut self) -> Result<&HashMap<RunId, Name>> {
        if self.kept.is_none() {
            let (names, mut kept) = index::ask(self.state, |history| Ok((history.names()?, going(history)?)))?;
            // Marks show the runs whose runner was killed, or whose start a full disk kept out of the log.
            self.live = kept.keys().copied().chain(tree::marked_runs()).collect();
            for names in names.chunks(BATCH as usize / 20) {
                let runs = index::ask(self.state, |history| {
                    names.iter().map(|name| history.last_runs(name)).collect::<Result<Vec<_>>>()
                })?;
                for (name, runs) in names.iter().zip(runs) {
                    kept.extend(runs.into_iter().map(|run| (run, name.clone())));
                }
            }
            self.kept = Some(kept);
        }
        Ok(self.kept.get_or_insert_default())
    }

    /// Every run's output, oldest first. It is listed before the live runs are, so that none begins in between.
    fn outputs(&self) -> Vec<(RunId, Found)> {
        let with_run = |file: Found| Some((file.path.file_name()?.to_str()?.parse().ok()?, file));
        let mut outputs: Vec<_> = space::list(&self.state.output_dir()).filter_map(with_run).collect();
        outputs.sort_by_key(|(_, file)| file.modified);
        outputs
    }

    /// Returns the size of what is left.
    fn trim_outputs(&mut self, outputs: Vec<(RunId, Found)>, room: u64) -> Result<u64> {
        let mut size: u64 = outputs.iter().map(|(_, file)| file.size).sum();
        // For each of the last runs' outputs: the size of its job's newer ones and itself.
        let mut last: Vec<(Name, u64, Found)> = Vec::new();
        for (run, file) in outputs {
            if size <= room && file.modified >= self.cutoff {
                break;
            }
            match self.kept()?.get(&run).cloned() {
                _ if self.live.contains(&run) => {}
                Some(job) => last.push((job, 0, file)),
                None => size -= remove(&file),
            }
        }
        // The job that takes most gives way first, so that a loud one does not cost a quiet one its output.
        let mut by_job: HashMap<Name, u64> = HashMap::new();
        for (job, weight, file) in last.iter_mut().rev() {
            *weight = *by_job.entry(job.clone()).and_modify(|sum| *sum += file.size).or_insert(file.size);
        }
        last.sort_by_key(|(_, weight, _)| *weight);
        while size > room
            && let Some((_, _, file)) = last.pop()
        {
            size -= remove(&file);
        }
        Ok(size)
    }

    fn events_size(&self) -> u64 {
        let database = self.state.join(history::FILE).metadata().map_or(0, |file| space::taken(&file));
        database + log_files::size(self.state)
    }

    fn trim_events(&mut self, room: u64) -> Result<()> {
        let (mut expired, mut rest): (Vec<_>, Vec<_>) = log_files::closed(self.state).into_iter().partition(|file| {
            self.spared |= file.unread && file.end <= self.cutoff;
            file.end
                <= if file.unread && self.unread != Unread::Remove { self.cutoff - UNREAD_GRACE } else { self.cutoff }
        });
        let mut before = self.cutoff;
        loop {
            self.remove_events(&expired, before)?;
            let size = self.events_size();
            if size <= room {
                return Ok(());
            }
            // The database shrinks in proportion to the log.
            let logged = log_files::size(self.state);
            let mut excess = ((size - room) as f64 * logged as f64 / size as f64) as i64;
            let count = rest.iter().take_while(|file| {
                let goes = excess >= 0 && !(file.unread && self.unread == Unread::Spare);
                self.spared |= excess >= 0 && !goes;
                excess -= file.size as i64;
                goes
            });
            expired = rest.drain(..count.count()).collect();
            match expired.last() {
                Some(newest) => before = before.max(newest.end),
                None if rest.is_empty() => return self.give_up_last_runs(room, before),
                None => return Ok(()),
            }
        }
    }

    /// Removes files of the log, and from history the runs that began before an instant.
    fn remove_events(&mut self, files: &[LogFile], before: Timestamp) -> Result<()> {
        let old = Selection::of(None, Class::ALL).between(Timestamp::MIN, before);
        if files.is_empty() && index::ask(self.state, |history| history.last(old))?.is_none() {
            return Ok(());
        }
        if let Some(newest) = files.last() {
            // A full disk must not keep room from being made. History still has these events.
            let _ = self.save_kept(newest.end.max(self.horizon.unwrap_or(Timestamp::MIN)));
            self.horizon = self.horizon.max(Some(newest.end.min(self.now)));
            files.iter().for_each(|file| drop(fs::remove_file(&file.path)));
        }
        let (state, kept) = (self.state, self.kept()?.keys().copied().collect::<HashSet<_>>());
        let (mut from, mut any) = (Some(old.from), false);
        while let Some(mark) = from {
            let (next, runs): (Option<Mark>, usize) = index::change(state, |history| {
                let (events, next) = history.earliest(Selection { from: mark, ..old }, BATCH)?;
                // Asked again, since a run that has long been queued may have started meanwhile.
                let going = going(history)?;
                let stays = |run| kept.contains(run) || self.live.contains(run) || going.contains_key(run);
                let gone: Vec<_> = events.iter().filter(|event| !stays(&event.run)).collect();
                history.forget_runs(gone.iter().map(|event| event.run))?;
                history.forget_notices(before)?;
                // Output is of no use without its run.
                let printed = |event: &&&Event| !matches!(event.kind, EventKind::Skip(_) | EventKind::Missed { .. });
                gone.iter().filter(printed).for_each(|event| drop(fs::remove_file(state.output_file(event.run))));
                Ok(((events.len() == BATCH as usize).then_some(next), gone.len()))
            })?;
            (from, any) = (next, any || runs > 0);
            if from.is_some() {
                std::thread::sleep(Duration::from_millis(5));
            }
        }
        self.horizon = self.horizon.max(any.then_some(before.min(self.now)));
        Ok(())
    }

    /// Writes the last runs' events up to an instant to a log of their own, from which history can be rebuilt.
    fn save_kept(&mut self, until: Timestamp) -> Result<()> {
        let (state, runs): (_, Vec<RunId>) = (self.state, self.kept()?.keys().copied().collect());
        let (path, draft) = (state.log_dir().join(format!("{}.jsonl", Kept::LOG)), state.log_dir().join("kept.new"));
        let write = || {
            let mut file = BufWriter::new(state.open(&draft)?);
            file.get_ref().set_len(0)?;
            for runs in runs.chunks(BATCH as usize / 2) {
                let events =
                    index::ask(state, |history| runs.iter().map(|run| history.run(*run)).collect::<Result<Vec<_>>>())?;
                for event in events.iter().flatten().filter(|event| event.time <= until) {
                    serde_json::to_writer(&mut file, event)?;
                    file.write_all(b"\n")?;
                }
            }
            file.into_inner()?.sync_data()?;
            Ok(fs::rename(&draft, path)?)
        };
        write().inspect_err(|_| drop(fs::remove_file(&draft)))
    }

    /// With so many jobs that their last runs alone do not fit, each keeps fewer: the oldest of the busiest go first.
    fn give_up_last_runs(&mut self, room: u64, before: Timestamp) -> Result<()> {
        let state = self.state;
        let runs: Vec<RunId> = self.kept()?.keys().copied().collect();
        let mut firsts = Vec::new();
        for runs in runs.chunks(BATCH as usize / 2) {
            let first = |history: &History, run| Ok(history.run(run)?.into_iter().next());
            let events =
                index::ask(state, |history| runs.iter().map(|run| first(history, *run)).collect::<Result<Vec<_>>>())?;
            firsts.extend(events.into_iter().flatten().map(|event| (event.time, event.job, event.run)));
        }
        firsts.sort_unstable();
        let mut newer: HashMap<Name, u32> = HashMap::new();
        let mut ranked: Vec<(u32, RunId)> = Vec::new();
        for (_, job, run) in firsts.into_iter().rev().filter(|(.., run)| !self.live.contains(run)) {
            ranked.push((*newer.entry(job).and_modify(|count| *count += 1).or_default(), run));
        }
        ranked.sort_by_key(|(newer, _)| *newer);
        while self.events_size() > room && !ranked.is_empty() {
            let gone = ranked.split_off(ranked.len() * 7 / 8);
            index::change(state, |history| history.forget_runs(gone.iter().map(|(_, run)| *run)))?;
            for (_, run) in gone {
                self.kept.get_or_insert_default().remove(&run);
                let _ = fs::remove_file(state.output_file(run));
            }
            self.save_kept(before)?;
        }
        Ok(())
    }
}

/// The runs whose runner is at work, with their job.
fn going(history: &History) -> Result<HashMap<RunId, Name>> {
    let is_going = |start: &Event| matches!(start.kind, EventKind::Start { runner, .. } if runner.is_alive());
    Ok(history.open_runs()?.into_iter().filter(is_going).map(|start| (start.run, start.job)).collect())
}

/// Returns the room that this has made.
fn remove(file: &Found) -> u64 {
    if fs::remove_file(&file.path).is_ok() { file.size } else { 0 }
}
