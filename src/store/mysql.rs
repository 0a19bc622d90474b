//! MySQL and MariaDB. The native lock is `GET_LOCK`.

use anyhow::{Result, ensure};
use sqlx::error::DatabaseError;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError};
use sqlx::{AssertSqlSafe, ConnectOptions, FromRow, MySqlConnection, Row as _, raw_sql};
use url::Url;

use super::connection::{Change, NativeLock};
use super::sql::{Dialect, Row};

const ER_TABLEACCESS_DENIED: u16 = 1142;

impl Dialect for MySqlConnection {
    // The name is binary because the default collations equate `Backup` and `backup`.
    const CREATE: &str = "CREATE TABLE solocron_locks (name VARBINARY(500) PRIMARY KEY, value MEDIUMBLOB NOT NULL, \
        keep_until BIGINT NOT NULL, KEY (keep_until)) ENGINE=InnoDB";
    const CLOCK: &str = "TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6))";
    const IS_REPLICA: &str =
        "CONCAT(@@read_only) NOT IN ('0', 'OFF') OR CONCAT(@@innodb_read_only) NOT IN ('0', 'OFF')";
    const NO_ROWS: &str = "(SELECT x'00' name, x'00' value) absent";
    const IF_NEW: &str = "ON DUPLICATE KEY UPDATE name = name";
    const NO_TABLE: &str = "42S02";

    fn bytes(hex: String) -> String {
        format!("x'{hex}'")
    }

    fn is_denied(error: &dyn DatabaseError) -> bool {
        error.try_downcast_ref::<MySqlDatabaseError>().is_some_and(|error| error.number() == ER_TABLEACCESS_DENIED)
    }

    fn update(changes: &[Change], timely: &str) -> String {
        let (mut tables, mut settings, mut conditions) = (Vec::new(), Vec::new(), vec![timely.to_owned()]);
        for (n, change) in changes.iter().enumerate() {
            let [name, old, new] = [change.name.as_bytes(), &change.old, &change.new].map(Self::literal);
            tables.push(format!("solocron_locks r{n}"));
            settings.push(format!("r{n}.value = {new}, r{n}.keep_until = {}", change.keep_until));
            conditions.push(format!("r{n}.name = {name} AND r{n}.value = {old}"));
        }
        format!("UPDATE {} SET {} WHERE {}", tables.join(", "), settings.join(", "), conditions.join(" AND "))
    }

    async fn open(url: &Url) -> Result<Self> {
        let options = MySqlConnectOptions::from_url(url)?;
        ensure!(options.get_database().is_some(), "its URL names no database; end it with /NAME");
        let options = options.pipes_as_concat(false).no_engine_substitution(false).timezone(None).set_names(false);
        let mut session = options.disable_statement_logging().connect().await?;
        // Where a server's default is otherwise, a lease would seem written and never be.
        session.run("SET autocommit = 1, NAMES utf8mb4".into()).await?;
        Ok(session)
    }

    async fn rows(&mut self, sql: String) -> sqlx::Result<Vec<Row>> {
        raw_sql(AssertSqlSafe(sql)).fetch_all(self).await?.iter().map(Row::from_row).collect()
    }

    async fn run(&mut self, sql: String) -> sqlx::Result<u64> {
        Ok(raw_sql(AssertSqlSafe(sql)).execute(self).await?.rows_affected())
    }

    async fn begin_native(&mut self, lock: NativeLock<'_>) -> Result<()> {
        let seconds = lock.lease.as_secs_f64().ceil().min(31_536_000.0);
        self.run(format!("SET SESSION wait_timeout = {seconds}")).await?;
        Ok(())
    }

    async fn end_twin(&mut self, lock: NativeLock<'_>) -> Result<bool> {
        let twin = number(self, format!("NULLIF(IS_USED_LOCK({}), CONNECTION_ID())", badge(lock))).await?;
        if let Some(twin) = twin {
            // It may have gone meanwhile.
            let _ = self.run(format!("KILL {twin}")).await;
        }
        Ok(twin.is_some())
    }

    async fn try_native(&mut self, lock: NativeLock<'_>) -> Result<bool> {
        // These locks count how often they are taken, and must be released as often.
        let once = |name| format!("IF(IS_USED_LOCK({name}) <=> CONNECTION_ID(), 1, GET_LOCK({name}, 0))");
        Ok(number(self, format!("IF({}, {}, 0)", once(badge(lock)), once(name(lock)))).await? == Some(1))
    }

    async fn native_holder(&mut self, lock: NativeLock<'_>) -> Result<String> {
        let holder = number(self, format!("IS_USED_LOCK({})", name(lock))).await?;
        let who = holder.map_or("a MySQL connection".into(), |id| format!("MySQL connection {id}"));
        Ok(format!("{who}, with GET_LOCK('{}')", lock.key))
    }

    fn end_native(lock: NativeLock<'_>) -> String {
        format!("DO RELEASE_LOCK({}), RELEASE_LOCK({})", name(lock), badge(lock))
    }
}

fn name(lock: NativeLock) -> String {
    format!("_utf8mb4 {}", MySqlConnection::literal(lock.key))
}

/// A second lock, by which a run knows its own session. Connection ids begin again when the server does.
fn badge(lock: NativeLock) -> String {
    format!("'solocron:{}'", lock.run)
}

async fn number(session: &mut MySqlConnection, expression: String) -> Result<Option<i64>> {
    let select = AssertSqlSafe(format!("SELECT CAST({expression} AS SIGNED)"));
    Ok(raw_sql(select).fetch_one(session).await?.try_get(0)?)
}
