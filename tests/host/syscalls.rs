//! System calls that fail between the timer and the command, as they do in sandboxes. strace makes them fail.

use std::process::Command;

use crate::*;

/// strace, making a call fail in what it traces and in its descendants. A fault is written as `prctl:error=EINVAL`.
fn strace(sandbox: &Sandbox, fault: &str) -> Option<Command> {
    let mut command = sandbox.program("strace");
    command.args(["-f", "-o", "/dev/null", "-e", &format!("inject={fault}")]);
    strace_is_available().then_some(command)
}

fn with_fault(sandbox: &Sandbox, fault: &str, args: &[&str]) -> Option<Command> {
    let mut command = strace(sandbox, fault)?;
    command.arg(SOLOCRON).args(args);
    Some(command)
}

#[test]
fn a_daemon_whose_timer_cannot_be_set_exits_with_the_cause() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    let Some(mut command) = with_fault(&sandbox, "timerfd_settime:error=ENOSYS", &["daemon"]) else { return };
    let mut daemon = sandbox.spawn(&mut command);
    assert_eq!(daemon.wait(), 1);
    assert!(daemon.output().contains("cannot set the timer"), "{}", daemon.output());
}

#[test]
fn a_timeout_holds_when_the_runners_timer_cannot_be_set() {
    let sandbox = Sandbox::new();
    let args = ["lock", "name", "--timeout", "200ms", "--", "./work"];
    let Some(mut command) = with_fault(&sandbox, "timerfd_settime:error=ENOSYS", &args) else { return };
    assert_eq!(sandbox.spawn(&mut command).wait(), 124);
}

#[test]
fn a_runner_that_cannot_set_itself_up_logs_the_cause() {
    let sandbox = Sandbox::with_table(&every_second_with_a_new_runner(""));
    let daemon = sandbox.daemon();
    let Some(mut strace) = strace(&sandbox, "timerfd_create:error=EMFILE") else { return };
    let _strace = sandbox.spawn(strace.args(["-p", &stalls::fork_server(&daemon).to_string()]));
    let exit =
        until("a failed start", || sandbox.all("exit", "job").into_iter().find(|exit| exit["outcome"] != "success"));
    assert!(
        exit["outcome"] == "spawn_failed" && exit["error"].as_str().unwrap().contains("Too many open files"),
        "{exit}"
    );
}

#[test]
fn without_a_subreaper_work_in_the_background_still_keeps_the_lock_and_ends_with_the_run() {
    let sandbox = Sandbox::new();
    let args = ["lock", "name", "--", "sh", "-c", "setsid ./work &"];
    let Some(mut command) = with_fault(&sandbox, "prctl:error=EINVAL", &args) else { return };
    let mut first = sandbox.spawn(&mut command);
    let work = sandbox.entered(1);
    eventually("the work to be named", || {
        sandbox.run(&["lock", "name", "--", "true"]).expect(75).stderr.contains("the command left it running")
    });
    signal(pid(&sandbox.first("start", "name")["runner"]["pid"]), Signal::SIGTERM);
    first.wait();
    assert!(!is_alive(work));
    assert_eq!(sandbox.first("exit", "name")["outcome"], "stopped");
}

#[test]
fn without_close_range_the_runners_descriptors_are_still_closed_before_a_jobs_files_are_opened() {
    let sandbox = Sandbox::with_table(&on_request("true", "env_file = '/proc/self/fd/200'"));
    sandbox.write("variables", "A=1\n");
    let Some(mut command) = strace(&sandbox, "close_range:error=ENOSYS") else { return };
    command.args(["bash", "-c", "exec $0 run job 200<variables", SOLOCRON]);
    let ran = Ran::of(&mut command).expect(126);
    assert!(ran.stderr.contains("No such file"), "{}", ran.stderr);
}
