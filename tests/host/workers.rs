//! Jobs with `schedule = "@always"`.

use crate::*;

fn worker(command: &str) -> String {
    on_request(command, "schedule = '@always'\nshutdown_wait = '0s'")
}

#[test]
fn a_worker_is_started_again_after_a_delay_that_doubles() {
    let sandbox = Sandbox::with_table(&worker("true"));
    let _daemon = sandbox.daemon();
    for (count, seconds) in [(1, 1), (2, 2), (3, 4)] {
        let (exit, start) = (sandbox.nth(count, "exit", "job"), sandbox.nth(count + 1, "start", "job"));
        let delay = time(&start["time"]).duration_since(time(&exit["time"]));
        assert!(delay.as_millis() >= seconds * 1000 - 100, "{count}: {delay:?}");
        assert!(start["trigger"] == "always" && start["slot"].is_null() && start["run"] != exit["run"], "{start}");
    }
}

#[test]
fn one_copy_of_a_worker_runs_through_the_end_of_its_daemon_and_of_its_runner() {
    for end in DaemonEnd::ALL {
        let sandbox = Sandbox::with_table(&format!("{}{TICK}", worker("exec {dir}/work")));
        let mut daemon = end.start(&sandbox);
        sandbox.entered(1);
        sandbox.first("start", "job");
        end.apply(&mut daemon);
        let _daemon = sandbox.daemon();
        let copies = if end == DaemonEnd::Shutdown { 2 } else { 1 };
        let copy = sandbox.entered(copies);
        kill("the runner", pid(&sandbox.nth(copies, "start", "job")["runner"]["pid"]));
        await_ticks(&sandbox, 3);
        assert!(is_alive(copy) && sandbox.lines("entered").len() == copies, "{end:?}");
        kill("the worker", copy);
        sandbox.entered(copies + 1);
        assert_eq!(sandbox.overlaps(), 0);
        assert!(kinds(&sandbox, "job").iter().all(|kind| kind == "start" || kind == "exit"));
    }
}

#[test]
fn a_stopped_worker_is_started_again_unless_it_is_paused() {
    let sandbox = Sandbox::with_table(&format!("{}{TICK}", worker("exec {dir}/work")));
    let _daemon = sandbox.daemon();
    sandbox.entered(1);
    stop_run(&sandbox, "job");
    let second = sandbox.entered(2);
    sandbox.run(&["pause", "job"]).expect(0);
    assert!(is_alive(second));
    stop_run(&sandbox, "job");
    await_ticks(&sandbox, 4);
    assert_eq!(sandbox.lines("entered").len(), 2);
    sandbox.run(&["resume", "job"]).expect(0);
    sandbox.entered(3);
}

#[test]
fn a_worker_starts_when_its_pause_runs_out() {
    let sandbox = Sandbox::with_table(&worker("exec {dir}/work"));
    sandbox.run(&["pause", "job", "--for", "2s"]).expect(0);
    let _daemon = sandbox.daemon();
    sandbox.entered(1);
}

#[test]
fn a_worker_that_is_removed_or_disabled_is_stopped_also_by_the_next_daemon() {
    let disabled = format!("{}enabled = false\n", worker("exec {dir}/work"));
    for (table, has_daemon) in [("", true), (disabled.as_str(), true), ("", false)] {
        let sandbox = Sandbox::with_table(&worker("exec {dir}/work"));
        let mut daemon = sandbox.daemon();
        let copy = sandbox.entered(1);
        sandbox.first("start", "job");
        if !has_daemon {
            daemon.kill();
        }
        sandbox.table(&format!("{table}{TICK}"));
        let _next = (!has_daemon).then(|| sandbox.daemon());
        await_end("the worker", copy);
        await_ticks(&sandbox, 3);
        assert_eq!(kinds(&sandbox, "job"), ["start", "exit"]);
    }
}

#[test]
fn a_worker_waits_in_silence_for_a_holder_that_the_daemon_does_not_know() {
    let sandbox = Sandbox::with_table(&format!("{}{TICK}", worker("exec {dir}/work")));
    let mut holder = sandbox.start(&["lock", "job", "--", "./work"]);
    sandbox.entered(1);
    let _daemon = sandbox.daemon();
    await_ticks(&sandbox, 3);
    assert_eq!(kinds(&sandbox, "job"), [""; 0]);
    holder.stop();
    sandbox.entered(2);
    assert_eq!(sandbox.overlaps(), 0);
}
