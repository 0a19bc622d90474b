//! Locks: on this host by flock and record, against copies started without solocron, and across hosts in a store.

mod file;
mod local;
mod record;
pub mod store;
pub mod survey;
pub mod unless;

pub use local::{Held, LocalLock, Obstacle};
pub use record::{Tenant, forget_record, tenants};

use crate::model::Holder;

/// The answer to one try at a lock and its slot. A try that is not granted claims nothing.
pub enum Attempt<T, B = Holder> {
    Granted(T),
    Busy(B),
    /// The slot has already started, here or on the host named.
    Claimed(Option<Holder>),
    /// The job is paused for the whole fleet.
    Paused,
}
