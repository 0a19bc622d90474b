//! The result of one try at a lock.

use crate::model::Holder;

/// `T` is what a granted try holds, and `B` what a busy one has found. A try that is not granted claims nothing.
pub enum LockResult<T, B = Holder> {
    Granted(T),
    Busy(B),
    /// The slot has already started, here or on the host named.
    Claimed(Option<Holder>),
    /// The job is paused for the whole fleet.
    Paused,
}
