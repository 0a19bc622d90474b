//! Follows the event log as it grows. Everything that reacts to new events gets them through this.

use super::cursor::Cursor;
use super::dir::StateDir;
use crate::model::Event;

/// How much of the log's end counts as recent, for a reader that has no saved position.
const RECENT_BYTES: u64 = 1 << 20;

pub struct Follower {
    state: StateDir,
    cursor: Cursor,
}

impl Follower {
    /// Goes on from a saved position, or without one from the recent end of the log.
    pub fn resume(state: &StateDir, saved: Option<Cursor>) -> Self {
        Self { state: state.clone(), cursor: saved.unwrap_or_else(|| Cursor::near_end::<Event>(state, RECENT_BYTES)) }
    }

    /// Gives only the events that are logged from now on.
    pub fn from_now(state: &StateDir) -> Self {
        Self { state: state.clone(), cursor: Cursor::near_end::<Event>(state, 0) }
    }

    /// The position to save, for a later [`Self::resume`].
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// Passes on the events that have been logged since the last call, and returns their size in bytes.
    pub fn read(&mut self, each: impl FnMut(Event)) -> u64 {
        self.cursor.read(&self.state, each)
    }

    /// Passes on the events that this follower has already read and a reader that resumes from `saved` has not. That
    /// reader can then go on with this follower, and sees each event once.
    pub fn replay(&self, saved: Option<Cursor>, each: impl FnMut(Event)) {
        Self::resume(&self.state, saved).cursor.read_up_to(&self.state, Some(&self.cursor), each);
    }
}
