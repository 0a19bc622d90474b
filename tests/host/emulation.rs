//! Under QEMU's user mode, in which Docker runs an image that was built for another processor.

use std::process::Command;

use crate::*;

#[test]
fn an_emulated_run_counts_as_running_and_can_be_stopped() {
    let qemu = format!("qemu-{}", std::env::consts::ARCH);
    if !available(&qemu, Command::new(&qemu).arg("--version").output().is_ok()) {
        return;
    }
    let sandbox = Sandbox::with_table("[jobs.job]\ncommand = '{dir}/work'");
    // The emulator tells its program that the process began when the emulator did. The pause makes that wrong.
    let mut caller = sandbox.spawn(&mut sandbox.shell(&format!("sleep 0.1; exec {qemu} {SOLOCRON} run job")));
    let work = sandbox.entered(1);
    let start = sandbox.first("start", "job");
    assert_eq!(sandbox.run(&["status", "job", "--json"]).json()[0]["running"][0]["run"], start["run"]);
    sandbox.run(&["stop", "job"]).expect(0);
    caller.wait();
    assert!(!is_alive(work));
    let outcomes: Vec<Value> = sandbox.all("exit", "job").iter().map(|exit| exit["outcome"].clone()).collect();
    assert_eq!(outcomes, ["stopped"]);
}
