//! A position in a log, and reading on from it.
//!
//! An error is never taken for an empty log or a new file: it is returned, and the cursor stays where it was.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::io;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::dir::StateDir;
use super::lines::Lines;
use super::log::{self, Entry, Files};
use super::position::{self, Position, file_id};

/// A position in each of a log's files: after the clock is set back, an older file grows again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Cursor {
    positions: Positions,
    /// See [`Self::saved_at`]. It lasts until the first read.
    #[serde(skip)]
    saved_at: Option<Timestamp>,
}

/// By the name that each file had.
type Positions = BTreeMap<String, Position>;

impl Cursor {
    /// A cursor with about the last `bytes` of a log before it.
    pub fn near_end<E: Entry>(state: &StateDir, bytes: u64) -> io::Result<Self> {
        let positions = log::with_files::<E, _>(state, |files| {
            let (mut positions, mut left) = (Positions::new(), bytes);
            for (name, found) in files.iter().rev() {
                let offset = found.len().saturating_sub(left);
                left -= found.len() - offset;
                let position = with_file(state, name, found, |file| Position::at(file, found, offset))?;
                positions.insert(name.clone(), position);
            }
            Ok(positions)
        })?;
        Ok(Self { positions, saved_at: None })
    }

    /// Says when a cursor that has been loaded was saved. If a file has since lost its end, as in a power cut, reading
    /// goes on with the first entry after that time.
    pub fn saved_at(self, time: Timestamp) -> Self {
        Self { saved_at: Some(time), ..self }
    }

    /// The same, for a cursor that was loaded from this file.
    pub fn saved_in(self, path: &Path) -> Self {
        let modified = fs::metadata(path).and_then(|file| file.modified()).ok();
        Self { saved_at: modified.and_then(|time| time.try_into().ok()), ..self }
    }

    /// How many bytes lie ahead in each of a log's files, by name.
    pub fn unread<E: Entry>(&self, state: &StateDir) -> io::Result<BTreeMap<String, u64>> {
        let (files, positions) = self.locate::<E>(state)?;
        let unread = |(name, position): (String, Position)| {
            let bytes = files[&name].len().saturating_sub(position.offset);
            (name, bytes)
        };
        Ok(positions.into_iter().map(unread).collect())
    }

    /// Passes on each whole line that has been added, oldest file first, and returns how many bytes that was.
    /// A damaged line is skipped. After an error, the lines that were passed on will be passed on again.
    pub fn read<E: Entry>(&mut self, state: &StateDir, each: impl FnMut(E)) -> io::Result<u64> {
        self.read_up_to(state, None, each)
    }

    /// The same as [`Self::read`], but with an `end` it reads no further than that cursor has.
    pub(super) fn read_up_to<E: Entry>(
        &mut self,
        state: &StateDir,
        end: Option<&Self>,
        mut each: impl FnMut(E),
    ) -> io::Result<u64> {
        let (files, mut positions) = self.locate::<E>(state)?;
        let mut total = 0;
        for (name, position) in &mut positions {
            let found = &files[name];
            let limit = end.map_or(u64::MAX, |end| end.with_head(position.head, found).map_or(0, |end| end.offset));
            if position.offset >= found.len().min(limit) {
                continue;
            }
            let read = with_file(state, name, found, |file| {
                let mut lines = Lines::new(file, position.offset..limit)?;
                while let Some(line) = lines.next_line()? {
                    if let Some(entry) = Self::parse(line) {
                        each(entry);
                    }
                }
                Position::at(file, found, lines.offset)
            });
            match read {
                Ok(reached) => {
                    total += reached.offset - position.offset;
                    *position = reached;
                }
                // It has just been renamed or removed. The next read finds it under its new name.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(error),
            }
        }
        *self = Self { positions, saved_at: None };
        Ok(total)
    }

    /// Reads one line. When a write is cut short the next entry follows the fragment on the same line, and is found there.
    pub fn parse<E: Entry>(line: &[u8]) -> Option<E> {
        const LINE_START: &[u8] = b"{\"time\":";
        serde_json::from_slice(line).ok().or_else(|| {
            let start = line.windows(LINE_START.len()).rposition(|bytes| bytes == LINE_START)?;
            serde_json::from_slice(&line[start..]).ok()
        })
    }

    /// The log's files as they are now, and how far each has been read. `tidy` renames a day's file that has grown
    /// large, and a restored backup has other inodes.
    fn locate<E: Entry>(&self, state: &StateDir) -> io::Result<(Files, Positions)> {
        log::with_files::<E, _>(state, |files| {
            let without_head = self.positions_without_head(&files);
            let mut positions = Positions::new();
            for (name, found) in &files {
                let position = match self.positions.get(name).filter(|position| position.is_end_of(found)) {
                    Some(unchanged) => *unchanged,
                    None => with_file(state, name, found, |file| {
                        let known = self.with_head(position::head(file)?, found).or(without_head.get(name).copied());
                        let offset = known.map_or(Ok(0), |known| self.offset_to_resume::<E>(known, file, found))?;
                        Position::at(file, found, offset)
                    })?,
                };
                positions.insert(name.clone(), position);
            }
            Ok((files, positions))
        })
    }

    /// The position in the file with this head. If someone has left a copy of it in the folder, there are two.
    fn with_head(&self, head: Option<u64>, found: &Metadata) -> Option<&Position> {
        let candidates = self.positions.values().filter(|position| head.is_some() && position.head == head);
        candidates.max_by_key(|position| (position.inode == file_id(found), position.offset))
    }

    /// Finds the file of each position that 0.1.0 stored: by its inode or, in a copy of the folder, by its name.
    fn positions_without_head<'a>(&self, files: &'a Files) -> HashMap<&'a String, &Position> {
        let mut matched = HashMap::new();
        for (name, position) in self.positions.iter().filter(|(_, position)| position.head.is_none()) {
            let by_inode = || files.iter().find(|(_, found)| file_id(found) == position.inode).map(|(name, _)| name);
            // If it has been rotated since, it is the first file of its day that the cursor does not know.
            let day = name.trim_end_matches("jsonl");
            let is_same =
                |other: &&String| *other == name || other.starts_with(day) && !self.positions.contains_key(*other);
            if let Some(file) = by_inode().or_else(|| files.keys().find(is_same)).filter(|_| position.offset > 0) {
                matched.insert(file, position);
            }
        }
        matched
    }

    /// Where to go on in the file of a position.
    fn offset_to_resume<E: Entry>(&self, position: &Position, file: &File, found: &Metadata) -> io::Result<u64> {
        let Some(saved_at) = self.saved_at else { return Ok(position.offset.min(found.len())) };
        if position.is_intact_in(file, found)? {
            return Ok(position.offset);
        }
        let (mut lines, mut offset) = (Lines::new(file, 0..found.len())?, 0);
        while let Some(line) = lines.next_line()? {
            if Self::parse::<E>(line).is_some_and(|entry| entry.time() > saved_at) {
                break;
            }
            offset = lines.offset;
        }
        Ok(offset)
    }
}

/// Works on a file that was listed. See [`log::open_listed`].
fn with_file<T>(
    state: &StateDir,
    name: &str,
    listed: &Metadata,
    work: impl FnOnce(&File) -> io::Result<T>,
) -> io::Result<T> {
    let path = state.log_dir().join(name);
    let result = log::open_listed(&path, listed).and_then(|file| work(&file));
    result.map_err(|error| log::failure("read", &path, error))
}
