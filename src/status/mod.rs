//! The present state of the daemon and its jobs.
//!
//! [`assemble`] makes it from an engine. A daemon passes its own. With no daemon, [`from_state_folder`] restores one.

mod fleet;
mod jobs;
mod sources;

pub use fleet::{FleetState, add_fleet_state};
pub use jobs::{assemble, may_be_in_trouble};
pub use sources::{from_daemon, from_state_folder};
