//! Parses the text of one crontab.
//!
//! `file` classifies each line and applies the limits, `variables` reads assignments, and `job_line` reads the lines
//! that schedule a command. All three report to `diagnostics`.

mod diagnostics;
mod file;
mod job_line;
mod variables;

pub use file::parse;
