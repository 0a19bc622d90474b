//! The guarantees on one host, and the commands, with real processes.

#[path = "../support/mod.rs"]
mod support;

use support::*;

#[test]
fn the_example_shows_a_start_a_skip_a_queued_run_and_an_exit() {
    let sandbox = Sandbox::with_table(include_str!("../../config/example.toml"));
    let daemon = sandbox.daemon();
    for line in ["start  backup", "skip   backup  still running: pid=", "queue  report", "exit   backup  success"] {
        daemon.await_output(line);
    }
}
