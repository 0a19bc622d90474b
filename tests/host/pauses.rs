//! Who paused a job, and why.

use solocron::sys::{hostname, user};

use crate::*;

fn pause_of(sandbox: &Sandbox) -> Value {
    sandbox.run(&["status", "--json", "job"]).expect(0).json().remove(0)["pause"].take()
}

#[test]
fn a_pause_and_a_resume_record_who_and_why_with_and_without_a_daemon() {
    for has_daemon in [false, true] {
        let sandbox = Sandbox::with_table(&on_request("true", ""));
        let _daemon = has_daemon.then(|| sandbox.daemon());
        let with_sudo = |args: &[&str]| Ran::of(sandbox.solocron(args).env("SUDO_USER", "carol")).expect(0);
        with_sudo(&["pause", "job", "--reason", "new disk"]);
        let (pause, name) = (pause_of(&sandbox), user::name_of(user::uid()));
        assert_eq!([&pause["by"]["user"], &pause["by"]["host"], &pause["reason"]], [&name, hostname(), "new disk"]);
        with_sudo(&["resume", "job"]);

        eventually("both to be logged", || sandbox.notices("pauses_changed").len() == 2);
        let sudo = if user::uid() == 0 { " (sudo by carol)" } else { "" };
        let (author, notices) = (format!("by {name}{sudo} on {}", hostname()), sandbox.notices("pauses_changed"));
        assert_eq!(notices[0]["message"], format!("paused job until resumed, {author}: new disk"));
        assert_eq!(notices[1]["message"], format!("resumed job, {author}"));
    }
}

#[test]
fn a_reason_is_limited_and_cannot_drive_a_terminal_or_forge_a_line() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    let daemon = sandbox.daemon();
    assert!(sandbox.run(&["pause", "job", "--reason", &"é".repeat(201)]).expect(2).stderr.contains("limit is 200"));
    sandbox.run(&["pause", "job", "--reason", " "]).expect(2);
    assert!(pause_of(&sandbox).is_null());

    sandbox.run(&["pause", "job", "--reason", "a\x1b[2J\nb"]).expect(0);
    let shown = r": a\u{1b}[2J\nb";
    eventually("a skip with the reason", || {
        daemon.output().lines().any(|line| line.contains(" skip ") && line.ends_with(shown))
    });
    assert!(!daemon.output().contains('\x1b'));
    for command in ["status", "why", "history"] {
        let text = sandbox.run(&[command, "job"]).expect(0).stdout;
        assert!(text.contains(r"a\u{1b}[2J\nb") && !text.contains('\x1b'), "{command}: {text}");
    }
}

#[test]
fn a_pause_of_the_first_release_opens_and_the_file_keeps_its_version_and_fields() {
    let sandbox = Sandbox::with_table(&format!("{}[jobs.other]\ncommand = 'true'", on_request("true", "")));
    sandbox.run(&["resume", "job"]).expect(0);
    let old = serde_json::json!({"since": "2020-01-01T00:00:00Z", "until": null});
    sandbox.write("state/pauses.json", &format!(r#"{{"version":1,"pauses":{{"job":{old}}}}}"#));
    assert_eq!(pause_of(&sandbox), old);

    sandbox.run(&["pause", "other", "--reason", "why not"]).expect(0);
    let stored: Value = serde_json::from_str(&sandbox.read("state/pauses.json")).unwrap();
    assert_eq!((&stored["version"], &stored["pauses"]["job"]), (&1.into(), &old));
    assert!(stored["pauses"]["other"]["since"].is_string());
}
