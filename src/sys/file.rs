//! Reads whole files up to a limit, and tells files apart.

use std::fs::Metadata;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// Reads all of a source that has at most `limit` bytes.
pub fn read_limited(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if source.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is larger than the limit of {}", bytesize::ByteSize(limit))));
    }
    Ok(bytes)
}

/// Decodes a text file, without its byte order mark.
pub fn decode(bytes: Vec<u8>) -> io::Result<String> {
    let mut text = String::from_utf8(bytes).map_err(|error| {
        let line = error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })?;
    if text.starts_with('\u{feff}') {
        text.remove(0);
    }
    Ok(text)
}

pub fn read_text(path: &Path, limit: u64) -> io::Result<String> {
    decode(read_limited(super::fd::open_read(path)?, limit)?)
}

/// The device and inode of a file.
pub fn inode(file: &Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

/// Whether two looks have both succeeded, and have found the same file.
pub fn is_same(one: io::Result<Metadata>, other: io::Result<Metadata>) -> bool {
    matches!((one, other), (Ok(one), Ok(other)) if inode(&one) == inode(&other))
}

/// Whether an error means that a disk, or a user's share of it, has no blocks or no inodes left.
pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}
