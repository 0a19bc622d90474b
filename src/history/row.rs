//! Events as rows of the database, and back.

use jiff::Timestamp;
use rusqlite::Row;
use rusqlite::types::{FromSql, FromSqlError, FromSqlResult, ValueRef};
use serde::de::value::StrDeserializer;
use serde::de::{DeserializeOwned, value};
use serde::{Deserialize, Serialize};

use crate::model::{Event, EventKind, Outcome};

/// The columns that [`event`] reads.
pub const COLUMNS: &str = "time, id, what, job, host, run, trigger, slot";

/// The classes of event that a query can select.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    Start,
    Queue,
    Success,
    /// Any other exit.
    Failed,
    /// A skip, or missed slots.
    Skipped,
}

impl Class {
    pub const ALL: &[Self] = &[Self::Start, Self::Queue, Self::Success, Self::Failed, Self::Skipped];
    pub const EXITS: &[Self] = &[Self::Success, Self::Failed];

    pub fn of(kind: &EventKind) -> Self {
        match kind {
            EventKind::Start { .. } => Self::Start,
            EventKind::Queue { .. } => Self::Queue,
            EventKind::Exit(exit) if exit.outcome == Outcome::Success => Self::Success,
            EventKind::Exit(_) => Self::Failed,
            EventKind::Skip(_) | EventKind::Missed { .. } => Self::Skipped,
        }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Start => "start",
            Self::Queue => "queue",
            Self::Success => "success",
            Self::Failed => "failed",
            Self::Skipped => "skipped",
        }
    }
}

/// A time as it is stored. One outside the years 1678 to 2261 becomes the nearest that fits.
pub fn nanos(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

pub fn from_nanos(nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanos.into()).unwrap_or_default()
}

/// A column that holds JSON.
pub struct Json<T>(pub T);

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A column of plain text, parsed as a JSON string would be: a name, a run's id or a trigger.
pub struct Text<T>(pub T);

impl<T: DeserializeOwned> FromSql for Text<T> {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        T::deserialize(StrDeserializer::<value::Error>::new(value.as_str()?)).map(Self).map_err(FromSqlError::other)
    }
}

pub fn event(row: &Row) -> rusqlite::Result<Event> {
    Ok(Event {
        time: from_nanos(row.get(0)?),
        kind: row.get::<_, Json<_>>(2)?.0,
        job: row.get::<_, Text<_>>(3)?.0,
        host: row.get(4)?,
        run: row.get::<_, Text<_>>(5)?.0,
        trigger: row.get::<_, Text<_>>(6)?.0,
        slot: row.get::<_, Option<i64>>(7)?.map(from_nanos),
    })
}
