//! How a record is stored: as JSON with a version, until a time after which it may be deleted.

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
pub const DAY: i64 = 86_400;

pub trait Record: Default + Serialize + DeserializeOwned {
    /// The middle part of the record's name.
    const KIND: &str;

    /// The second after which the record may be deleted, if it is written now.
    fn keep_until(&self, now: Timestamp) -> i64;

    fn decode(bytes: &[u8]) -> Result<Self> {
        if bytes.is_empty() {
            return Ok(Self::default());
        }
        let Versioned { version, record: Ignored {} } = serde_json::from_slice(bytes)?;
        ensure!(version <= VERSION, "it was written by a later version of solocron; upgrade this host");
        Ok(serde_json::from_slice(bytes)?)
    }

    fn encode(&self) -> Result<Vec<u8>> {
        Ok(serde_json::to_vec(&Versioned { version: VERSION, record: self })?)
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<R> {
    version: u32,
    #[serde(flatten)]
    record: R,
}

/// Stands in for the record while only its version is read.
#[derive(Deserialize)]
struct Ignored {}

/// A whole day that is one to two days after this second. Most writes then leave the store's index of these times
/// unchanged.
pub fn days_after(second: i64) -> i64 {
    (second / DAY + 2) * DAY
}
