//! The MySQL and MariaDB back end. The native lock is `GET_LOCK`.

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};
use sqlx::{AssertSqlSafe, ConnectOptions, FromRow, MySqlConnection, Row as _, raw_sql};

use super::interface::{Change, NativeLock};
use super::sql::{Dialect, Row};
use crate::store::endpoint::Endpoint;
use crate::sys::tls;

const ER_TABLEACCESS_DENIED: u16 = 1142;

impl Dialect for MySqlConnection {
    // The name is binary because the default collations equate `Backup` and `backup`.
    const CREATE_TABLE: &str = "CREATE TABLE solocron_locks (name VARBINARY(500) PRIMARY KEY, \
        value MEDIUMBLOB NOT NULL, keep_until BIGINT NOT NULL, KEY (keep_until)) ENGINE=InnoDB";
    const CLOCK: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";
    const IS_REPLICA: &str =
        "CONCAT(@@read_only) NOT IN ('0', 'OFF') OR CONCAT(@@innodb_read_only) NOT IN ('0', 'OFF')";
    const EMPTY_TABLE: &str = "(SELECT x'00' name, x'00' value) absent";
    const KEEP_EXISTING_ROW: &str = "ON DUPLICATE KEY UPDATE name = name";
    const NO_TABLE_CODE: &str = "42S02";

    fn bytes(hex: String) -> String {
        format!("x'{hex}'")
    }

    fn is_denied(error: &dyn DatabaseError) -> bool {
        error.try_downcast_ref::<MySqlDatabaseError>().is_some_and(|error| error.number() == ER_TABLEACCESS_DENIED)
    }

    fn update(changes: &[Change], in_time: &str) -> String {
        let mut tables = Vec::new();
        let mut settings = Vec::new();
        let mut conditions = vec![in_time.to_owned()];
        for (n, change) in changes.iter().enumerate() {
            let [name, new] = [change.name.as_bytes(), &change.new].map(Self::literal);
            tables.push(format!("solocron_locks r{n}"));
            settings.push(format!("r{n}.value = {new}, r{n}.keep_until = {}", change.keep_until));
            conditions.push(format!("r{n}.name = {name}"));
            conditions.extend(change.old.as_ref().map(|old| format!("r{n}.value = {}", Self::literal(old))));
        }
        format!("UPDATE {} SET {} WHERE {}", tables.join(", "), settings.join(", "), conditions.join(" AND "))
    }

    async fn open(endpoint: &Endpoint) -> Result<Self> {
        let options = MySqlConnectOptions::from_url(&endpoint.url)?;
        ensure!(options.get_database().is_some(), "its URL names no database; end it with /NAME");
        let mut options = options.pipes_as_concat(false).no_engine_substitution(false).timezone(None).set_names(false);
        if endpoint.trusts_host_authorities {
            options = options.ssl_ca_from_pem(tls::to_pem(&tls::host_authorities()));
        }
        let mut session = options.disable_statement_logging().connect().await?;
        // On a server whose default is no autocommit, a lease would seem written and never be committed.
        session.execute("SET autocommit = 1, NAMES utf8mb4".into()).await?;
        Ok(session)
    }

    async fn fetch_rows(&mut self, sql: String) -> sqlx::Result<Vec<Row>> {
        raw_sql(AssertSqlSafe(sql)).fetch_all(self).await?.iter().map(Row::from_row).collect()
    }

    async fn execute(&mut self, sql: String) -> sqlx::Result<u64> {
        Ok(raw_sql(AssertSqlSafe(sql)).execute(self).await?.rows_affected())
    }

    async fn execute_each(&mut self, sql: String) -> sqlx::Result<Vec<u64>> {
        raw_sql(AssertSqlSafe(sql)).execute_many(self).map_ok(|done| done.rows_affected()).try_collect().await
    }

    async fn prepare_native(&mut self, lock: NativeLock<'_>) -> Result<()> {
        let seconds = lock.lease.as_secs_f64().ceil().min(31_536_000.0);
        self.execute(format!("SET SESSION wait_timeout = {seconds}")).await?;
        Ok(())
    }

    async fn end_old_session(&mut self, lock: NativeLock<'_>) -> Result<bool> {
        let old_session =
            select_number(self, format!("NULLIF(IS_USED_LOCK({}), CONNECTION_ID())", owner_lock_name(lock))).await?;
        if let Some(old_session) = old_session {
            // This fails if the session has ended meanwhile.
            let _ = self.execute(format!("KILL {old_session}")).await;
        }
        Ok(old_session.is_some())
    }

    async fn try_native(&mut self, lock: NativeLock<'_>) -> Result<bool> {
        // GET_LOCK is recursive: a lock taken twice must be released twice. So one that this session has is not taken
        // again.
        let take_once = |name| format!("IF(IS_USED_LOCK({name}) <=> CONNECTION_ID(), 1, GET_LOCK({name}, 0))");
        let take_both = format!("IF({}, {}, 0)", take_once(owner_lock_name(lock)), take_once(lock_name(lock)));
        Ok(select_number(self, take_both).await? == Some(1))
    }

    async fn native_holder(&mut self, lock: NativeLock<'_>) -> Result<String> {
        let holder = select_number(self, format!("IS_USED_LOCK({})", lock_name(lock))).await?;
        let who = holder.map_or("a MySQL connection".into(), |id| format!("MySQL connection {id}"));
        Ok(format!("{who}, with GET_LOCK('{}')", lock.key))
    }

    fn release_native_sql(lock: NativeLock<'_>) -> String {
        format!("DO RELEASE_LOCK({}), RELEASE_LOCK({})", lock_name(lock), owner_lock_name(lock))
    }
}

fn lock_name(lock: NativeLock) -> String {
    format!("_utf8mb4 {}", MySqlConnection::literal(lock.key))
}

/// The name of a second lock, by which a run finds its old session. A connection id would not do, since ids are reused
/// after the server restarts.
fn owner_lock_name(lock: NativeLock) -> String {
    format!("'{}'", lock.owner_tag())
}

async fn select_number(session: &mut MySqlConnection, expression: String) -> Result<Option<i64>> {
    let select = AssertSqlSafe(format!("SELECT CAST({expression} AS SIGNED)"));
    Ok(raw_sql(select).fetch_one(session).await?.try_get(0)?)
}
