//! Tidies after a run that no daemon started, since nothing else would.

use jiff::Timestamp;

use super::due::{TidyRecord, limits};
use super::events::UnreadLogs;
use super::log_files;
use super::tidy::tidy;
use crate::state::StateDir;

/// Tidies if that is due. Nearly always, this only reads one small file and the length of another.
pub fn tidy_if_due(state: &StateDir) {
    if is_due(state) {
        tidy_now(state);
    }
}

fn is_due(state: &StateDir) -> bool {
    let now = Timestamp::now();
    let Some(record) = TidyRecord::load(state).or_else(|| create_record(state)) else { return true };
    let logged = log_files::event_log_bytes(state, now);
    // A log that has become shorter is a new file.
    let growth = logged.checked_sub(record.logged).unwrap_or(logged);
    // Only half of the growth counts, so that if a daemon is running, it tidies first.
    record.is_due(growth / 2, 0)
}

/// The first record of a new folder, which is saved if the folder exists. None if the folder is not new.
fn create_record(state: &StateDir) -> Option<TidyRecord> {
    let record = TidyRecord::current(state, || limits(state))?;
    if state.root().exists() {
        let _ = record.save(state);
    }
    Some(record)
}

/// Tidies in any case, for a run whose output is kept and may be large.
pub fn tidy_now(state: &StateDir) {
    // Errors are ignored, since the caller is to see only the command's own status and output.
    let _ = tidy(state, limits(state), UnreadLogs::KeepUnlessFull);
}
