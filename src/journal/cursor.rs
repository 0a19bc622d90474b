//! Reads a log on from where a reader left off.

use std::collections::BTreeMap;
use std::fs::{self, File, Metadata};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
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

    /// Passes on each whole line that has been added, oldest file first, stepping over any that is damaged.
    pub fn read<E: Entry>(&mut self, state: &StateDir, mut each: impl FnMut(E)) {
        let files = files::<E>(state);
        self.0.retain(|name, _| files.contains_key(name));
        for (name, found) in files {
            let path = state.log_dir().join(&name);
            let start = Place { file: identity(&found), offset: 0 };
            let place = self.0.entry(name).or_insert(start);
            if place.file != start.file || place.offset > found.len() {
                *place = start;
            }
            if place.offset == found.len() {
                continue;
            }
            let Ok(mut file) = File::open(path) else { continue };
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

fn files<E: Entry>(state: &StateDir) -> BTreeMap<String, Metadata> {
    let entries = state.verify().and_then(|()| fs::read_dir(state.log_dir())).into_iter().flatten().flatten();
    let log_file = |entry: fs::DirEntry| {
        let name =
            entry.file_name().into_string().ok().filter(|name| name.starts_with(E::LOG) && name.ends_with(".jsonl"))?;
        Some((name, entry.metadata().ok()?))
    };
    entries.filter_map(log_file).collect()
}

fn identity(file: &Metadata) -> u64 {
    let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    file.ino() ^ born.as_nanos() as u64
}
