//! The host's own cron: where it keeps crontabs and which of them it obeys, and whether it is at work.

pub mod cron;
mod layout;

pub use layout::{CrontabFile, Flavour, Layout};
