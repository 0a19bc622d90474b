//! A connection to any kind of store. Its methods are the contract that each back end meets.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::interface::{Change, NativeLock, ReadResult};
use super::redis::Redis;
use super::sql::Sql;
use crate::model::StoreKind;
use crate::store::address::Address;

const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// One session with a server. It is never pooled and never reconnects, since a native lock dies with its session.
pub struct Connection(Backend);

enum Backend {
    Redis(Redis),
    MySql(Sql<sqlx::MySqlConnection>),
    Postgres(Sql<sqlx::PgConnection>),
}

macro_rules! on_backend {
    ($backend:expr, $call:ident($($argument:expr),*)) => {
        match $backend {
            Backend::Redis(backend) => backend.$call($($argument),*).await,
            Backend::MySql(backend) => backend.$call($($argument),*).await,
            Backend::Postgres(backend) => backend.$call($($argument),*).await,
        }
    };
}

impl Connection {
    pub(crate) async fn open(address: &Address) -> Result<Self> {
        crate::sys::tls::choose_provider();
        Ok(Self(match address.kind {
            StoreKind::Redis => Backend::Redis(Redis::open(address).await?),
            StoreKind::MySql => Backend::MySql(Sql::open(address).await?),
            StoreKind::Postgres => Backend::Postgres(Sql::open(address).await?),
        }))
    }

    /// Reads the values of one or more names. It fails on a replica, whose answer may be stale.
    pub(crate) async fn read(&mut self, names: &[String]) -> Result<ReadResult> {
        on_backend!(&mut self.0, read(names))
    }

    /// For each group, makes all of its changes or none, and says which. They are made if every old value is still there
    /// and the store's clock is before `deadline`. The deadline keeps a write that was held up in a frozen store from
    /// taking effect after its sender has given up. No two groups may share a name.
    pub(crate) async fn compare_and_swap(&mut self, groups: &[Vec<Change>], deadline: Timestamp) -> Result<Vec<bool>> {
        on_backend!(&mut self.0, compare_and_swap(groups, deadline))
    }

    /// The names, of all fleets, whose values are to be kept until exactly this second.
    pub(crate) async fn kept_until(&mut self, second: i64) -> Result<Vec<String>> {
        on_backend!(&mut self.0, kept_until(second))
    }

    /// Takes a native lock, renews it, or takes it over from an earlier session of the same run. Returns None on
    /// success, or a description of whoever else has it.
    pub(crate) async fn hold_native(&mut self, lock: NativeLock<'_>) -> Result<Option<String>> {
        on_backend!(&mut self.0, hold_native(lock))
    }

    /// Frees a native lock if this run has it.
    pub(crate) async fn release_native(&mut self, lock: NativeLock<'_>) -> Result<()> {
        on_backend!(&mut self.0, release_native(lock))
    }

    /// Whether someone has taken a native lock with no expiry, so that it stays taken if they die.
    pub(crate) async fn is_held_without_expiry(&mut self, key: &str) -> Result<bool> {
        match &mut self.0 {
            Backend::Redis(redis) => redis.has_no_expiry(key).await,
            Backend::MySql(_) | Backend::Postgres(_) => Ok(false),
        }
    }

    /// Closes the connection, if there is one, with the protocol's closing message. Without that, an SQL server logs a
    /// warning.
    pub(crate) async fn close(connection: &mut Option<Self>) {
        let close = async {
            match connection.take().map(|connection| connection.0) {
                Some(Backend::MySql(sql)) => sql.close().await,
                Some(Backend::Postgres(sql)) => sql.close().await,
                Some(Backend::Redis(_)) | None => {}
            }
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, close).await;
    }
}
