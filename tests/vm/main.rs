//! solocron on a real kernel under QEMU, which has what a test may not do to its host: every cgroup controller, a
//! clock to set, suspend, and power to cut.

#[path = "../support/mod.rs"]
mod support;

mod cgroups;
mod clock;
mod guest;
mod image;
mod limits;
mod machine;
mod power;
