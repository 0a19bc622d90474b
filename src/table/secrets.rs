//! Which of the daemon's variables are secrets, and so are not inherited by other users' jobs.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;

use regex_lite::Regex;

use crate::model::{Notify, Secret, Settings, Table, read_limited};
use crate::sys::fd;

/// The variables that settings name as `{ env = … }`.
pub fn named_in(settings: &Settings) -> impl Iterator<Item = &String> {
    let urls = settings.notify.iter().filter_map(|notify| match notify {
        Notify::Webhook { url, .. } => Some(url),
        Notify::Mail(_) | Notify::Command(_) => None,
    });
    let secrets = settings.env.values().chain(&settings.lock_store).chain(&settings.ping).chain(urls);
    secrets.filter_map(|secret| if let Secret::Env(name) = secret { Some(name) } else { None })
}

/// The variables that a file with errors may be naming as secrets: each name that stands alone as a value.
///
/// The text is searched and not parsed, since the error may be in the very place that names one. The file need not be
/// trustworthy, because all that it can do is to keep a variable from a job.
pub fn possibly_named_in(path: &Path) -> io::Result<BTreeSet<String>> {
    let file = match fd::open_read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(BTreeSet::new()),
        opened => opened?,
    };
    let kind = file.metadata()?.file_type();
    if !kind.is_file() && !kind.is_dir() {
        return Ok(BTreeSet::new());
    }
    // Without its NULs, a file that was saved as UTF-16 shows its names too.
    let text = String::from_utf8_lossy(&read_limited(file, Table::LARGEST_FILE)?).replace('\0', "");
    let value = Regex::new(r#"(?m)[=:"'“”‘’]\s*(\w+)\s*(?:["'“”‘’,}]|$)"#).expect("the pattern is valid");
    Ok(value.captures_iter(&text).map(|found| found[1].to_owned()).collect())
}
