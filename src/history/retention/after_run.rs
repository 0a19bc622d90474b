//! Tidies after a run that no daemon started, since nothing else would.

use jiff::Timestamp;

use super::due::{TidyRecord, limits};
use super::log_files;
use super::tidy::{Unread, tidy};
use crate::state::StateDir;

/// Called after a run that no daemon started. Nearly always, this reads one small file and the length of another.
pub fn after_run(state: &StateDir) {
    let now = Timestamp::now();
    let note = TidyRecord::load(state).or_else(|| {
        TidyRecord::current(state, || limits(state))
            .inspect(|note| drop(state.root().exists().then(|| note.save(state))))
    });
    let grown = |note: &TidyRecord| {
        let logged = log_files::logged_on(state, now);
        logged.checked_sub(note.logged).unwrap_or(logged)
    };
    // Half of the growth, so that where a daemon is at work it gets there first.
    if note.is_none_or(|note| note.is_due(grown(&note) / 2, 0)) {
        after_output(state);
    }
}

/// Called after a run that no daemon started, and whose output is kept.
pub fn after_output(state: &StateDir) {
    // The command's own status and output are all that its caller is to see.
    let _ = tidy(state, limits(state), Unread::Delay);
}
