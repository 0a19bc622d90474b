//! A runner that has finished a run cleanly takes another, and nothing of the first reaches the second.

use solocron::model::StopMode;
use solocron::sys::proc::ProcessId;

use crate::*;

const TABLE: &str = "
[jobs.first]
command = 'echo $SOLOCRON_HOLDS >{dir}/holds; echo first output'
env = { ONLY_FIRST = 'set' }
timeout = '30s'

[jobs.second]
command = '{dir}/work'
";

fn runner_of(start: &Value) -> ProcessId {
    serde_json::from_value(start["runner"].clone()).unwrap()
}

/// Runs a job to its end, and returns its start.
fn run(sandbox: &Sandbox, job: &str) -> Value {
    sandbox.run(&["run", job]).expect(0);
    sandbox.all("start", job).pop().unwrap()
}

/// Leaves `second` running under the runner that `first` had. Returns the start of `first`, and the command that waits.
fn second_after_first(sandbox: &Sandbox) -> (Value, Background) {
    // On a loaded machine an idle runner may have gone before the next run comes.
    until("a runner to be used again", || {
        let (first, count) = (run(sandbox, "first"), sandbox.all("start", "second").len());
        let mut caller = sandbox.start(&["run", "second"]);
        sandbox.entered(count + 1);
        if runner_of(&sandbox.nth(count + 1, "start", "second")) == runner_of(&first) {
            return Some((first, caller));
        }
        stop_run(sandbox, "second");
        caller.wait();
        None
    })
}

#[test]
fn the_next_run_has_none_of_the_last_ones_variables_output_or_lock_and_an_idle_runner_exits() {
    for sandbox in Sandbox::each_way() {
        sandbox.table(TABLE);
        let _daemon = sandbox.daemon();
        let (first, mut caller) = second_after_first(&sandbox);
        let work = sandbox.lines("entered").last().unwrap().parse().unwrap();
        let variable = |name| solocron::sys::proc::variable(work, name);
        assert_eq!((variable("ONLY_FIRST"), variable("SOLOCRON_JOB")), (None, Some("second".into())));
        sandbox.run(&["lock", "first", "--", "true"]).expect(0);
        sandbox.run(&["lock", "second", "--", "true"]).expect(75);
        sandbox.release();
        assert_eq!(caller.wait(), 0);
        assert!(!caller.output().contains("first output"), "{}", caller.output());
        eventually("the idle runner to exit", || !runner_of(&first).is_alive());
    }
}

#[test]
fn a_late_request_to_stop_the_last_run_does_not_stop_the_next() {
    let sandbox = Sandbox::with_table(TABLE);
    let _daemon = sandbox.daemon();
    let (first, mut caller) = second_after_first(&sandbox);
    let ended = first["run"].as_str().unwrap().parse().unwrap();
    assert!(solocron::run::stop::signal(runner_of(&first), ended, StopMode::Immediate));
    slots::await_seconds(2);
    sandbox.release();
    assert_eq!(caller.wait(), 0);
}

#[test]
fn a_marker_of_the_last_run_does_not_pass_for_a_hold_on_its_lock() {
    let sandbox = Sandbox::with_table(TABLE);
    let _daemon = sandbox.daemon();
    let _second = second_after_first(&sandbox);
    let lock = std::fs::File::open(sandbox.path("state/locks/first.lock")).unwrap();
    lock.lock().unwrap();
    // A job that was handed to `at` has the variable, and is no part of the run.
    let mut later = sandbox.solocron(&["lock", "first", "--", "true"]);
    Ran::of(later.env("SOLOCRON_HOLDS", sandbox.read("holds").trim())).expect(75);
}

#[test]
fn an_idle_runner_that_is_signalled_costs_no_run() {
    let sandbox = Sandbox::with_table(TABLE);
    let _daemon = sandbox.daemon();
    for fault in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGUSR2] {
        let idle = runner_of(&run(&sandbox, "first"));
        idle.signal(fault);
        assert_ne!(runner_of(&run(&sandbox, "first")), idle, "{fault}");
    }
}

#[test]
fn a_runner_whose_run_has_detached_a_process_takes_no_other() {
    let leaver = "[jobs.leaver]\ncommand = '{dir}/work >/dev/null 2>&1 &'\nbackground = 'detach'";
    let sandbox = Sandbox::with_table(&format!("{TABLE}{leaver}"));
    let _daemon = sandbox.daemon();
    let used = runner_of(&run(&sandbox, "leaver"));
    let work = sandbox.entered(1);
    for _ in 0..3 {
        assert_ne!(runner_of(&run(&sandbox, "first")), used);
    }
    assert!(is_alive(work));
}

#[test]
fn another_users_job_never_gets_a_used_runner() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table(&format!("{TABLE}[jobs.other]\ncommand = 'true'\nuser = 'nobody'"));
    let _daemon = sandbox.daemon();
    let mut used = Vec::new();
    for job in ["first", "other", "other"] {
        let runner = runner_of(&run(&sandbox, job));
        assert!(!used.contains(&runner), "{job}");
        used.push(runner);
    }
}
