//! Finds the stores that `history`, `logs` and `why` ask, even with a table that is broken or absent.

use std::fs;
use std::sync::Arc;

use super::context::{Context, LACKS_DAEMONS_STORE};
use super::{job_name, print};
use crate::history::JobStores;
use crate::model::{Name, Table};
use crate::table::{self, Loaded};

/// The stores of these jobs, or with no names of all in the table. It loads the table only if there may be any.
pub fn find(context: &Context, names: &[Name]) -> JobStores {
    if context.has_no_store() { JobStores::default() } else { find_in(context, &context.load_and_keep(), names) }
}

/// The same in a table that has been loaded.
pub fn find_in(context: &Context, loaded: &Loaded, names: &[Name]) -> JobStores {
    let mut table = Table::clone(&loaded.table);
    if loaded.rejected && table.defaults.store.lock_store.is_none() && !names_a_store(context) {
        table.defaults = Arc::new(table::base_settings());
    }
    let mut stores = match names {
        [] => JobStores::of_table(&table),
        names => JobStores::of_names(&table, names),
    };
    let cause = if context.lacks_daemons_store() {
        LACKS_DAEMONS_STORE
    } else if loaded.rejected && (names_a_store(context) || table.defaults.store.lock_store.is_some()) {
        "the table cannot be loaded, so its jobs and stores are not known; see `solocron check`"
    } else {
        return stores;
    };
    if stores.is_empty() {
        stores.add_unknown(names.iter().cloned(), cause.to_owned());
    }
    stores
}

/// What the table calls a job that a deploy has renamed, as its store knows. Any other name is returned as it is.
pub fn present_name(context: &Context, name: Name) -> Name {
    let is_in_table = |name: &Name| job_name::matches(context, name.as_str()).first().is_some_and(|it| it.job == *name);
    if context.viewer.is_some() || is_in_table(&name) {
        return name;
    }
    let stores = context.with_whole_table(|table| JobStores::of_jobs(table.jobs.iter().map(|job| &**job)));
    let Some(present) = stores.job_once_called(&name) else { return name };
    print::to_stderr(format_args!("{name} has been renamed, and is now {present}"));
    present
}

/// Whether a table that cannot be parsed may have a store of its own.
fn names_a_store(context: &Context) -> bool {
    let text = context.sources.config.as_ref().filter(|path| path.is_file()).and_then(|it| fs::read_to_string(it).ok());
    text.is_some_and(|text| text.lines().any(|line| line.trim_start().starts_with("lock_store")))
}
