//! What MySQL and PostgreSQL have in common: one table, `solocron_locks`, with a row for each record.
//!
//! Statements are sent as plain text, since prepared ones do not survive PgBouncer's transaction mode. Every name
//! and value in them is in hex, so no user's text is ever read as SQL.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use sqlx::error::DatabaseError;
use url::Url;

use super::connection::{Change, NativeLock, Reading};

/// The clock in microseconds, whether the server is a replica (1) or not (0), and a record's name and value.
pub type Row = (i64, i64, Option<Vec<u8>>, Option<Vec<u8>>);

pub trait Dialect: sqlx::Connection + Sized {
    const CREATE: &str;
    /// The server's clock, in microseconds.
    const CLOCK: &str;
    const IS_REPLICA: &str;
    /// A table with the columns `name` and `value`, and nothing of use in them.
    const NO_ROWS: &str;
    /// Makes an INSERT leave an existing row alone.
    const IF_NEW: &str;
    /// The SQLSTATE for a table that does not exist.
    const NO_TABLE: &str;

    fn bytes(hex: String) -> String;
    fn is_denied(error: &dyn DatabaseError) -> bool;
    /// One statement that changes every row, or none unless `timely` holds and all are as they were.
    fn update(changes: &[Change], timely: &str) -> String;

    async fn open(url: &Url) -> Result<Self>;
    async fn rows(&mut self, sql: String) -> sqlx::Result<Vec<Row>>;
    /// Returns how many rows matched.
    async fn run(&mut self, sql: String) -> sqlx::Result<u64>;

    /// Readies the session to hold a native lock, and has the server end it after a lease of silence.
    async fn begin_native(&mut self, lock: NativeLock<'_>) -> Result<()>;
    /// Ends any other session of the same run, and says whether there was one.
    async fn end_twin(&mut self, lock: NativeLock<'_>) -> Result<bool>;
    async fn try_native(&mut self, lock: NativeLock<'_>) -> Result<bool>;
    async fn native_holder(&mut self, lock: NativeLock<'_>) -> Result<String>;
    fn end_native(lock: NativeLock<'_>) -> String;

    fn literal(bytes: impl AsRef<[u8]>) -> String {
        let digits = bytes.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 15]);
        Self::bytes(digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect())
    }
}

pub struct Sql<D> {
    session: D,
    /// Whether the session has been readied for a native lock.
    is_native: bool,
}

impl<D: Dialect> Sql<D> {
    pub async fn open(url: &Url) -> Result<Self> {
        Ok(Self { session: D::open(url).await.map_err(with_certificate_remedy)?, is_native: false })
    }

    pub async fn read(&mut self, names: &[String]) -> Result<Reading> {
        let list = names.iter().map(D::literal).collect::<Vec<_>>().join(", ");
        let select = |table: &str| {
            format!(
                "SELECT {}, {}, name, value FROM (SELECT 1) one LEFT JOIN {table} ON name IN ({list})",
                D::CLOCK,
                D::IS_REPLICA
            )
        };
        let rows = match self.session.rows(select("solocron_locks")).await {
            Err(error) if has_code(&error, D::NO_TABLE) => self.session.rows(select(D::NO_ROWS)).await,
            rows => rows,
        };
        let rows = rows.map_err(Self::explain)?;
        let &(micros, is_replica, ..) = rows.first().ok_or(sqlx::Error::RowNotFound)?;
        ensure!(is_replica == 0, "it is a replica or read-only; give the address of the primary");
        let found: HashMap<_, _> = rows.into_iter().filter_map(|(_, _, name, value)| name.zip(value)).collect();
        let values = names.iter().map(|name| found.get(name.as_bytes()).cloned().unwrap_or_default()).collect();
        Ok(Reading {
            now: Timestamp::from_microsecond(micros)?,
            values,
            remembers_from: None,
            forgetful: false,
            hazard: None,
        })
    }

    pub async fn swap(&mut self, changes: &[Change], deadline: Timestamp) -> Result<bool> {
        for change in changes.iter().filter(|change| change.old.is_empty()) {
            self.add_row(change).await.map_err(Self::explain)?;
        }
        let timely = format!("{} < {}", D::CLOCK, deadline.as_microsecond());
        Ok(self.session.run(D::update(changes, &timely)).await.map_err(Self::explain)? > 0)
    }

    /// Adds an empty row for an update to find. The table grows only here, so this is also where it is swept.
    async fn add_row(&mut self, change: &Change) -> sqlx::Result<()> {
        let expired = format!("keep_until < ({0} - {0} % 1000000) / 1000000", D::CLOCK);
        // A DELETE by that condition alone would lock a range of the index, and hold up other runs.
        let look = format!("SELECT keep_until, keep_until, name, name FROM solocron_locks WHERE {expired} LIMIT 100");
        let names: Vec<String> = match self.session.rows(look).await {
            // Of two hosts that do this at once, one may fail. Its next try finds the table.
            Err(error) if has_code(&error, D::NO_TABLE) => {
                self.session.run(D::CREATE.into()).await.map(|_| Vec::new())?
            }
            rows => rows?.into_iter().filter_map(|(.., name)| name).map(D::literal).collect(),
        };
        if !names.is_empty() {
            self.session
                .run(format!("DELETE FROM solocron_locks WHERE name IN ({}) AND {expired}", names.join(", ")))
                .await?;
        }
        let insert = format!(
            "INSERT INTO solocron_locks (name, value, keep_until) VALUES ({}, '', {}) {}",
            D::literal(&change.name),
            change.keep_until,
            D::IF_NEW
        );
        self.session.run(insert).await.map(drop)
    }

    fn explain(error: sqlx::Error) -> anyhow::Error {
        match error.as_database_error() {
            Some(denied) if D::is_denied(denied) => anyhow!(
                "{}; have an administrator run `{}` and grant this user SELECT, INSERT, UPDATE and DELETE on that table",
                denied.message(),
                D::CREATE
            ),
            _ => error.into(),
        }
    }

    pub async fn hold(&mut self, lock: NativeLock<'_>) -> Result<Option<String>> {
        if !std::mem::replace(&mut self.is_native, true) {
            self.session.begin_native(lock).await?;
        }
        // After a network fault the server may still keep this run's old session, and the lock with it. A session
        // takes a moment to die, so only a second refusal with no twin in sight means that someone else has the lock.
        let mut refusals = 0;
        while !self.session.try_native(lock).await? {
            refusals = if self.session.end_twin(lock).await? { 0 } else { refusals + 1 };
            if refusals == 2 {
                return self.session.native_holder(lock).await.map(Some);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(None)
    }

    pub async fn let_go(&mut self, lock: NativeLock<'_>) -> Result<()> {
        if std::mem::take(&mut self.is_native) {
            self.session.run(D::end_native(lock)).await?;
        }
        Ok(())
    }

    pub async fn close(self) {
        let _ = self.session.close().await;
    }
}

fn has_code(error: &sqlx::Error, state: &str) -> bool {
    error.as_database_error().and_then(DatabaseError::code).is_some_and(|code| code == state)
}

/// Whether the server, or PgBouncer, turned a connection away because it has too many.
pub fn is_crowded(error: &anyhow::Error) -> bool {
    error.downcast_ref::<sqlx::Error>().is_some_and(|error| {
        let text = error.to_string();
        has_code(error, "53300")
            || ["Too many connections", "max_user_connections", "max_client_conn"]
                .iter()
                .any(|sign| text.contains(sign))
    })
}

/// Adds the remedy to an error about the server's certificate.
fn with_certificate_remedy(error: anyhow::Error) -> anyhow::Error {
    use rustls::CertificateError::{NotValidForName, NotValidForNameContext, UnknownIssuer};
    let Some(sqlx::Error::Io(cause)) = error.downcast_ref() else { return error };
    let Some(rustls::Error::InvalidCertificate(fault)) = cause.get_ref().and_then(|cause| cause.downcast_ref()) else {
        return error;
    };
    match fault {
        UnknownIssuer => anyhow!("{error}; name the file of its certificate's authority with ssl-ca=FILE"),
        NotValidForName | NotValidForNameContext { .. } => anyhow!(
            "{error}; give the name that its certificate has, as the host (with hostaddr=IP for PostgreSQL) or as \
             MySQL's tls-sni-servername"
        ),
        _ => error,
    }
}
