//! The contract that each back end meets.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::address::{Address, Kind};
use super::redis::Redis;
use super::sql::Sql;
use crate::model::RunId;

/// One session with a server. It is never pooled and never reconnects, since a native lock dies with its session.
pub struct Connection(Backend);

enum Backend {
    Redis(Redis),
    MySql(Sql<sqlx::MySqlConnection>),
    Postgres(Sql<sqlx::PgConnection>),
}

pub(super) struct Reading {
    /// The store's clock.
    pub now: Timestamp,
    /// One for each name asked, empty where there is none.
    pub values: Vec<Vec<u8>>,
    /// The store may have forgotten what was written before this instant.
    pub remembers_from: Option<Timestamp>,
    /// It keeps no log of its writes, so a crash loses more than the last moment's.
    pub forgetful: bool,
    /// Why it may forget at any time.
    pub hazard: Option<String>,
}

pub(super) struct Change {
    pub name: String,
    pub old: Vec<u8>,
    pub new: Vec<u8>,
    /// The second after which the value may be swept away.
    pub keep_until: i64,
}

/// The lock that scripts take with `SET NX`, `GET_LOCK` or an advisory lock.
#[derive(Clone, Copy)]
pub(super) struct NativeLock<'a> {
    pub key: &'a str,
    pub run: RunId,
    /// The server frees it this long after it was last held.
    pub lease: Duration,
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
    pub(super) async fn open(address: &Address) -> Result<Self> {
        crate::sys::choose_tls_provider();
        Ok(Self(match address.kind {
            Kind::Redis => Backend::Redis(Redis::open(address).await?),
            Kind::MySql => Backend::MySql(Sql::open(&address.url).await?),
            Kind::Postgres => Backend::Postgres(Sql::open(&address.url).await?),
        }))
    }

    /// Reads at least one name. It fails on a replica, whose answer may be stale.
    pub(super) async fn read(&mut self, names: &[String]) -> Result<Reading> {
        on_backend!(&mut self.0, read(names))
    }

    /// Makes all the changes or none, and says which. They are made if every old value still stands and the store's
    /// clock is before `deadline`, so that a write held up in a frozen store does not land after its sender gave up.
    pub(super) async fn swap(&mut self, changes: &[Change], deadline: Timestamp) -> Result<bool> {
        on_backend!(&mut self.0, swap(changes, deadline))
    }

    /// Takes a native lock, keeps it, or takes it over from an earlier session of the same run. If someone else has
    /// it, says who.
    pub(super) async fn hold(&mut self, lock: NativeLock<'_>) -> Result<Option<String>> {
        on_backend!(&mut self.0, hold(lock))
    }

    /// Frees a native lock if this run has it.
    pub(super) async fn let_go(&mut self, lock: NativeLock<'_>) -> Result<()> {
        on_backend!(&mut self.0, let_go(lock))
    }

    /// Whether someone has taken a native lock in a way that outlives them.
    pub(super) async fn is_held_for_ever(&mut self, key: &str) -> Result<bool> {
        match &mut self.0 {
            Backend::Redis(redis) => redis.has_no_expiry(key).await,
            Backend::MySql(_) | Backend::Postgres(_) => Ok(false),
        }
    }

    /// Says goodbye, without which an SQL server logs a complaint.
    pub(super) async fn close(open: &mut Option<Self>) {
        let goodbye = async {
            match open.take().map(|connection| connection.0) {
                Some(Backend::MySql(sql)) => sql.close().await,
                Some(Backend::Postgres(sql)) => sql.close().await,
                Some(Backend::Redis(_)) | None => {}
            }
        };
        let _ = tokio::time::timeout(Duration::from_millis(100), goodbye).await;
    }
}
