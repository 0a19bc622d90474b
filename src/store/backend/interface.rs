//! What every back end takes and returns.

use std::time::Duration;

use jiff::Timestamp;

use crate::model::RunId;

pub struct ReadResult {
    /// The store's clock.
    pub now: Timestamp,
    /// One for each name asked, empty where there is none.
    pub values: Vec<Vec<u8>>,
    /// When the server last started, for a kind of server that may lose writes in a restart, if it says.
    pub restarted_at: Option<Timestamp>,
    /// For such a server, what changes when it restarts or another takes its place, if it says.
    pub server_id: Option<String>,
    /// The server keeps no log of its writes, so a crash loses more than the last moment's.
    pub is_volatile: bool,
    /// Set if the server is configured so that it may drop a record at any time.
    pub eviction_warning: Option<String>,
}

/// One value's part in a compare-and-swap.
pub struct Change {
    pub name: String,
    /// Empty for a value that does not exist. With None, whatever is there is replaced.
    pub old: Option<Vec<u8>>,
    pub new: Vec<u8>,
    /// The second after which the value may be deleted.
    pub keep_until: i64,
}

/// The lock that scripts take with `SET NX`, `GET_LOCK` or an advisory lock.
#[derive(Clone, Copy)]
pub struct NativeLock<'a> {
    pub key: &'a str,
    pub run: RunId,
    /// The server frees the lock if it is not renewed for this long.
    pub lease: Duration,
}

impl NativeLock<'_> {
    /// Marks a key or a session as this run's, so that the run recognises it after reconnecting.
    pub fn owner_tag(&self) -> String {
        format!("solocron:{}", self.run)
    }
}
