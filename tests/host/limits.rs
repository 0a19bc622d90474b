//! A job's limits reach its command, and one that cannot be enforced is an error.

use std::process::Command;

use crate::*;

/// Prints the soft and hard limits on descriptors and on core files, and the I/O class.
const SHOW: &str = "echo $(ulimit -Sn) $(ulimit -Hn) $(ulimit -Sc) $(ulimit -Hc) $(ionice | cut -d: -f1)";

/// A program whose soft limit on descriptors is 256, and whose hard limit is 1024.
fn with_few_descriptors(sandbox: &Sandbox, args: &[&str]) -> Command {
    let mut command = sandbox.program("prlimit");
    command.arg("--nofile=256:1024").args(args);
    command
}

#[track_caller]
fn assert_cannot_start(sandbox: &Sandbox, ran: Ran, key: &str) {
    let exit = sandbox.all("exit", "job").pop().unwrap_or_else(|| panic!("no exit: {ran:?}"));
    assert!(exit["outcome"] == "spawn_failed" && exit["error"].as_str().unwrap().contains(key), "{key}: {exit}");
    assert!(ran.expect(126).stderr.contains(key));
    assert!(sandbox.lines("entered").is_empty(), "the job ran without its {key}");
}

#[test]
fn limits_and_io_class_reach_the_command_and_no_other_job() {
    let mut cases = vec![
        ("limits = { nofile = 64, core = 0 }\nio_class = 'idle'".to_owned(), "64 64 0 0 idle\n"),
        ("limits = { nofile = 512, core = 0 }\nio_class = 'best-effort'".to_owned(), "512 512 0 0 best-effort\n"),
    ];
    if as_root() {
        cases.push(("limits = { nofile = 512, core = 0 }\nio_class = 'realtime'".to_owned(), "512 512 0 0 realtime\n"));
        // Root in a container often cannot raise a hard limit.
        if Ran::of(Command::new("sh").args(["-c", "ulimit -n 1024 && ulimit -n 2048"])).code == 0 {
            cases.push(("limits = { nofile = 2048, core = 0 }\nio_class = 'idle'".to_owned(), "2048 2048 0 0 idle\n"));
        }
        cases.extend(cases.clone().into_iter().map(|(keys, shown)| (keys + "\nuser = 65534", shown)));
    }
    let job = |(index, (keys, _)): (usize, &(String, &str))| format!("[jobs.j{index}]\ncommand = '{SHOW}'\n{keys}\n");
    let sandbox = Sandbox::with_table(&(on_request(SHOW, "") + &cases.iter().enumerate().map(job).collect::<String>()));
    let inherited = Ran::of(&mut with_few_descriptors(&sandbox, &["sh", "-c", SHOW])).stdout;
    for daemon_up in [false, true] {
        let _daemon =
            daemon_up.then(|| sandbox.daemon_from(&mut with_few_descriptors(&sandbox, &[SOLOCRON, "daemon"])));
        let run = |job: &str| Ran::of(&mut with_few_descriptors(&sandbox, &[SOLOCRON, "run", job])).expect(0).stdout;
        for (index, (keys, shown)) in cases.iter().enumerate() {
            assert_eq!(run(&format!("j{index}")), *shown, "{keys}");
        }
        assert_eq!(run("job"), inherited);
    }
}

const CGROUP_LIMITS: [(&str, &str, &str); 3] =
    [("memory_max", "'64MiB'", "memory"), ("cpu_max", "'50%'", "cpu"), ("processes_max", "20", "pids")];

#[test]
fn a_limit_that_needs_a_cgroup_fails_the_run_where_there_is_none_and_check_warns() {
    for (key, value, _) in CGROUP_LIMITS {
        let sandbox = Sandbox::without_cgroups();
        sandbox.table(&on_request("{dir}/work 0", &format!("{key} = {value}")));
        let checked = sandbox.run(&["check"]).expect(0);
        assert!(checked.stderr.contains(key), "{checked:?}");
        assert_cannot_start(&sandbox, sandbox.run(&["run", "job"]), key);
        let _daemon = sandbox.daemon();
        assert_cannot_start(&sandbox, sandbox.run(&["run", "job"]), key);
        assert!(sandbox.nth(2, "exit", "job")["error"].as_str().unwrap().contains("cgroup"));
    }
}

#[test]
fn a_limit_fails_the_run_where_the_cgroup_lacks_its_controller() {
    for (key, value, controller) in CGROUP_LIMITS {
        let Some(sandbox) = Sandbox::with_cgroups() else { return };
        // A child of the sandbox's cgroup has no controller, whatever the host has.
        let parent = sandbox.cgroup().unwrap();
        std::fs::create_dir(parent.folder.join("bare")).unwrap();
        sandbox.table(&on_request("{dir}/work 0", &format!("{key} = {value}")));
        let _daemon =
            sandbox.daemon_from(sandbox.solocron(&["daemon"]).env("SOLOCRON_CGROUP", parent.name.join("bare")));
        assert_cannot_start(&sandbox, sandbox.run(&["run", "job"]), key);
        let error = sandbox.first("exit", "job")["error"].as_str().unwrap().replace(key, "");
        assert!(error.contains(controller), "{error}");
    }
}

#[test]
fn a_raise_without_the_privilege_fails_the_run() {
    if !as_root() {
        return;
    }
    let unprivileged = ["setpriv", "--bounding-set=-sys_resource,-sys_admin,-sys_nice", "--inh-caps=-all"];
    for (keys, key) in [("limits = { nofile = 2048 }", "nofile"), ("io_class = 'realtime'", "io_class")] {
        let sandbox = Sandbox::with_table(&on_request("{dir}/work 0", keys));
        let ran = Ran::of(with_few_descriptors(&sandbox, &unprivileged).args([SOLOCRON, "run", "job"]));
        assert_cannot_start(&sandbox, ran, key);
    }
}

#[test]
fn a_users_crontab_can_lower_a_limit_and_cannot_raise_one() {
    let sandbox = Sandbox::new();
    // Under the name of crond, root's daemon has files in /run.
    let Some(_run) = Mount::tmpfs("/run".as_ref(), "mode=755") else { return };
    let line =
        |name: &str, keys: &str| format!("# solocron: name = '{name}', {keys}\n@reboot {SHOW} >{{dir}}/out/{name}\n");
    let crontab = [
        line("lowers", "limits = { nofile = 64, core = 0 }, io_class = 'idle'"),
        line("descriptors", "limits = { nofile = 2048 }"),
        line("disk", "io_class = 'realtime'"),
    ];
    sandbox.write("spool/nobody", &crontab.concat());
    Ran::of(&mut sandbox.shell("ln -s $(command -v solocron) crond; install -d -o 65534 out")).expect(0);
    let mut daemon = sandbox.daemon_from(&mut with_few_descriptors(&sandbox, &["./crond", "-f", "-c", "spool"]));
    eventually("the lower limits", || sandbox.read("out/lowers").ends_with('\n'));
    assert_eq!(sandbox.read("out/lowers"), "64 64 0 0 idle\n");
    // A raise is refused when the crontab is read, or else when its job starts.
    daemon.await_output("io_class");
    eventually("the other refusal", || ["nofile", "`limits`"].iter().any(|key| daemon.output().contains(key)));
    assert_eq!(daemon.stop(), 0);
    assert!(!sandbox.read("out/descriptors").contains("2048") && !sandbox.read("out/disk").contains("realtime"));
}

#[test]
fn with_cgroups_an_exit_has_the_cpu_time_of_processes_that_nobody_waited_for() {
    let Some(sandbox) = Sandbox::with_cgroups() else { return };
    // The kernel ends the loop after a second of CPU time. A parent that ignores SIGCHLD is told nothing of that time.
    let spin = "#!/bin/sh\nuntil grep -qx sleep /proc/$PPID/comm; do sleep 0.05; done\n\
                echo $$ >{dir}/entered\nulimit -t 1\nwhile :; do :; done\n";
    sandbox.script("spin", spin);
    sandbox.table(&on_request("{dir}/spin & exec env --ignore-signal=CHLD sleep 600", ""));
    let _daemon = sandbox.daemon();
    let _run = sandbox.start(&["run", "job"]);
    await_end("the loop", sandbox.entered(1));
    stop_run(&sandbox, "job");
    let exit = sandbox.first("exit", "job");
    assert!(exit["cpu_ms"].as_u64() >= Some(500), "{exit}");
}
