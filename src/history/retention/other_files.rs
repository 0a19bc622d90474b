//! Tidies and measures what is neither events nor output: lock records, temporary files, and whatever else is there.

use std::time::Duration;

use super::pass::Pass;
use super::space::{self, FileInfo};
use crate::history::database;
use crate::lock;

/// The folders whose contents are counted elsewhere, or take no room.
const OWN_FOLDERS: [&str; 4] = ["log", "output", "records", "locks"];
/// A temporary file this old was left by a process that died while saving.
const MAX_TEMPORARY_FILE_AGE: Duration = Duration::from_secs(3600);
/// A newer lock record always stays: its claim on a slot matters for the minute in which that slot may still start.
const MIN_RECORD_AGE: Duration = Duration::from_secs(120);
/// A newer one stays unless its room is needed. With no record, a lock's next run has to scan `/proc`, and a daily job
/// should not pay for that every day.
const MIN_RECORD_EXPIRY: Duration = Duration::from_secs(2 * 86_400);

/// Removes abandoned temporary files and the records of unused locks. Returns the size of all that is left, apart from
/// events and output.
pub fn trim(pass: &Pass, room_for_records: u64) -> u64 {
    let state = pass.state;
    let mut size = space::BLOCK_BYTES;
    let mut records = Vec::new();
    for file in space::list(state.root()).chain(space::list(&state.join("records"))) {
        let is_record = file.path.parent() != Some(state.root()) && file.path.extension().is_none();
        if is_record {
            records.push(file);
            continue;
        }
        if file.path.ends_with(database::FILE) {
            continue;
        }
        size += file.size;
        if is_temporary(&file) && file.modified < pass.now - MAX_TEMPORARY_FILE_AGE {
            size -= file.remove();
        }
        if file.is_folder && !OWN_FOLDERS.iter().any(|own| file.path.ends_with(own)) {
            size += space::list(&file.path).map(|inner| inner.size).sum::<u64>();
        }
    }
    size + trim_lock_records(pass, records, room_for_records)
}

/// Whether it is named `NAME.json.*.new`, as a state file is while it is being saved.
fn is_temporary(file: &FileInfo) -> bool {
    file.path.extension().is_some_and(|extension| extension == "new")
        && file.path.to_string_lossy().rsplit('.').nth(2) == Some("json")
}

/// Returns the size of those that are left.
fn trim_lock_records(pass: &Pass, mut records: Vec<FileInfo>, room: u64) -> u64 {
    records.sort_by_key(|record| record.modified);
    let mut size: u64 = records.iter().map(|record| record.size).sum();
    for record in records.iter().take_while(|record| record.modified < pass.now - MIN_RECORD_AGE) {
        let has_expired = record.modified < pass.cutoff.min(pass.now - MIN_RECORD_EXPIRY);
        if (has_expired || size > room) && lock::remove_unused_record(&record.path) {
            size -= record.size;
        }
    }
    size
}
