//! The host's PAM service and `[system_defaults]`. `debian.rs` compares what a session gives with cron's.

use crate::*;

const SESSION: &str = "#!/bin/sh\necho $PAM_TYPE >>{dir}/out/session\n";

/// A Debian host whose service has these lines too. Each opening and closing of a session is noted.
fn host(modules: &str) -> Option<Machine> {
    let machine = Machine::debian()?;
    machine.sandbox.script("session", SESSION);
    let service = format!(
        "{modules}\nauth required pam_permit.so\naccount required pam_access.so\nsession required pam_limits.so\n\
         session optional pam_exec.so {{dir}}/session\n"
    );
    machine.write("/etc/pam.d/cron", &service);
    machine.write("/etc/security/access.conf", "-:bob:cron\n");
    machine.write("/etc/security/limits.conf", "alice - nofile 700\n");
    Some(machine)
}

#[test]
fn a_barred_user_is_named_by_check_and_by_the_run_and_a_table_job_has_no_session() {
    let Some(machine) = host("") else { return };
    machine.spool("bob", "# solocron: name = 'job'\n@daily true\n");
    machine.write("/etc/solocron/solocron.toml", "[jobs.own]\nuser = 'bob'\ncommand = 'true'\n");
    let cause = "the PAM service `cron` refuses user bob: Permission denied";
    assert_has(&problems(&machine.check().expect(0)), cause);
    let _daemon = machine.daemon();
    assert_has(&machine.sh("solocron run bob.job").expect(126).stderr, cause);
    machine.sh("solocron run own").expect(0);
    assert_eq!(machine.out("session"), "");
}

#[test]
fn the_run_is_the_commands_with_its_pid_status_and_signal_and_the_session_is_always_closed() {
    let Some(machine) = host("") else { return };
    let lines = [("pid", "echo $$"), ("code", "exit 7"), ("signal", "kill -USR1 $$"), ("slow", "sleep 600")];
    let line = |(name, command)| format!("# solocron: name = '{name}'\n@daily {command}\n");
    machine.spool("alice", &lines.map(line).concat());
    let _daemon = machine.daemon();
    let printed = machine.sh("solocron run alice.pid").expect(0).stdout;
    assert_eq!(machine.sandbox.first("start", "alice.pid")["pid"].to_string(), printed.trim());
    machine.sh("solocron run alice.code").expect(7);
    machine.sh("solocron run alice.signal").expect(128 + libc::SIGUSR1);
    assert_eq!(machine.sandbox.first("exit", "alice.signal")["signal"], libc::SIGUSR1);
    machine.sh("solocron run --detach alice.slow").expect(0);
    machine.sandbox.first("start", "alice.slow");
    machine.sh("solocron stop alice.slow").expect(0);
    assert_eq!(machine.sandbox.first("exit", "alice.slow")["signal"], libc::SIGTERM);
    assert_eq!(machine.out("session"), "open_session\nclose_session\n".repeat(4));
}

#[test]
fn a_module_that_hangs_is_ended_by_the_timeout_and_one_that_fails_stops_the_job() {
    let Some(machine) = host("session required pam_exec.so /bin/sleep 600") else { return };
    machine.spool("alice", "# solocron: name = 'job', timeout = '1s'\n@daily touch {dir}/out/ran\n");
    machine.sh("solocron run --system alice.job").expect(124);
    machine
        .sh("sed -i 's,/bin/sleep 600,/bin/false,' /etc/pam.d/cron; sed -i s/1s/1h/ /var/spool/cron/crontabs/alice")
        .expect(0);
    assert_has(
        &machine.sh("solocron run --system alice.job").expect(126).stderr,
        "cannot open a session for user alice",
    );
    assert!(!machine.sandbox.path("out/ran").exists());
}

#[test]
fn jobs_go_on_in_a_container_that_can_neither_set_a_login_uid_nor_audit() {
    let Some(machine) = host("session required pam_loginuid.so") else { return };
    machine.spool("alice", "# solocron: name = 'job'\n@daily ulimit -n; cat /proc/self/loginuid\n");
    // A login uid that has been set can be changed only with CAP_AUDIT_CONTROL.
    let without = |capabilities: &str| {
        let run = format!("setpriv --bounding-set {capabilities} solocron run --system alice.job");
        machine.sh(&format!("printf 4002 >/proc/self/loginuid; exec {run}")).expect(0).stdout
    };
    for capabilities in ["-audit_control", "-audit_control,-audit_write"] {
        let printed = without(capabilities);
        assert!(printed.starts_with("700\n") && !printed.ends_with("4001"), "{printed}");
    }
}

/// Runs `alice.job` as a container would that can neither set a login uid nor audit.
fn run_in_container(machine: &Machine) -> Ran {
    let run = "setpriv --bounding-set -audit_control,-audit_write solocron run --system alice.job";
    machine.spool("alice", "# solocron: name = 'job'\n@daily true\n");
    machine.sh(&format!("printf 4002 >/proc/self/loginuid; exec {run}"))
}

#[test]
fn a_session_module_that_refuses_stops_the_job_in_such_a_container_too() {
    let Some(machine) = Machine::with(Original::Debian12) else { return };
    machine.sh("sed -i '1i session required pam_loginuid.so' /etc/pam.d/cron").expect(0);
    run_in_container(&machine).expect(0);
    machine.sh("echo session required pam_deny.so >>/etc/pam.d/common-session-noninteractive").expect(0);
    assert_has(&run_in_container(&machine).expect(126).stderr, "cannot open a session for user alice");
    assert_eq!(machine.sh("ls /run /dev/shm | grep -c solocron-pam").stdout, "0\n");
}

#[test]
fn an_account_module_that_fails_bars_the_user_in_such_a_container_too() {
    let Some(machine) = host("account required pam_exec.so /bin/false") else { return };
    assert_has(&run_in_container(&machine).expect(126).stderr, "refuses user alice");
}

#[test]
fn under_cronies_rules_roots_system_lines_have_no_session() {
    let Some(machine) = host("") else { return };
    machine.sh("rm /etc/debian_version; echo -:ALL:cron >/etc/security/access.conf").expect(0);
    machine.write("/etc/cron.d/a", "# solocron: name = 'system'\n@daily root true\n");
    machine.spool("root", "# solocron: name = 'own'\n@daily true again\n");
    machine.sh("solocron run --system system").expect(0);
    machine.sh("solocron run --system own").expect(126);
}

#[test]
fn without_the_library_jobs_run_and_check_names_the_rules_that_are_not_applied() {
    let Some(machine) = host("") else { return };
    machine.write("/etc/environment", "SITE=north\n");
    machine.write("/etc/cron.d/a", "@daily root a\n@daily alice b\n# solocron: name = 'job'\n@daily bob echo $SITE\n");
    machine
        .write("/etc/security/limits.conf", "# * soft core 0\n* soft nofile 4096\ncarol hard cpu 1\n* - maxlogins 2\n");
    machine.write("/etc/security/limits.d/db.conf", "@staff hard nproc 50\n");
    machine.write("/etc/security/access.conf", "-:alice:tty1\n+:root:ALL\n-:ALL EXCEPT (staff):cron\n");
    machine.sh("mount --bind /dev/null $(realpath /usr/lib/*/libpam.so.0)").expect(0);
    assert_eq!(machine.sh("solocron run --system job").expect(0).stdout, "north\n");
    let reported = problems(&machine.check().expect(0));
    assert_has(&reported, "limits.conf:2 warning: cron sets the limit `nofile 4096` for the jobs of alice, bob,");
    assert_has(&reported, "db.conf:1 warning: cron sets the limit `nproc 50` for the jobs of alice,");
    assert_has(&reported, "access.conf:3 warning: this rule keeps cron from running the jobs of bob,");
    assert_eq!(reported.lines().count(), 3, "{reported}");
}

#[test]
fn system_defaults_reach_every_line_of_the_hosts_crontabs_and_no_other_job() {
    let Some(machine) = host("") else { return };
    let table = "[pools]\nheavy = 1\n[system_defaults]\ntimeout = '2s'\npool = 'heavy'\nlimits = { nofile = 300 }\n\
                 [jobs.own]\ncommand = 'ulimit -n'\n";
    machine.write("/etc/solocron/solocron.toml", table);
    machine.write(
        "/etc/cron.d/package",
        "# solocron: name = 'slow'\n@daily root ulimit -n; sleep 600\n@reboot root {dir}/work\n",
    );
    machine.spool("alice", "# solocron: name = 'job', timeout = '1h', limits = { nofile = 600 }\n@daily ulimit -n\n");
    let daemon = machine.daemon();
    daemon.await_output("cannot set `limits.nofile` like this");
    machine.sandbox.entered(1);
    assert_eq!(machine.sh("solocron run slow").expect(124).stdout, "300\n");
    assert_eq!(machine.sh("solocron run alice.job").expect(0).stdout, "300\n");
    assert_ne!(machine.sh("solocron run own").expect(0).stdout, "300\n");
    let status = |job: &str| machine.sh(&format!("solocron status --json {job}")).expect(0).json().remove(0);
    assert_eq!(status("alice.job")["pool"], "heavy");
    // An `@reboot` line usually starts a service, which has no end.
    assert_eq!((&status("work")["state"], &status("work")["pool"]), (&"running".into(), &Value::Null));

    for (key, error) in [("user = 'bob'", "`user` cannot be a default"), ("pool = 'light'", "light")] {
        machine.write("/etc/solocron/solocron.toml", &format!("[system_defaults]\n{key}\n"));
        assert_has(&problems(&machine.check().expect(78)), error);
    }
}

#[test]
fn a_session_that_is_refused_before_the_login_uid_is_set_stops_the_job() {
    let Some(machine) = host("session requisite pam_deny.so\nsession required pam_loginuid.so") else { return };
    let can_set = machine.sh("printf 4002 >/proc/self/loginuid && printf 4001 >/proc/self/loginuid").code == 0;
    if available("a login uid that can be set", can_set) {
        machine.spool("alice", "# solocron: name = 'job'\n@daily true\n");
        assert_has(&machine.sh("solocron run --system alice.job").expect(126).stderr, "cannot open a session");
    }
}
