//! The host's own cron: where it keeps crontabs and which of them it obeys, whether it is running, and its service.

pub mod cron;
pub mod debian_version;
mod distribution;
mod layout;
pub mod pam;
pub mod setgid_crontab;
pub mod spool;
pub mod systemctl;

pub use distribution::{is_alpine, is_debian};
pub use layout::{CrontabFile, Flavour, Layout, is_leftover};
