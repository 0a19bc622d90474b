//! What a host that has moved from cron is told of slots that solocron did not run, or did not finish.

use solocron::sys::proc::Process;

use crate::*;

fn shut_down(mut daemon: Background) {
    let inside = Process::descendants(daemon.pid(), &[]).into_iter().find(|it| it.parent == daemon.pid());
    signal(inside.unwrap().id.pid, Signal::SIGTERM);
    daemon.wait();
}

fn why(machine: &Machine, arguments: &str) -> Value {
    machine.sh(&format!("solocron why --json {arguments}")).expect(0).json().remove(0)
}

#[test]
fn a_slot_from_before_solocron_had_the_crontabs_was_left_to_cron() {
    let Some(machine) = Machine::with_cron("2031-05-05T10:00:30Z") else { return };
    let line = |name: &str| format!("# solocron: name = '{name}'\n0 * * * * root echo {name} >>{{dir}}/out/ran\n");
    machine.write("/etc/cron.d/jobs", &line("backup"));
    let _cron = machine.start_cron();
    let _daemon = machine.daemon();
    machine.set_clock("2031-05-05T11:30:10Z".parse().unwrap());
    signal(machine.cron().unwrap(), Signal::SIGKILL);
    eventually("the crontabs", || machine.sh("solocron reload; solocron status backup").code == 0);
    let ran = machine.out("ran");
    for slot in ["10:00", "11:00"] {
        let answer = why(&machine, &format!("backup --at {slot}"));
        assert_eq!((&answer["cause"], answer["advice"].to_string()), (&"left_to_cron".into(), "[]".into()), "{answer}");
        assert_has(&machine.sh(&format!("solocron run backup --slot {slot}")).expect(75).stderr, "left to cron");
    }
    machine.sh("solocron run backup --missed --since 09:00").expect(0);
    assert_eq!(machine.out("ran"), ran);
    machine.sh("solocron run backup --slot 10:00 --again").expect(0);
    assert_eq!(machine.out("ran"), ran + "backup\n");

    machine.set_clock("2031-05-05T12:30:10Z".parse().unwrap());
    machine.write("/etc/cron.d/new", &line("report"));
    machine.sh("solocron reload").expect(0);
    assert_eq!(why(&machine, "report --at 12:00")["cause"], "table_changed");
}

#[test]
fn the_slots_that_a_downtime_costs_are_one_mail_for_each_address() {
    let Some(machine) = Machine::with_cron("2031-05-05T22:00:20Z") else { return };
    let nightly: String = (1..=30).map(|minute| format!("{minute} 3 * * * root true {minute}\n")).collect();
    let others =
        "* * * * * root : often\nMAILTO=ops@example.com\n0 4 * * * root : ops\nMAILTO=\"\"\n0 5 * * * root : no\n";
    machine.write("/etc/cron.d/jobs", &(nightly + others));
    shut_down(machine.daemon());
    machine.set_clock("2031-05-06T08:00:20Z".parse().unwrap());
    let daemon = machine.daemon();
    eventually("two mails", || machine.mails().len() >= 2);
    // A success after a loss is no news.
    let first = machine.sandbox.events().into_iter().find(|event| event["first"] == "2031-05-06T03:01:00Z").unwrap();
    machine.sh(&format!("solocron run {} --slot 03:01", first["job"])).expect(0);
    shut_down(daemon);
    let mut mails: Vec<String> = machine.mails().iter().map(|mail| mail.replace("=\n", "")).collect();
    mails.sort();
    let [to_ops, to_root] = &mails[..] else { panic!("{mails:#?}") };
    assert_has(to_ops, "To: ops@example.com\n");
    assert_eq!(to_ops.matches("solocron run ").count(), 1, "{to_ops}");
    assert_has(to_root, "Subject: [solocron] 30 ");
    assert_eq!(to_root.matches("solocron run true-").count(), 30, "{to_root}");
}

#[test]
fn a_nightly_line_that_a_shutdown_cuts_short_is_mailed_and_an_error_in_status() {
    let Some(machine) = Machine::with_cron("2031-05-05T02:59:30Z") else { return };
    machine.write("/etc/solocron/solocron.toml", "[system_defaults]\nshutdown_wait = '0s'\n");
    let lines =
        "# solocron: name = 'nightly'\n0 3 * * * root sleep 600\n# solocron: name = 'often'\n* * * * * root sleep 601
# solocron: name = 'service'\n@reboot root sleep 602\n";
    machine.write("/etc/cron.d/jobs", lines);
    let daemon = machine.daemon();
    machine.set_clock("2031-05-05T03:00:05Z".parse().unwrap());
    machine.sh("solocron reload").expect(0);
    for job in ["nightly", "often", "service"] {
        machine.sandbox.first("start", job);
    }
    shut_down(daemon);
    let _daemon = machine.daemon();
    let status = machine.sh("solocron status").stdout;
    assert_has(&status, "error: nightly: its last run was cut short");
    assert!(!status.contains("error: service"), "{status}");
    let mail = until("the mail", || machine.mails().pop());
    assert_has(&mail, "Subject: [solocron] nightly was cut short by a shutdown");
}

#[test]
fn a_nightly_line_whose_runner_is_killed_is_mailed_with_the_command_that_runs_it_again() {
    let Some(machine) = Machine::with_cron("2031-05-05T02:59:30Z") else { return };
    machine.write("/etc/cron.d/jobs", "# solocron: name = 'nightly'\n0 3 * * * root sleep 600\n");
    let _daemon = machine.daemon();
    machine.set_clock("2031-05-05T03:00:05Z".parse().unwrap());
    machine.sh("solocron reload").expect(0);
    let start = machine.sandbox.first("start", "nightly");
    machine.sh(&format!("kill -KILL {} {}", start["runner"]["pid"], start["pid"])).expect(0);
    assert_eq!(machine.sandbox.first("exit", "nightly")["outcome"], "lost");
    let mail = until("the mail", || machine.mails().pop()).replace("=\n", "");
    assert_has(&mail, "To: root\nSubject: [solocron] nightly ");
    assert_has(&mail, "solocron run nightly --slot 2031-05-05T03:00:00Z");
}

#[test]
fn a_crontab_that_is_broken_before_the_daemon_starts_is_mailed() {
    let Some(machine) = Machine::debian() else { return };
    machine.write("/etc/cron.d/app", "MAILTO=ops@example.com\n0 3 * * * root true\nbad line\n");
    machine.write("/etc/cron.d/quiet", "MAILTO=\"\"\nbad line\n");
    machine.spool("alice", "bad line\n");
    let daemon = machine.daemon();
    eventually("two mails", || machine.mails().len() >= 2);
    shut_down(daemon);
    let mut mails = machine.mails();
    mails.sort();
    let [to_alice, to_ops] = &mails[..] else { panic!("{mails:#?}") };
    assert_has(to_alice, "To: alice\nSubject: [solocron] /var/spool/cron/crontabs/alice has errors");
    assert_has(to_ops, "To: ops@example.com\nSubject: [solocron] /etc/cron.d/app has errors");
}

#[test]
fn why_says_that_flock_may_have_found_its_lock_busy() {
    let sandbox = Sandbox::new();
    let line = |name: &str, command: &str| format!("# solocron: name = '{name}'\n@daily {command}\n");
    let lines = [
        line("busy", "flock -n {dir}/held true"),
        line("coded", "flock -n -E 9 {dir}/held true"),
        line("loud", "flock -n {dir}/free sh -c 'echo no; exit 1'"),
        line("waits", "flock {dir}/free false"),
    ];
    sandbox.write("crontab", &lines.concat());
    let held = std::fs::File::create(sandbox.path("held")).unwrap();
    held.lock().unwrap();
    let _daemon = sandbox.daemon_from(&mut sandbox.solocron(&["daemon", "--crontab", "crontab"]));
    for (job, code, has_hint) in [("busy", 1, true), ("coded", 9, true), ("loud", 1, false), ("waits", 1, false)] {
        sandbox.run(&["run", job]).expect(code);
        let answer = sandbox.run(&["why", "--json", job]).stdout;
        assert_eq!(answer.contains(&format!("flock exits with status {code} when its lock /")), has_hint, "{answer}");
    }
}
