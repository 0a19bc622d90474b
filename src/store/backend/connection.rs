//! A connection to any kind of store. Its methods are the contract that each back end meets.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

use super::candidates::{first_success, within};
use super::interface::{Change, NativeLock, ReadResult};
use super::redis::Redis;
use super::sentinel::{self, NamedPrimary};
use super::sql::Sql;
use crate::model::StoreKind;
use crate::store::address::Address;
use crate::store::endpoint::Endpoint;

const CLOSE_TIMEOUT: Duration = Duration::from_millis(100);

/// One session with a server. It is never pooled and never reconnects, since a native lock dies with its session.
pub struct Connection {
    backend: Backend,
    /// Set if the server was found through Sentinels.
    named_primary: Option<Box<NamedPrimary>>,
}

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
    /// Connects to the server, or to the primary if the address has several servers or Sentinels.
    pub(crate) async fn open(address: &Address) -> Result<Self> {
        crate::sys::tls::choose_provider();
        match (&address.service, &address.endpoints[..]) {
            (Some(service), _) => {
                let (redis, named_primary) = sentinel::open(address, service).await?;
                Ok(Self { backend: Backend::Redis(redis), named_primary: Some(Box::new(named_primary)) })
            }
            (None, [only]) => Self::open_one(address.kind, only).await,
            (None, _) => {
                first_success(address, |server| within(address, Self::open_primary(address.kind, server))).await
            }
        }
    }

    async fn open_one(kind: StoreKind, server: &Endpoint) -> Result<Self> {
        let backend = match kind {
            StoreKind::Redis => Backend::Redis(Redis::open(server).await?),
            StoreKind::MySql => Backend::MySql(Sql::open(server).await?),
            StoreKind::Postgres => Backend::Postgres(Sql::open(server).await?),
        };
        Ok(Self { backend, named_primary: None })
    }

    async fn open_primary(kind: StoreKind, server: &Endpoint) -> Result<Self> {
        let mut connection = Self::open_one(kind, server).await?;
        if let Err(error) = on_backend!(&mut connection.backend, ensure_primary()) {
            Self::close(&mut Some(connection)).await;
            return Err(error);
        }
        Ok(connection)
    }

    async fn confirm_primary(&mut self) -> Result<()> {
        match &mut self.named_primary {
            Some(named_primary) => named_primary.confirm().await,
            None => Ok(()),
        }
    }

    /// Reads the values of one or more names. It fails on a replica, whose answer may be stale.
    pub(crate) async fn read(&mut self, names: &[String]) -> Result<ReadResult> {
        self.confirm_primary().await?;
        on_backend!(&mut self.backend, read(names))
    }

    /// For each group, makes all of its changes or none, and says which. They are made if every old value is still there
    /// and the store's clock is before `deadline`. The deadline keeps a write that was held up in a frozen store from
    /// taking effect after its sender has given up. No two groups may share a name.
    pub(crate) async fn compare_and_swap(&mut self, groups: &[Vec<Change>], deadline: Timestamp) -> Result<Vec<bool>> {
        self.confirm_primary().await?;
        on_backend!(&mut self.backend, compare_and_swap(groups, deadline))
    }

    /// The names, of all fleets, whose values are to be kept until a second in this range, which includes both ends.
    pub(crate) async fn kept_until(&mut self, from: i64, to: i64) -> Result<Vec<String>> {
        on_backend!(&mut self.backend, kept_until(from, to))
    }

    /// Takes a native lock, renews it, or takes it over from an earlier session of the same run. Returns None on
    /// success, or a description of whoever else has it.
    pub(crate) async fn hold_native(&mut self, lock: NativeLock<'_>) -> Result<Option<String>> {
        self.confirm_primary().await?;
        on_backend!(&mut self.backend, hold_native(lock))
    }

    /// Frees a native lock if this run has it.
    pub(crate) async fn release_native(&mut self, lock: NativeLock<'_>) -> Result<()> {
        on_backend!(&mut self.backend, release_native(lock))
    }

    /// Whether someone has taken a native lock with no expiry, so that it stays taken if they die.
    pub(crate) async fn is_held_without_expiry(&mut self, key: &str) -> Result<bool> {
        match &mut self.backend {
            Backend::Redis(redis) => redis.has_no_expiry(key).await,
            Backend::MySql(_) | Backend::Postgres(_) => Ok(false),
        }
    }

    /// Closes the connection, if there is one, with the protocol's closing message. Without that, an SQL server logs a
    /// warning.
    pub(crate) async fn close(connection: &mut Option<Self>) {
        let close = async {
            match connection.take().map(|connection| connection.backend) {
                Some(Backend::MySql(sql)) => sql.close().await,
                Some(Backend::Postgres(sql)) => sql.close().await,
                Some(Backend::Redis(_)) | None => {}
            }
        };
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, close).await;
    }
}
