//! Recognises the distribution of the host whose files are under a root.

use std::path::Path;

pub fn is_alpine(root: &Path) -> bool {
    root.join("etc/alpine-release").exists()
}

pub fn is_debian(root: &Path) -> bool {
    root.join("etc/debian_version").exists()
}
