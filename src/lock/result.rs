//! The result of one try at a lock.

use crate::model::{EventKind, Holder};

/// `T` is what a granted try holds, and `B` what a busy one has found. A try that is not granted claims nothing.
pub enum LockResult<T, B = Holder> {
    Granted(T),
    Busy(B),
    /// The slot has already started, here or on the host named.
    Claimed(Option<Holder>),
    /// The fleet has settled the slot without a run, as this skip says.
    CalledOff(Box<EventKind>),
    /// The job is paused for the whole fleet.
    Paused,
}
