//! What the evaluation of shell text may ask about the host that the text would run on.

use std::path::{Path, PathBuf};

/// A host's files, by the paths that the host itself uses.
pub trait Files {
    /// The content of a regular file of at most `limit` bytes.
    fn read(&self, path: &Path, limit: u64) -> Option<Vec<u8>>;
    /// The path with its links followed. It need not exist.
    fn resolve(&self, path: &Path) -> PathBuf;
    fn exists(&self, path: &Path) -> bool;
    fn is_executable(&self, path: &Path) -> bool;
}

/// Whether a real path is in a folder that packages fill.
pub fn is_packaged(path: &Path) -> bool {
    ["/usr", "/bin", "/sbin", "/lib"].iter().any(|folder| path.starts_with(folder)) && !path.starts_with("/usr/local")
}
