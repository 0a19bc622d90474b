//! What a fleet tells people, and how often.

use jiff::Timestamp;

use crate::fleet::{LEASE, host_with_slot, unsettled};
use crate::*;

on_each_store!(a_run_that_is_lost_with_its_host_is_one_alert_with_the_command_to_repeat_it);
on_each_store!(an_outage_is_one_alert_from_each_host_and_fails_readiness: postgres Postgres);
on_each_store!(slots_that_pile_up_behind_a_slow_answer_are_put_down_to_the_store: postgres Postgres);
on_each_store!(slots_that_no_host_ran_are_one_alert: mariadb MariaDb);
on_each_store!(a_slot_that_every_host_skips_is_one_alert: postgres Postgres);
on_each_store!(an_alert_outlasts_the_host_that_was_sending_it: postgres Postgres);
on_each_store!(a_slow_run_is_one_alert_that_its_success_ends: postgres Postgres);
on_each_store!(a_failure_at_the_head_of_a_chain_is_one_alert: postgres Postgres);
on_each_store!(an_interrupted_job_that_a_deploy_removes_is_alerted_and_listed: postgres Postgres);
on_each_store!(a_daemon_that_stops_in_an_outage_waits_for_its_store_and_then_names_what_is_unrecorded: postgres Postgres);

/// It fails while the file `deaf` exists.
const NOTIFY: &str =
    "notify = [{ command = ['sh', '-c', 'test ! -e {dir}/deaf && printf \"%s\\n\" \"$(cat)\" >>{dir}/alerts'] }]\n";

fn alerts(shared: &Sandbox) -> Vec<Value> {
    shared.lines("alerts").iter().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

/// Waits until the job's record has nothing left to judge or send, and returns each alert as `new failure`.
#[track_caller]
fn alerts_in_the_end(server: &Server, shared: &Sandbox, job: &str, at_least: usize) -> Vec<String> {
    eventually("the alerts", || alerts(shared).len() >= at_least);
    eventually("the record to be settled", || {
        let record = server.record(&format!("shop/runs/{job}")).unwrap();
        ["unsettled", "gaps", "unjudged", "unsent"].iter().all(|list| record[list] == serde_json::json!([]))
    });
    let word = |alert: &Value, key: &str| alert[key].as_str().unwrap().to_owned();
    alerts(shared).iter().map(|alert| word(alert, "state") + " " + &word(alert, "trouble")).collect()
}

fn a_run_that_is_lost_with_its_host_is_one_alert_with_the_command_to_repeat_it(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!("{NOTIFY}[jobs.job]\nschedule = '{{once}}'\ncommand = 'exec {{dir}}/work'");
    let (a, daemon) = host_with_slot(&server, &shared, &table);
    shared.entered(1);
    a.vanish(&daemon);
    let others = ["web-2", "web-3"].map(|name| a.another(name, &shared));
    let _daemons = others.each_ref().map(Host::daemon);
    assert_eq!(alerts_in_the_end(&server, &shared, "job", 1), ["new lost"]);
    let alert = alerts(&shared).remove(0);
    assert_eq!((&alert["host"], shared.lines("entered").len()), (&"web-1".into(), 1));
    assert_has(alert["detail"].as_str().unwrap(), "lost run=");
    shared.release();
    others[1].run(&alert["rerun"].as_str().unwrap().split(' ').skip(1).collect::<Vec<_>>()).expect(0);
    assert_eq!(alerts_in_the_end(&server, &shared, "job", 2), ["new lost", "recovered lost"]);
}

fn an_outage_is_one_alert_from_each_host_and_fails_readiness(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    // Their leases outlast the outage.
    let job = |n| format!("[jobs.j{n}]\nschedule = '*/2 * * * * *'\ncommand = 'true {n}'\n");
    let table = format!("[defaults]\nlease = '2m'\n{NOTIFY}{}", (0..5).map(job).collect::<String>());
    let hosts = Host::pair(&server, &shared, &table);
    let _daemons = hosts.each_ref().map(Host::daemon);
    let is_ready = |host: &Host| host.run(&["status", "--ready"]).code == 0;
    let successes = || hosts.iter().flat_map(|host| host.all("exit", "j0")).count();
    eventually("a calm", || successes() >= 2 && hosts.iter().all(is_ready));
    assert_eq!(alerts(&shared), Vec::<Value>::new());

    server.crash();
    for host in &hosts {
        eventually("three slots to be lost", || {
            host.all("skip", "j0").iter().filter(|it| it["reason"] != "claimed").count() >= 6
        });
        let said = host.run(&["status", "--ready"]).expect(1);
        assert_has(&(said.stdout + &said.stderr), "a store cannot be used");
    }
    server.launch();
    eventually("both recoveries", || alerts(&shared).iter().filter(|it| it["state"] == "recovered").count() >= 2);
    eventually("the skips to be settled", || unsettled(&server, "j0").iter().all(|run| run["skip"].is_null()));
    let all = alerts(&shared);
    assert!(all.len() == 4 && all.iter().all(|alert| alert["trouble"] == "store_down"), "{all:#?}");
    assert_has(all[3]["detail"].as_str().unwrap(), "--missed --since");
    assert!(hosts.iter().all(is_ready));
}

/// They are skipped only once the answer has come, and the run that waited for it has started.
fn slots_that_pile_up_behind_a_slow_answer_are_put_down_to_the_store(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table =
        format!("[defaults]\nlease = '2m'\n{NOTIFY}[jobs.job]\nschedule = '* * * * * *'\ncommand = 'sleep 0.2'");
    let host = Host::new("web-1", server.url(), &shared, &table);
    // This returns once the new store has stopped holding locks back.
    host.run(&["lock", "setup", "true"]).expect(0);
    let _daemon = host.daemon();
    host.nth(2, "exit", "job");
    server.signal(Signal::SIGSTOP);
    let (froze_at, slots) = (Timestamp::now(), std::time::Duration::from_millis(4500));
    eventually("four slots to pass", || Timestamp::now() > froze_at + slots);
    server.signal(Signal::SIGCONT);
    let alert = until("an alert", || {
        alerts(&shared).into_iter().find(|alert| alert["state"] == "new" && time(&alert["time"]) > froze_at)
    });
    assert_eq!(alert["trouble"], "store_down", "{alert:#}");
}

fn slots_that_no_host_ran_are_one_alert(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!("{LEASE}{NOTIFY}[jobs.job]\nschedule = '*/2 * * * * *'\ncommand = '{WITNESS}'");
    let old = Host::new("web-1", server.url(), &shared, &table);
    let mut daemon = old.daemon();
    old.nth(2, "exit", "job");
    assert_eq!(daemon.stop(), 0);
    let until_then = Timestamp::now() + std::time::Duration::from_secs(9);
    eventually("four slots to pass", || Timestamp::now() > until_then);
    let new = ["web-2", "web-3"].map(|name| old.another(name, &shared));
    let _daemons = new.each_ref().map(Host::daemon);
    eventually("the recovery", || alerts(&shared).iter().any(|alert| alert["state"] == "recovered"));
    let [alert, _] = &alerts(&shared)[..] else { panic!("{:#?}", alerts(&shared)) };
    assert_eq!(alert["trouble"], "missed");
    let missed = time(&alert["event"]["first"])..=time(&alert["event"]["last"]);
    assert!(shared.attempts().iter().all(|attempt| !missed.contains(&attempt.slot)));
}

fn a_slot_that_every_host_skips_is_one_alert(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let holder = Host::new("web-0", server.url(), &shared, "");
    let _lock = holder.start(&["lock", "--lease=6s", "job", "--", &shared.fill("{dir}/work")]);
    shared.entered(1);
    let hosts = Host::pair(&server, &shared, "");
    let _daemons = hosts.each_ref().map(Host::daemon);
    hosts[0].due_once(&shared.fill(&format!("{LEASE}{NOTIFY}[jobs.job]\nschedule = '{{once}}'\ncommand = 'true'")));
    hosts[1].table(&hosts[0].read("table.toml"));
    assert_eq!(alerts_in_the_end(&server, &shared, "job", 1), ["new skipped"]);
}

fn an_alert_outlasts_the_host_that_was_sending_it(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    shared.write("deaf", "");
    let (a, daemon) =
        host_with_slot(&server, &shared, &format!("{NOTIFY}[jobs.job]\nschedule = '{{once}}'\ncommand = 'false'"));
    daemon.await_output("cannot send an alert");
    a.vanish(&daemon);
    std::fs::remove_file(shared.path("deaf")).unwrap();
    let others = ["web-2", "web-3"].map(|name| a.another(name, &shared));
    let _daemons = others.each_ref().map(Host::daemon);
    assert_eq!(alerts_in_the_end(&server, &shared, "job", 1), ["new failure"]);
}

fn a_slow_run_is_one_alert_that_its_success_ends(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!("{NOTIFY}[jobs.job]\nschedule = '{{once}}'\nwarn_after = '1s'\ncommand = 'exec {{dir}}/work'");
    let _host = host_with_slot(&server, &shared, &table);
    eventually("the alert", || !alerts(&shared).is_empty());
    shared.release();
    assert_eq!(alerts_in_the_end(&server, &shared, "job", 2), ["new slow", "recovered slow"]);
}

fn a_failure_at_the_head_of_a_chain_is_one_alert(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let chain = "[jobs.dump]\nschedule = '{once}'\ncommand = 'false'\n[jobs.compress]\nafter = 'dump'\ncommand = 'true 1'\n\
        [jobs.upload]\nafter = 'compress'\ncommand = 'true 2'";
    let (a, _daemon) = host_with_slot(&server, &shared, &format!("{NOTIFY}{chain}"));
    let b = a.another("web-2", &shared);
    let _other = b.daemon();
    eventually("the last job's skip", || {
        server.record("shop/runs/upload").is_some_and(|record| record["settled"] == 1)
    });
    assert_eq!(alerts_in_the_end(&server, &shared, "upload", 1), ["new failure"]);
    assert_eq!(alerts(&shared)[0]["holds_up"], serde_json::json!(["compress", "upload"]));
}

fn an_interrupted_job_that_a_deploy_removes_is_alerted_and_listed(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    // A new store makes its first run wait, for longer than this `queue_timeout`.
    Host::new("web-0", server.url(), &shared, "").run(&["lock", "first", "--lease", "6s", "--", "true"]).expect(0);
    let keys =
        "schedule = '{once}'\nretries = 2\nqueue_timeout = '1s'\nshutdown_wait = '0s'\ncommand = 'exec {dir}/work'";
    let (old, mut daemon) = host_with_slot(&server, &shared, &format!("{NOTIFY}[jobs.job]\n{keys}"));
    shared.entered(1);
    let table = format!("{LEASE}[jobs.other]\ncommand = 'true'\n{NOTIFY}");
    let new = ["web-2", "web-3"].map(|name| Host::new(name, old.url.clone(), &shared, &table));
    let _daemons = new.each_ref().map(Host::daemon);
    assert_eq!(daemon.stop(), 0);
    assert_eq!(alerts_in_the_end(&server, &shared, "job", 1), ["new shutdown"]);
    assert_has(alerts(&shared)[0]["text"].as_str().unwrap(), "the job has left the table");
    assert_has(&new[0].run(&["history", "--failed", "--skipped"]).expect(0).stdout, "at shutdown");
}

fn a_daemon_that_stops_in_an_outage_waits_for_its_store_and_then_names_what_is_unrecorded(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let keys = "schedule = '{once}'\nlease = '1m'\nretries = 1\ncommand = 'exec {dir}/work'";
    let relay = Relay::to(server.address);
    let urls = [("web-1", "back", server.url()), ("web-2", "away", server.url_at(relay.address))];
    let [(patient, mut first), (cut_off, mut second)] = urls.map(|(name, job, url)| {
        let host = Host::new(name, url, &shared, "");
        let daemon = host.daemon();
        host.due_once(&shared.fill(&format!("{LEASE}{NOTIFY}[jobs.{job}]\nenv.JOB = '{job}'\n{keys}")));
        (host, daemon)
    });
    shared.entered(2);
    relay.cut();
    server.crash();
    shared.release();
    let run = cut_off.first("exit", "away")["run"].as_str().unwrap().to_owned();
    patient.first("exit", "back");
    [&first, &second].iter().for_each(|daemon| daemon.signal(Signal::SIGTERM));
    first.await_output("stopped by SIGTERM");
    server.launch();
    assert_eq!((first.wait(), second.wait()), (0, 0));
    assert_eq!(unsettled(&server, "back"), Vec::<Value>::new());
    let expected = format!("away (success, run={run})");
    assert_has(&second.output(), &expected);
    let told: Vec<_> = alerts(&shared).iter().map(|alert| alert["text"].to_string()).collect();
    assert!(told.iter().any(|text| text.contains(&expected) && text.contains("run away again")), "{told:#?}");
    assert!(told.iter().all(|text| !text.contains("back (")), "{told:#?}");
}
