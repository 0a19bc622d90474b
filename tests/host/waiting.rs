//! A slot that waits is owed: through the end of its daemon, past a holder that is about to finish, and in great numbers.

use crate::*;

/// `job` is due once and queues for the lock that `other` also has.
fn queue_table(keys: &str) -> String {
    let job = on_request(WITNESS, &format!("schedule = '{{once}}'\noverlap = 'queue'\n{keys}"));
    format!("{job}[jobs.other]\nlock = 'job'\ncommand = '{{dir}}/work'\nshutdown_wait = '0s'\n")
}

/// Has `job` queue behind a run of `other`, or behind a holder that the daemon does not know.
fn queue_behind(sandbox: &Sandbox, is_holder_known: bool, keys: &str) -> (Background, Value) {
    sandbox.table(&queue_table(keys).replace("{once}", RARELY));
    sandbox.run(&["reload"]).expect(0);
    let holder = sandbox.start(if is_holder_known { &["run", "other"] } else { &["lock", "job", "--", "./work"] });
    sandbox.entered(1);
    sandbox.due_once(&queue_table(keys));
    (holder, sandbox.first("queue", "job"))
}

fn a_queued_slot_runs_once_after(end: DaemonEnd) {
    for is_holder_known in [true, false] {
        let sandbox = Sandbox::with_table("");
        let mut daemon = end.start(&sandbox);
        let (_holder, queued) = queue_behind(&sandbox, is_holder_known, "");
        end.apply(&mut daemon);
        let mut daemon = sandbox.daemon();
        sandbox.release();
        eventually("the run to end", || kinds(&sandbox, "job").contains(&"exit".into()));
        assert_eq!(daemon.stop(), 0);
        assert_eq!(sandbox.daemon().stop(), 0);
        assert_eq!(kinds(&sandbox, "job"), ["queue", "start", "exit"]);
        let [attempt] = &sandbox.attempts()[..] else { panic!("{:?}", sandbox.attempts()) };
        assert_eq!((attempt.slot, attempt.run.as_str()), (time(&queued["slot"]), queued["run"].as_str().unwrap()));
    }
}

#[test]
fn a_queued_slot_runs_once_after_a_restart() {
    a_queued_slot_runs_once_after(DaemonEnd::Shutdown);
}

#[test]
fn a_queued_slot_runs_once_after_an_upgrade() {
    a_queued_slot_runs_once_after(DaemonEnd::Upgrade);
}

#[test]
fn a_queued_slot_runs_once_after_its_daemon_is_killed() {
    a_queued_slot_runs_once_after(DaemonEnd::Kill);
}

#[test]
fn a_wait_whose_time_runs_out_while_the_daemon_is_down_ends_with_its_cause() {
    let sandbox = Sandbox::with_table("");
    let mut daemon = sandbox.daemon();
    let (_holder, queued) = queue_behind(&sandbox, true, "queue_timeout = '4s'");
    daemon.kill();
    sandbox.release();
    eventually("the wait to run out", || jiff::Timestamp::now().as_second() > time(&queued["until"]).as_second());
    let _daemon = sandbox.daemon();
    let skip = sandbox.first("skip", "job");
    assert_eq!((&skip["reason"], &skip["run"]), (&"queue_timeout".into(), &queued["run"]));
    assert_eq!(kinds(&sandbox, "job"), ["queue", "skip"]);
}

#[test]
fn stop_ends_a_wait_for_good_with_and_without_a_daemon() {
    for has_daemon in [true, false] {
        let sandbox = Sandbox::with_table("");
        let mut daemon = sandbox.daemon();
        let _queued = queue_behind(&sandbox, true, "");
        if !has_daemon {
            daemon.kill();
        }
        stop_run(&sandbox, "job");
        daemon.kill();
        sandbox.release();
        sandbox.first("exit", "other");
        assert_nothing_is_owed(&sandbox, "job");
        assert_eq!(kinds(&sandbox, "job"), ["queue", "skip"]);
    }
}

#[test]
fn a_slot_that_is_run_by_hand_while_it_waits_runs_once() {
    let sandbox = Sandbox::with_table("");
    let mut daemon = sandbox.daemon();
    let (_holder, queued) = queue_behind(&sandbox, true, "");
    assert_eq!(daemon.stop(), 0);
    sandbox.run(&["run", "job", "--slot", queued["slot"].as_str().unwrap()]).expect(0);
    assert_nothing_is_owed(&sandbox, "job");
    assert_eq!(sandbox.attempts().len(), 1);
}

/// The holder ends just after the slot. If a loaded machine makes it end too late, the scene is played again.
#[test]
fn a_slot_gives_a_holder_that_is_about_to_finish_a_moment() {
    for is_holder_known in [true, false] {
        until("a holder that ends just after the slot", || {
            let table = queue_table("").replace("'queue'", "'skip'");
            let sandbox = Sandbox::with_table(&table.replace("{once}", RARELY));
            let _daemon = sandbox.daemon();
            let mut holder =
                sandbox.start(if is_holder_known { &["run", "other"] } else { &["lock", "job", "--", "./work"] });
            sandbox.entered(1);
            let slot = sandbox.due_once(&table);
            let lateness = || jiff::Timestamp::now().duration_since(slot).as_millis();
            eventually("the slot to pass", || lateness() > 400);
            sandbox.release();
            assert_eq!(holder.wait(), 0);
            (lateness() < 1500).then(|| {
                let first = until("the slot's event", || {
                    sandbox.events().into_iter().find(|event| event["job"] == "job" && event["trigger"] == "schedule")
                });
                assert_eq!(first["event"], "start", "{first}");
            })
        });
    }
}

#[test]
fn a_holder_that_goes_on_makes_the_slot_a_plain_busy_skip() {
    for is_holder_known in [true, false] {
        let table = queue_table("").replace("'queue'", "'skip'");
        let sandbox = Sandbox::with_table(&table.replace("{once}", RARELY));
        let _daemon = sandbox.daemon();
        let _holder = sandbox.start(if is_holder_known { &["run", "other"] } else { &["lock", "job", "--", "./work"] });
        sandbox.entered(1);
        sandbox.due_once(&table);
        let skip = sandbox.first("skip", "job");
        assert!(skip["reason"] == "busy" && skip["holder"]["pid"].is_number(), "{skip}");
        assert_eq!(kinds(&sandbox, "job"), ["skip"]);
    }
}

#[test]
fn ten_thousand_waiting_runs_cost_no_process_each_also_after_a_restart() {
    const WAITING: usize = 10_000;
    let holder = "[pools]\none = 1\n[defaults]\npool = 'one'\n[jobs.holder]\ncommand = '{dir}/work'\n";
    let sandbox = Sandbox::with_table(holder);
    let mut daemon = sandbox.daemon();
    sandbox.run(&["run", "holder", "--detach"]).expect(0);
    let job = |number| format!("[jobs.j{number}]\nschedule = '{{once}}'\ncommand = 'true {number}'\n");
    sandbox.due_once(&format!("{holder}{}", (0..WAITING).map(job).collect::<String>()));
    let queued = || -> u64 {
        let jobs = sandbox.run(&["status", "--json"]).expect(0).json();
        jobs.iter().map(|job| job["queued"].as_u64().unwrap()).sum()
    };
    let assert_all_wait = || {
        eventually("all to wait", || queued() == WAITING as u64);
        let processes = sandbox.processes().len();
        assert!(processes < 20, "{processes} processes");
    };
    assert_all_wait();
    eventually("all to be logged", || sandbox.events().len() == 1 + WAITING);
    daemon.kill();
    let _daemon = sandbox.daemon();
    assert_all_wait();
    assert_eq!(sandbox.events().len(), 1 + WAITING);
}
