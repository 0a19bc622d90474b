//! The command lines of supercronic, cron and crond, through links of those names.

use std::io::{Read, Write};

use crate::*;

fn supercronic(sandbox: &Sandbox, arguments: &[&str]) -> std::process::Command {
    let _ = std::os::unix::fs::symlink(SOLOCRON, sandbox.path("supercronic"));
    let mut command = sandbox.program(sandbox.path("supercronic"));
    command.args(arguments);
    command
}

#[test]
fn supercronic_tests_a_crontab_and_refuses_what_it_cannot_do() {
    let sandbox = Sandbox::new();
    sandbox.write("good", "*/5 * * * * * * date +%s\n");
    sandbox.write("bad", "nonsense\n");
    for (arguments, code, said) in [
        (&["-test", "good"][..], 0, "is valid"),
        (&["--test", "-debug", "-no-reap", "-inotify", "-json=false", "bad"], 1, "bad:1"),
        (&["missing"], 1, "cannot read missing"),
        (&["-version"], 0, env!("CARGO_PKG_VERSION")),
        (&["-sentry-dsn", "https://hunter2@example.com/1", "good"], 2, "`notify`"),
        (&["-nonsense", "good"], 2, "nonsense"),
        (&[], 2, "CRONTAB"),
    ] {
        let ran = Ran::of(&mut supercronic(&sandbox, arguments)).expect(code);
        assert_has(&format!("{}{}", ran.stdout, ran.stderr), said);
        assert!(!ran.stderr.contains("hunter2") && !sandbox.path("state").exists());
    }
}

#[test]
fn supercronic_skips_a_busy_job_and_on_term_waits_for_it_without_limit() {
    let sandbox = Sandbox::new();
    sandbox.write("crontab", "* * * * * * * echo 100% $LATER $OUTSIDE; {dir}/work\nLATER=later\n");
    let mut daemon = sandbox.daemon_from(supercronic(&sandbox, &["-json", "crontab"]).env("OUTSIDE", "outside"));
    daemon.await_output(r#""line":"100% later outside""#);
    daemon.await_output(r#""reason":"busy""#);
    daemon.signal(Signal::SIGTERM);
    // Longer than any other daemon waits.
    std::thread::sleep(std::time::Duration::from_secs(7));
    assert!(is_alive(sandbox.entered(1)));
    sandbox.release();
    assert_eq!((daemon.wait(), sandbox.overlaps()), (0, 0));
    daemon.await_output(r#""outcome":"success""#);
}

#[test]
fn supercronics_flags_set_overlap_logs_and_metrics() {
    let sandbox = Sandbox::new();
    sandbox.write("crontab", "* * * * * * * echo plain; {dir}/work\n");
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let flags = ["-overlapping", "-quiet", "--passthrough-logs", "-prometheus-listen-address", &address, "crontab"];
    let daemon = sandbox.daemon_from(supercronic(&sandbox, &flags).env("SENTRY_DSN", "hunter2"));
    eventually("an overlap", || sandbox.overlaps() > 0);
    daemon.await_output("plain\nplain\n");
    let output = daemon.output();
    let others: Vec<_> = output.lines().filter(|line| *line != "plain").collect();
    assert!(
        matches!(others[..], [one, two] if one.contains("SENTRY_DSN is set") && two.contains("solocron_*")),
        "{output}"
    );
    for path in ["/health", "/metrics"] {
        let (mut server, mut answer) = (std::net::TcpStream::connect(&address).unwrap(), String::new());
        write!(server, "GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").unwrap();
        server.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    }
}

#[test]
fn cron_and_crond_run_the_hosts_crontabs_in_the_dialect_of_their_flags() {
    for (line, expected) in [
        ("cron -f -l -L 15", "5"),
        ("crond -n -s -P -m off", "5"),
        ("crond -f -l 8 -L /dev/stdout", "5% yes"),
        ("crond -fd8 -c {dir}/tabs", "tabs"),
    ] {
        let Some(machine) = Machine::plain() else { return };
        machine.spool("root", "@reboot >{dir}/out/seen echo 5% $OUTSIDE\n");
        machine.sandbox.write("tabs/root", "@reboot >{dir}/out/seen echo tabs\n");
        machine
            .sh("chmod 664 tabs/root; ln -s solocron /usr/local/bin/cron; ln -s solocron /usr/local/bin/crond")
            .expect(0);
        let _daemon = machine.daemon_from(&format!("env OUTSIDE=yes {line}"));
        eventually(line, || machine.out("seen").ends_with('\n'));
        assert_eq!(machine.out("seen").trim(), expected, "{line}");
    }
}

#[test]
fn without_f_they_go_to_the_background() {
    let Some(machine) = Machine::plain() else { return };
    machine.spool("root", "@every 1s echo from the job\n");
    machine.sh("ln -s solocron /usr/local/bin/cron; ln -s solocron /usr/local/bin/crond").expect(0);
    machine.write("/etc/solocron/solocron.toml", "nonsense\n");
    assert_has(&machine.sh("cron").expect(1).stderr, "add -f to see why");
    machine.sh("rm /etc/solocron/solocron.toml; crond -b -L out/log && solocron status --health").expect(0);
    eventually("the log", || machine.out("log").contains("from the job"));
    assert_has(&machine.sh("cron").expect(1).stderr, "already");
}

#[test]
fn in_a_named_spool_root_runs_only_its_own_files() {
    let Some(machine) = Machine::plain() else { return };
    machine.sandbox.write("tabs/root", "@daily planted\n");
    machine.sandbox.write("tabs/bob", "@daily kept\n");
    machine.sh("chown alice tabs/root; ln -s solocron /usr/local/bin/crond").expect(0);
    let daemon = machine.daemon_from("crond -f -c {dir}/tabs");
    daemon.await_output("it is not a file of root's");
    assert_eq!(machine.jobs_of("root"), ["bob.kept"]);
}
