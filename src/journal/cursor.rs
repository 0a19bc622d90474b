//! Reads a log on from where a reader left off.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::model::StateDir;

/// Far longer than any true line. It bounds what a run of NULs, left by a power cut, can cost.
const LONGEST_LINE: u64 = 1 << 20;

/// A place in each of a log's files: after the clock is set back, an older file grows again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor(BTreeMap<String, Place>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Place {
    /// Tells a file from an earlier one of the same name.
    file: u64,
    offset: u64,
}

impl Cursor {
    /// A cursor with about the last `bytes` of a log before it.
    pub fn near_end<E: Entry>(state: &StateDir, mut bytes: u64) -> Self {
        let place = |(name, found): (String, Metadata)| {
            let offset = found.len().saturating_sub(bytes);
            bytes -= found.len() - offset;
            (name, Place { file: identity(&found), offset })
        };
        Self(files::<E>(state).into_iter().rev().map(place).collect())
    }

    /// How far a file has been read, under whichever name: `tidy` renames a day's file that has grown large.
    pub fn offset_in(&self, file: &Metadata) -> u64 {
        let wanted = identity(file);
        self.0.values().find(|place| place.file == wanted && place.offset <= file.len()).map_or(0, |place| place.offset)
    }

    /// How many bytes of a log lie ahead.
    pub fn unread<E: Entry>(&self, state: &StateDir) -> u64 {
        files::<E>(state).values().map(|file| file.len() - self.offset_in(file)).sum()
    }

    /// Passes on each whole line that has been added, oldest file first, stepping over any that is damaged.
    pub fn read<E: Entry>(&mut self, state: &StateDir, mut each: impl FnMut(E)) {
        let files = files::<E>(state);
        let place = |found: &Metadata| Place { file: identity(found), offset: self.offset_in(found) };
        self.0 = files.iter().map(|(name, found)| (name.clone(), place(found))).collect();
        for ((name, found), place) in files.iter().zip(self.0.values_mut()) {
            if place.offset == found.len() {
                continue;
            }
            let Ok(mut file) = File::open(state.log_dir().join(name)) else { continue };
            if !file.metadata().is_ok_and(|opened| identity(&opened) == place.file) {
                continue;
            }
            let _ = file.seek(SeekFrom::Start(place.offset));
            let (mut reader, mut line) = (BufReader::new(file), Vec::new());
            while let Ok(length @ 1..) = reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line) {
                if !line.ends_with(b"\n") && (length as u64) < LONGEST_LINE {
                    break;
                }
                place.offset += length as u64;
                Self::parse(&line).map(&mut each);
                line.clear();
            }
        }
    }

    /// Reads one line. When a write is cut short the next entry follows the fragment on the same line, and is found there.
    pub fn parse<E: Entry>(line: &[u8]) -> Option<E> {
        const OPENING: &[u8] = b"{\"time\":";
        serde_json::from_slice(line).ok().or_else(|| {
            let start = line.windows(OPENING.len()).rposition(|bytes| bytes == OPENING)?;
            serde_json::from_slice(&line[start..]).ok()
        })
    }
}

/// A log's files by name, which is oldest first.
pub fn files<E: Entry>(state: &StateDir) -> BTreeMap<String, Metadata> {
    let names = || -> BTreeMap<String, u64> {
        let entries = state.verify().and_then(|()| fs::read_dir(state.log_dir())).into_iter().flatten().flatten();
        let named = entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.ino())));
        named.filter(|(name, _)| name.starts_with(E::LOG) && name.ends_with(".jsonl")).collect()
    };
    let mut listed = names();
    loop {
        let found = |name: &String| Some((name.clone(), fs::symlink_metadata(state.log_dir().join(name)).ok()?));
        let files = listed.keys().filter_map(found).collect();
        // A file that was renamed meanwhile would be missing, and so be read again from its start.
        if std::mem::replace(&mut listed, names()) == listed {
            return files;
        }
    }
}

fn identity(file: &Metadata) -> u64 {
    let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    file.ino() ^ born.as_nanos() as u64
}
