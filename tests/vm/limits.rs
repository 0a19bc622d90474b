//! The limits that a run's cgroup enforces, and what the exit says that the run used.

use crate::guest::{Guest, slot};
use crate::support::*;

#[track_caller]
fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a number"))
}

const MEMORY: &str = "
[jobs.greedy]
memory_max = '32MiB'
command = 'sleep 1000 & echo $! >sibling; dd if=/dev/zero of=/dev/null bs=128M count=1; touch survived'
[jobs.modest]
memory_max = '32MiB'
command = 'dd if=/dev/zero of=/dev/null bs=8M count=1'
[jobs.bystander]
schedule = '@reboot'
command = 'echo $$ >bystander; until [ -e release ]; do sleep 1; done'
";

fn assert_memory_max_is_enforced(guest: &Guest) {
    guest.pid_in("bystander");
    assert_ne!(guest.sh("solocron run greedy").code, 0);
    let exit = guest.first("exit", "greedy");
    assert!(exit["outcome"] == "failure" && exit["oom_killed"] == true, "{exit}");
    assert!((30 << 10..=33 << 10).contains(&number(&exit["memory_peak_kb"])), "{exit}");
    guest.await_gone(guest.pid_in("sibling"));
    guest.ok("test ! -e survived");
    let why = guest.ok("solocron why greedy");
    assert!(why.contains("memory"), "{why}");

    guest.ok("solocron run modest");
    let exit = guest.first("exit", "modest");
    assert!(exit["oom_killed"] != true && (8 << 10..16 << 10).contains(&number(&exit["memory_peak_kb"])), "{exit}");

    guest.ok("solocron status --health; touch release");
    let exit = guest.first("exit", "bystander");
    assert!(exit["outcome"] == "success" && exit["oom_killed"] != true, "{exit}");
    guest.await_no_cgroups();
}

#[test]
fn memory_max_kills_the_whole_run_and_nothing_else() {
    let Some(guest) = Guest::with_daemon(MEMORY) else { return };
    assert_memory_max_is_enforced(&guest);
}

#[test]
fn memory_max_works_under_the_daemons_own_cgroup() {
    let Some(guest) = Guest::with_table(MEMORY) else { return };
    guest.spawn_daemon("");
    guest.await_daemon();
    assert_memory_max_is_enforced(&guest);
}

#[test]
fn cpu_max_throttles_all_of_a_runs_processes_together() {
    let table = "
[jobs.spin]
cpu_max = '20%'
background = 'kill'
command = '''
for copy in 1 2 3; do while :; do :; done & done
sleep 5
cat /sys/fs/cgroup$(cut -d: -f3 /proc/self/cgroup)/cpu.stat >cpu.stat
'''";
    let Some(guest) = Guest::with_daemon(table) else { return };
    guest.ok("solocron run spin; grep 'nr_throttled [1-9]' cpu.stat");
    let exit = guest.first("exit", "spin");
    // Unthrottled it would have the whole processor, and with a limit for each process 60% of it.
    assert!(number(&exit["cpu_ms"]) * 100 < number(&exit["duration_ms"]) * 40, "{exit}");
}

#[test]
fn processes_max_stops_a_run_from_forking_and_no_other() {
    let command = "for n in 1 2 3 4 5 6 7 8 9 10 11 12; do sleep 1000 & echo $n >$SOLOCRON_JOB; done";
    let table = format!(
        "[defaults]\nbackground = 'kill'\n\
         [jobs.capped]\nprocesses_max = 8\ncommand = '{command}'\n[jobs.free]\ncommand = '{command}'"
    );
    let Some(guest) = Guest::with_daemon(&table) else { return };
    let capped = guest.sh("solocron run capped");
    assert!(capped.code != 0 && capped.stdout.contains("can't fork"), "{capped:?}");
    guest.ok("solocron run free");
    // The shell is the eighth process.
    assert_eq!(guest.ok("cat capped free"), "7\n12");
    guest.await_no_cgroups();
}

#[test]
fn a_limit_whose_controller_is_missing_keeps_only_that_job_from_starting() {
    let table = "[jobs.capped]\nmemory_max = '32MiB'\ncommand = 'touch ran'\n[jobs.free]\ncommand = 'true'";
    let Some(guest) = Guest::with_table(table) else { return };
    guest.ok("echo -memory >/sys/fs/cgroup/cgroup.subtree_control");
    guest.daemon();
    assert_ne!(guest.sh("solocron run capped").code, 0);
    let exit = guest.first("exit", "capped");
    let error = exit["error"].as_str().unwrap_or_default();
    assert!(
        exit["outcome"] == "spawn_failed" && error.contains("memory_max") && error.contains("controller"),
        "{exit}"
    );
    guest.ok("test ! -e ran; solocron run free");
    guest.await_no_cgroups();
}

#[test]
fn an_exit_has_the_cpu_time_of_processes_that_nobody_waited_for() {
    // Each `burn` uses a second of CPU time by the kernel's own account. The last is still alive at the exit.
    let table = "
[jobs.tree]
background = 'detach'
command = '''
burn() {
    until read -r stat </proc/self/stat; set -- $stat; [ $((${14} + ${15})) -ge 100 ]; do :; done
    echo >>burnt
}
(burn)
( (burn) & )
(burn; exec sleep 1000) >/dev/null 2>&1 &
until [ $(wc -l <burnt) = 3 ]; do sleep 1; done
'''";
    let Some(guest) = Guest::with_daemon(table) else { return };
    guest.ok("solocron run tree");
    let exit = guest.first("exit", "tree");
    // The guest has one processor.
    assert!((3000..=number(&exit["duration_ms"]) + 500).contains(&number(&exit["cpu_ms"])), "{exit}");
}

/// More jobs are due at once than fit under a limit on the daemon's cgroup, as in a small container.
fn a_burst_is_late_but_not_wrong(limits: &str) {
    const JOBS: usize = 60;
    let job = |number| format!("[jobs.j{number}]\nschedule = '0 3 * * *'\ncommand = '{{witness}}; exec sleep 2'\n");
    let Some(guest) = Guest::with_table(&(0..JOBS).map(job).collect::<String>()) else { return };
    guest.ok(&format!("cd /sys/fs/cgroup/daemon; {limits}"));
    guest.spawn_daemon("");
    guest.await_daemon();
    guest.set_clock("02:59:55");
    // Each step has its own deadline, so that a slow host fails nothing.
    for exits in (10..=JOBS).step_by(10) {
        guest.await_ok(&format!(r#"[ $(cat /var/lib/solocron/log/events.* | grep -c '"exit"') -ge {exits} ]"#));
    }

    let failed: Vec<Value> =
        guest.all_of_kind("exit").into_iter().filter(|exit| exit["outcome"] != "success").collect();
    assert!(failed.is_empty(), "{failed:#?}");
    for number in 0..JOBS {
        assert_eq!(guest.slots(&format!("j{number}")), [slot("03:00:00")], "j{number}");
    }
    guest.ok("solocron status --health; grep -x 'oom_kill 0' /sys/fs/cgroup/daemon/memory.events");
    guest.await_no_cgroups();
}

#[test]
fn a_burst_under_pids_max_is_late_but_not_wrong() {
    a_burst_is_late_but_not_wrong("echo 30 >pids.max; echo 64M >memory.max");
}

#[test]
fn a_burst_under_memory_max_is_late_but_not_wrong() {
    a_burst_is_late_but_not_wrong("echo 200 >pids.max; echo 16M >memory.max");
}
