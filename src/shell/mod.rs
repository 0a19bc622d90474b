//! Reads shell text without running it.

pub mod evaluate;
pub mod files;
pub mod plain;
pub mod words;
