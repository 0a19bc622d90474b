//! A position in one file of a log, and the hashes by which that file and that place are recognised.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::UNIX_EPOCH;

use serde::{Deserialize, Serialize};

use super::lines::Lines;
use crate::sys::stable_hash;

/// How many bytes [`Position::tail`] covers. They include the id of a run.
const TAIL_BYTES: u64 = 256;

/// One that 0.1.0 stored has neither `head` nor `tail`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// See [`file_id`]. It spares opening a file that has not grown, and does not survive a copy.
    #[serde(rename = "file")]
    pub inode: u64,
    pub offset: u64,
    /// See [`head`]. This is what identifies the file, under any name and in any copy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<u64>,
    /// A hash of the bytes before `offset`, which shows if the file has lost its end and grown again.
    #[serde(skip_serializing_if = "Option::is_none")]
    tail: Option<u64>,
}

impl Position {
    pub fn at(file: &File, found: &Metadata, offset: u64) -> io::Result<Self> {
        let tail = Some(stable_hash([bytes_before(file, offset)?]));
        Ok(Self { inode: file_id(found), offset, head: head(file)?, tail })
    }

    /// Whether this is the end of a file, which is then known not to have changed.
    pub fn is_end_of(&self, found: &Metadata) -> bool {
        self.tail.is_some() && self.inode == file_id(found) && self.offset == found.len()
    }

    /// Whether the file still has what was read up to here.
    pub fn is_intact_in(&self, file: &File, found: &Metadata) -> io::Result<bool> {
        if self.offset > found.len() {
            return Ok(false);
        }
        let bytes = bytes_before(file, self.offset)?;
        Ok(match self.tail {
            Some(tail) => tail == stable_hash([bytes]),
            None => bytes.last().is_none_or(|last| *last == b'\n'),
        })
    }
}

/// A hash of a file's first line, which has a time to the nanosecond. None until that line is whole.
pub fn head(file: &File) -> io::Result<Option<u64>> {
    Ok(Lines::new(file, 0..u64::MAX)?.next_line()?.map(|line| stable_hash([line])))
}

/// An inode number alone can be reused by the next file, so the time of creation is mixed in.
pub fn file_id(file: &Metadata) -> u64 {
    let born = file.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok()).unwrap_or_default();
    file.ino() ^ born.as_nanos() as u64
}

fn bytes_before(file: &File, offset: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; offset.min(TAIL_BYTES) as usize];
    file.read_exact_at(&mut bytes, offset.saturating_sub(TAIL_BYTES))?;
    Ok(bytes)
}
