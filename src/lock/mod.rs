//! Locks on this host: the flock and its record, and the search for copies of a job that hold neither.

pub mod external_copy;
mod file;
mod holder;
mod local;
pub mod proc_scan;
mod record;
mod result;

pub use holder::{holder_of, is_trusted};
pub use local::{Conflict, HeldLock, LocalLock};
pub use record::{RecordedHolder, recorded_holders, remove_unused_record};
pub use result::LockResult;
