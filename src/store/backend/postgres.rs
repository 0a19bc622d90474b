//! The PostgreSQL back end. The native lock is an advisory lock in an open transaction. That conflicts with a script's
//! session lock on the same key, and unlike a session lock it works through PgBouncer.

use anyhow::Result;
use futures_util::TryStreamExt;
use sqlx::error::DatabaseError;
use sqlx::postgres::PgConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, FromRow, PgConnection, Row as _, raw_sql};

use super::interface::{Change, NativeLock};
use super::sql::{Dialect, Row};
use crate::store::endpoint::Endpoint;
use crate::sys::tls;

impl Dialect for PgConnection {
    const CREATE_TABLE: &str = "CREATE TABLE solocron_locks (name bytea PRIMARY KEY, value bytea NOT NULL, \
        keep_until bigint NOT NULL, UNIQUE (keep_until, name))";
    const CLOCK: &str = "(extract(epoch FROM statement_timestamp()) * 1000000)::bigint";
    const IS_REPLICA: &str = "(pg_is_in_recovery() OR current_setting('transaction_read_only')::bool)::int::bigint";
    const EMPTY_TABLE: &str = "(SELECT NULL::bytea AS name, NULL::bytea AS value) absent";
    const KEEP_EXISTING_ROW: &str = "ON CONFLICT DO NOTHING";
    const NO_TABLE_CODE: &str = "42P01";

    fn bytes(hex: String) -> String {
        format!("decode('{hex}', 'hex')")
    }

    fn is_denied(error: &dyn DatabaseError) -> bool {
        error.code().is_some_and(|code| code == "42501")
    }

    fn update(changes: &[Change], in_time: &str) -> String {
        let row = |change: &Change| {
            let [name, new] = [change.name.as_bytes(), &change.new].map(Self::literal);
            let old = change.old.as_ref().map_or("NULL::bytea".into(), Self::literal);
            format!("({name}, {old}, {new}, {})", change.keep_until)
        };
        // FOR UPDATE checks a row again after waiting for it, so the count is of rows that are unchanged and now
        // locked.
        format!(
            "WITH change (name, value, new_value, keep_until) AS (VALUES {}), \
             same AS (SELECT name FROM solocron_locks r JOIN change USING (name) \
             WHERE change.value IS NULL OR change.value = r.value ORDER BY name FOR UPDATE OF r) \
             UPDATE solocron_locks r SET value = change.new_value, keep_until = change.keep_until FROM change \
             WHERE r.name = change.name AND (SELECT count(*) FROM same) = {} AND {in_time}",
            changes.iter().map(row).collect::<Vec<_>>().join(", "),
            changes.len()
        )
    }

    async fn open(endpoint: &Endpoint) -> Result<Self> {
        // PgBouncer refuses a client that sets extra_float_digits.
        let mut options =
            PgConnectOptions::from_url(&endpoint.url)?.extra_float_digits(None).disable_statement_logging();
        if options.get_application_name().is_none() {
            options = options.application_name("solocron");
        }
        if endpoint.trusts_host_authorities {
            options = options.ssl_root_cert_from_pem(tls::to_pem(&tls::host_authorities()));
        }
        Ok(options.connect().await?)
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
        // Under READ COMMITTED an idle transaction keeps no snapshot, and so does not hold back vacuum.
        let begin = format!(
            "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL idle_in_transaction_session_timeout = {}; \
             SET LOCAL application_name = {}",
            lock.lease.as_millis().min(i32::MAX as u128),
            application_name(lock)
        );
        self.execute(begin).await?;
        Ok(())
    }

    async fn end_old_session(&mut self, lock: NativeLock<'_>) -> Result<bool> {
        // Without this, a transaction keeps seeing `pg_stat_activity` as it was when it first read it.
        self.execute("SELECT pg_stat_clear_snapshot()".into()).await?;
        let end = format!(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
             WHERE application_name = {} AND usename = session_user AND pid <> pg_backend_pid()",
            application_name(lock)
        );
        Ok(self.execute(end).await? > 0)
    }

    async fn try_native(&mut self, lock: NativeLock<'_>) -> Result<bool> {
        Ok(self.execute(format!("SELECT 1 WHERE pg_try_advisory_xact_lock({})", advisory_key(lock).join(", "))).await?
            > 0)
    }

    async fn native_holder(&mut self, lock: NativeLock<'_>) -> Result<String> {
        // `pg_locks` shows a key as two 32-bit halves, and in `objsubid` how many arguments it was given as.
        let parts = advisory_key(lock);
        let (high, low) = match &parts[..] {
            [high, low] => (format!("{high}::bigint"), low),
            _ => (format!("{}::bigint >> 32", parts[0]), &parts[0]),
        };
        let select = format!(
            "SELECT min(pid) FROM pg_locks WHERE locktype = 'advisory' AND granted AND objsubid = {} \
             AND classid::bigint = ({high}) & 4294967295 AND objid::bigint = {low}::bigint & 4294967295 \
             AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
            parts.len()
        );
        let holder: Option<i32> = raw_sql(AssertSqlSafe(select)).fetch_one(self).await?.try_get(0)?;
        let who = holder.map_or("a PostgreSQL backend".into(), |pid| format!("PostgreSQL backend {pid}"));
        Ok(format!("{who}, with the advisory lock `{}`", lock.key))
    }

    fn release_native_sql(_: NativeLock<'_>) -> String {
        "COMMIT".into()
    }
}

/// The arguments that a script gives `pg_advisory_lock`: a number, two numbers, or `hashtext` of a name.
fn advisory_key(lock: NativeLock) -> Vec<String> {
    let parse_i32 = |text: &str| text.trim().parse::<i32>().ok();
    let pair = lock.key.split_once(',').and_then(|(high, low)| parse_i32(high).zip(parse_i32(low)));
    match (lock.key.trim().parse::<i64>(), pair) {
        (Ok(number), _) => vec![format!("('{number}'::bigint)")],
        (_, Some(pair)) => <[i32; 2]>::from(pair).map(|number| format!("('{number}'::int)")).into(),
        _ => vec![format!("hashtext(convert_from({}, 'UTF8'))", PgConnection::literal(lock.key))],
    }
}

/// The application name by which a run knows its own sessions.
fn application_name(lock: NativeLock) -> String {
    format!("'{}'", lock.owner_tag())
}
