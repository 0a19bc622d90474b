//! Reads shell text without running it.

mod condition;
pub mod evaluate;
pub mod files;
pub mod plain;
pub mod scope;
pub mod words;
