//! The runs of other hosts, from the jobs' stores.
//!
//! `stores` says which store has which job, and `read` fetches as much as a query needs, before the database is locked.
//! `merge` adds that to the database for the length of one query. None of it is saved, so retention and the daemon never
//! see another host's run.

mod merge;
mod read;
mod stores;

pub use read::{FleetHistory, StoredJob, Wanted};
pub use stores::JobStores;
