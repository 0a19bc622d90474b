//! `doctor`, on fixture hosts and on real processes, and `verify`.

mod duplicates;
mod host;
mod live;
mod locks;
mod stock;
#[path = "../support/mod.rs"]
mod support;
mod verify;
