//! What a user's job prints, or calls itself, stays text on root's terminal and in the log.

use crate::host::Host;

/// Would clear the screen, set the title, overwrite the line, forge another and reverse what follows.
const PRINTF: &str = r#"printf 'a\033[2J\033]0;b\007\302\233c\rd\n{"event":"exit"}\342\200\256e\377'"#;

#[track_caller]
fn assert_harmless(text: &str) {
    assert!(!text.contains(|letter: char| letter.is_control() && letter != '\n' || letter == '\u{202e}'), "{text:?}");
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
            let lines = console.lines().map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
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
    crate::support::eventually("the holder to take its name", || {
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
