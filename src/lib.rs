//! solocron, a cron replacement that never runs a job twice at once.
//!
//! The library is the inside of the `solocron` program, open to its tests, and has no stable interface.
//! `docs/architecture.md` is the map. Imports point only down this list.

pub mod cli;

pub mod daemon;
pub mod doctor;
pub mod runner;

pub mod control;
pub mod history;
pub mod journal;
pub mod lock;
pub mod notify;
pub mod process;
pub mod table;
pub mod web;

pub mod config;
pub mod engine;
pub mod host;

pub mod model;
pub mod schedule;

pub mod sys;
pub mod units;
