//! solocron, a cron replacement that never runs a job twice at once.
//!
//! The library is the inside of the `solocron` program, open to its tests, and has no stable interface.
//! `docs/architecture.md` is the map.

pub mod cli;
pub mod control;
pub mod crontab;
pub mod daemon;
pub mod doctor;
pub mod engine;
pub mod fleet;
pub mod history;
pub mod loader;
pub mod lock;
pub mod model;
pub mod notify;
pub mod run;
pub mod schedule;
pub mod shell;
pub mod state;
pub mod status;
pub mod store;
pub mod sys;
pub mod table;
pub mod takeover;
pub mod units;
pub mod web;
