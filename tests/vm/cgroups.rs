//! A run's cgroup holds all of its processes, whatever dies, and is gone once they are.

use crate::guest::Guest;
use crate::support::*;

/// The command leaves behind a process of another user, with no environment and none of the run's descriptors.
const SURVIVOR: &str = "
[jobs.job]
timeout = '1h'
command = '''
echo $$ >>entered
for fd in $(ls /proc/$$/fd); do [ $fd -le 2 ] || eval \"exec $fd>&-\"; done
env -i /bin/start-stop-daemon -S -b -c alice -m -p /out/survivor -x /bin/sleep -- 1000000
'''";

/// Starts the job and kills its runner, so that only the cgroup ties the survivor to the run. Returns its PID.
fn orphan_a_survivor(guest: &Guest) -> i32 {
    guest.start("job");
    let (start, survivor) = (guest.first("start", "job"), guest.pid_in("survivor"));
    guest.await_gone(pid(&start["pid"]));
    guest.await_ok(&format!("grep -x sleep /proc/{survivor}/comm"));
    let ties =
        format!("cd /proc/{survivor}; stat -c %U .; wc -c <environ; for fd in fd/*; do readlink $fd; done | uniq");
    assert_eq!(guest.ok(&ties), "alice\n0\n/dev/null");
    guest.kill("KILL", pid(&start["runner"]["pid"]));
    assert_eq!(guest.first("exit", "job")["outcome"], "lost");
    assert_lock_is_held(guest);
    survivor
}

#[track_caller]
fn assert_lock_is_held(guest: &Guest) {
    guest.sh("solocron run job").expect(75);
    guest.sh("solocron lock job -- true").expect(75);
    assert_eq!(guest.ok("wc -l <entered"), "1");
}

#[track_caller]
fn assert_ended(guest: &Guest, survivor: i32) {
    guest.await_gone(survivor);
    guest.await_ok("solocron lock job -- true");
    guest.await_no_cgroups();
}

#[test]
fn a_survivor_with_no_ties_holds_the_lock_until_the_timeout_ends_it() {
    let Some(guest) = Guest::with_daemon(SURVIVOR) else { return };
    let survivor = orphan_a_survivor(&guest);
    // The hour passes only now, however slow the host has been.
    guest.suspend_until(5);
    assert_ended(&guest, survivor);
}

#[test]
fn a_survivor_with_no_ties_holds_the_lock_across_a_restart_until_stop_ends_it() {
    let Some(guest) = Guest::with_daemon(SURVIVOR) else { return };
    let survivor = orphan_a_survivor(&guest);
    guest.end_daemon("KILL");
    guest.daemon();
    assert_lock_is_held(&guest);
    guest.ok("solocron stop job");
    assert_ended(&guest, survivor);
}

#[test]
fn stop_ends_a_survivor_with_no_ties_when_there_is_no_daemon() {
    let Some(guest) = Guest::with_daemon(SURVIVOR) else { return };
    let survivor = orphan_a_survivor(&guest);
    guest.end_daemon("TERM");
    assert_lock_is_held(&guest);
    guest.ok("solocron stop --all");
    assert_ended(&guest, survivor);
}

#[test]
fn a_run_and_its_limit_outlive_restarts_of_the_daemon() {
    let table = "
[jobs.job]
memory_max = '32MiB'
command = 'echo $$ >>entered; until [ -e release ]; do sleep 1; done; dd if=/dev/zero of=/dev/null bs=128M count=1'";
    let Some(guest) = Guest::with_table(&format!("{table}\nschedule = '@reboot'")) else { return };
    guest.daemon();
    let command = guest.pid_in("entered");
    for signal in ["TERM", "KILL"] {
        guest.end_daemon(signal);
        guest.daemon();
        guest.await_ok(&format!("solocron status job | grep 'running.*pid {command}'"));
        assert_lock_is_held(&guest);
    }
    guest.ok("touch release");
    let exit = guest.first("exit", "job");
    assert!(exit["outcome"] == "failure" && exit["oom_killed"] == true, "{exit}");
    guest.await_no_cgroups();
}

#[test]
fn no_cgroup_is_left_however_a_run_ends() {
    let table = "
[jobs.succeeds]
command = 'grep solocron-succeeds.*@ /proc/self/cgroup'
[jobs.retries]
command = 'false'
retries = 1
retry_delay = '10ms'
[jobs.cannot-start]
command = ['/absent']
[jobs.times-out]
command = 'sleep 1000'
timeout = '1s'
[jobs.nests]
command = 'own=/sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup); mkdir -p $own/a/b; echo 0 >$own/a/b/cgroup.procs'
[jobs.detaches]
command = 'sleep 1000 >/dev/null 2>&1 & echo $! >detached'
background = 'detach'
[jobs.unwatched]
command = 'exec sleep 1000'
";
    let Some(guest) = Guest::with_daemon(table) else { return };
    for (job, code) in [("succeeds", 0), ("retries", 1), ("cannot-start", 127), ("times-out", 124), ("nests", 0)] {
        guest.sh(&format!("solocron run {job}")).expect(code);
        guest.await_no_cgroups();
    }

    guest.ok("solocron run detaches");
    guest.kill("KILL", guest.pid_in("detached"));
    // Nothing watches a detached process, so its cgroup waits for the hourly tidy, which follows an event.
    guest.set_clock("04:00:00");
    guest.ok("solocron run succeeds");
    guest.await_no_cgroups();

    guest.start("unwatched");
    let start = guest.first("start", "unwatched");
    guest.end_daemon("KILL");
    guest.kill("KILL", pid(&start["runner"]["pid"]));
    guest.kill("KILL", pid(&start["pid"]));
    guest.daemon();
    guest.await_no_cgroups();
}
