//! The result of `why`, which is also its JSON.

use serde::Serialize;

use crate::model::Event;

/// What became of a slot or a run, in one word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Ran,
    Running,
    Queued,
    Failed,
    TimedOut,
    Stopped,
    LockLost,
    SpawnFailed,
    Lost,
    Busy,
    Claimed,
    Paused,
    Shutdown,
    LockError,
    Upstream,
    Superseded,
    DaemonDown,
    LeftToCron,
    ClockJumped,
    Uncertain,
    TableRejected,
    TableChanged,
    Disabled,
    NotDue,
    NotYet,
    Dst,
    Expired,
    StoreUnavailable,
    #[default]
    Unknown,
}

#[derive(Debug, Default, Serialize)]
pub struct Answer {
    /// The first cause found. For a span with several slots, it is that of the first slot.
    pub cause: Cause,
    /// Paragraphs.
    pub explanation: Vec<String>,
    pub advice: Vec<String>,
    /// The events that the answer rests on.
    pub events: Vec<Event>,
}
