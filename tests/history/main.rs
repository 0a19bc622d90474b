//! The past and the present as people and monitors see them: `history`, `logs`, `why`, `status`, the limits on the
//! state folder, and what `listen` serves.

#[path = "../support/mod.rs"]
mod support;

mod browser;
mod commands;
mod cursors;
mod database;
mod http;
mod limits;
mod owed;
mod page;
mod past;
mod ready;
mod why;
