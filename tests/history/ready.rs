//! What a rollout asks: `status --ready`, `/ready` and `check --strict`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;

use serde_json::json;
use solocron::control::{self, Reply, Request};
use solocron::state::StateDir;

use crate::http::{LISTEN, Site};
use crate::support::*;

const JOB: &str = "[jobs.job]\ncommand = 'true'\n";

/// Waits until `status --ready` prints exactly one line for each of these texts, and returns its output.
#[track_caller]
fn await_unready(sandbox: &Sandbox, texts: &[&str]) -> String {
    until(&format!("the causes {texts:?}"), || {
        let ran = sandbox.run(&["status", "--ready"]);
        let has_all = texts.iter().all(|text| ran.stdout.contains(&sandbox.fill(text)));
        (has_all && ran.stdout.lines().count() == texts.len()).then(|| ran.expect(1).stdout)
    })
}

#[track_caller]
fn await_ready(sandbox: &Sandbox) {
    eventually("readiness", || sandbox.run(&["status", "--ready"]).code == 0);
}

#[test]
fn ready_needs_a_daemon_a_job_and_no_rejected_file_while_health_needs_only_the_daemon() {
    let main = format!("{LISTEN}include = 'jobs.d/*.toml'\n");
    let sandbox = Sandbox::with_table(&main);
    assert_eq!(sandbox.run(&["status", "--ready"]).expect(1).stdout, "not ready: no daemon answers\n");
    let _daemon = sandbox.daemon();
    let site = Site::of(&sandbox);
    await_unready(&sandbox, &["not ready: no job is loaded"]);
    let answer = sandbox.run(&["status", "--ready", "--json"]).expect(1).json();
    assert_eq!(answer, [json!({ "ready": false, "causes": [{ "cause": "no_jobs", "details": [] }] })]);

    sandbox.write("jobs.d/bad.toml", "[jobs.bad]");
    let detailed = await_unready(&sandbox, &["no job is loaded", "a file is rejected: {dir}/jobs.d/bad.toml:1"]);
    assert_eq!(site.get(&format!("/ready?token={}", site.token)), (503, detailed));
    assert_eq!(site.get("/ready"), (503, "not ready: a file is rejected\nnot ready: no job is loaded\n".into()));
    assert_eq!(site.get("/health").0, 200);
    assert!(!sandbox.run(&["status", "--health", "--json"]).expect(0).stdout.contains("unready"));

    sandbox.write("jobs.d/bad.toml", JOB);
    await_ready(&sandbox);
    assert_eq!(site.get("/ready"), (200, "ready\n".into()));
    assert_eq!(sandbox.run(&["status", "--ready", "--json"]).json(), [json!({ "ready": true, "causes": [] })]);

    // The last good table is still in force, but the next daemon would not start.
    sandbox.table("[jobs");
    await_unready(&sandbox, &["a file is rejected: {dir}/table.toml:1"]);
    sandbox.table(&main);
    await_ready(&sandbox);
}

#[test]
fn every_missing_variable_is_named_and_no_value_is_shown() {
    let table = r#"
        fleet = "test"
        [defaults]
        notify = [{ webhook = { env = "NO_HOOK" } }]
        [jobs.job]
        command = "true"
        env = { A = { env = "NO_VALUE" }, B = { env = "PRESENT" }, C = { env = "EMPTY" } }
        ping = { env = "EMPTY" }
        [jobs.off]
        command = "true"
        enabled = false
        env = { A = { env = "NOT_NEEDED" } }
        [jobs.shared]
        command = "true"
        lock_store = { env = "NO_STORE" }
    "#;
    let sandbox = Sandbox::with_table(&format!("{LISTEN}{table}"));
    let _daemon = sandbox.daemon_from(sandbox.solocron(&["daemon"]).env("PRESENT", "hunter2").env("EMPTY", ""));
    let missing = until("the secrets to be checked", || {
        let answer = sandbox.run(&["status", "--ready", "--json"]).expect(1).json().remove(0);
        answer["causes"].as_array()?.iter().find(|cause| cause["cause"] == "secret").cloned()
    });
    let expected = json!([
        "job `job`: the variable EMPTY is empty, and should hold a URL",
        "[defaults]: the variable NO_HOOK is not set",
        "job `shared`: the variable NO_STORE is not set",
        "job `job`: the variable NO_VALUE is not set",
    ]);
    assert_eq!(missing["details"], expected);
    let (status, public) = Site::of(&sandbox).get("/ready");
    assert!(status == 503 && public.contains("a secret is missing\n") && !public.contains("NO_"), "{public}");

    sandbox.table(JOB);
    await_ready(&sandbox);
}

#[test]
fn readiness_follows_secret_files_as_they_come_and_go() {
    let keys = "env = { KEY = { file = '{dir}/secrets/key' } }\nenv_file = '{dir}/app.env'";
    let sandbox = Sandbox::with_table(&format!("{JOB}{keys}"));
    let _daemon = sandbox.daemon();
    let (key, env_file) = ("cannot read {dir}/secrets/key", "cannot read the env_file {dir}/app.env");
    await_unready(&sandbox, &[key, env_file]);
    sandbox.write("v1/key", "hunter2");
    symlink("v1", sandbox.path("secrets")).unwrap();
    await_unready(&sandbox, &[env_file]);
    sandbox.write("app.env", "A=1");
    await_ready(&sandbox);

    sandbox.write("app.env", "hunter2");
    assert!(!await_unready(&sandbox, &["line 1 is not NAME=value"]).contains("hunter2"));
    sandbox.write("app.env", "A=1");
    await_ready(&sandbox);

    // Kubernetes updates a Secret by swapping a link.
    fs::create_dir(sandbox.path("v2")).unwrap();
    symlink("v2", sandbox.path("next")).unwrap();
    fs::rename(sandbox.path("next"), sandbox.path("secrets")).unwrap();
    await_unready(&sandbox, &[key]);
    sandbox.write("v2/key", "hunter2");
    await_ready(&sandbox);
    fs::remove_file(sandbox.path("v2/key")).unwrap();
    await_unready(&sandbox, &[key]);
}

#[test]
fn a_secret_on_a_hung_mount_is_named_and_holds_up_nothing_else() {
    let sandbox =
        Sandbox::with_table(&format!("{JOB}[jobs.stuck]\ncommand = 'true'\nenv.KEY.file = '{{dir}}/nfs/key'"));
    fs::create_dir(sandbox.path("nfs")).unwrap();
    let Some(_mount) = DeadMount::at(&sandbox.path("nfs")) else { return };
    let mut daemon = sandbox.daemon();
    await_unready(&sandbox, &["job `stuck`: reading {dir}/nfs/key hangs"]);
    sandbox.run(&["status", "--health"]).expect(0);
    sandbox.run(&["run", "job"]).expect(0);
    sandbox.table(JOB);
    await_ready(&sandbox);
    assert_eq!(daemon.stop(), 0);
}

#[test]
fn a_daemon_that_says_nothing_of_readiness_is_not_ready() {
    let sandbox = Sandbox::with_table(JOB);
    sandbox.daemon().stop();
    // This answers as 0.1.0 does.
    let socket = control::socket_path(&StateDir::locate(Some(&sandbox.path("state"))).unwrap());
    let _ = fs::remove_file(&socket);
    let listener = std::os::unix::net::UnixListener::bind(socket).unwrap();
    listener.set_nonblocking(true).unwrap();
    let mut command = sandbox.start(&["status", "--ready"]);
    eventually("the command to end", || {
        if let Ok((mut client, _)) = listener.accept()
            && let Ok(control::Frame::Message(request)) = control::read::<Request>(&mut client)
        {
            if matches!(request, Request::Health) {
                let health = json!({ "Health": { "pid": 1, "since": null, "faults": [], "problems": [] } });
                client.write_all(&control::encode(&health).unwrap()).unwrap();
            }
            client.write_all(&control::encode(&Reply::Done(String::new())).unwrap()).unwrap();
        }
        command.child.try_wait().unwrap().is_some()
    });
    assert_eq!(command.wait(), 1);
    assert!(command.output().contains("no readiness check; restart it"), "{}", command.output());
}

#[test]
fn a_strict_check_fails_on_the_tables_warnings_and_not_on_the_machines() {
    let sandbox = Sandbox::new();
    for (table, warning) in [
        (format!("{JOB}schedule = '0 0 31 2 *'"), "never fires"),
        (format!("include = 'jbos.d/*.toml'\n{JOB}"), "jbos.d/*.toml matches no file"),
    ] {
        sandbox.table(&table);
        assert!(sandbox.run(&["check"]).expect(0).stderr.contains(warning));
        let strict = sandbox.run(&["check", "--strict"]).expect(78).stderr;
        assert!(strict.contains(warning) && strict.contains("1 warning, and --strict allows none"), "{strict}");
        assert_eq!(sandbox.run(&["check", "--strict", "--json"]).expect(78).json()[0]["level"], "warning");
    }
    sandbox.write("jbos.d/empty.toml", "");
    sandbox.run(&["check", "--strict"]).expect(0);

    sandbox.table(&format!("fleet = 'shop'\n{JOB}env.KEY.env = 'NO_KEY'"));
    let shown = sandbox.run(&["check", "--strict"]).expect(0).stderr;
    assert!(shown.contains("NO_KEY is not set") && shown.contains("no store is named"), "{shown}");
    sandbox.table("[jobs.bad]");
    sandbox.run(&["check", "--strict"]).expect(78);
}
