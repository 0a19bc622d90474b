//! Webhooks, pings and commands, from a real daemon.

use std::sync::Arc;

use crate::receiver::{HANG, Http, daemon, daemon_command};
use crate::support::*;

fn notifying(server: &Http, jobs: &str) -> String {
    format!("[defaults]\nnotify = [{{ webhook = \"{}\" }}]\n{jobs}", server.url())
}

fn await_empty_outbox(sandbox: &Sandbox) {
    eventually("the outbox to be saved empty", || sandbox.read("state/alerts.json").contains(r#""outbox":[]"#));
}

const FAILING: &str = "[jobs.sync]\ncommand = 'echo \"<!channel> row 7\"; exit 3'\n";

#[test]
fn a_job_that_fails_every_second_sends_one_alert_and_then_its_recovery() {
    let server = Http::start(200);
    let job = "[jobs.sync]\nschedule = '* * * * * *'\noverlap = 'allow'\ncommand = 'echo private; test -e {dir}/fixed'";
    let sandbox = Sandbox::with_table(&notifying(&server, job));
    let _daemon = daemon(&sandbox);
    let alert = server.alert("sync", "new", "failure");
    sandbox.nth(4, "exit", "sync");
    sandbox.write("fixed", "");
    server.alert("sync", "recovered", "failure");
    assert_eq!(server.alerts().len(), 2);
    let text = alert["text"].as_str().unwrap();
    assert!(text.starts_with("sync failed on ") && text.contains("code=1"), "{text}");
    assert_eq!(alert["event"]["code"], 1);
    let request = &server.requests()[0];
    assert!(request.head.starts_with("POST /s3cret ") && request.head.contains("content-type: application/json"));
    assert!(!request.body.contains("private"), "output is sent only on request");
}

#[test]
fn output_is_sent_on_request_and_stays_text() {
    let server = Http::start(200);
    let sandbox =
        Sandbox::with_table(&format!("{FAILING}notify = [{{ webhook = {{ file = 'url' }}, output = true }}]"));
    sandbox.write("url", &format!("{}\r\n", server.url().replace("//", "//me:pw@")));
    let _daemon = daemon(&sandbox);
    sandbox.run(&["run", "sync"]).expect(3);
    let alert = server.alert("sync", "new", "failure");
    assert_eq!(alert["output"], "<!channel> row 7");
    assert!(alert["text"].as_str().unwrap().ends_with("```\n&lt;!channel&gt; row 7\n```"), "{alert}");
    assert!(server.requests()[0].head.contains("authorization: Basic bWU6cHc="));
}

#[test]
fn timeouts_lock_errors_busy_skips_and_shutdowns_are_alerted() {
    let server = Http::start(200);
    let jobs = "
        [jobs.slow]\nschedule = '@reboot'\ncommand = 'sleep 600'\ntimeout = '100ms'
        [jobs.unlockable]\nschedule = '@reboot'\ncommand = 'true'\nlock_file = '/dev/null/x'
        [jobs.nobody]\nschedule = '@reboot'\ncommand = 'true'\ndirectory = '/no/such/folder'
        [jobs.stuck]\nschedule = '* * * * * *'\ncommand = '{dir}/work'\nshutdown_wait = '0s'";
    let sandbox = Sandbox::with_table(&notifying(&server, jobs));
    let mut daemon = daemon(&sandbox);
    server.alert("slow", "new", "timeout");
    server.alert("nobody", "new", "spawn_failed");
    assert!(server.alert("unlockable", "new", "lock_error")["text"].as_str().unwrap().contains("/dev/null/x"));
    let detail = server.alert("stuck", "new", "blocked")["detail"].to_string();
    assert!(detail.contains("3 skips in a row; still running: pid="), "{detail}");
    await_empty_outbox(&sandbox);
    assert_eq!(daemon.stop(), 0);
    server.alert("stuck", "new", "shutdown");
}

#[test]
fn a_failure_is_alerted_when_the_next_slot_replaces_the_run_before_its_retry() {
    let server = Http::start(200);
    let job = "[jobs.sync]\nschedule = '* * * * * *'\ncommand = 'false'\noverlap = 'replace'\nretries = 3\nretry_delay = '1h'";
    let sandbox = Sandbox::with_table(&notifying(&server, job));
    let _daemon = daemon(&sandbox);
    assert_eq!(server.alert("sync", "new", "failure")["event"]["retry_cancelled"], true);
}

#[test]
fn a_rejected_table_is_alerted_once_and_so_is_its_fix() {
    let server = Http::start(200);
    let table = notifying(&server, "[jobs.a]\ncommand = 'true'\n[jobs.b]\ncommand = 'true'\n");
    let sandbox = Sandbox::with_table(&table);
    let (_daemon, file) = (daemon(&sandbox), sandbox.fill("{dir}/table.toml"));
    sandbox.table(&format!("{table}timeuot = '1h'\n"));
    assert!(server.alert(&file, "new", "table_rejected")["text"].as_str().unwrap().contains("timeuot"));
    sandbox.run(&["reload"]);
    sandbox.table(&table);
    server.alert(&file, "recovered", "table_rejected");
    assert_eq!(server.alerts().len(), 2);
}

#[test]
fn an_alert_is_retried_through_a_crash_and_its_url_is_written_nowhere() {
    let server = Http::start(503);
    let sandbox = Sandbox::with_table(&notifying(&server, FAILING));
    let mut first = daemon(&sandbox);
    sandbox.run(&["run", "sync"]).expect(3);
    first.await_output("cannot send an alert to notify 1 (webhook), and will try again: it answered 503");
    eventually("a retry", || server.requests().len() > 1);
    eventually("the notification to be saved", || sandbox.read("state/alerts.json").contains(r#""outbox":[{"#));
    first.kill();
    eventually("its last delivery to end", || sandbox.processes().is_empty());
    server.answer(200);
    let second = daemon(&sandbox);
    server.alert("sync", "new", "failure");
    await_empty_outbox(&sandbox);
    assert_eq!(server.alerts().len(), 1);
    assert!(server.requests().iter().all(|request| request.body == server.requests()[0].body));
    assert!(!(first.output() + &second.output()).contains("s3cret"));
    Ran::of(&mut sandbox.shell("grep -r s3cret state")).expect(1);
}

#[test]
fn what_happens_while_the_daemon_is_down_is_alerted_once_but_not_what_came_before_the_first_start() {
    let server = Http::start(200);
    let jobs = ["ancient", "meanwhile", "last"].map(|name| format!("[jobs.{name}]\ncommand = 'false'\n")).concat();
    let sandbox = Sandbox::with_table(&notifying(&server, &jobs));
    sandbox.run(&["run", "ancient"]).expect(1);
    daemon(&sandbox).stop();
    sandbox.run(&["run", "meanwhile"]).expect(1);
    let mut second = daemon(&sandbox);
    server.alert("meanwhile", "new", "failure");
    await_empty_outbox(&sandbox);
    second.stop();
    let _third = daemon(&sandbox);
    sandbox.run(&["run", "meanwhile"]).expect(1);
    sandbox.run(&["run", "last"]).expect(1);
    server.alert("last", "new", "failure");
    assert_eq!(server.alerts().iter().map(|alert| alert["job"].clone()).collect::<Vec<_>>(), ["meanwhile", "last"]);
}

#[test]
fn a_saved_outbox_of_version_1_is_delivered() {
    let server = Http::start(200);
    let sandbox = Sandbox::with_table(&notifying(&server, FAILING));
    sandbox.write("state/alerts.json", include_str!("alerts-1.json"));
    let _daemon = daemon(&sandbox);
    assert_eq!(server.alert("sync", "new", "failure")["event"]["run"], "k3f9x2a0bc");
}

#[test]
fn a_table_with_nobody_to_notify_keeps_nothing_until_a_reload_names_someone() {
    let (server, sandbox) = (Http::start(200), Sandbox::with_table(FAILING));
    let _daemon = daemon(&sandbox);
    sandbox.run(&["run", "sync"]).expect(3);
    assert!(!sandbox.path("state/alerts.json").exists());
    sandbox.table(&notifying(&server, FAILING));
    sandbox.run(&["reload"]).expect(0);
    sandbox.run(&["run", "sync"]).expect(3);
    server.alert("sync", "new", "failure");
}

#[test]
fn a_server_that_hangs_holds_up_neither_other_targets_nor_the_shutdown() {
    let (hanging, healthy) = (Http::start(HANG), Http::start(200));
    let jobs: String = (0..12).map(|n| format!("[jobs.j{n}]\nschedule = '@reboot'\ncommand = 'false'\n")).collect();
    let targets = format!("{{ webhook = '{}' }}, {{ webhook = '{}' }}", hanging.url(), healthy.url());
    let sandbox = Sandbox::with_table(&format!("[defaults]\nnotify = [{targets}]\n{jobs}"));
    let mut daemon = daemon(&sandbox);
    eventually("every alert", || healthy.alerts().len() == 12 && hanging.requests().len() >= 8);
    let arguments: Vec<String> = sandbox.processes().iter().flat_map(|process| process.arguments()).collect();
    assert!(!arguments.concat().contains("s3cret"));
    assert_eq!(daemon.stop(), 0);
    daemon.await_output("12 notifications left for the next start");
}

#[test]
fn a_refusal_or_a_redirect_is_logged_and_not_retried() {
    for (status, cause) in [(404, "404 Not Found"), (301, "301 Moved Permanently; use the URL that it redirects to")] {
        let server = Http::start(status);
        let sandbox = Sandbox::with_table(&notifying(&server, FAILING));
        let daemon = daemon(&sandbox);
        sandbox.run(&["run", "sync"]).expect(3);
        daemon.await_output(&format!("gave up sending an alert to notify 1 (webhook): it answered {cause}"));
        assert_eq!(server.requests().len(), 1);
    }
}

#[test]
fn tls_needs_a_certificate_that_the_host_trusts() {
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, PrivateKeyDer};
    let sandbox = Sandbox::new();
    let make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert -subj /CN=test \
        -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:false";
    if !available("openssl", Ran::of(&mut sandbox.shell(make)).code == 0) {
        return;
    }
    #[allow(deprecated, reason = "ring is the only provider that is compiled in")]
    let config = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth().with_single_cert(
        vec![CertificateDer::from_pem_file(sandbox.path("cert")).unwrap()],
        PrivateKeyDer::from_pem_file(sandbox.path("key")).unwrap(),
    );
    let config = Arc::new(config.unwrap());
    let server = Http::over(200, move |stream| {
        rustls::StreamOwned::new(rustls::ServerConnection::new(config.clone()).unwrap(), stream)
    });
    sandbox.table(&notifying(&server, FAILING).replace("http:", "https:"));
    let daemon = sandbox.daemon_from(daemon_command(&sandbox, &[]).env("SSL_CERT_FILE", sandbox.path("trusted")));
    sandbox.run(&["run", "sync"]).expect(3);
    daemon.await_output("TLS failed: invalid peer certificate");
    assert!(server.requests().is_empty());
    sandbox.write("trusted", &sandbox.read("cert"));
    server.alert("sync", "new", "failure");
}

#[test]
fn pings_report_the_start_and_the_exit_status_under_one_uuid_and_a_skip_sends_none() {
    let server = Http::start(200);
    let job = "[jobs.sync]\nschedule = '* * * * * *'\ncommand = '{dir}/work; exit $(cat {dir}/code)'";
    let sandbox = Sandbox::with_table(&format!("{job}\nping = '{}/?create=1'", server.url()));
    sandbox.write("code", "7");
    let _daemon = daemon(&sandbox);
    sandbox.nth(2, "skip", "sync");
    sandbox.release();
    sandbox.first("exit", "sync");
    sandbox.write("code", "0");
    eventually("a success", || server.requests().iter().any(|request| request.target.starts_with("/s3cret/0?")));
    let targets: Vec<String> = server.requests().into_iter().map(|request| request.target).collect();
    let rid = targets[0].strip_prefix("/s3cret/start?create=1&rid=").unwrap();
    let uuid = regex_lite::Regex::new("^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$").unwrap();
    assert!(uuid.is_match(rid), "{rid}");
    assert_eq!(targets[1], format!("/s3cret/7?create=1&rid={rid}"));
    assert!(targets[2].starts_with("/s3cret/start?") && !targets[2].contains(rid));
}

#[test]
fn a_stopped_run_that_exits_0_pings_a_failure_even_after_its_job_has_left_the_table() {
    let server = Http::start(200);
    let job = "[jobs.sync]\nschedule = '@reboot'\ncommand = 'trap \"exit 0\" TERM; {dir}/work & wait'";
    let sandbox = Sandbox::with_table(&format!("{job}\nping = '{}'", server.url()));
    let _daemon = daemon(&sandbox);
    sandbox.entered(1);
    eventually("the start", || server.requests().len() == 1);
    sandbox.table("");
    sandbox.run(&["reload"]).expect(0);
    signal(pid(&sandbox.first("start", "sync")["runner"]["pid"]), Signal::SIGTERM);
    assert!(until("the end", || server.requests().get(1).cloned()).target.starts_with("/s3cret/fail?rid="));
}

#[test]
fn a_command_gets_the_alert_on_stdin_and_in_variables_and_is_retried() {
    let notify = "test -e tried || { touch tried; echo not yet >&2; exit 9; }; \
        cat >json; echo $SOLOCRON_JOB $SOLOCRON_ALERT_STATE $SOLOCRON_ALERT_TROUBLE $TOKEN >told";
    let keys = format!("directory = '.'\nenv = {{ TOKEN = 't' }}\nnotify = [{{ command = '{notify}' }}]");
    let sandbox = Sandbox::with_table(&format!("{FAILING}{keys}"));
    let daemon = daemon(&sandbox);
    sandbox.run(&["run", "sync"]).expect(3);
    eventually("the command", || sandbox.read("told") == "sync new failure t\n");
    assert_eq!(serde_json::from_str::<Value>(&sandbox.read("json")).unwrap()["output"], "<!channel> row 7");
    daemon.await_output("notify 1 (command), and will try again: /bin/sh exited with status 9: not yet");
}

#[test]
fn a_command_runs_as_the_jobs_user_even_when_the_jobs_folder_is_the_trouble() {
    if !as_root() {
        return;
    }
    let keys = "user = 'nobody'\ndirectory = 'state'\nnotify = [{ command = 'id -un >{dir}/open/who' }]";
    let sandbox = Sandbox::with_table(&format!("{FAILING}{keys}"));
    Ran::of(&mut sandbox.shell("mkdir -m 777 open")).expect(0);
    let _daemon = daemon(&sandbox);
    sandbox.run(&["run", "sync"]).expect(126);
    eventually("the command", || sandbox.read("open/who") == "nobody\n");
}

#[test]
fn a_url_in_a_crontab_is_called_as_the_jobs_user() {
    if !as_root() {
        return;
    }
    let (server, sandbox) = (Http::start(HANG), Sandbox::new());
    sandbox.write("crontab", &format!("# solocron: ping = '{}'\n@reboot nobody true\n", server.url()));
    let _daemon = sandbox.daemon_from(&mut daemon_command(&sandbox, &["--crontab", "crontab", "--dialect", "system"]));
    let owner = until("the connection", || {
        let sockets = std::fs::read_to_string("/proc/net/tcp").unwrap();
        let mut rows = sockets.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
        rows.find(|row| row[2].ends_with(&format!(":{:04X}", server.port)) && row[3] == "01")
            .map(|row| row[7].to_owned())
    });
    assert_eq!(owner, "65534");
}

#[test]
fn a_slow_run_is_alerted_by_the_next_daemon_even_if_the_last_had_nobody_to_tell() {
    let server = Http::start(200);
    let job = "[jobs.backup]\nschedule = '@reboot'\ncommand = '{dir}/work'\nwarn_after = '1s'";
    let sandbox = Sandbox::with_table(job);
    let mut first = daemon(&sandbox);
    let start = sandbox.first("start", "backup");
    first.kill();
    sandbox.table(&notifying(&server, job));
    let _second = daemon(&sandbox);
    assert_eq!(server.alert("backup", "new", "slow")["event"]["run"], start["run"]);
    sandbox.release();
    server.alert("backup", "recovered", "slow");
    assert_eq!(server.alerts().len(), 2);
}

#[test]
fn a_waiting_slot_that_an_edit_drops_is_alerted_and_one_that_is_stopped_is_not() {
    let server = Http::start(200);
    let job = |name: &str| format!("[jobs.{name}]\nschedule = '@reboot'\ncommand = '{{dir}}/work'\npool = 'one'\n");
    let table = |names: &[&str]| {
        notifying(&server, &format!("[pools]\none = 1\n{}", names.iter().map(|name| job(name)).collect::<String>()))
    };
    let sandbox = Sandbox::with_table(&table(&["a", "b", "c"]));
    let mut first = daemon(&sandbox);
    sandbox.first("start", "a");
    sandbox.first("queue", "c");
    first.kill();
    let _second = daemon(&sandbox);
    sandbox.run(&["stop", "b"]).expect(0);
    assert_eq!(sandbox.first("skip", "b")["stopped"], true);
    sandbox.table(&table(&["a", "b"]));
    server.alert("c", "new", "skipped");
    await_empty_outbox(&sandbox);
    assert_eq!(server.alerts().len(), 1);
}

#[test]
fn a_failed_head_of_a_chain_sends_one_alert() {
    let server = Http::start(200);
    let jobs = "[jobs.dump]\nschedule = '* * * * * *'\ncommand = 'false'
        [jobs.compress]\nafter = 'dump'\ncommand = 'true'\n[jobs.upload]\nafter = 'compress'\ncommand = 'true'";
    let sandbox = Sandbox::with_table(&notifying(&server, jobs));
    let _daemon = daemon(&sandbox);
    assert_eq!(server.alert("dump", "new", "failure")["holds_up"], serde_json::json!(["compress", "upload"]));
    sandbox.nth(5, "skip", "upload");
    assert_eq!(server.alerts().len(), 1);
}

#[test]
fn the_command_in_an_alert_runs_the_interrupted_slot_and_so_ends_the_trouble() {
    let server = Http::start(200);
    let job =
        "[jobs.sync]\nschedule = '* * * * * *'\ntimezone = 'Asia/Tokyo'\ncommand = '{dir}/work'\nshutdown_wait = '0s'";
    let sandbox = Sandbox::with_table(&notifying(&server, job));
    let mut first = daemon(&sandbox);
    let start = sandbox.first("start", "sync");
    sandbox.run(&["pause", "sync"]).expect(0);
    first.stop();
    let _second = daemon(&sandbox);
    let command = server.alert("sync", "new", "shutdown")["rerun"].as_str().unwrap().to_owned();
    sandbox.release();
    Ran::of(sandbox.shell(&command).env("TZ", "America/Lima")).expect(0);
    let recovery = until("a recovery", || server.alerts().into_iter().find(|alert| alert["state"] == "recovered"));
    assert_eq!((&recovery["event"]["slot"], &recovery["event"]["trigger"]), (&start["slot"], &"manual".into()));
}
