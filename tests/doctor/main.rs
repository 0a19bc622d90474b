//! `doctor`, on fixture hosts and on real processes, and `verify`.

mod duplicates;
mod host;
mod live;
mod locks;
#[path = "../stores/servers.rs"]
mod servers;
mod stock;
#[path = "../support/mod.rs"]
mod support;
mod untimed;
mod verify;
