//! What a store keeps. A record's name is `FLEET/KIND/NAME`, and its times are on the store's clock.

mod claims;
mod command;
mod fleet;
mod format;
mod job;
mod lock;
mod runs;
mod set;

pub use claims::Claim;
pub use fleet::{Epoch, FleetRecord, Server};
pub use format::Record;
#[cfg(test)]
pub use job::JobRecord;
pub use lock::{LeaseRecord, LockRecord};
pub use runs::*;
pub use set::{FormerRecords, Keys, Records};
