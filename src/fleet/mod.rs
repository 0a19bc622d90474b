//! What makes several hosts one scheduler, on top of the store's rules. All of it blocks.
//!
//! A daemon has its [`Operation`]s carried out in batches, and takes a [`View`] of what is unsettled every few seconds.
//! `pause` and `stop` are for the commands of those names, with a daemon or without.

mod alerts;
mod names;
mod operation;
pub mod pause;
pub mod stop;
mod view;

pub use alerts::{FleetAlert, alerts_of, has_alert_work, needs_stand_in, tracker_of};
pub use names::{former_name, unique_identities};
pub use operation::{Answer, Member, Operation, OperationResult, Work, carry_out};
pub use view::View;
