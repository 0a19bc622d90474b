//! What a job of another user gets from a root daemon, and what it does not.

use crate::host::{Host, TABLE};
use crate::support::*;

/// The values on a line of `/proc/PID/status`.
fn field<'a>(status: &'a str, name: &str) -> Vec<&'a str> {
    let line = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    line.unwrap_or_else(|| panic!("no {name} in {status}")).split_whitespace().collect()
}

#[test]
fn a_job_has_its_users_ids_and_groups_and_none_of_roots() {
    let table = r#"
        [defaults]
        user = "alice"
        [jobs.plain]
        command = "cat /proc/self/status"
        [jobs.grouped]
        command = "cat /proc/self/status"
        group = "team"
        [jobs.numbered]
        command = "cat /proc/self/status"
        user = 61099
    "#;
    let Some(host) = Host::with_table(table) else { return };
    let _daemon = host.boot();
    for (job, uid, gid, groups) in [
        ("plain", "61001", "61001", &["61001", "61020"][..]),
        ("grouped", "61001", "61020", &["61020"]),
        ("numbered", "61099", "61099", &["61099"]),
    ] {
        let status = host.ok("root", &format!("solocron run {job}"));
        assert_eq!(field(&status, "Uid"), [uid; 4]);
        assert_eq!(field(&status, "Gid"), [gid; 4]);
        assert_eq!(field(&status, "Groups"), groups);
        for set in ["CapPrm", "CapEff", "CapAmb"] {
            assert_eq!(field(&status, set), ["0000000000000000"]);
        }
    }
}

#[test]
fn a_job_does_not_start_when_its_ids_cannot_be_set() {
    let table = "[jobs.job]\nuser = 'alice'\ncommand = 'touch {dir}/pub/ran'";
    let Some(host) = Host::with_table(table) else { return };
    for capability in ["setgid", "setuid"] {
        let start = format!("exec setpriv --bounding-set -{capability} --inh-caps -all solocron daemon");
        let mut daemon = host.daemon_from(&mut host.command("root", &start));
        let refused = host.sh("root", "solocron run job").expect(126);
        assert!(refused.stderr.contains("cannot switch to its user"), "{refused:?}");
        assert!(!host.path("pub/ran").exists());
        daemon.stop();
    }
    host.ok("root", "solocron run job");
    assert!(host.path("pub/ran").exists());
}

#[test]
fn a_jobs_paths_are_opened_with_its_users_rights() {
    let table = r#"
        [defaults]
        user = "alice"
        [jobs.env]
        env_file = "/home/alice/to-secret"
        command = "echo $SECRET"
        [jobs.lock]
        lock_file = "/home/alice/to-secret"
        command = "echo ran"
        [jobs.new-lock]
        lock_file = "/etc/made/by.lock"
        command = "echo ran"
        [jobs.pidfile]
        unless_pidfile = "/home/alice/to-secret"
        command = "echo ran"
        [jobs.folder]
        directory = "/home/bob"
        command = "echo ran"
        [jobs.program]
        command = ["/etc/program"]
        [jobs.own]
        env_file = "/home/alice/env"
        lock_file = "/home/alice/locks/own.lock"
        command = "echo $MINE; stat -c %U /home/alice/locks /home/alice/locks/own.lock"
    "#;
    let Some(host) = Host::with_table(table) else { return };
    // Root's groups must be dropped as well as its uid.
    host.ok("root", "echo SECRET=hunter2 >/etc/secret; chgrp wheel /etc/secret; chmod 640 /etc/secret");
    host.ok("root", "install -m 700 /bin/true /etc/program");
    host.ok("alice", "cd /home/alice; ln -s /etc/secret to-secret; echo MINE=yes >env");
    let daemon = host.boot();
    for (job, code) in
        [("env", 126), ("lock", 125), ("new-lock", 125), ("pidfile", 125), ("folder", 126), ("program", 126)]
    {
        let refused = host.sh("alice", &format!("solocron run {job}")).expect(code);
        assert!(refused.stdout.is_empty() && refused.stderr.contains("Permission denied"), "{job}: {refused:?}");
    }
    assert!(!host.path("etc/made").exists());
    assert!(!daemon.output().contains("hunter2"));
    assert_eq!(host.ok("alice", "solocron run own"), "yes\nalice\nalice\n");
}

#[test]
fn variables_pass_neither_from_a_job_to_root_nor_from_root_to_a_job() {
    let table = r#"
        [jobs.job]
        user = "alice"
        command = ["/bin/sleep", "1000"]
        env_file = "/home/alice/env"
        env = { LD_BIND_NOW = "from-job", SOLOCRON_STATE_DIR = "/home/alice/from-job" }
    "#;
    let Some(host) = Host::with_table(table) else { return };
    host.ok("alice", "echo PATH=/home/alice/from-job >/home/alice/env");
    let daemon = host.daemon_from(host.command("root", "exec solocron daemon").env("TOKEN", "from-root"));
    let _run = host.spawn(&mut host.command("alice", "solocron run job"));
    let start = host.first("start", "job");
    let environment = |pid: i32| std::fs::read_to_string(format!("/proc/{pid}/environ")).unwrap();
    let job = until("the job's variables", || Some(environment(pid(&start["pid"]))).filter(|all| !all.is_empty()));
    assert_eq!((job.matches("from-job").count(), job.contains("from-root")), (3, false), "{job}");
    for ours in [daemon.pid(), pid(&start["runner"]["pid"])].map(environment) {
        assert!(ours.contains("from-root") && !ours.contains("from-job"), "{ours}");
    }
    host.ok("alice", "solocron stop job");
    assert_eq!(host.first("exit", "job")["outcome"], "stopped");
    assert!(!host.path("home/alice/from-job").exists());
}

#[test]
fn a_job_inherits_its_stdio_and_a_read_only_lock_and_no_other_descriptor() {
    let table =
        "[defaults]\nuser = 'alice'\n[jobs.a]\ncommand = 'exec sleep 1000'\n[jobs.b]\ncommand = ['sleep', '1000']";
    let Some(host) = Host::with_table(table) else { return };
    let _daemon = host.daemon_from(&mut host.command("root", "exec solocron daemon 7</etc/passwd"));
    let _runs = ["a", "b"].map(|job| host.spawn(&mut host.command("root", &format!("solocron run {job}"))));
    for job in ["a", "b"] {
        let process = format!("/proc/{}", host.first("start", job)["pid"]);
        // While it starts, the program opens files of its own.
        eventually("the job to sleep", || host.ok("root", &format!("cat {process}/stat")).contains("(sleep) S"));
        let listed = host.ok("root", &format!("ls {process}/fd | sort -n"));
        let ["0", "1", "2", lock] = listed.lines().collect::<Vec<_>>()[..] else { panic!("{listed}") };
        assert!(lock.parse::<u32>().unwrap() > 255);
        let target = host.ok("root", &format!("readlink {process}/fd/{lock}"));
        assert_eq!(target, host.fill(&format!("{{dir}}/lib/solocron/locks/{job}.lock\n")));
        let info = host.ok("root", &format!("cat {process}/fdinfo/{lock}"));
        assert_eq!(i32::from_str_radix(field(&info, "flags")[0], 8).unwrap() & libc::O_ACCMODE, libc::O_RDONLY);
        // Nor can its user open the file again, to write to it or to hold a lock that outlives the run.
        assert_ne!(host.sh("alice", &format!("true <{process}/fd/{lock}")).code, 0);
    }
}

#[test]
fn a_job_can_open_its_stdio_by_name() {
    let table = r#"
        [jobs.job]
        user = "alice"
        stdin = "given"
        command = "cat /proc/self/fd/0 >/dev/stdout; echo complaint >/dev/stderr"
    "#;
    let Some(host) = Host::with_table(table) else { return };
    let _daemon = host.boot();
    let ran = host.sh("alice", "solocron run job").expect(0);
    assert!(ran.stdout.starts_with("given") && ran.stderr.contains("complaint"), "{ran:?}");
}

#[test]
fn a_job_starts_with_no_signal_blocked_or_ignored() {
    let table = "[jobs.job]\nuser = 'alice'\ncommand = ['cat', '/proc/self/status']";
    let Some(host) = Host::with_table(table) else { return };
    let start = "exec env --ignore-signal=PIPE,HUP,INT,QUIT,TTOU --block-signal=ALRM,RTMIN solocron daemon";
    let _daemon = host.daemon_from(&mut host.command("root", start));
    let status = host.ok("root", "solocron run job");
    // glibc keeps signals 32 and 33 for itself, and lets no program change them.
    let set = |name| u64::from_str_radix(field(&status, name)[0], 16).unwrap() & !(0b11 << 31);
    assert_eq!((set("SigBlk"), set("SigIgn")), (0, 0), "{status}");
}

#[test]
fn a_job_cannot_reach_the_daemons_terminal() {
    let table = "[jobs.job]\nuser = 'alice'\ncommand = 'echo typed >/dev/tty'";
    let Some(host) = Host::with_table(table) else { return };
    let _daemon = host.daemon_from(&mut host.command("root", "exec script -qec 'solocron daemon' /dev/null"));
    let refused = host.sh("root", "solocron run job");
    assert!(refused.code != 0 && refused.stderr.contains("/dev/tty"), "{refused:?}");
}

#[test]
fn root_running_a_users_job_by_hand_does_not_lend_it_the_terminal() {
    let table = "[jobs.job]\nuser = 'alice'\ncommand = 'echo started; echo typed >/dev/tty'";
    let Some(host) = Host::with_table(table) else { return };
    let shown = host.sh("root", "script -qec 'solocron run job' /dev/null").stdout;
    assert!(shown.contains("started") && !shown.contains("typed"), "{shown}");
}

#[test]
fn a_jobs_paths_reach_nothing_through_proc_that_its_user_cannot() {
    let Some(host) = Host::with_table("") else { return };
    host.ok("root", "mkdir -m 700 private; mkdir -m 777 private/app; umask 022; echo SECRET=hunter2 >private/app/env");
    let roots = host.spawn(&mut host.command("root", "cd private/app; echo ready; exec sleep 1000"));
    roots.await_output("ready");
    let mut table = "[defaults]\nuser = 'alice'\n".to_owned();
    let mut jobs = Vec::new();
    // A process may follow its own links in /proc whatever its ids are, and the runner shares the daemon's folder.
    for (way, folder) in [("other", format!("/proc/{}/cwd", roots.pid())), ("own", "/proc/self/cwd".to_owned())] {
        for (key, file) in [("env_file", "env"), ("lock_file", "env"), ("unless_pidfile", "env"), ("directory", "")] {
            jobs.push(format!("{way}-{key}"));
            table += &format!("[jobs.{way}-{key}]\n{key} = '{folder}/{file}'\ncommand = 'cat env && echo $SECRET'\n");
        }
    }
    host.write(TABLE, &table);
    // With this bit the kernel leaves the capabilities alone when the ids change.
    for setpriv in ["", "setpriv --securebits +no_setuid_fixup"] {
        let start = format!("cd private/app; exec {setpriv} solocron daemon");
        let mut daemon = host.daemon_from(&mut host.command("root", &start));
        for job in &jobs {
            let refused = host.sh("root", &format!("solocron run {job}"));
            // The command's own process opens these two, and its folder is `/` by then.
            let is_denied =
                refused.stderr.contains("Permission denied") || job == "own-directory" || job == "own-env_file";
            assert!(is_denied && refused.code != 0 && !refused.stdout.contains("hunter2"), "{job}: {refused:?}");
        }
        daemon.stop();
    }
}

#[test]
fn a_job_has_no_capability_even_where_the_kernel_would_let_it_keep_some() {
    let Some(host) = Host::with_table("[jobs.job]\nuser = 'alice'\ncommand = 'cat /proc/self/status'") else { return };
    let keep = "--securebits +no_setuid_fixup --inh-caps +dac_override --ambient-caps +dac_override";
    let status = host.ok("root", &format!("setpriv {keep} solocron run job"));
    for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
        assert_eq!(field(&status, set), ["0000000000000000"]);
    }
}

#[test]
fn the_id_that_means_no_change_never_leaves_a_job_running_as_root() {
    let Some(host) = Host::with_table("") else { return };
    host.ok("root", "echo odd:x:4294967295:61001::/:/bin/sh >>/etc/passwd; echo odd:x:4294967295: >>/etc/group");
    for (keys, code) in [
        ("user = '4294967295'", 78),
        ("user = 'alice'\ngroup = 4294967295", 78),
        ("user = 'odd'", 126),
        ("user = 'alice'\ngroup = 'odd'", 126),
    ] {
        host.write(TABLE, &format!("[jobs.job]\ncommand = 'id'\n{keys}"));
        let refused = host.sh("root", "solocron run job").expect(code);
        assert!(refused.stdout.is_empty() && refused.stderr.contains("not a valid"), "{keys}: {refused:?}");
    }
}

#[test]
fn a_job_does_not_start_when_the_kernel_only_pretends_to_set_its_ids() {
    let Some(host) = Host::with_table("[jobs.job]\nuser = 'alice'\ncommand = ['/usr/bin/id']") else { return };
    for call in ["setresuid", "setresgid"] {
        let pretend = format!("strace -f -o /dev/null -e inject={call}:retval=0 solocron run job");
        let refused = host.sh("root", &pretend).expect(126);
        assert!(refused.stdout.is_empty() && refused.stderr.contains("cannot switch to its user"), "{refused:?}");
    }
}
