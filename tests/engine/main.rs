//! The pure parts, without processes: schedules, the table's reader, the engine, and the rules for imports.

mod checkers;
mod fleet;
mod imports;
mod owed;
mod policies;
mod schedules;
mod simulation;
mod slots;
mod table_files;
mod tables;

use std::path::Path;
use std::sync::Arc;

use solocron::model::{Problem, Settings, Table};
use solocron::table::{Reader, Source};

fn read(text: &str) -> (Table, Vec<Problem>) {
    let mut problems = Vec::new();
    let mut table =
        Reader::new(&Source::new(Path::new("/etc/t.toml"), text), &mut problems).main(Settings::default()).table;
    table.jobs.sort_by(|a, b| a.name.cmp(&b.name));
    (table, problems)
}

#[track_caller]
fn table(text: &str) -> Arc<Table> {
    let (table, problems) = read(text);
    assert_eq!(problems, [], "{text}");
    Arc::new(table)
}
