//! Pools and chains. The jobs are their own witnesses.

use crate::*;

/// Takes one of two seats, which solocron knows nothing of, and lasts until its own gate or `release` exists.
const SEATED: &str = r#"#!/bin/sh
cd "$(dirname "$0")" || exit
exec 8>>seat-1 9>>seat-2
flock -n 8 || flock -n 9 || echo $SOLOCRON_JOB >>overfull
echo $SOLOCRON_JOB >>began
echo begin $SOLOCRON_JOB >>order
until [ -e release ] || [ -e gate-$SOLOCRON_JOB ]; do sleep 0.05; done
echo end $SOLOCRON_JOB >>order
echo $SOLOCRON_JOB $SOLOCRON_SLOT >>done
"#;
const POOL: &str = "[pools]\nheavy = 2\n[defaults]\npool = 'heavy'\nshutdown_wait = 'forever'\n";

fn sandbox_with_seats() -> Sandbox {
    let sandbox = Sandbox::with_table("");
    sandbox.script("seated", SEATED);
    sandbox
}

fn seated(name: &str, keys: &str) -> String {
    format!("[jobs.{name}]\ncommand = '{{dir}}/seated {name}'\n{keys}\n")
}

#[track_caller]
fn await_begun(sandbox: &Sandbox, count: usize) {
    eventually(&format!("{count} jobs to begin"), || sandbox.lines("began").len() >= count);
}

/// Lets the jobs that have begun finish.
fn open_gates(sandbox: &Sandbox) {
    for job in sandbox.lines("began") {
        sandbox.write(&format!("gate-{job}"), "");
    }
}

#[test]
fn ten_nightly_jobs_in_a_pool_of_two_each_complete_once_through_a_restart_an_upgrade_and_a_kill() {
    let sandbox = sandbox_with_seats();
    let names = ["a", "b", "compress", "dump", "e", "f", "g", "h", "i", "upload"];
    let job = |name| match name {
        "compress" => seated(name, "after = 'dump'"),
        "upload" => seated(name, "after = 'compress'"),
        _ => seated(name, "schedule = '{once}'"),
    };
    let mut daemon = sandbox.daemon();
    let slot = sandbox.due_once(&format!("{POOL}{}", names.map(job).concat()));

    // A restart, which waits for the two that are running.
    await_begun(&sandbox, 2);
    daemon.signal(Signal::SIGTERM);
    eventually("the daemon to stop", || {
        open_gates(&sandbox);
        !is_alive(daemon.pid())
    });
    assert_eq!(daemon.wait(), 0);
    let mut daemon = DaemonEnd::Upgrade.start(&sandbox);

    // An upgrade, through which two jobs go on running.
    await_begun(&sandbox, 4);
    DaemonEnd::Upgrade.apply(&mut daemon);
    let mut daemon = sandbox.daemon();
    open_gates(&sandbox);

    // A kill, after which two jobs end while no daemon runs.
    await_begun(&sandbox, 6);
    daemon.kill();
    open_gates(&sandbox);
    eventually("six jobs to be done", || sandbox.lines("done").len() >= 6);
    let mut daemon = sandbox.daemon();
    await_begun(&sandbox, 8);
    sandbox.release();

    eventually("all to be done", || sandbox.lines("done").len() >= names.len());
    assert_eq!(daemon.stop(), 0);
    assert_nothing_is_owed(&sandbox, "upload");
    let mut done = sandbox.lines("done");
    done.sort();
    assert_eq!(done, names.map(|name| format!("{name} {slot}")));
    assert_eq!((sandbox.lines("began").len(), sandbox.read("overfull").as_str()), (names.len(), ""));
    let order = sandbox.lines("order");
    let position = |line: &str| order.iter().position(|other| other == line).unwrap();
    assert!(position("end dump") < position("begin compress") && position("end compress") < position("begin upload"));
    assert!(sandbox.events().iter().all(|event| event["event"] != "skip" && event["event"] != "missed"));
}

#[test]
fn a_run_that_waits_for_its_pool_holds_no_lock_and_the_waiting_start_in_order() {
    let sandbox = sandbox_with_seats();
    let names = ["a", "b", "c", "d", "e"];
    sandbox.table(&format!("{POOL}{}", names.map(|name| seated(name, "")).concat()));
    let _daemon = sandbox.daemon();
    for name in ["a", "b"] {
        sandbox.run(&["run", name, "--detach"]).expect(0);
    }
    await_begun(&sandbox, 2);
    sandbox.run(&["run", "c"]).expect(75);
    for name in ["e", "c", "d"] {
        sandbox.run(&["run", name, "--detach", "--wait", "1h"]).expect(0);
    }
    assert_eq!(sandbox.first("queue", "e")["wait"], serde_json::json!({"for": "pool", "pool": "heavy"}));
    sandbox.run(&["lock", "e", "--", "true"]).expect(0);
    for (count, name) in [(3, "a"), (4, "e"), (5, "c")] {
        sandbox.write(&format!("gate-{name}"), "");
        await_begun(&sandbox, count);
    }
    assert_eq!(sandbox.lines("began")[2..], ["e", "c", "d"]);
    assert_eq!(sandbox.read("overfull"), "");
}

#[test]
fn the_survivors_of_a_killed_runner_keep_their_place_in_the_pool() {
    let sandbox = sandbox_with_seats();
    let jobs = ["a", "b", "c"].map(|name| seated(name, "")).concat();
    sandbox.table(&format!("[pools]\nheavy = 2\n{}{TICK}", jobs.replace("command", "pool = 'heavy'\ncommand")));
    let mut daemon = sandbox.daemon();
    for name in ["a", "b", "c"] {
        sandbox.run(&["run", name, "--detach", "--wait", "1h"]).expect(0);
    }
    await_begun(&sandbox, 2);
    kill("the runner", sandbox.runner("a"));
    await_ticks(&sandbox, 2);
    daemon.kill();
    let _daemon = sandbox.daemon();
    await_ticks(&sandbox, 2);
    assert_eq!(sandbox.lines("began").len(), 2);
    sandbox.write("gate-a", "");
    await_begun(&sandbox, 3);
    assert_eq!(sandbox.read("overfull"), "");
}

/// `dump` fails until `fixed` exists, and `upload` needs both it, through `compress`, and `other`.
fn chain() -> String {
    let job = |name, keys| format!("[jobs.{name}]\ncommand = '{WITNESS} # {name}'\n{keys}\n");
    format!(
        "[jobs.dump]\nschedule = '{{once}}'\ncommand = 'test -e {{dir}}/fixed'\n{}{}{}",
        job("other", "schedule = '{once}'"),
        job("compress", "after = 'dump'"),
        job("upload", "after = ['compress', 'other']")
    )
}

#[test]
fn a_failure_skips_the_rest_of_a_chain_and_a_later_success_of_that_slot_runs_it() {
    for is_repeated_under_a_daemon in [true, false] {
        let sandbox = Sandbox::with_table("");
        let mut daemon = sandbox.daemon();
        let slot = sandbox.due_once(&chain());
        for (job, upstream) in [("compress", "dump"), ("upload", "compress")] {
            let skip = sandbox.first("skip", job);
            assert_eq!([&skip["reason"], &skip["upstream"]["job"]], ["upstream", upstream]);
            assert_eq!(time(&skip["slot"]), slot);
        }
        sandbox.first("exit", "other");
        sandbox.write("fixed", "");
        // A run with no slot starts nothing.
        sandbox.run(&["run", "dump"]).expect(0);
        assert_eq!(daemon.stop(), 0);
        assert_nothing_is_owed(&sandbox, "compress");
        assert_eq!(sandbox.attempts().len(), 1);

        let daemon = is_repeated_under_a_daemon.then(|| sandbox.daemon());
        sandbox.run(&["run", "dump", "--slot", &slot.to_string()]).expect(0);
        let _daemon = daemon.unwrap_or_else(|| sandbox.daemon());
        let exit = sandbox.first("exit", "upload");
        assert_eq!([&exit["outcome"], &exit["trigger"]], ["success", "after"]);
        let ran: Vec<_> = sandbox.attempts().into_iter().map(|attempt| (attempt.job, attempt.slot)).collect();
        assert_eq!(ran, ["other", "compress", "upload"].map(|job| (job.to_owned(), slot)));
    }
}

#[test]
fn repeating_the_head_of_a_chain_repeats_no_job_that_has_succeeded() {
    let sandbox = Sandbox::with_table("");
    sandbox.write("fixed", "");
    let mut daemon = sandbox.daemon();
    let slot = sandbox.due_once(&chain());
    sandbox.first("exit", "upload");
    sandbox.run(&["run", "dump", "--slot", &slot.to_string(), "--again"]).expect(0);
    assert_eq!(daemon.stop(), 0);
    assert_nothing_is_owed(&sandbox, "compress");
    assert_eq!(sandbox.attempts().len(), 3);
}

#[test]
fn a_runner_that_is_slow_to_attach_to_a_new_daemon_keeps_its_place_in_the_pool() {
    let sandbox = sandbox_with_seats();
    let mut daemon = sandbox.daemon();
    let jobs = ["a", "b", "c"].map(|name| seated(name, "schedule = '{once}'")).concat();
    sandbox.due_once(&format!("{POOL}{jobs}"));
    await_begun(&sandbox, 2);
    let runners = ["a", "b"].map(|job| sandbox.runner(job));
    sandbox.first("queue", "c");
    daemon.kill();
    runners.iter().for_each(|runner| signal(*runner, Signal::SIGSTOP));
    let _daemon = sandbox.daemon();
    assert!(sandbox.run(&["status", "c"]).stdout.contains("waiting for pool heavy"));
    runners.iter().for_each(|runner| signal(*runner, Signal::SIGCONT));
    sandbox.release();
    sandbox.first("exit", "c");
    assert_eq!(sandbox.read("overfull"), "");
}
