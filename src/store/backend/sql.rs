//! What MySQL and PostgreSQL have in common: one table, `solocron_locks`, with a row for each record.
//!
//! Statements are sent as plain text, since prepared ones do not survive PgBouncer's transaction mode. Every name
//! and value in them is in hex, so no user's text is ever read as SQL.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use sqlx::error::DatabaseError;
use sqlx::mysql::MySqlDatabaseError;

use super::certificate::with_certificate_remedy;
use super::interface::{Change, NativeLock, ReadResult};
use crate::store::endpoint::Endpoint;

/// The clock in microseconds, whether the server is a replica (1) or not (0), and a record's name and value.
pub type Row = (i64, i64, Option<Vec<u8>>, Option<Vec<u8>>);

/// What differs between the SQL servers.
pub trait Dialect: sqlx::Connection + Sized {
    const CREATE_TABLE: &str;
    /// The server's clock, in microseconds.
    const CLOCK: &str;
    const IS_REPLICA: &str;
    /// A subquery with the columns `name` and `value` and no record, which is read while the table does not exist.
    const EMPTY_TABLE: &str;
    /// Makes an INSERT leave an existing row alone.
    const KEEP_EXISTING_ROW: &str;
    /// The SQLSTATE for a table that does not exist.
    const NO_TABLE_CODE: &str;

    /// A literal for the bytes that `hex` spells.
    fn bytes(hex: String) -> String;
    fn is_denied(error: &dyn DatabaseError) -> bool;
    /// One statement that makes every change, or none unless the condition `in_time` holds and every row still has the
    /// old value that is given for it.
    fn update(changes: &[Change], in_time: &str) -> String;

    async fn open(endpoint: &Endpoint) -> Result<Self>;
    async fn fetch_rows(&mut self, sql: String) -> sqlx::Result<Vec<Row>>;
    /// Returns how many rows matched.
    async fn execute(&mut self, sql: String) -> sqlx::Result<u64>;
    /// The same for each of several statements, which are sent together.
    async fn execute_each(&mut self, sql: String) -> sqlx::Result<Vec<u64>>;

    /// Prepares the session to hold a native lock, and has the server end the session if it is idle for a whole lease.
    async fn prepare_native(&mut self, lock: NativeLock<'_>) -> Result<()>;
    /// Ends any other session of the same run. Returns whether there was one.
    async fn end_old_session(&mut self, lock: NativeLock<'_>) -> Result<bool>;
    /// Takes the native lock without waiting. Returns whether this session has it.
    async fn try_native(&mut self, lock: NativeLock<'_>) -> Result<bool>;
    /// Describes whoever has the native lock.
    async fn native_holder(&mut self, lock: NativeLock<'_>) -> Result<String>;
    /// The statement that frees the native lock.
    fn release_native_sql(lock: NativeLock<'_>) -> String;

    fn literal(bytes: impl AsRef<[u8]>) -> String {
        let digits = bytes.as_ref().iter().flat_map(|byte| [byte >> 4, byte & 15]);
        Self::bytes(digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect())
    }
}

pub struct Sql<D> {
    session: D,
    /// Whether [`Dialect::prepare_native`] has been called.
    is_prepared_for_native: bool,
}

impl<D: Dialect> Sql<D> {
    pub async fn open(endpoint: &Endpoint) -> Result<Self> {
        let session = D::open(endpoint).await.map_err(|error| with_certificate_remedy(error, endpoint))?;
        Ok(Self { session, is_prepared_for_native: false })
    }

    pub async fn ensure_primary(&mut self) -> Result<()> {
        let select = format!(
            "SELECT {}, {}, name, value FROM (SELECT 1) one LEFT JOIN {} ON false",
            D::CLOCK,
            D::IS_REPLICA,
            D::EMPTY_TABLE
        );
        primarys_clock(&self.session.fetch_rows(select).await?).map(drop)
    }

    pub async fn read(&mut self, names: &[String]) -> Result<ReadResult> {
        let list = list::<D>(names);
        // The LEFT JOIN yields a row with the clock even if no record is found.
        let select = |table: &str| {
            format!(
                "SELECT {}, {}, name, value FROM (SELECT 1) one LEFT JOIN {table} ON name IN ({list})",
                D::CLOCK,
                D::IS_REPLICA
            )
        };
        let rows = match self.session.fetch_rows(select("solocron_locks")).await {
            Err(error) if has_code(&error, D::NO_TABLE_CODE) => self.session.fetch_rows(select(D::EMPTY_TABLE)).await,
            rows => rows,
        };
        let rows = rows.map_err(Self::with_grant_remedy)?;
        let now = primarys_clock(&rows)?;
        let found: HashMap<_, _> = rows.into_iter().filter_map(|(_, _, name, value)| name.zip(value)).collect();
        let values = names.iter().map(|name| found.get(name.as_bytes()).cloned().unwrap_or_default()).collect();
        Ok(ReadResult { now, values, restarted_at: None, server_id: None, is_volatile: false, eviction_warning: None })
    }

    pub async fn compare_and_swap(&mut self, groups: &[Vec<Change>], deadline: Timestamp) -> Result<Vec<bool>> {
        let mut changes: Vec<&Change> = groups.iter().flatten().collect();
        changes.sort_unstable_by_key(|change| &change.name);
        self.add_rows(&changes, deadline).await.map_err(Self::with_grant_remedy)?;
        let in_time = format!("{} < {}", D::CLOCK, deadline.as_microsecond());
        let updates: Vec<String> = groups.iter().map(|changes| D::update(changes, &in_time)).collect();
        if let [only] = &updates[..] {
            return Ok(vec![self.session.execute(only.clone()).await.map_err(Self::with_grant_remedy)? > 0]);
        }
        // One transaction costs the server one sync. It locks its rows in order, so that two cannot deadlock.
        let names = list::<D>(changes.iter().map(|change| &change.name));
        let transaction = format!(
            "BEGIN; SELECT 1 FROM solocron_locks WHERE name IN ({names}) ORDER BY name FOR UPDATE; {}; COMMIT",
            updates.join("; ")
        );
        let matched = self.session.execute_each(transaction).await.map_err(Self::with_grant_remedy)?;
        ensure!(matched.len() == updates.len() + 3, "it did not answer each statement of a transaction");
        Ok(matched[2..2 + updates.len()].iter().map(|rows| *rows > 0).collect())
    }

    pub async fn kept_until(&mut self, from: i64, to: i64) -> Result<Vec<String>> {
        let condition = format!("keep_until BETWEEN {from} AND {to}");
        let names = self.select_names(&condition).await.map_err(Self::with_grant_remedy)?;
        Ok(names.into_iter().flatten().filter_map(|name| String::from_utf8(name).ok()).collect())
    }

    /// None if the table does not exist.
    async fn select_names(&mut self, condition: &str) -> sqlx::Result<Option<Vec<Vec<u8>>>> {
        // Each column is selected twice only so that the result fits `Row`.
        let select = format!("SELECT keep_until, keep_until, name, name FROM solocron_locks WHERE {condition}");
        match self.session.fetch_rows(select).await {
            Err(error) if has_code(&error, D::NO_TABLE_CODE) => Ok(None),
            rows => Ok(Some(rows?.into_iter().filter_map(|(.., name)| name).collect())),
        }
    }

    /// Adds an empty row for each UPDATE that may find none. The table grows only here, so this is also where expired
    /// rows are deleted.
    async fn add_rows(&mut self, changes: &[&Change], deadline: Timestamp) -> sqlx::Result<()> {
        let row = |change: &&Change| format!("({}, '', {})", D::literal(&change.name), deadline.as_second() + 3600);
        let rows: Vec<String> =
            changes.iter().filter(|change| change.old.as_ref().is_none_or(Vec::is_empty)).map(row).collect();
        if rows.is_empty() {
            return Ok(());
        }
        let expired = format!("keep_until < ({0} - {0} % 1000000) / 1000000", D::CLOCK);
        // The names are selected first. A DELETE by that condition alone would lock a range of the index, and hold up
        // other runs.
        match self.select_names(&format!("{expired} LIMIT {}", rows.len() + 100)).await? {
            // Of two hosts that do this at once, one may fail. Its next try finds the table.
            None => drop(self.session.execute(D::CREATE_TABLE.into()).await?),
            Some(names) if names.is_empty() => {}
            Some(names) => {
                let delete = format!("DELETE FROM solocron_locks WHERE name IN ({}) AND {expired}", list::<D>(&names));
                self.session.execute(delete).await?;
            }
        }
        let (rows, keep_existing) = (rows.join(", "), D::KEEP_EXISTING_ROW);
        let insert = format!("INSERT INTO solocron_locks (name, value, keep_until) VALUES {rows} {keep_existing}");
        self.session.execute(insert).await.map(drop)
    }

    fn with_grant_remedy(error: sqlx::Error) -> anyhow::Error {
        match error.as_database_error() {
            Some(denied) if D::is_denied(denied) => anyhow!(
                "{}; have an administrator run `{}` and grant this user SELECT, INSERT, UPDATE and DELETE on that table",
                denied.message(),
                D::CREATE_TABLE
            ),
            _ => error.into(),
        }
    }

    pub async fn hold_native(&mut self, lock: NativeLock<'_>) -> Result<Option<String>> {
        if !self.is_prepared_for_native {
            self.is_prepared_for_native = true;
            self.session.prepare_native(lock).await?;
        }
        // After a network fault the server may still keep this run's old session, and the lock with it. A session takes
        // a moment to end. So someone else has the lock only if it is refused twice in a row with no old session found.
        let mut refusals = 0;
        while !self.session.try_native(lock).await? {
            refusals = if self.session.end_old_session(lock).await? { 0 } else { refusals + 1 };
            if refusals == 2 {
                return self.session.native_holder(lock).await.map(Some);
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        Ok(None)
    }

    pub async fn release_native(&mut self, lock: NativeLock<'_>) -> Result<()> {
        if self.is_prepared_for_native {
            self.is_prepared_for_native = false;
            self.session.execute(D::release_native_sql(lock)).await?;
        }
        Ok(())
    }

    pub async fn close(self) {
        let _ = self.session.close().await;
    }
}

/// The server's clock, or an error if it is not the primary.
fn primarys_clock(rows: &[Row]) -> Result<Timestamp> {
    let &(micros, is_replica, ..) = rows.first().ok_or(sqlx::Error::RowNotFound)?;
    ensure!(is_replica == 0, "it is a replica or read-only; give the address of the primary");
    Ok(Timestamp::from_microsecond(micros)?)
}

fn list<D: Dialect>(names: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    names.into_iter().map(D::literal).collect::<Vec<_>>().join(", ")
}

fn has_code(error: &sqlx::Error, state: &str) -> bool {
    error.as_database_error().and_then(DatabaseError::code).is_some_and(|code| code == state)
}

/// Whether the server, or PgBouncer, turned a connection away because it has too many.
pub fn is_out_of_connections(error: &anyhow::Error) -> bool {
    const POSTGRES_TOO_MANY_CONNECTIONS: &str = "53300";
    const ER_CON_COUNT_ERROR: u16 = 1040;
    let Some(error) = error.downcast_ref::<sqlx::Error>() else { return false };
    let mysql_error = error.as_database_error().and_then(|error| error.try_downcast_ref::<MySqlDatabaseError>());
    // Only the text identifies the other two. MySQL's limit for an account shares its number with the hourly quotas,
    // and PgBouncer gives one SQLSTATE for all of its errors.
    let text = error.to_string();
    has_code(error, POSTGRES_TOO_MANY_CONNECTIONS)
        || mysql_error.is_some_and(|error| error.number() == ER_CON_COUNT_ERROR)
        || text.contains("max_user_connections")
        || text.contains("max_client_conn")
}

#[cfg(test)]
mod tests {
    use sqlx::Connection;
    use tokio::io::AsyncWriteExt;
    use tokio::net::TcpListener;

    use super::*;

    /// The error from a MySQL server that sends an error packet in place of its greeting.
    async fn refusal(number: u16, text: &str) -> anyhow::Error {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("mysql://app@{}/app", listener.local_addr().unwrap());
        let packet = [&[3 + text.len() as u8, 0, 0, 0, 0xff], &number.to_le_bytes()[..], text.as_bytes()].concat();
        let serve = async { listener.accept().await.unwrap().0.write_all(&packet).await.unwrap() };
        let (connected, ()) = tokio::join!(sqlx::MySqlConnection::connect(&url), serve);
        connected.unwrap_err().into()
    }

    #[tokio::test]
    async fn a_mysql_server_that_is_out_of_connections_is_recognised_by_the_errors_number() {
        assert!(is_out_of_connections(&refusal(1040, "Too many connections").await));
        assert!(!is_out_of_connections(&refusal(1130, "Host is not allowed to connect").await));
    }
}
