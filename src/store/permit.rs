//! Limits how many connections the processes of one state folder have to a store, by a flock for each.
//!
//! The daemon's own connection needs no permit. Neither does a session that holds a native lock.

use std::fs::{File, TryLockError};
use std::sync::OnceLock;
use std::time::Duration;

use super::runtime::with_jitter;
use crate::state::StateDir;
use crate::sys::stable_hash;
use crate::sys::worker::unless_stalled;

const ORDINARY_PERMITS: usize = 4;
/// These are kept for the last tries to save a lease, since the others may all hang on a broken network.
const URGENT_PERMITS: usize = 2;
const FIRST_INTERVAL: Duration = Duration::from_millis(5);
const MAX_INTERVAL: Duration = Duration::from_millis(200);

static STATE: OnceLock<StateDir> = OnceLock::new();

/// Names the state folder whose permits this process uses.
pub fn share_connections(state: &StateDir) {
    STATE.get_or_init(|| state.clone());
}

#[derive(Clone, Copy, PartialEq)]
pub enum Priority {
    Ordinary,
    Urgent,
    Exempt,
}

/// It is given back when it is dropped.
pub struct Permit {
    _lock: Option<File>,
}

impl Permit {
    /// Waits for a permit. A state folder that is absent, full or stalled limits nothing: a lease matters more.
    pub async fn take(store: &str, priority: Priority) -> Self {
        let Some(state) = STATE.get().filter(|_| priority != Priority::Exempt) else { return Self { _lock: None } };
        let count = ORDINARY_PERMITS + if priority == Priority::Urgent { URGENT_PERMITS } else { 0 };
        let (store, mut interval) = (stable_hash([store]), FIRST_INTERVAL);
        loop {
            if let Some(lock) = unless_stalled(move || try_take(state, store, count)).unwrap_or(Some(None)) {
                return Self { _lock: lock };
            }
            tokio::time::sleep(with_jitter(interval)).await;
            interval = MAX_INTERVAL.min(interval * 2);
        }
    }
}

/// None if all are taken. Otherwise the lock, unless there can be none.
fn try_take(state: &StateDir, store: u64, count: usize) -> Option<Option<File>> {
    if !state.is_own() {
        return Some(None);
    }
    for number in (0..count).rev() {
        let Ok(file) = state.open(&state.join(format!("connections/{store:016x}.{number}"))) else { return Some(None) };
        match file.try_lock() {
            Ok(()) => return Some(Some(file)),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(_)) => return Some(None),
        }
    }
    None
}
