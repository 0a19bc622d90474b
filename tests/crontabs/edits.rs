//! An edited line has another name, and is the same job.

use solocron::sys::proc::Process;

use crate::*;

const NOTIFY: &str = "[defaults]\nnotify = { command = 'echo \"$SOLOCRON_ALERT\" >>{dir}/told' }\n";

fn sandbox_with(crontab: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script("work-v2", &sandbox.read("work"));
    sandbox.write("crontab", crontab);
    sandbox
}

fn daemon(sandbox: &Sandbox) -> Background {
    sandbox.daemon_from(&mut sandbox.solocron(&["daemon", "--crontab", "crontab", "--detach-runs"]))
}

/// Saves a crontab of one job, has a daemon reload it if there is one, and returns the job's name.
fn edit(sandbox: &Sandbox, crontab: &str) -> String {
    sandbox.write("crontab", crontab);
    sandbox.run(&["reload"]);
    let checked = sandbox.run(&["check", "--json", "--crontab", "crontab"]).expect(0).json();
    checked.iter().find_map(|line| line["job"].as_str()).unwrap().to_owned()
}

fn state(sandbox: &Sandbox, job: &str) -> Value {
    sandbox.run(&["status", "--json", job]).expect(0).json()[0]["state"].clone()
}

#[test]
fn a_pause_holds_through_edits_with_the_daemon_up_or_down() {
    for target in ["work", "--all"] {
        let sandbox = sandbox_with("@every 1s {dir}/work 0\n");
        let mut running = daemon(&sandbox);
        sandbox.run(&["pause", target]).expect(0);
        let second = edit(&sandbox, "@every 1s {dir}/work 0 >/dev/null\n");
        assert_eq!(state(&sandbox, &second), "paused");
        assert_eq!(sandbox.first("skip", &second)["reason"], "paused");
        running.stop();
        let third = edit(&sandbox, "@every 1s {dir}/work-v2 0\n");
        assert_eq!(state(&sandbox, &third), "paused");
        let _daemon = daemon(&sandbox);
        assert_eq!(sandbox.first("skip", &third)["reason"], "paused");
        assert_eq!(sandbox.all("start", &second).len() + sandbox.all("start", &third).len(), 0);
        sandbox.run(&["resume", &third]).expect(0);
        sandbox.first("start", &third);
    }
}

#[test]
fn pause_and_resume_hold_between_edits_that_no_daemon_has_seen() {
    let sandbox = sandbox_with("@daily {dir}/work 0\n");
    daemon(&sandbox).stop();
    sandbox.run(&["pause", &edit(&sandbox, "@daily {dir}/work 1\n")]).expect(0);
    let job = edit(&sandbox, "@daily {dir}/work 2\n");
    assert_eq!(state(&sandbox, &job), "paused");
    sandbox.run(&["resume", &job]).expect(0);
    let _daemon = daemon(&sandbox);
    assert_eq!(state(&sandbox, &job), "idle");
}

fn time(value: &Value) -> jiff::Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

#[test]
fn the_slots_of_a_line_that_is_edited_during_a_downtime_are_missed_and_alerted() {
    let sandbox = sandbox_with("@every 1s {dir}/work 0\n");
    sandbox.table(NOTIFY);
    let mut running = daemon(&sandbox);
    sandbox.entered(1);
    running.stop();
    let last = sandbox.events().iter().map(|event| time(&event["slot"])).max().unwrap();
    let job = edit(&sandbox, "@every 1s {dir}/work 0 >/dev/null\n");
    eventually("some slots to pass", || jiff::Timestamp::now().duration_since(last).as_secs() >= 5);
    let _daemon = daemon(&sandbox);
    sandbox.first("start", &job);
    let missed = sandbox.all("missed", &job);
    assert_eq!(missed.first().map(|missed| time(&missed["first"]).as_second()), Some(last.as_second() + 1));
    eventually("the alert", || sandbox.read("told").contains("missed"));
}

#[test]
fn a_queued_run_goes_on_waiting_through_edits_and_a_restart() {
    let line = |command: &str| format!("# solocron: overlap = 'queue', queue_limit = 1\n@every 1s {{dir}}/{command}\n");
    let sandbox = sandbox_with("");
    let first = edit(&sandbox, &line("work"));
    let mut running = daemon(&sandbox);
    let queued = sandbox.first("queue", &first);
    let last_event = || sandbox.events().into_iter().rfind(|event| event["run"] == queued["run"]).unwrap();
    let second = edit(&sandbox, &line("work >/dev/null"));
    eventually("another slot", || sandbox.events().iter().any(|event| event["job"] == *second));
    assert_eq!(last_event()["event"], "queue");
    running.stop();
    let third = edit(&sandbox, &line("work-v2"));
    let _daemon = daemon(&sandbox);
    assert_eq!(sandbox.first("skip", &third)["reason"], "queue_full");
    sandbox.release();
    assert_eq!(sandbox.first("start", &third)["run"], queued["run"]);
    assert_eq!(sandbox.overlaps(), 0);
}

#[test]
fn a_line_with_another_program_waits_for_its_running_copy_under_this_daemon_and_the_next() {
    let sandbox = sandbox_with("@every 1s {dir}/work\n");
    let mut running = daemon(&sandbox);
    sandbox.entered(1);
    let job = edit(&sandbox, "@every 1s {dir}/work-v2\n");
    let await_two_slots = || {
        let before = sandbox.all("skip", &job).len();
        eventually("two slots", || sandbox.all("skip", &job).len() >= before + 2 || sandbox.overlaps() > 0);
        assert_eq!(sandbox.overlaps(), 0);
    };
    await_two_slots();
    running.stop();
    let _daemon = daemon(&sandbox);
    await_two_slots();
    sandbox.release();
    sandbox.first("start", &job);
}

#[test]
fn commands_find_the_running_copy_of_an_edited_line_with_no_daemon() {
    for is_edited_under_daemon in [false, true] {
        let sandbox = sandbox_with("@every 1s {dir}/work\n");
        let mut running = daemon(&sandbox);
        sandbox.entered(1);
        if is_edited_under_daemon {
            edit(&sandbox, "@every 1s {dir}/work-v2\n");
        }
        running.stop();
        let job = edit(&sandbox, "@every 1s {dir}/work-v2 0\n");
        sandbox.run(&["run", &job]).expect(75);
        assert_eq!(state(&sandbox, &job), "running");
        assert_eq!(sandbox.run(&["stop", &job]).expect(0).stdout, "stopped 1 run\n");
        sandbox.run(&["run", &job]).expect(0);
        assert_eq!(sandbox.overlaps(), 0);
    }
}

#[test]
fn a_host_crontab_that_is_invalid_at_a_restart_is_alerted_and_its_slots_are_missed() {
    for fixed in ["* * * * * root true\n", "* * * * * root true >/dev/null\n"] {
        let Some(machine) = Machine::with_cron("2027-03-01T10:00:20Z") else { return };
        machine.write("/etc/solocron/solocron.toml", NOTIFY);
        machine.write("/etc/cron.d/app", "* * * * * root true\n");
        let mut running = machine.daemon();
        let inside = Process::descendants(running.pid(), &[]).into_iter().find(|it| it.parent == running.pid());
        signal(inside.unwrap().id.pid, Signal::SIGTERM);
        running.wait();
        machine.write("/etc/cron.d/app", "* * * * * root true\nbad line\n");
        machine.set_clock("2027-03-01T10:05:20Z".parse().unwrap());
        let (_daemon, sandbox) = (machine.daemon(), &machine.sandbox);
        eventually("the file's alert", || sandbox.read("told").contains("/etc/cron.d/app"));
        machine.write("/etc/cron.d/app", fixed);
        let missed = until("the slots", || sandbox.events().into_iter().find(|event| event["event"] == "missed"));
        assert_eq!(missed["first"], "2027-03-01T10:01:00Z");
        eventually("the slots' alert", || sandbox.read("told").contains("missed"));
    }
}

#[test]
fn history_and_logs_do_not_read_the_table_that_a_daemon_runs() {
    if !available("strace", Ran::of(&mut Sandbox::new().shell("strace -V")).code == 0) {
        return;
    }
    let sandbox = sandbox_with("@daily echo hello\n");
    let mut running = daemon(&sandbox);
    sandbox.run(&["run", "echo"]).expect(0);
    let traced = |command: &str| {
        let ran = Ran::of(&mut sandbox.shell(&format!("strace -f -o trace -e trace=open,openat solocron {command}")));
        (ran.stdout, sandbox.read("trace").matches("/crontab\"").count())
    };
    let (listed, reads) = traced("history");
    assert!(listed.contains("crontab:1") && reads == 0, "{reads} reads for {listed}");
    assert_eq!(traced("logs echo"), ("hello\n".into(), 0));
    running.stop();
    let once = traced("next").1;
    assert!(once > 0);
    assert_eq!(traced("history"), (listed, once));
    assert_eq!(traced("notify --test").1, once);
}

#[test]
fn an_edited_lines_run_holds_up_no_other_edited_line_of_the_same_script() {
    let lines = |flag: &str| format!("@every 1s {{dir}}/work 600 {flag}\n@every 2s {{dir}}/work 0 {flag}\n");
    let sandbox = sandbox_with(&lines("-v"));
    let _daemon = daemon(&sandbox);
    eventually("a skip behind the long run", || sandbox.events().iter().any(|event| event["event"] == "skip"));
    edit(&sandbox, &lines("-q"));
    let jobs = sandbox.run(&["status", "--json"]).json();
    let short = jobs.iter().find(|job| job["schedule"][0] == "@every 2s").unwrap()["job"].as_str().unwrap();
    eventually("two slots", || sandbox.all("start", short).len() + sandbox.all("skip", short).len() >= 2);
    assert!(!sandbox.all("start", short).is_empty());
    let long = jobs.iter().find(|job| job["schedule"][0] == "@every 1s").unwrap();
    assert_eq!(long["state"], "running");
}

#[test]
fn an_edited_line_waits_for_its_old_run_whose_runner_was_killed_through_restarts() {
    for is_edited_under_daemon in [true, false] {
        let sandbox = sandbox_with("");
        let first = edit(&sandbox, "@every 1s {dir}/work\n");
        let mut running = daemon(&sandbox);
        sandbox.entered(1);
        signal(sandbox.runner(&first), Signal::SIGKILL);
        sandbox.first("exit", &first);
        if is_edited_under_daemon {
            edit(&sandbox, "@every 1s {dir}/work-v2\n");
        }
        running.stop();
        let job = edit(&sandbox, "@every 1s {dir}/work-v2\n");
        for _ in 0..2 {
            let before = sandbox.all("skip", &job).len();
            let mut running = daemon(&sandbox);
            eventually("two slots", || sandbox.all("skip", &job).len() >= before + 2 || sandbox.overlaps() > 0);
            assert_eq!(sandbox.overlaps(), 0);
            running.stop();
        }
        assert_eq!(state(&sandbox, &job), "running");
        sandbox.run(&["run", &job]).expect(75);
        assert_eq!(sandbox.run(&["stop", &job]).expect(0).stdout, "stopped 1 run\n");
    }
}

#[test]
fn a_line_that_is_given_a_name_keeps_its_history() {
    let sandbox = sandbox_with("@daily echo hello\n");
    let _daemon = daemon(&sandbox);
    sandbox.run(&["run", "echo"]).expect(0);
    edit(&sandbox, "# solocron: name = 'greet'\n@daily echo hello\n");
    eventually("its history", || sandbox.run(&["history", "greet"]).stdout.contains("success"));
    assert_eq!(sandbox.run(&["logs", "greet"]).stdout, "hello\n");
}

#[test]
fn the_status_of_one_job_has_no_warning_about_another_line() {
    let sandbox = sandbox_with("@daily echo $(date +%F)\n@daily true\n");
    let _daemon = daemon(&sandbox);
    assert_has(&sandbox.run(&["status", "echo"]).expect(0).stdout, "crontab:1: ");
    let status = sandbox.run(&["status", "true"]).expect(0).stdout;
    assert!(!status.contains("crontab:1"), "{status}");
}
