//! What hosts may do to a fleet's records, as pure functions on [`super::records::Records`].
//!
//! Applying one twice for the same run does no harm. That is needed because a write whose answer is lost is tried
//! again.

mod gaps;
mod locking;
mod outcomes;
mod pauses;
mod request;
mod settling;
mod sweep;
#[cfg(test)]
mod tests;

pub use locking::{Decision, Renewal};
pub use request::{Grant, Request};
pub use sweep::Sweep;
#[cfg(test)]
pub use tests::example_grant;
