//! crontab(1), for root and for ordinary users.

use crate::*;

fn linked(machine: Option<Machine>) -> Option<Machine> {
    machine.inspect(|machine| drop(machine.sh("ln -s solocron /usr/local/bin/crontab").expect(0)))
}

#[test]
fn a_user_installs_lists_and_removes_a_crontab_through_the_daemon() {
    let Some(machine) = linked(Machine::debian()) else { return };
    let _daemon = machine.daemon();
    for flag in ["-l", "-r"] {
        let ran = machine.by("alice", &format!("crontab {flag}")).expect(1);
        assert_eq!((&*ran.stdout, &*ran.stderr), ("", "no crontab for alice\n"));
    }
    let installed = machine.by(
        "alice",
        r"printf '\357\273\277# Gr\366\337e\r\n\r\n# solocron: name = \42who\42\r\n@daily id -un' | crontab -",
    );
    assert_eq!(installed.expect(0).stderr, "");
    assert_eq!(machine.by("alice", "solocron run alice.who").expect(0).stdout, "alice\n");
    let same = r"printf '# Gr\366\337e\n\n# solocron: name = \42who\42\n@daily id -un\n' >out/expected; crontab -l | cmp - out/expected";
    machine.by("alice", same).expect(0);
    let spool = || machine.sh("cd /var/spool/cron; stat -c '%U:%G %a' . crontabs crontabs/*; cksum crontabs/*").stdout;
    let before = spool();
    machine.by("alice", "crontab -l | crontab -").expect(0);
    assert!(
        before == spool() && before.starts_with("root:root 755\nroot:crontab 1730\nalice:crontab 600\n"),
        "{before}"
    );
    machine.by("bob", "crontab -l").expect(1);
    assert_has(&machine.by("bob", "crontab -u alice -l").expect(1).stderr, "only root");
    machine.by("alice", "echo n | crontab -i -r && crontab -l").expect(0);
    machine.by("alice", "echo y | crontab -ri").expect(0);
    assert!(machine.jobs_of("root").is_empty());
}

#[test]
fn a_crontab_with_an_error_or_past_a_limit_leaves_the_old_one() {
    let Some(machine) = linked(Machine::debian()) else { return };
    let _daemon = machine.daemon();
    machine.by("alice", "echo '@daily old' | crontab").expect(0);
    for (text, cause) in [
        ("echo '61 * * * * x'", "`61` as a minute"),
        ("echo '@every 1m x'", "Debian's cron"),
        ("printf '# solocron: user = \"root\"\\n@daily x\\n'", "a user's crontab runs as that user"),
        ("seq -f '@daily x %g' 1001", "limit of 1,000"),
        ("yes '# padding'", "limit of 1.0 MiB"),
    ] {
        assert_has(&machine.by("alice", &format!("{text} | crontab -")).expect(1).stderr, cause);
    }
    assert_has(&machine.by("alice", "crontab missing").expect(1).stderr, "cannot read missing");
    machine
        .by("alice", "echo '@daily new' | crontab -T - && echo '@daily new' >out/new && crontab -n out/new")
        .expect(0);
    machine.by("alice", "echo nonsense | crontab -n -").expect(1);
    machine.by("alice", "script -qec crontab /dev/null").expect(2);
    assert_eq!(machine.by("alice", "crontab -l").stdout, "@daily old\n");
    machine.by("alice", "{ seq -f '@daily x %g' 1000; yes \"# $(seq -s ' ' 50)\" | head -7000; } >out/big; crontab out/big && crontab -l | cmp - out/big").expect(0);
}

#[test]
fn the_daemon_does_not_rely_on_the_command_to_check_a_crontab() {
    use std::io::Write;

    use solocron::control::CrontabRequest;
    use solocron::control::{self, Frame, Reply, Request};
    let Some(machine) = Machine::debian() else { return };
    let _daemon = machine.daemon();
    let mut socket = control::connect(&machine.path("/run/solocron/control")).unwrap().unwrap();
    socket.write_all(&control::encode(&Request::Crontab(CrontabRequest::Install)).unwrap()).unwrap();
    assert!(matches!(control::read::<Reply>(&mut socket), Ok(Frame::Output(..))));
    socket.write_all(&control::encode_output(solocron::model::Stream::Stdout, b"nonsense\n")).unwrap();
    assert!(
        matches!(control::read(&mut socket), Ok(Frame::Message(Reply::Failed(text))) if text.contains("the crontab:1"))
    );
    assert!(!machine.path("/var/spool/cron/crontabs/root").exists());
}

#[test]
fn cron_allow_and_cron_deny_apply_to_all_but_root() {
    let Some(machine) = linked(Machine::plain()) else { return };
    let _daemon = machine.daemon();
    let allowed = || ["root", "alice", "bob"].map(|user| machine.by(user, "echo '@daily x' | crontab -").code == 0);
    assert_eq!(allowed(), [true, false, false]);
    machine.write("/etc/cron.deny", "# none but\nbob\r\n");
    assert_eq!(allowed(), [true, true, false]);
    machine.write("/etc/cron.allow", "bob");
    assert_eq!(allowed(), [true, false, true]);
    assert_has(&machine.by("alice", "crontab -l").expect(1).stderr, "/etc/cron.allow does not list you");
    assert_eq!(machine.sh("cd /var/spool; stat -c '%U %a' cron cron/bob").stdout, "root 700\nbob 600\n");
}

#[test]
fn an_edit_is_installed_or_kept_for_another_try() {
    let Some(machine) = linked(Machine::debian()) else { return };
    let _daemon = machine.daemon();
    let edit =
        |editor: &str| machine.by("alice", &format!("TMPDIR={{dir}}/out EDITOR=false VISUAL=\"{editor}\" crontab -e"));
    assert_has(&edit("true").expect(0).stderr, "no changes made");
    machine.by("alice", "crontab -l").expect(1);
    assert_has(&edit("echo '@daily echo \\$(date +%F)' >").expect(0).stderr, "warning");
    edit("echo '@daily one' >").expect(0);
    edit("kill -INT \\$PPID; sed -i s/one/two/").expect(0);
    assert_has(&edit("false").expect(1).stderr, "the editor `false` failed");
    assert_eq!(machine.sh("ls out").stdout, "");
    for (editor, cause, kept) in [
        ("echo nonsense >>", "has errors", "nonsense"),
        ("echo '@daily other' | crontab -; echo '@daily mine' >>", "changed meanwhile", "mine"),
    ] {
        let said = edit(editor).expect(1).stderr;
        assert_has(&said, cause);
        assert_has(&std::fs::read_to_string(said.trim_end().rsplit(' ').next().unwrap()).unwrap(), kept);
    }
    assert_eq!(machine.by("alice", "crontab -l").stdout, "@daily other\n");
    machine.sandbox.script(
        "second-try",
        "#!/bin/sh\nif grep -q bad $1; then echo '@daily good'; else echo bad; fi >$1.new; mv $1.new $1\n",
    );
    machine
        .by("alice", "echo y | TMPDIR={dir}/out VISUAL={dir}/second-try script -qec 'crontab -e' /dev/null")
        .expect(0);
    assert_eq!(machine.by("alice", "crontab -l").stdout, "@daily good\n");
}

#[test]
fn root_needs_no_daemon_and_debians_crontab_reads_and_writes_the_same_files() {
    let Some(machine) = linked(Machine::with_cron("2031-05-05T12:00:00Z")) else { return };
    let text = "# one\n# two\n@daily x\n";
    machine.sandbox.write("text", text);
    assert_eq!(machine.sh("crontab -u alice text && debian-crontab -u alice -l").expect(0).stdout, text);
    assert_eq!(machine.sh("debian-crontab -u bob text && solocron crontab -u bob -l").expect(0).stdout, text);
    assert_eq!(machine.sh("stat -c '%U %a' /var/spool/cron/crontabs/*").stdout, "alice 600\nbob 600\n");
    assert_has(&machine.sh("crontab -u carol -l").expect(1).stderr, "there is no user carol");
    machine.sh("ln -sf /etc/shadow /var/spool/cron/crontabs/bob").expect(0);
    let _daemon = machine.daemon();
    assert_eq!(machine.by("bob", "crontab -l").expect(1).stdout, "");
}

#[test]
fn with_no_daemon_a_user_is_told_the_way_round_or_uses_a_spool_of_their_own() {
    let Some(machine) = linked(Machine::debian()) else { return };
    machine.sh("echo '@daily old' | crontab -u alice -").expect(0);
    for command in ["crontab -l", "echo '@daily new' | crontab -", "crontab -r"] {
        let said = machine.by("alice", command).expect(1).stderr;
        assert!(said.contains("is not running") && said.contains("`crontab -u alice` as root"), "{said}");
    }
    machine.sh("chown alice /var/spool/cron/crontabs").expect(0);
    assert_eq!(machine.by("alice", "echo '@daily new' | crontab - && crontab -l").expect(0).stdout, "@daily new\n");
    assert_eq!(job_stems(&machine.check().expect(0)), ["alice.new"]);
    machine.write("/etc/cron.deny", "alice\n");
    assert_has(&machine.by("alice", "crontab -r").expect(1).stderr, "not allowed");
}

#[test]
fn with_no_daemon_the_hosts_own_crontab_program_does_the_work() {
    let Some(machine) = linked(Machine::with(Original::Debian13)) else { return };
    let overlay = "mkdir bin; cp -a /usr/sbin/debian-crontab bin/crontab; mount -t overlay -o lowerdir={dir}/bin:/usr/bin - /usr/bin";
    machine.sh(overlay).expect(0);
    assert_eq!(machine.by("alice", "crontab -l").expect(1).stderr, "no crontab for alice\n");
    assert_eq!(machine.by("alice", "printf '@daily x\\r\\n' | crontab - && crontab -l").expect(0).stdout, "@daily x\n");
    assert_eq!(job_stems(&machine.check().expect(0)), ["alice.x"]);
    machine.by("alice", "crontab -r && ! crontab -l").expect(0);
}
