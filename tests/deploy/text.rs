//! What a user's job prints, or calls itself, stays text on root's terminal and in the log.

use crate::host::Host;
use crate::support::*;

/// Would clear the screen, set the title, overwrite the line, forge another and reverse what follows.
const PRINTF: &str = r#"printf 'a\033[2J\033]0;b\007\302\233c\rd\n{"event":"exit"}\342\200\256e\377'"#;

#[track_caller]
fn assert_harmless(text: &str) {
    assert!(!text.contains(|c: char| c.is_control() && c != '\n' || c == '\u{202e}'), "{text:?}");
}

#[test]
fn a_jobs_output_neither_drives_the_console_nor_forges_a_line() {
    let table = "[jobs.job]\nuser = 'alice'\ncommand = 'sh {dir}/print; echo; echo finished'";
    let Some(host) = Host::with_table(table) else { return };
    host.write("print", PRINTF);
    for format in ["text", "json"] {
        let mut daemon =
            host.daemon_from(&mut host.command("root", &format!("exec solocron daemon --log-format {format}")));
        host.ok("alice", "solocron run job");
        daemon.await_output("finished");
        daemon.stop();
        let console = daemon.output();
        if format == "text" {
            assert_harmless(&console);
            assert!(console.lines().all(|line| line.starts_with(char::is_numeric)), "{console}");
        } else {
            let lines = console.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            assert_eq!(lines.filter(|line| line["event"] == "exit").count(), 1);
        }
    }
}

#[test]
fn the_name_of_another_users_process_stays_text() {
    let table = "[jobs.job]\nlock_file = '{dir}/pub/shared.lock'\ncommand = 'true'";
    let Some(host) = Host::with_table(table) else { return };
    host.write("hold", &format!("exec 9>pub/shared.lock; flock 9; exec -a \"named$({PRINTF})\" sleep 1000"));
    let holder = host.spawn(&mut host.command("alice", "exec bash hold"));
    eventually("the holder to take its name", || {
        std::fs::read(format!("/proc/{}/cmdline", holder.pid())).unwrap().starts_with(b"named")
    });
    let daemon = host.boot();
    let skipped = host.sh("root", "solocron run job").expect(75).stderr;
    daemon.await_output("named");
    assert!(skipped.contains("named"), "{skipped}");
    assert_harmless(&skipped);
    assert_harmless(&daemon.output());
    assert_harmless(&host.sh("root", "solocron status; solocron history; solocron why job").stdout);
    assert_eq!(host.events().iter().filter(|event| event["job"] == "job").count(), 1);
}

#[test]
fn a_crontab_cannot_add_a_header_to_its_mail() {
    let Some(host) = Host::with_table("") else { return };
    host.script("bin/sendmail", "#!/bin/sh\n{ echo \"$@\"; cat; echo sent; } >{dir}/pub/mail\n");
    let lines = "MAILTO=alice\nCONTENT_TYPE=text/plain\rBcc: a\nNOTE=x\rBcc: b\n@reboot alice echo Bcc: c #\rBcc: d\n";
    host.write("crontab", lines);
    let _daemon =
        host.daemon_from(&mut host.command("root", "exec solocron daemon --crontab crontab --dialect system"));
    eventually("the mail", || host.read("pub/mail").ends_with("sent\n"));
    let mail = host.read("pub/mail");
    let (head, body) = mail.split_once("\n\n").unwrap();
    assert!(!head.contains('\r') && !head.contains("\nBcc"), "{mail:?}");
    assert!(body.starts_with("Bcc: c\n"), "{mail:?}");
}

#[test]
fn a_name_cannot_carry_syntax_into_a_label_a_query_or_a_path() {
    for name in [r#"a\"} 1"#, r"a\nb", r"a\\", "a';--", "../a", "<b>", "-a"] {
        for table in
            [format!("[jobs.\"{name}\"]\ncommand = 'true'"), format!("[jobs.a]\ncommand = 'true'\nlock = \"{name}\"")]
        {
            let refused = Sandbox::with_table(&table).run(&["check"]).expect(78);
            assert!(refused.stderr.contains("name"), "{refused:?}");
        }
    }
}
