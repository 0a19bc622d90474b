//! Which version of Debian's cron a host has, since versions differ in the crontabs that they accept.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

/// dpkg's list of installed packages, relative to the root.
pub const DPKG_STATUS: &str = "var/lib/dpkg/status";
/// The revision of cron 3.0pl1 in Debian 13, which is the latest that solocron's rules have been compared with.
pub const NEWEST_KNOWN_REVISION: u32 = 197;
const FIRST_REVISION_WITH_EMPTY_VALUES: u32 = 187;

/// Whether the cron of the host under `root` reads `NAME=` as an empty value. Older ones ignore the whole file.
pub fn accepts_empty_values(root: &Path) -> bool {
    // The second package has cron's version, and stays when cron is removed after a takeover.
    if let Some(revision) = revision(root, "cron").or_else(|| revision(root, "cron-daemon-common")) {
        return revision >= FIRST_REVISION_WITH_EMPTY_VALUES;
    }
    let release = fs::read_to_string(root.join("etc/debian_version")).unwrap_or_default();
    leading_number(&release).is_none_or(|major| major >= 13)
}

/// The Debian revision of an installed package that is built from cron 3.0pl1: 184 for `3.0pl1-184ubuntu2`.
pub fn revision(root: &Path, package: &str) -> Option<u32> {
    let lines = BufReader::new(File::open(root.join(DPKG_STATUS)).ok()?).split(b'\n').map_while(Result::ok);
    let heading = format!("Package: {package}");
    let fields = lines.skip_while(|line| line != heading.as_bytes()).take_while(|line| !line.is_empty());
    let fields: Vec<String> = fields.map(|line| String::from_utf8_lossy(&line).into_owned()).collect();
    let field = |prefix: &str| fields.iter().find_map(|line| line.strip_prefix(prefix));
    if field("Status: ")?.ends_with("config-files") {
        return None;
    }
    leading_number(field("Version: 3.0pl1-")?)
}

fn leading_number(text: &str) -> Option<u32> {
    text.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()
}
