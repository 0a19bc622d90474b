//! The one place that decides whether a file is safe to obey. It opens first and then checks the descriptor.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::sys::file::read_limited;
use crate::sys::{fd, user};

/// Reads a table file. With an `owner`, it must belong to that user or root, and be writable by nobody else.
pub fn read(path: &Path, owner: Option<u32>, limit: u64) -> io::Result<Vec<u8>> {
    let Some(owner) = owner else { return read_limited(std::fs::File::open(path)?, limit) };
    let file = fd::open_read(path)?;
    let found = file.metadata()?;
    // A user's own group is usually theirs alone, and their umask lets it write.
    let others = if owner != 0 && owner == user::uid() { 0o002 } else { 0o022 };
    let fault = if !found.is_file() {
        "it is not a regular file".to_owned()
    } else if found.uid() != owner && found.uid() != 0 {
        format!("it belongs to {}; `chown {}` it", user::name_of(found.uid()), user::name_of(owner))
    } else if found.mode() & others != 0 {
        "others can write to it; `chmod go-w` it".to_owned()
    } else {
        return read_limited(file, limit);
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, fault))
}
