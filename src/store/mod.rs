//! Locks across hosts, in Redis, MySQL or PostgreSQL.
//!
//! A `backend` does little: it reads named values together with the server's clock, and replaces them if they are
//! still as read (compare-and-swap). What the values mean (`record`) and who may run (`rules`) is written once, for
//! all back ends. No transaction on records spans two round trips, so a host that vanishes midway blocks nobody.
//!
//! A run takes its lock in `acquire` and then has a `lease`, which `renewal` keeps alive. A job with a `store_key` also
//! takes a *native lock*: the server's own kind of lock, which is what existing scripts take.
//!
//! To add a kind of store, see `backend`.

mod acquire;
mod address;
mod backend;
mod client;
mod endpoint;
mod lease;
mod lease_state;
mod libpq;
mod parameters;
mod queries;
mod record;
mod redis_url;
mod renewal;
mod rules;
mod runtime;
mod security;
mod snapshot;
mod url_parts;

pub use acquire::{AcquireOutcome, RunnerCallbacks};
pub use backend::Connection;
pub use client::Store;
pub use lease::Lease;
pub use lease_state::Expiry;
pub use queries::{JobInStore, SlotsInStore, StoreProblem, by_store, probe, query, set_pause, slots_of};
pub use rules::{Decision, Request};
