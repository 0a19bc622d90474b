//! Follows the event log as it grows. Everything that reacts to new events gets them through this.

use std::io;

use super::cursor::Cursor;
use super::dir::StateDir;
use crate::model::Event;

#[derive(Clone)]
pub struct Follower {
    state: StateDir,
    cursor: Cursor,
}

impl Follower {
    /// Goes on from a position. The default cursor is the start of the log.
    pub fn resume(state: &StateDir, cursor: Cursor) -> Self {
        Self { state: state.clone(), cursor }
    }

    /// Gives only the events that are logged from now on.
    pub fn from_now(state: &StateDir) -> io::Result<Self> {
        Ok(Self::resume(state, Cursor::near_end::<Event>(state, 0)?))
    }

    /// The position to save, for a later [`Self::resume`].
    pub fn cursor(&self) -> &Cursor {
        &self.cursor
    }

    /// Passes on the events that have been logged since the last call, and returns their size in bytes. With an error
    /// it has passed on none and has not moved, so the call can be repeated.
    pub fn read(&mut self, each: impl FnMut(Event)) -> io::Result<u64> {
        let mut events = Vec::new();
        let bytes = self.cursor.read(&self.state, |event| events.push(event))?;
        events.into_iter().for_each(each);
        Ok(bytes)
    }

    /// Passes on the events that this follower has already read and a reader that resumes from `saved` has not. That
    /// reader can then go on with this follower, and sees each event once. With an error it may have seen only some.
    pub fn replay(&self, mut saved: Cursor, each: impl FnMut(Event)) -> io::Result<()> {
        saved.read_up_to(&self.state, Some(&self.cursor), each)?;
        Ok(())
    }
}
