//! Puts on disk what the edits of crontab lines have renamed, once their table is in force.

use std::sync::Arc;

use jiff::Timestamp;

use super::disk::Disk;
use super::ledger_sync::LedgerSync;
use super::reporter::Reporter;
use crate::crontab::edits::{self, Lines};
use crate::model::{Level, Name, Notice, Table};
use crate::state::{StateDir, log, pauses};

const MAX_SHOWN: usize = 50;

/// Logs the renames, which is how history learns of them.
pub fn announce(state: &StateDir, disk: &Disk, reporter: &Reporter, table: &Table) {
    let notice = |(to, from): (&Name, &Name)| {
        let message = format!("this is the edited line of {from}, and has its history");
        Notice { renamed_from: Some(from.clone()), ..Notice::new(Timestamp::now(), Level::Info, Some(to), message) }
    };
    let (state, notices): (_, Vec<Notice>) = (state.clone(), table.earlier_names.iter().map(notice).collect());
    notices.iter().take(MAX_SHOWN).for_each(|notice| reporter.console.notice(notice));
    // A disk that cannot be written is reported with the next event.
    drop(disk.submit(move || notices.iter().try_for_each(|notice| log::append(&state, notice))));
}

/// Saves the ledger and the pauses under the new names. The lines come last, so that after a crash in between the next
/// daemon finds the same edits again.
pub async fn save(state: &StateDir, disk: &Disk, ledger: &LedgerSync, table: Arc<Table>, absent: Lines) {
    if !table.earlier_names.is_empty() {
        ledger.checkpoint().await;
    }
    let state = state.clone();
    let saved = disk.submit(move || {
        pauses::rename(&state, table.earlier_names.iter().map(|(to, from)| (from, to)))?;
        edits::save(&state, &table, absent)
    });
    // A disk that cannot be written is reported with the next event.
    drop(saved);
}
