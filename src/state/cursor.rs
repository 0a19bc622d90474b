//! A position in a log, and reading on from it.

use std::collections::BTreeMap;
use std::fs::{File, Metadata};
use std::io::{BufRead, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use super::dir::StateDir;
use super::log::{Entry, files};

/// Far longer than any real line. It bounds what a stretch of NULs, left by a power cut, can cost.
const MAX_LINE_BYTES: u64 = 1 << 20;

/// A position in each of a log's files: after the clock is set back, an older file grows again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cursor(BTreeMap<String, Position>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Position {
    /// Tells a file from an earlier one of the same name.
    file: u64,
    offset: u64,
}

impl Cursor {
    /// A cursor with about the last `bytes` of a log before it.
    pub fn near_end<E: Entry>(state: &StateDir, mut bytes: u64) -> Self {
        let position = |(name, found): (String, Metadata)| {
            let offset = found.len().saturating_sub(bytes);
            bytes -= found.len() - offset;
            (name, Position { file: identity(&found), offset })
        };
        Self(files::<E>(state).into_iter().rev().map(position).collect())
    }

    /// How far a file has been read, under whichever name: `tidy` renames a day's file that has grown large.
    pub fn offset_in(&self, file: &Metadata) -> u64 {
        let wanted = identity(file);
        self.0
            .values()
            .find(|position| position.file == wanted && position.offset <= file.len())
            .map_or(0, |position| position.offset)
    }

    /// How many bytes of a log lie ahead.
    pub fn unread<E: Entry>(&self, state: &StateDir) -> u64 {
        files::<E>(state).values().map(|file| file.len() - self.offset_in(file)).sum()
    }

    /// Passes on each whole line that has been added, oldest file first, and returns how many bytes that was.
    /// A damaged line is skipped.
    pub fn read<E: Entry>(&mut self, state: &StateDir, each: impl FnMut(E)) -> u64 {
        self.read_up_to(state, None, each)
    }

    /// The same as [`Self::read`], but with an `end` it reads no further than that cursor has.
    pub(super) fn read_up_to<E: Entry>(
        &mut self,
        state: &StateDir,
        end: Option<&Self>,
        mut each: impl FnMut(E),
    ) -> u64 {
        let files = files::<E>(state);
        let position = |found: &Metadata| Position { file: identity(found), offset: self.offset_in(found) };
        self.0 = files.iter().map(|(name, found)| (name.clone(), position(found))).collect();
        let mut total = 0;
        for ((name, found), position) in files.iter().zip(self.0.values_mut()) {
            let limit = end.map_or(u64::MAX, |end| end.offset_in(found));
            if position.offset >= found.len().min(limit) {
                continue;
            }
            let Ok(mut file) = File::open(state.log_dir().join(name)) else { continue };
            if !file.metadata().is_ok_and(|opened| identity(&opened) == position.file) {
                continue;
            }
            let _ = file.seek(SeekFrom::Start(position.offset));
            let (mut reader, mut line) = (BufReader::new(file.take(limit - position.offset)), Vec::new());
            while let Ok(length @ 1..) = reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line) {
                if !line.ends_with(b"\n") && (length as u64) < MAX_LINE_BYTES {
                    break;
                }
                position.offset += length as u64;
                total += length as u64;
                if let Some(entry) = Self::parse(&line) {
                    each(entry);
                }
                line.clear();
            }
        }
        total
    }

    /// Reads one line. When a write is cut short the next entry follows the fragment on the same line, and is found there.
    pub fn parse<E: Entry>(line: &[u8]) -> Option<E> {
        const LINE_START: &[u8] = b"{\"time\":";
        serde_json::from_slice(line).ok().or_else(|| {
            let start = line.windows(LINE_START.len()).rposition(|bytes| bytes == LINE_START)?;
            serde_json::from_slice(&line[start..]).ok()
        })
    }
}

/// An inode number alone can be reused by the next file, so the time of creation is mixed in.
fn identity(file: &Metadata) -> u64 {
    let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    file.ino() ^ born.as_nanos() as u64
}
