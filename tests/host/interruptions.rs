//! An attempt that is cut short is repeated if its job has `retries`, and never otherwise.

use crate::*;

/// A daemon whose `job` is in the first attempt at its one slot.
fn running(keys: &str) -> (Sandbox, Background) {
    let sandbox = Sandbox::with_table("");
    let daemon = sandbox.daemon();
    let keys = format!("schedule = '{{once}}'\nshutdown_wait = '0s'\nretry_delay = '100ms'\n{keys}");
    sandbox.due_once(&on_request(&format!("{WITNESS}; exec {{dir}}/work"), &keys));
    sandbox.entered(1);
    sandbox.first("start", "job");
    (sandbox, daemon)
}

/// A daemon whose `job` has failed its first attempt, and will succeed at its second.
fn waiting_to_retry(end: DaemonEnd, delay: &str) -> (Sandbox, Background) {
    let sandbox = Sandbox::with_table("");
    let daemon = end.start(&sandbox);
    let keys = format!("schedule = '{{once}}'\nretries = 1\nretry_delay = '{delay}'");
    sandbox.due_once(&on_request(&format!("{WITNESS}; [ $SOLOCRON_ATTEMPT = 2 ]"), &keys));
    sandbox.first("exit", "job");
    (sandbox, daemon)
}

#[track_caller]
fn assert_second_attempt_succeeds(sandbox: &Sandbox) {
    let succeeded = || sandbox.all("exit", "job").into_iter().find(|exit| exit["outcome"] == "success");
    assert_eq!(until("a success", succeeded)["attempt"], 2);
    let [first, second] = &sandbox.attempts()[..] else { panic!("{:?}", sandbox.attempts()) };
    assert_eq!((first.slot, &first.run, &first.key), (second.slot, &second.run, &second.key));
    assert_eq!((first.number, second.number, sandbox.overlaps()), (1, 2, 0));
}

#[test]
fn a_lost_attempt_is_retried_once_its_survivors_have_ended() {
    for is_daemon_killed_too in [false, true] {
        let (sandbox, mut daemon) = running("retries = 1");
        if is_daemon_killed_too {
            daemon.kill();
        }
        kill("the runner", sandbox.runner("job"));
        let _next = is_daemon_killed_too.then(|| sandbox.daemon());
        let exit = sandbox.first("exit", "job");
        assert!(exit["outcome"] == "lost" && exit["retry_in_ms"].is_number(), "{exit}");
        // Other slots start meanwhile, well past the retry's delay.
        sandbox.table(&format!("{}{TICK}", sandbox.read("table.toml")));
        await_ticks(&sandbox, 3);
        assert!(is_alive(sandbox.entered(1)) && sandbox.attempts().len() == 1);
        sandbox.release();
        assert_second_attempt_succeeds(&sandbox);
    }
}

#[test]
fn an_attempt_that_a_shutdown_cuts_short_is_retried_by_the_next_daemon() {
    let (sandbox, mut daemon) = running("retries = 1");
    assert_eq!(daemon.stop(), 0);
    let exit = sandbox.first("exit", "job");
    assert!(exit["shutdown"] == true && exit["retry_in_ms"].is_number(), "{exit}");
    sandbox.release();
    let _daemon = sandbox.daemon();
    assert_second_attempt_succeeds(&sandbox);
}

#[test]
fn a_second_signal_to_the_daemon_leaves_the_retry_owed() {
    let sandbox = Sandbox::with_table("");
    let mut daemon = sandbox.daemon();
    let keys = "schedule = '{once}'\nshutdown_wait = 'forever'\nretry_delay = '100ms'\nretries = 1";
    sandbox.due_once(&on_request(&format!("{WITNESS}; exec {{dir}}/work"), keys));
    sandbox.first("start", "job");
    sandbox.entered(1);
    daemon.signal(Signal::SIGTERM);
    daemon.await_output("a second signal ends them now");
    assert_eq!(daemon.stop(), 0);
    sandbox.release();
    let _daemon = sandbox.daemon();
    assert_second_attempt_succeeds(&sandbox);
}

#[test]
fn a_run_whose_runner_is_killed_while_it_waits_goes_on_waiting() {
    let sandbox = Sandbox::with_table("");
    let daemon = sandbox.daemon();
    let _holder = sandbox.start(&["lock", "job", "--", "./work"]);
    sandbox.entered(1);
    sandbox.due_once(&on_request(WITNESS, "schedule = '{once}'\noverlap = 'queue'"));
    let queued = sandbox.first("queue", "job");
    eventually("the wait to be shown", || sandbox.run(&["status", "job"]).stdout.contains("waiting for its lock"));
    let is_runner = |pid: &i32| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"solocron-run\n");
    let below = solocron::sys::proc::Process::descendants(daemon.pid(), &[]);
    kill("the runner", below.iter().map(|process| process.id.pid).find(is_runner).unwrap());
    sandbox.release();
    let exit = until("its exit", || sandbox.all("exit", "job").into_iter().find(|exit| exit["run"] == queued["run"]));
    assert_eq!((&exit["outcome"], sandbox.attempts().len()), (&"success".into(), 1));
}

#[test]
fn interruptions_use_up_the_retries() {
    let (sandbox, mut daemon) = running("retries = 1");
    assert_eq!(daemon.stop(), 0);
    let mut daemon = sandbox.daemon();
    sandbox.entered(2);
    assert_eq!(daemon.stop(), 0);
    assert_nothing_is_owed(&sandbox, "job");
    assert_eq!(sandbox.attempts().len(), 2);
}

#[test]
fn without_retries_an_interrupted_slot_is_repeated_only_by_hand() {
    for is_lost in [true, false] {
        let (sandbox, mut daemon) = running("");
        if is_lost {
            kill("the runner", sandbox.runner("job"));
            sandbox.first("exit", "job");
        }
        assert_eq!(daemon.stop(), 0);
        sandbox.release();
        assert_nothing_is_owed(&sandbox, "job");
        assert_eq!(kinds(&sandbox, "job"), ["start", "exit"]);
        sandbox.run(&["run", "job", "--slot", &sandbox.attempts()[0].slot.to_string()]).expect(0);
        assert_eq!(sandbox.attempts()[1].number, 2);
    }
}

#[test]
fn stop_means_stop_with_and_without_a_daemon() {
    // With no daemon, `--graceful` is how the machine's shutdown ends runs, and leaves them owed.
    for (has_daemon, mode) in [(true, None), (true, Some("--graceful")), (false, None)] {
        let (sandbox, mut daemon) = running("retries = 1");
        if !has_daemon {
            daemon.kill();
        }
        sandbox.run(&["stop", "job"].into_iter().chain(mode).collect::<Vec<_>>()).expect(0);
        println!("with a daemon: {has_daemon}, {mode:?}");
        assert_eq!(sandbox.first("exit", "job")["outcome"], "stopped");
        daemon.kill();
        assert_nothing_is_owed(&sandbox, "job");
        assert_eq!(sandbox.attempts().len(), 1);
    }
}

#[test]
fn stop_cancels_the_retry_of_a_lost_attempt_with_and_without_a_daemon() {
    for has_daemon in [true, false] {
        let (sandbox, mut daemon) = running("retries = 1");
        if !has_daemon {
            daemon.kill();
        }
        kill("the runner", sandbox.runner("job"));
        if has_daemon {
            sandbox.first("exit", "job");
        }
        sandbox.run(&["stop", "job"]).expect(0);
        assert!(!is_alive(sandbox.entered(1)));
        daemon.kill();
        assert_nothing_is_owed(&sandbox, "job");
        assert_eq!(sandbox.attempts().len(), 1, "with a daemon: {has_daemon}");
    }
}

#[test]
fn stop_cancels_a_retry_that_is_owed_while_no_daemon_runs() {
    let (sandbox, mut daemon) = waiting_to_retry(DaemonEnd::Shutdown, "1h");
    assert_eq!(daemon.stop(), 0);
    stop_run(&sandbox, "job");
    assert_nothing_is_owed(&sandbox, "job");
}

#[test]
fn the_delay_of_a_retry_goes_on_through_the_end_of_the_daemon() {
    for end in DaemonEnd::ALL {
        let (sandbox, mut daemon) = waiting_to_retry(end, "3s");
        end.apply(&mut daemon);
        let _daemon = sandbox.daemon();
        assert_second_attempt_succeeds(&sandbox);
        let delay =
            time(&sandbox.nth(2, "start", "job")["time"]).duration_since(time(&sandbox.first("exit", "job")["time"]));
        assert!(delay.as_millis() >= 2900, "{end:?}: {delay:?}");
    }
}

#[test]
fn an_exit_status_in_success_codes_is_a_success_and_is_not_retried() {
    let keys = "success_codes = [24]\nretries = 1\nretry_delay = '10ms'";
    for (code, status, outcomes) in [(24, 0, &["success"][..]), (23, 23, &["failure"; 2])] {
        let sandbox = Sandbox::with_table(&on_request(&format!("exit {code}"), keys));
        sandbox.run(&["run", "job"]).expect(status);
        let exits = sandbox.all("exit", "job");
        assert_eq!(exits.iter().map(|exit| &exit["outcome"]).collect::<Vec<_>>(), outcomes);
        assert_eq!(exits[0]["code"], code);
    }
}
