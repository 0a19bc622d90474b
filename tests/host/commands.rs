//! `check`, `next`, `init` and `schema`, the examples, and the limits.

use std::io::{Read, Write};
use std::path::Path;

use crate::*;

#[test]
fn the_example_shows_a_start_a_skip_a_queued_run_and_an_exit() {
    let sandbox = Sandbox::with_table(include_str!("../../config/example.toml"));
    let daemon = sandbox.daemon();
    for line in ["start  backup", "skip   backup  still running: pid=", "queue  report", "exit   backup  success"] {
        daemon.await_output(line);
    }
}

#[test]
fn every_table_in_the_docs_and_in_config_is_valid() {
    let (sandbox, root) = (Sandbox::new(), Path::new(env!("CARGO_MANIFEST_DIR")));
    let texts = |pattern: &str| {
        glob::glob(root.join(pattern).to_str().unwrap())
            .unwrap()
            .map(|path| std::fs::read_to_string(path.unwrap()).unwrap())
    };
    let blocks = |page: String| {
        page.split("```toml\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect::<Vec<_>>()
    };
    let starter = sandbox.run(&["init"]).expect(0).stdout;
    let is_setting = |line: &str| line.starts_with("# [") || line.contains(" = ");
    let uncommented = starter
        .lines()
        .map(|line| format!("{}\n", if is_setting(line) { line.trim_start_matches("# ") } else { line }))
        .collect();
    let tables: Vec<String> = texts("README.md")
        .chain(texts("docs/*.md"))
        .flat_map(blocks)
        .chain(texts("config/*.toml"))
        .chain([uncommented])
        .collect();
    assert!(tables.len() > 4);
    for table in tables {
        sandbox.table(&table);
        let checked = sandbox.run(&["check"]);
        assert_eq!(checked.code, 0, "{table}\n{}", checked.stderr);
    }
}

#[test]
fn the_configuration_page_describes_every_key_of_the_schema() {
    let schema: Value = serde_json::from_str(&Sandbox::new().run(&["schema"]).expect(0).stdout).unwrap();
    let job = &schema["properties"]["jobs"]["additionalProperties"];
    let keys: Vec<&String> =
        [&schema, job].iter().flat_map(|object| object["properties"].as_object().unwrap().keys()).collect();
    let page = include_str!("../../docs/configuration.md");
    assert!(keys.len() > 40);
    assert_eq!(keys.iter().find(|key| !page.contains(&format!("`{key}`")) && !page.contains(&format!("[{key}"))), None);
}

#[test]
fn check_underlines_each_mistake_and_writes_nothing() {
    let sandbox =
        Sandbox::with_table("\u{feff}[jobs.a]\r\ncommand = 'touch ran'\r\ntimeout = 30\r\nshedule = '@daily'");
    let expected = "\
error: `30` has no unit
 --> {dir}/table.toml:3:11
  |
3 | timeout = 30
  |           ^^
  |
  = help: write \"30s\" for seconds, \"30m\" for minutes or \"30h\" for hours

error: unknown key `shedule`
 --> {dir}/table.toml:4:1
  |
4 | shedule = '@daily'
  | ^^^^^^^
  |
  = help: did you mean `schedule`?

solocron: the table has 2 errors
";
    assert_eq!(sandbox.run(&["check"]).expect(78).stderr, sandbox.fill(expected));
    assert_eq!(sandbox.run(&["check", "--json"]).expect(78).json()[1]["line"], 4);
    sandbox.table("[jobs.a]\ncommand = 'touch ran'\nschedule = '0 0 0 1 1 * 2099'\ntimezone = 'asia/tokyo'");
    assert!(sandbox.run(&["check"]).expect(0).stdout.starts_with("a  2099-01-01T00:00:00+09:00\n"));
    assert!(!sandbox.path("state").exists() && !sandbox.path("ran").exists());
}

#[test]
fn next_lists_all_jobs_in_time_order_each_in_its_zone() {
    let sandbox = Sandbox::with_table(
        "[jobs.a]\ncommand = 'a'\nschedule = '0 9 * * *'\ntimezone = 'America/Vancouver'\n[jobs.b]\ncommand = 'b'\nschedule = '0 12 * * *'",
    );
    let listed = sandbox.run(&["next", "--from", "2027-01-15T00:00:00Z", "-n", "3"]).expect(0).stdout;
    assert_eq!(
        listed,
        "2027-01-15T12:00:00+00:00  Fri  b\n2027-01-15T09:00:00-07:00  Fri  a\n2027-01-16T12:00:00+00:00  Sat  b\n"
    );
    assert!(sandbox.run(&["next", "bb"]).expect(1).stderr.contains("did you mean `b`?"));
    sandbox.run(&["next", "--schedule", "61 * * * *"]).expect(2);
    let piped = Ran::of(
        sandbox
            .program("bash")
            .args(["-c", "set -o pipefail; solocron next --schedule '* * * * *' -n 999999 | head -1"]),
    );
    assert_eq!(piped.expect(0).stderr, "");
}

#[test]
fn commands_find_the_table_that_was_last_run_also_from_a_deep_state_folder() {
    let sandbox = Sandbox::new();
    sandbox.write("other.toml", &on_request("echo found", ""));
    let deep = sandbox.path(&"deep/".repeat(30));
    let solocron = |args: &[&str]| {
        let mut command = sandbox.solocron(args);
        command.env("SOLOCRON_STATE_DIR", &deep).env("XDG_CONFIG_HOME", sandbox.root());
        command
    };
    let mut daemon = sandbox.spawn(&mut solocron(&["daemon", "-c", "other.toml"]));
    eventually("the daemon", || Ran::of(&mut solocron(&["status", "--health"])).code == 0);
    assert_eq!(Ran::of(&mut solocron(&["run", "job"])).expect(0).stderr, "");
    assert_eq!(daemon.stop(), 0);
    Ran::of(&mut solocron(&["status", "--health"])).expect(1);
    if !Path::new("/etc/solocron/solocron.toml").exists() {
        assert_eq!(Ran::of(&mut solocron(&["run", "job"])).expect(0).stdout, "found\n");
    }
}

#[test]
fn each_limit_admits_what_is_just_under_it_and_names_itself_to_what_is_over() {
    let sandbox = Sandbox::new();
    let check = |table: String| {
        sandbox.table(&table);
        Ran::of(&mut sandbox.shell("ulimit -v 2000000; solocron check >/dev/null"))
    };
    check(" ".repeat(16 << 20)).expect(0);
    assert!(check(" ".repeat((16 << 20) + 1)).expect(78).stderr.contains("limit of 16.0 MiB"));
    assert!(sandbox.run(&["check", "-c", "/dev/zero"]).expect(78).stderr.contains("limit of 16.0 MiB"));
    let jobs = |count| (0..count).map(|index| format!("[jobs.j{index}]\ncommand = 'x'\n")).collect();
    check(jobs(100_000)).expect(0);
    assert!(check(jobs(100_001)).expect(78).stderr.contains("limit of 100,000"));

    sandbox.table(&on_request(&format!("exit 9 #{}", "x".repeat((128 << 10) - 9)), ""));
    let _daemon = sandbox.daemon();
    sandbox.run(&["run", "job"]).expect(9);
    for (length, answer) in [(1 << 20, "Done"), ((1 << 20) + 1, "limit of 1 MiB")] {
        let mut socket = std::os::unix::net::UnixStream::connect(sandbox.path("state/control")).unwrap();
        let body = format!("\"Health\"{}", " ".repeat(length - 8));
        let _ = socket.write_all(&[&[0], &(length as u32).to_le_bytes()[..], body.as_bytes()].concat());
        let mut reply = Vec::new();
        let _ = socket.read_to_end(&mut reply);
        assert!(String::from_utf8_lossy(&reply).contains(answer));
    }
}

#[test]
fn run_and_pause_do_not_drop_a_store_that_the_daemon_had_from_its_environment() {
    let sandbox = Sandbox::with_table(&on_request("true", ""));
    let store = sandbox.fill("redis+unix://{dir}/absent.sock");
    sandbox
        .daemon_from(sandbox.solocron(&["daemon"]).env("SOLOCRON_LOCK_STORE", store).env("SOLOCRON_FLEET", "f"))
        .kill();
    for command in ["run", "pause"] {
        assert!(sandbox.run(&[command, "job"]).expect(1).stderr.contains("SOLOCRON_LOCK_STORE"));
        Ran::of(sandbox.solocron(&[command, "job"]).env("SOLOCRON_LOCK_STORE", "none")).expect(0);
    }
}
