//! The code that is specific to a kind of server.
//!
//! To add a kind:
//!
//! 1. Add a `Kind` and its URL schemes in `store/address.rs`. List the schemes for `lock_store` in `table/keys.rs` too;
//!    a test checks that the two lists agree.
//! 2. Add a file here with the methods that [`Connection`] calls, or for an SQL server one that implements `Dialect`.
//! 3. Add a `Backend` in `connection.rs`. The compiler then points at each match that needs an arm.
//! 4. Add the server to `on_each_store!` in `tests/stores`, which runs the same tests against every kind.

mod connection;
mod interface;
mod mysql;
mod postgres;
mod redis;
mod sql;

pub use connection::Connection;
pub use interface::{Change, NativeLock, ReadResult};
pub use sql::is_out_of_connections;
