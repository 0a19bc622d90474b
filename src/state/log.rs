//! The event log and the daemon's own log: their files, and appending to them and syncing them.
//!
//! The process in which an event happens appends it with one write, so writers need no lock and no daemon.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tracing_appender::rolling::{RollingFileAppender, Rotation};

use super::dir::{StateDir, sync_folder};
use super::position::file_id;
use super::unlogged;
use crate::model::{Event, EventKind, Notice};

/// The kernel writes a file back within about 30 s, so one that has not changed for this long needs no sync.
const WRITEBACK_SECONDS: i64 = 3600;
/// How often work on the files starts again because one was renamed or removed, before that counts as an error.
const MAX_LISTINGS: usize = 1000;
/// Long enough for the waiting thread to count as stalled.
const SHORTAGE_RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// A log's files by name, which is oldest first.
pub type Files = BTreeMap<String, Metadata>;

/// A kind of line, kept in `log/LOG.YYYY-MM-DD.jsonl` by the UTC date.
pub trait Entry: Serialize + DeserializeOwned {
    const LOG: &str;

    fn time(&self) -> Timestamp;

    /// Whether the line is the record that a slot has run.
    fn starts_slot(&self) -> bool {
        false
    }
}

impl Entry for Event {
    const LOG: &str = "events";

    fn time(&self) -> Timestamp {
        self.time
    }

    fn starts_slot(&self) -> bool {
        self.slot.is_some() && matches!(self.kind, EventKind::Start { .. })
    }
}

impl Entry for Notice {
    const LOG: &str = "daemon";

    fn time(&self) -> Timestamp {
        self.time
    }
}

/// The name of the file that is written to at an instant.
pub fn file_name<E: Entry>(time: Timestamp) -> String {
    format!("{}.{}.jsonl", E::LOG, time.strftime("%F"))
}

/// Appends one line, and leaves no file open.
pub fn append<E: Entry>(state: &StateDir, entry: &E) -> Result<()> {
    Writer::new(state).append(entry)
}

/// Appends to a log and keeps its file open, so that it also works while no descriptor is free.
pub struct Writer<E> {
    state: StateDir,
    /// With the inode that it is known to write to, if it is known.
    appender: Option<(RollingFileAppender, Option<u64>)>,
    entries: PhantomData<fn(E)>,
}

impl<E: Entry> Writer<E> {
    pub fn new(state: &StateDir) -> Self {
        Self { state: state.clone(), appender: None, entries: PhantomData }
    }

    pub fn append(&mut self, entry: &E) -> Result<()> {
        let result = self.write_line(entry);
        if result.is_err() && entry.starts_slot() {
            // If even this fails, the disk has gone or is read-only, and the error below is all that can be done.
            let _ = unlogged::note(&self.state);
        }
        result.with_context(|| format!("cannot write to the log in {}", self.state.log_dir().display()))
    }

    /// Returns the error as text, if it fails.
    pub fn append_or_explain(&mut self, entry: &E) -> Option<String> {
        self.append(entry).err().map(|error| format!("{error:#}"))
    }

    /// The same, but it waits while no descriptor is free, as it would for a disk that has stalled.
    pub fn append_when_possible(&mut self, entry: &E) -> Option<String> {
        loop {
            match self.append(entry) {
                Err(error) if error.chain().filter_map(|cause| cause.downcast_ref()).any(is_out_of_descriptors) => {
                    std::thread::sleep(SHORTAGE_RETRY_INTERVAL);
                }
                result => return result.err().map(|error| format!("{error:#}")),
            }
        }
    }

    fn write_line(&mut self, entry: &E) -> io::Result<()> {
        let mut line = serde_json::to_vec(entry)?;
        line.push(b'\n');
        let written = self.appender()?.write(&line)?;
        if written < line.len() {
            blank_out::<E>(&self.state, &line[..written])?;
            return Err(io::Error::from_raw_os_error(libc::ENOSPC));
        }
        Ok(())
    }

    /// An appender does not notice that its file was renamed or deleted, so it is kept only while that is today's file.
    fn appender(&mut self) -> io::Result<&mut RollingFileAppender> {
        self.state.verify()?;
        let folder = self.state.log_dir();
        let todays_file =
            || fs::metadata(folder.join(file_name::<E>(Timestamp::now()))).ok().map(|file| file_id(&file));
        let before = todays_file();
        let appender = match self.appender.take().filter(|(_, file)| file.is_some() && *file == before) {
            Some(kept) => kept,
            None => {
                let log = RollingFileAppender::builder().rotation(Rotation::DAILY).filename_prefix(E::LOG);
                let appender = log.filename_suffix("jsonl").build(&folder).map_err(io::Error::other)?;
                (appender, before.filter(|_| before == todays_file()))
            }
        };
        Ok(&mut self.appender.insert(appender).0)
    }
}

fn is_out_of_descriptors(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

/// Makes all that any process has appended to the two logs durable. It waits for the disk, unless nothing has been
/// appended since this process last called it.
pub fn sync(state: &StateDir) -> io::Result<()> {
    sync_log::<Event>(state)?;
    sync_log::<Notice>(state)
}

fn sync_log<E: Entry>(state: &StateDir) -> io::Result<()> {
    /// For each folder and log, the length up to which each file has been synced, by its inode.
    type Lengths = BTreeMap<(PathBuf, &'static str), BTreeMap<u64, u64>>;
    static SYNCED: Mutex<Lengths> = Mutex::new(BTreeMap::new());

    let mut all = SYNCED.lock().unwrap_or_else(PoisonError::into_inner);
    let synced = all.entry((state.log_dir(), E::LOG)).or_default();
    *synced = with_files::<E, _>(state, |files| {
        let mut has_new_file = false;
        for (name, found) in &files {
            let length = synced.get(&file_id(found));
            let is_old = || Timestamp::now().as_second() - found.ctime() > WRITEBACK_SECONDS;
            if length.map_or_else(is_old, |length| *length == found.len()) {
                continue;
            }
            let path = state.log_dir().join(name);
            open_listed(&path, found)
                .and_then(|file| file.sync_data())
                .map_err(|error| failure("sync", &path, error))?;
            has_new_file |= length.is_none();
        }
        if has_new_file {
            for folder in [&state.log_dir(), state.root()] {
                sync_folder(folder).map_err(|error| failure("sync", folder, error))?;
            }
        }
        Ok(files.values().map(|found| (file_id(found), found.len())).collect())
    })?;
    Ok(())
}

/// Overwrites with blanks the part of a line that a full disk took, so that the next line is valid JSON. Cutting the
/// file short instead could cut off another writer's line.
fn blank_out<E: Entry>(state: &StateDir, fragment: &[u8]) -> io::Result<()> {
    let newest = files::<E>(state)?.into_iter().max_by_key(|(_, found)| found.modified().ok());
    let Some((name, found)) = newest.filter(|_| !fragment.is_empty()) else { return Ok(()) };
    let (file, start) = (state.open(&state.log_dir().join(name))?, found.len().saturating_sub(fragment.len() as u64));
    let mut tail = vec![0; fragment.len()];
    file.read_exact_at(&mut tail, start)?;
    if tail == fragment { file.write_all_at(&vec![b' '; fragment.len()], start) } else { Ok(()) }
}

/// A folder that does not exist has no files. Any other failure to list it is an error.
pub fn files<E: Entry>(state: &StateDir) -> io::Result<Files> {
    with_files::<E, _>(state, Ok)
}

/// Lists a log's files and works on them. If one is renamed or removed meanwhile, so that `work` fails with
/// `NotFound`, it starts again.
pub(super) fn with_files<E: Entry, T>(state: &StateDir, work: impl Fn(Files) -> io::Result<T>) -> io::Result<T> {
    let try_once = || work(list::<E>(state).map_err(|error| failure("list", &state.log_dir(), error))?);
    for _ in 1..MAX_LISTINGS {
        match try_once() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            result => return result,
        }
    }
    try_once()
}

/// Fails with `NotFound` if a file is renamed meanwhile. It would be missing, and so be read again from its start.
fn list<E: Entry>(state: &StateDir) -> io::Result<Files> {
    let listed = names::<E>(state)?;
    let mut files = Files::new();
    for name in listed.keys() {
        let found = fs::symlink_metadata(state.log_dir().join(name))?;
        if found.is_file() {
            files.insert(name.clone(), found);
        }
    }
    if names::<E>(state)? == listed { Ok(files) } else { Err(io::ErrorKind::NotFound.into()) }
}

/// The name and inode number of each of a log's files.
fn names<E: Entry>(state: &StateDir) -> io::Result<BTreeMap<String, u64>> {
    let mut names = BTreeMap::new();
    let entries = match state.verify().and_then(|()| fs::read_dir(state.log_dir())) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            return Ok(names);
        }
        entries => entries?,
    };
    for entry in entries {
        let entry = entry?;
        if let Some(name) =
            entry.file_name().to_str().filter(|name| name.starts_with(E::LOG) && name.ends_with(".jsonl"))
        {
            names.insert(name.to_owned(), entry.ino());
        }
    }
    Ok(names)
}

/// Fails with `NotFound` if the name has gone since it was listed, or has passed to another file.
pub(super) fn open_listed(path: &Path, listed: &Metadata) -> io::Result<File> {
    let file = File::open(path)?;
    if file_id(&file.metadata()?) == file_id(listed) { Ok(file) } else { Err(io::ErrorKind::NotFound.into()) }
}

/// The same kind of error, with the action and the path in its message.
pub(super) fn failure(action: &str, path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {}: {error}", path.display()))
}
