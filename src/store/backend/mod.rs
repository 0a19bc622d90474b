//! The code that is specific to a kind of server.
//!
//! A server can be a store if it can meet the contract of [`Connection`]. It must report its own clock, swap several
//! values at once only while that clock is before a deadline, and say whether it is a replica.
//!
//! To add a kind:
//!
//! 1. Add a `StoreKind` and its URL schemes in `model/store_kind.rs`, and read its URL in `store/address.rs`.
//! 2. Add a file here with the methods that [`Connection`] calls, or for an SQL server one that implements `Dialect`.
//! 3. Add a `Backend` in `connection.rs`. The compiler then points at each match that needs an arm. If the server limits
//!    its connections, extend [`is_out_of_connections`].
//! 4. In `tests/stores`, add the server to `servers.rs`, to `packages`, and to both lists of `on_each_store!` in `main.rs`,
//!    which runs the same tests against every kind. The tests of TLS and replicas list their own kinds, and so does
//!    `benches/stores.rs`.

mod candidates;
mod certificate;
mod connection;
mod interface;
mod mysql;
mod postgres;
mod redis;
mod sentinel;
mod sql;

pub use connection::Connection;
pub use interface::{Change, NativeLock, ReadResult};
pub use sql::is_out_of_connections;
