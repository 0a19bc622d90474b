//! What outlives a killed runner still holds the job's lock, and a timeout and `stop` still end it.

use std::path::PathBuf;

use crate::*;

/// The work as another user, in a new session and with none of the run's descriptors. The script's arguments come
/// before the work's command line.
const ESCAPE: &str = r#"#!/bin/bash
close='for fd in /proc/$$/fd/*; do fd=${fd##*/}; [ $fd -gt 2 ] && eval "exec $fd>&-"; done; exec "$@"'
exec setsid setpriv --reuid=65534 --regid=65534 --clear-groups bash -c "$close" bash "$@" {dir}/work <&- >/dev/null 2>&1
"#;
const KEEPS_ITS_ENVIRONMENT: &str = "{dir}/escape & wait";
const LEAVES_NO_TRACE: &str = "{dir}/escape env -i PATH=/usr/bin:/bin & wait";

/// Starts a job that is due every second, and kills its runner and its command. Returns the survivor and the daemon.
fn leave_a_survivor(sandbox: &Sandbox, command: &str, keys: &str, restart: bool) -> (i32, Background) {
    sandbox.script("escape", ESCAPE);
    Ran::of(&mut sandbox.shell("umask 0; touch witness entered overlaps")).expect(0);
    sandbox.table(&(every_second(command, keys) + TICK));
    let mut daemon = sandbox.daemon();
    let survivor = sandbox.entered(1);
    let start = sandbox.first("start", "job");
    if restart {
        daemon.kill();
    }
    kill("the runner", pid(&start["runner"]["pid"]));
    kill("the command", pid(&start["pid"]));
    if restart {
        daemon = sandbox.daemon();
    }
    (survivor, daemon)
}

fn holds_the_lock_until_it_is_stopped(sandbox: &Sandbox, command: &str, restart: bool) {
    let (survivor, _daemon) = leave_a_survivor(sandbox, command, "", restart);
    await_ticks(sandbox, 2);
    sandbox.run(&["lock", "job", "--", "./work", "0"]).expect(75);
    assert_eq!(sandbox.lines("entered").len(), 1, "after a restart: {restart}");
    stop_run(sandbox, "job");
    assert!(!is_alive(survivor));
    sandbox.entered(2);
    assert_eq!(sandbox.overlaps(), 0);
}

fn holds_the_lock_until_its_timeout(sandbox: &Sandbox, command: &str, restart: bool) {
    let (survivor, _daemon) = leave_a_survivor(sandbox, command, "timeout = '3s'", restart);
    sandbox.entered(2);
    assert!(!is_alive(survivor) && sandbox.overlaps() == 0, "after a restart: {restart}");
}

#[test]
fn with_cgroups_a_survivor_that_leaves_no_trace_holds_the_lock_until_it_is_stopped() {
    for restart in [false, true] {
        let Some(sandbox) = Sandbox::with_cgroups().filter(|_| as_root()) else { return };
        holds_the_lock_until_it_is_stopped(&sandbox, LEAVES_NO_TRACE, restart);
    }
}

#[test]
fn with_cgroups_a_survivor_that_leaves_no_trace_holds_the_lock_until_its_timeout() {
    for restart in [false, true] {
        let Some(sandbox) = Sandbox::with_cgroups().filter(|_| as_root()) else { return };
        holds_the_lock_until_its_timeout(&sandbox, LEAVES_NO_TRACE, restart);
    }
}

#[test]
fn with_cgroups_a_survivor_that_leaves_no_trace_holds_the_lock_with_no_daemon_and_no_state() {
    let Some(sandbox) = Sandbox::with_cgroups().filter(|_| as_root()) else { return };
    let (survivor, mut daemon) = leave_a_survivor(&sandbox, LEAVES_NO_TRACE, "", false);
    daemon.kill();
    eventually("the state folder to be deleted", || std::fs::remove_dir_all(sandbox.path("state")).is_ok());
    sandbox.run(&["lock", "job", "--", "./work", "0"]).expect(75);
    stop_run(&sandbox, "job");
    assert!(!is_alive(survivor));
    sandbox.run(&["lock", "job", "--", "./work", "0"]).expect(0);
    assert_eq!(sandbox.overlaps(), 0);
}

#[test]
fn without_cgroups_a_survivor_of_another_user_holds_the_lock_until_it_is_stopped() {
    for restart in [false, true] {
        if as_root() {
            holds_the_lock_until_it_is_stopped(&Sandbox::without_cgroups(), KEEPS_ITS_ENVIRONMENT, restart);
        }
    }
}

#[test]
fn without_cgroups_a_survivor_of_another_user_holds_the_lock_until_its_timeout() {
    for restart in [false, true] {
        if as_root() {
            holds_the_lock_until_its_timeout(&Sandbox::without_cgroups(), KEEPS_ITS_ENVIRONMENT, restart);
        }
    }
}

/// Under `detach`: the first run leaves a daemon and ends cleanly, and the second has a child that does the work.
/// Returns the PIDs of that daemon and that child, and solocron's daemon.
fn kill_a_run_that_detaches(sandbox: &Sandbox, child: &str, keys: &str, restart: bool) -> (i32, i32, Background) {
    sandbox.script("escape", ESCAPE);
    Ran::of(&mut sandbox.shell("umask 0; touch witness entered overlaps")).expect(0);
    let command = format!("cd {{dir}}; if [ -e left ]; then {child} & wait; else sleep 600 & echo $! >left; fi");
    sandbox.table(&(every_second(&command, &format!("background = 'detach'\n{keys}")) + TICK));
    let mut daemon = sandbox.daemon();
    let (survivor, start) = (sandbox.entered(1), sandbox.nth(2, "start", "job"));
    if restart {
        daemon.kill();
    }
    kill("the runner", pid(&start["runner"]["pid"]));
    kill("the command", pid(&start["pid"]));
    if restart {
        sandbox.run(&["lock", "job", "--", "./work", "0"]).expect(75);
        assert_eq!(sandbox.run(&["status", "job", "--json"]).json()[0]["state"], "running");
        daemon = sandbox.daemon();
    }
    (sandbox.read("left").trim().parse().unwrap(), survivor, daemon)
}

#[test]
fn under_detach_a_killed_runs_survivor_holds_the_lock_until_it_is_stopped_and_an_earlier_runs_daemon_is_spared() {
    if !as_root() {
        return;
    }
    for (child, restart) in [("./escape", false), ("./escape", true), ("./work", false)] {
        for sandbox in Sandbox::each_way() {
            let (detached, survivor, _daemon) = kill_a_run_that_detaches(&sandbox, child, "", restart);
            await_ticks(&sandbox, 2);
            assert_eq!(sandbox.lines("entered").len(), 1, "{child}, after a restart: {restart}");
            stop_run(&sandbox, "job");
            sandbox.entered(2);
            assert!(!is_alive(survivor) && is_alive(detached) && sandbox.overlaps() == 0);
        }
    }
}

#[test]
fn under_detach_the_timeout_ends_a_killed_runs_survivor() {
    for sandbox in Sandbox::each_way() {
        let (detached, survivor, _daemon) = kill_a_run_that_detaches(&sandbox, "./work", "timeout = '4s'", false);
        sandbox.entered(2);
        assert!(!is_alive(survivor) && is_alive(detached) && sandbox.overlaps() == 0);
    }
}

#[test]
fn another_user_who_copies_a_killed_runs_marker_from_the_log_blocks_nothing() {
    if !as_root() {
        return;
    }
    for sandbox in Sandbox::each_way() {
        sandbox.table(&on_request("echo $SOLOCRON_HOLDS >{dir}/marker; exec {dir}/work", ""));
        let daemon = sandbox.daemon();
        let _run = sandbox.start(&["run", "job"]);
        let (work, start) = (sandbox.entered(1), sandbox.first("start", "job"));
        // The lock's id is a hash of a path that anyone knows. The rest is in the start event.
        let (marker, runner) = (sandbox.read("marker"), &start["runner"]);
        let (lock, run) = (marker.split('.').next().unwrap(), start["run"].as_str().unwrap());
        let copy = format!("{lock}.{run}.{}.{}.1.0.{}", runner["pid"], runner["stamp"], start["pid"]);
        assert_eq!(solocron::model::Marker::parse_list(&copy).count(), 1, "{copy} is no marker, as {marker} is");
        let mut command = sandbox.shell("exec setpriv --reuid=65534 --regid=65534 --clear-groups sleep 600");
        let other = sandbox.spawn(command.env("SOLOCRON_HOLDS", copy).env("SOLOCRON_JOB", "job"));
        eventually("the change of user", || {
            solocron::sys::proc::Process::of(other.pid()).is_some_and(|process| process.name == "sleep")
        });

        kill("the runner", pid(&runner["pid"]));
        kill("the work", work);
        sandbox.release();
        eventually("the job to run again", || sandbox.run(&["run", "job"]).code == 0);
        assert!(is_alive(other.pid()));
        drop(daemon);
    }
}

fn run_cgroups(sandbox: &Sandbox) -> Vec<PathBuf> {
    let is_of_a_run = |folder: &PathBuf| folder.file_name().unwrap().as_encoded_bytes().contains(&b'@');
    sandbox.cgroup().unwrap().descendants().into_iter().filter(is_of_a_run).collect()
}

#[test]
fn no_cgroup_is_left_however_a_run_ends() {
    let Some(sandbox) = Sandbox::with_cgroups() else { return };
    sandbox.table(
        "[jobs.job]\ncommand = '{dir}/work'\n\
         [jobs.succeeds]\ncommand = 'true'\n\
         [jobs.retries]\ncommand = 'false'\nretries = 1\nretry_delay = '100ms'\n\
         [jobs.times-out]\ncommand = 'sleep 600'\ntimeout = '100ms'\n\
         [jobs.cannot-start]\ncommand = 'true'\ndirectory = 'absent'\n\
         [jobs.detaches]\ncommand = 'sleep 0.5 &'\nbackground = 'detach'\n",
    );
    let none_is_left =
        |after: &str| eventually(&format!("no cgroup after {after}"), || run_cgroups(&sandbox).is_empty());
    let run_each = || {
        for (job, code) in [("succeeds", 0), ("retries", 1), ("times-out", 124), ("cannot-start", 126)] {
            sandbox.run(&["run", job]).expect(code);
            none_is_left(job);
        }
    };
    run_each();
    let mut daemon = sandbox.daemon();
    run_each();
    sandbox.run(&["run", "detaches"]).expect(0);
    none_is_left("a detached process has ended");

    for (count, restart) in [(1, false), (2, true)] {
        let _run = sandbox.start(&["run", "job"]);
        let (work, start) = (sandbox.entered(count), sandbox.nth(count, "start", "job"));
        sandbox.run(&["run", "job"]).expect(75);
        eventually("the run to have the only cgroup", || run_cgroups(&sandbox).len() == 1);
        if restart {
            daemon.kill();
        }
        kill("the runner", pid(&start["runner"]["pid"]));
        kill("the work", work);
        if restart {
            daemon = sandbox.daemon();
        }
        none_is_left("a killed runner");
        eventually("the job to be idle", || sandbox.run(&["status", "job", "--json"]).json()[0]["state"] != "running");
    }
    assert_eq!(daemon.stop(), 0);
    eventually("no process to be left", || sandbox.cgroup().unwrap().pids().is_empty());
}
