//! An index of the logs in SQLite, for questions about the past. It holds nothing that cannot be read from them again.
//!
//! One process has it open at a time, by a flock of its own, so that a damaged file can be replaced safely. Whoever
//! opens it must therefore be brief, and must not wait for a terminal or a client meanwhile.

mod expiry;
mod index;
mod moment;
mod query;
pub mod retention;
mod row;
pub mod why;

use std::fs::{self, File, TryLockError};
use std::io;
use std::time::Duration;

use anyhow::{Result, bail};
use row::{Json, nanos};
use rusqlite::{Connection, ErrorCode, OpenFlags, OptionalExtension, params};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::model::{Event, EventKind, Notice};
use crate::state::StateDir;
use crate::sys::clock::uptime;

pub use index::{ask, peek};
pub use moment::{Shift, TimeSpan};
pub use query::{Density, Mark, Selection, Trend};
pub use row::Class;

pub const FILE: &str = "history.db";
const JOURNAL: &str = "history.db-journal";
const SCHEMA: u32 = 1;
/// Long enough for another process to index a full state folder from nothing.
const PATIENCE: Duration = Duration::from_secs(180);

/// The right to open or replace the database.
pub struct Turn<'a> {
    state: &'a StateDir,
    _lock: File,
}

impl<'a> Turn<'a> {
    pub fn take(state: &'a StateDir) -> Result<Self> {
        let (lock, start) = (state.open(&state.join("history.lock"))?, uptime());
        loop {
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) if uptime() - start < PATIENCE => {
                    std::thread::sleep(Duration::from_millis(2).max((uptime() - start) / 100));
                }
                Err(TryLockError::WouldBlock) => bail!("a stalled solocron process is keeping history locked"),
                tried => return Ok(tried.map(|()| Self { state, _lock: lock })?),
            }
        }
    }

    /// Opens the database. One of another schema counts as damaged.
    pub fn open(&self) -> Result<History> {
        let path = self.state.join(FILE);
        // SQLite gives its journal the mode of this file, which is private.
        drop(self.state.open(&path)?);
        History::prepare(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?)
    }

    pub fn discard(&self) -> io::Result<()> {
        let _ = fs::remove_file(self.state.join(JOURNAL));
        fs::remove_file(self.state.join(FILE))
    }
}

/// Whether an error comes from what the database holds, and not from the disk or from rights.
pub fn is_damage(error: &anyhow::Error) -> bool {
    use ErrorCode::*;
    error.downcast_ref::<rusqlite::Error>().is_some_and(|error| {
        !matches!(
            error.sqlite_error_code(),
            Some(DiskFull | SystemIoFailure | CannotOpen | ReadOnly | DatabaseBusy | OutOfMemory | PermissionDenied)
        )
    })
}

pub struct History {
    db: Connection,
}

impl History {
    /// An empty history that is gone when it is dropped.
    pub fn in_memory() -> Result<Self> {
        Self::prepare(Connection::open_in_memory()?)
    }

    fn prepare(db: Connection) -> Result<Self> {
        db.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY; PRAGMA cache_size = -16384")?;
        match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
            SCHEMA => {}
            0 => db.execute_batch(&format!(
                "PRAGMA auto_vacuum = FULL; BEGIN; {} PRAGMA user_version = {SCHEMA}; COMMIT",
                include_str!("schema.sql")
            ))?,
            _ => bail!(rusqlite::Error::InvalidQuery),
        }
        Ok(Self { db })
    }

    /// How far the logs had been read at the last [`Self::commit`].
    pub fn place<P: DeserializeOwned>(&self) -> Result<Option<P>> {
        let place = self.db.query_row("SELECT place FROM place", [], |row| row.get::<_, Json<P>>(0));
        Ok(place.optional()?.map(|place| place.0))
    }

    /// Starts adding, for a [`Self::commit`].
    pub fn begin(&self) -> Result<()> {
        Ok(self.db.execute_batch("BEGIN")?)
    }

    /// Starts adding what only this connection will see. Nothing is written, so it needs no room and no sync.
    pub fn begin_unsaved(&self) -> Result<()> {
        Ok(self.db.execute_batch("PRAGMA journal_mode = MEMORY; PRAGMA cache_spill = OFF; BEGIN")?)
    }

    pub fn commit(&self, place: &impl Serialize) -> Result<()> {
        // With nothing new, nothing is written or synced.
        let sql = "REPLACE INTO place SELECT 1, ?1 WHERE NOT EXISTS (SELECT 1 FROM place WHERE place = ?1)";
        self.db.execute(sql, [serde_json::to_string(place)?])?;
        Ok(self.db.execute_batch("COMMIT")?)
    }

    pub fn add_event(&self, event: &Event) -> Result<()> {
        let Event { time, kind, job, host, run, trigger, slot } = event;
        let added = self
            .db
            .prepare_cached("INSERT OR IGNORE INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?
            .execute(params![
                nanos(*time),
                job.as_str(),
                run.as_str(),
                Class::of(kind).as_str(),
                slot.map(nanos),
                trigger.as_str(),
                host,
                serde_json::to_string(kind)?
            ])?;
        let change = match kind {
            _ if added == 0 => return Ok(()),
            EventKind::Start { .. } => "INSERT OR IGNORE INTO open VALUES (?)",
            EventKind::Exit(_) if kind.is_final() => "DELETE FROM open WHERE run = ?",
            _ => return Ok(()),
        };
        self.db.prepare_cached(change)?.execute([run.as_str()])?;
        Ok(())
    }

    pub fn add_notice(&self, notice: &Notice) -> Result<()> {
        let Some(milestone) = notice.milestone else { return Ok(()) };
        let row = params![nanos(notice.time), milestone.as_str(), serde_json::to_string(notice)?];
        self.db.prepare_cached("INSERT OR IGNORE INTO notices VALUES (?, ?, ?)")?.execute(row)?;
        Ok(())
    }
}
