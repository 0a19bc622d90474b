//! `history`, `why`, `logs`, `status`, the page and the metrics answer for the fleet, from a host that has run nothing.

use std::io::{Read, Write};
use std::net::TcpStream;

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::*;

on_each_store!(the_two_ends_of_binary_output_reach_another_host);
on_each_store!(every_host_gives_the_same_account_of_each_slot: postgres Postgres);
on_each_store!(a_new_host_explains_a_slot_and_admits_when_the_store_is_down: postgres Postgres);
on_each_store!(runs_on_other_hosts_are_shown_and_followed: postgres Postgres);
on_each_store!(a_run_that_is_lost_with_its_host_is_owed_and_then_retried_elsewhere: postgres Postgres);
on_each_store!(slots_that_no_host_ran_are_missed_skipped_or_paused: postgres Postgres);
on_each_store!(a_host_of_the_first_release_is_known_by_its_claims_and_its_lease: postgres Postgres);
on_each_store!(a_long_history_is_listed_from_its_end_and_a_late_report_overrules_a_loss: postgres Postgres);
on_each_store!(the_metrics_and_the_page_of_a_new_host_are_the_fleets: postgres Postgres);
on_each_store!(a_slot_that_is_skipped_while_the_store_recovers_is_put_down_to_the_store: redis Redis);
on_each_store!(a_slot_waits_for_a_store_that_recovers_no_longer_than_its_queue_timeout: redis Redis);

fn why(host: &Host, at: impl ToString) -> (String, String) {
    let answer = host.run(&["why", "job", "--json", "--at", &at.to_string()]).expect(0).json().remove(0);
    (answer["cause"].as_str().unwrap().to_owned(), format!("{} {}", answer["explanation"], answer["advice"]))
}

/// Waits for a cause, and returns the explanation with its advice.
#[track_caller]
fn await_cause(host: &Host, at: impl ToString + Copy, cause: &str) -> String {
    until(&format!("the cause {cause}"), || Some(why(host, at)).filter(|answer| answer.0 == cause)).1
}

#[track_caller]
fn assert_why(host: &Host, at: impl ToString, cause: &str, part: &str) -> String {
    let (found, text) = why(host, at);
    assert_eq!(found, cause, "{text}");
    assert_has(&text, part);
    text
}

fn history(host: &Host, args: &[&str]) -> Vec<Value> {
    host.run(&[&["history", "--json"], args].concat()).expect(0).json()
}

fn rare_job(keys: &str) -> String {
    format!("[jobs.job]\nschedule = '{RARELY}'\nlease = '6s'\n{keys}\n")
}

fn the_two_ends_of_binary_output_reach_another_host(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let bytes: Vec<u8> = (0..200_000_u32).map(|n| (n % 251) as u8).collect();
    std::fs::write(shared.path("bytes"), &bytes).unwrap();
    let table = rare_job("store_output = '64KiB'\ncommand = 'cat {dir}/bytes'")
        + "[jobs.private]\nlease = '6s'\ncommand = 'echo secret'\n[jobs.silent]\nlease = '6s'\ncommand = 'true'";
    let [a, b] = Host::pair(&server, &shared, &table);
    for job in ["job", "private", "silent"] {
        assert!(a.solocron(&["run", job]).output().unwrap().status.success());
    }
    let printed = b.solocron(&["logs", "job"]).output().unwrap().stdout;
    let gap = b"\n[solocron: 131.3 KiB not kept; see `store_output`]\n";
    assert!(printed == [&bytes[..32 << 10], gap, &bytes[bytes.len() - (32 << 10)..]].concat());
    let run = a.first("start", "job")["run"].as_str().unwrap().to_owned();
    assert!(b.solocron(&["logs", "--run", &run]).output().unwrap().stdout == printed);
    assert_has(&b.run(&["logs", "private"]).expect(1).stderr, "is on web-1, and not in the store; `store_output");
    assert_has(&b.run(&["logs", "silent"]).expect(0).stderr, "has printed nothing");

    b.table(&rare_job("store_output = '2MiB'\ncommand = 'true'"));
    let check = b.run(&["check"]);
    assert_has(&(check.stdout + &check.stderr), "use at most \"1MiB\"");
}

fn every_host_gives_the_same_account_of_each_slot(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = "[jobs.job]\nschedule = '* * * * * *'\nlease = '6s'\ncommand = 'true'";
    let [a, b] = Host::pair(&server, &shared, table);
    let daemons = [a.daemon(), b.daemon()];
    eventually("some slots on each host", || {
        a.skips("job", "claimed").len() + b.skips("job", "claimed").len() >= 4
            && a.all("exit", "job").len() + b.all("exit", "job").len() >= 4
    });
    let last = [&a, &b].iter().flat_map(|host| host.all("exit", "job")).map(|exit| time(&exit["slot"])).max();
    let new = Host::new("web-3", server.url(), &shared, table);
    let account = |host: &Host| {
        let mut events = history(host, &["--since", "1h"]);
        events.retain(|event| event["event"] != "queue" && Some(time(&event["slot"])) <= last);
        events
    };
    eventually("one account", || account(&a) == account(&new) && account(&b) == account(&new));
    assert!(account(&new).iter().all(|event| event["reason"] != "claimed"));
    assert!(account(&new).iter().filter(|event| event["outcome"] == "success").count() >= 4);
    assert!([&a, &b, &new].iter().all(|host| host.status("job").get("blocked").is_none()));
    drop(daemons);

    // The job has left the table, and then the table is broken.
    for table in ["", "[jobs"] {
        new.table(table);
        assert_has(&new.run(&["history", "job", "-n", "1"]).expect(0).stdout, " host=web-");
    }
    assert!(!a.run(&["history"]).expect(0).stdout.contains("host=web-1"));
    assert!(new.events().is_empty());
}

fn a_new_host_explains_a_slot_and_admits_when_the_store_is_down(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let [a, b] = Host::pair(&server, &shared, &rare_job("command = 'test -e {dir}/fixed'"));
    a.run(&["run", "job", "--slot", "2020-02-29"]).expect(1);
    assert_has(&assert_why(&b, "2020-02-29", "failed", "It started on web-1"), "solocron run job --slot");
    shared.write("fixed", "");
    a.run(&["run", "job", "--slot", "2020-02-29"]).expect(0);
    assert!(!assert_why(&b, "2020-02-29", "ran", "Attempt 2 succeeded").contains("solocron run"));
    assert_has(&assert_why(&b, "2016-02-29", "table_changed", "before the fleet had"), "solocron run job --slot");
    assert_eq!(history(&b, &["--failed"]), a.all("exit", "job")[..1]);
    assert_eq!(history(&b, &["job"]), history(&a, &["job"]));
    assert_eq!(b.status("job")["last_exit"]["host"], "web-1");

    // The shell of someone who has logged in to a host does not have its daemon's variables.
    b.daemon().stop();
    let answer = Sandbox::run(&b, &["why", "job", "--at", "2020-02-29", "--json"]).expect(0).json().remove(0);
    assert_eq!(answer["cause"], "store_unavailable");

    server.crash();
    let text = assert_why(&b, "2020-02-29", "store_unavailable", "The store cannot be asked");
    assert!(!text.contains("did not run") && !text.contains("solocron run"), "{text}");
    assert_why(&a, "2020-02-29", "ran", "The store cannot be asked");
    assert_has(&b.run(&["history"]).expect(0).stderr, "other hosts' runs may be missing: cannot use");
    assert_has(&b.run(&["logs", "job"]).expect(1).stderr, "not known whether another has");
}

fn runs_on_other_hosts_are_shown_and_followed(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = rare_job("overlap = 'allow'\nstore_output = '1KiB'\ncommand = '{dir}/work; echo done'");
    let [a, b] = Host::pair(&server, &shared, &table);
    let mut runs = ["2020-02-29", "2024-02-29"].map(|day| a.start(&["run", "job", "--slot", day]));
    shared.entered(2);
    eventually("both runs", || b.status("job")["running"].as_array().unwrap().len() == 2);
    assert_eq!(b.status("job")["running"][0]["host"], "web-1");
    assert_why(&b, "2020-02-29", "running", "on web-1");
    assert_has(&b.run(&["run", "job", "--slot", "2020-02-29"]).expect(75).stderr, "is running on web-1");
    assert_has(&b.run(&["logs", "job"]).expect(1).stderr, "its output so far is on web-1");
    let mut follower = b.start(&["logs", "job", "-f"]);
    follower.await_output("to end on web-1");
    shared.release();
    assert_eq!((follower.wait(), runs.each_mut().map(Background::wait)), (0, [0, 0]));
    assert_has(&follower.output(), "done\n");
    assert_eq!(b.status("job")["state"], "idle");
}

fn a_run_that_is_lost_with_its_host_is_owed_and_then_retried_elsewhere(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [a, b] = Host::pair(&server, &shared, "");
    let mut daemon = a.daemon();
    let keys = "schedule = '{once}'\nlease = '6s'\nretries = 1\nretry_delay = '100ms'\ncommand = 'exec {dir}/work'";
    let slot = a.due_once(&shared.fill(&format!("[jobs.job]\n{keys}")));
    let table = a.read("table.toml");
    let new = Host::new("web-3", server.url(), &shared, &table);
    let work = shared.entered(1);
    eventually("the start in the store", || history(&new, &["job"]).iter().any(|event| event["event"] == "start"));
    assert_why(&new, slot, "running", "It is still running there");
    daemon.kill();
    signal(a.runner("job"), Signal::SIGKILL);
    shared.release();
    await_end("the command", work);
    assert_has(&await_cause(&new, slot, "lost"), "web-1 has stopped renewing its lease");
    let status = new.status("job");
    assert_eq!((&status["running"], &status["last_exit"]["outcome"]), (&json!([]), &json!("lost")));

    // A host that does not have the job settles the attempt, and cannot make the next.
    b.table("[jobs.other]\ncommand = 'true'");
    let _daemon = b.daemon();
    assert_has(&await_cause(&new, slot, "queued"), "It is still owed: retry 1");
    assert_has(&new.run(&["logs", "job"]).expect(1).stderr, "was lost with web-1");
    let status = new.status("job");
    assert_eq!([&status["state"], &status["waiting"][0]["wait"]["for"]], ["queued", "retry"]);
    b.table(&table);
    let text = await_cause(&new, slot, "ran");
    assert_has(&text, "on web-2 took the slot over");
    assert_has(&text, "Attempt 2 succeeded");

    // The first host comes back, and logs the loss too.
    let _daemon = a.daemon();
    a.first("exit", "job");
    let ends = |host| history(host, &["job", "--failed", "--skipped"]);
    eventually("one account", || ends(&a) == ends(&new));
    assert_eq!(ends(&a).len(), 1, "{:?}", ends(&a));
    assert_why(&a, slot, "ran", "on web-2");
}

fn slots_that_no_host_ran_are_missed_skipped_or_paused(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [a, new] = Host::pair(&server, &shared, "[jobs.job]\nschedule = '* * * * * *'\nlease = '6s'\ncommand = 'true'");
    let mut daemon = a.daemon();
    a.first("exit", "job");
    daemon.stop();
    let slot = Timestamp::from_second(Timestamp::now().as_second() + 1).unwrap();
    assert_has(&await_cause(&new, slot, "daemon_down"), "no host has claimed that slot so far");
    let _daemon = a.daemon();
    eventually("the miss", || why(&new, slot).1.contains("did not run: no host was running a daemon"));

    let mut holder = a.start(&["lock", "job", "--wait", "1h", "--", &shared.fill("{dir}/work")]);
    shared.entered(1);
    let slot = time(&a.next_skip("job", "busy")["slot"]);
    assert_has(&await_cause(&new, slot, "busy"), "It was skipped on web-1");
    eventually("the job to be blocked", || new.status("job").get("blocked").is_some());
    shared.release();
    holder.wait();
    eventually("the job to run again", || new.status("job").get("blocked").is_none());

    a.run(&["pause", "--all", "--reason", "failover"]).expect(0);
    let slot = Timestamp::from_second(Timestamp::now().as_second() + 1).unwrap();
    assert_has(&await_cause(&new, slot, "paused"), "failover");
}

fn event(time: Timestamp, run: &str, slot: Timestamp, more: Value) -> Value {
    let mut event =
        json!({ "time": time, "job": "job", "host": "old", "run": run, "trigger": "schedule", "slot": slot });
    event.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    event
}

fn put(server: &Server, name: &str, mut record: Value) {
    record["version"] = 1.into();
    server.put_record(&format!("shop/{name}"), &record.to_string(), 99_999_999_999);
}

fn a_host_of_the_first_release_is_known_by_its_claims_and_its_lease(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let new = Host::new("web-1", server.url(), &shared, &rare_job("command = 'true'"));
    new.run(&["lock", "other", "--lease", "6s", "--", "true"]).expect(0);
    let slots = ["2016", "2020", "2024"].map(|year| format!("{year}-02-29T03:00:00Z").parse::<Timestamp>().unwrap());
    let [first, second, third] = slots.map(Timestamp::as_second);
    let claims = json!({ "floor": 0, "steps": { "old": [first, second - first, third - second] }, "claimants": [] });
    let exit = event(slots[1], "0000000001", slots[1], json!({ "event": "exit", "outcome": "success", "attempt": 1 }));
    put(&server, "job/job", json!({ "fence": 1, "claims": claims, "last_exit": exit }));
    let lease = |expires: Timestamp| {
        let holder = json!({ "host": "old", "pid": 7, "since": slots[2], "job": "job", "run": "0000000002" });
        json!({ "fence": 1, "lease": { "run": "0000000002", "trigger": "schedule", "expires": expires, "holder": holder } })
    };
    put(&server, "lock/job", lease(Timestamp::now() + SignedDuration::from_hours(1)));

    assert!(!assert_why(&new, slots[0], "claimed", "old claimed that slot").contains("solocron run"));
    assert_why(&new, slots[1], "ran", "on old");
    assert_why(&new, slots[2], "running", "It is running on old");
    assert_eq!(new.status("job")["running"][0]["host"], "old");
    assert_eq!(history(&new, &["job"]).len(), 1);
    for (day, refusal) in [("2016", "claimed by old"), ("2020", "has succeeded on old"), ("2024", "is running on old")]
    {
        assert_has(&new.run(&["run", "job", "--slot", &format!("{day}-02-29")]).expect(75).stderr, refusal);
    }
    put(&server, "lock/job", lease(slots[2]));
    assert_eq!(new.status("job")["state"], "idle");
}

fn a_long_history_is_listed_from_its_end_and_a_late_report_overrules_a_loss(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let new = Host::new("web-1", server.url(), &shared, "[jobs.job]\nschedule = '* * * * *'\ncommand = 'true'");
    new.run(&["lock", "other", "--lease", "6s", "--", "true"]).expect(0);
    let slot = |number: u64| Timestamp::from_second(1_700_000_040 + 60 * number as i64).unwrap();
    let put_exit = |number: u64, of: u64, delay: i64, outcome: &str| {
        let (time, run) = (slot(of) + SignedDuration::from_secs(delay), format!("{of:010}"));
        let exit = event(time, &run, slot(of), json!({ "event": "exit", "outcome": outcome, "attempt": 1 }));
        put(&server, &format!("run/job#{}", number % 1000), json!({ "number": number, "events": [exit] }));
    };
    // The runs before these have expired.
    (950..1049).for_each(|number| put_exit(number, number, 1, if number == 951 { "failure" } else { "timeout" }));
    put_exit(1049, 1049, 40, "lost");
    put_exit(1050, 1049, 2, "success");
    put(&server, "runs/job", json!({ "settled": 1051, "since": slot(0), "through": slot(1049) }));

    let all = history(&new, &["job", "--since", "2020-01-01"]);
    assert_eq!(all.len(), 101);
    for count in [1, 63, 64, 70] {
        assert_eq!(history(&new, &["job", "-n", &count.to_string()]), all[101 - count..]);
    }
    assert_eq!(history(&new, &["job", "--since", &slot(960).to_string()]), all[10..]);
    assert_why(&new, slot(951), "failed", "on old");
    assert_why(&new, slot(1049), "ran", "It succeeded");
    assert_why(&new, slot(900), "expired", "older than the store's history");
    assert_has(&new.run(&["run", "job", "--slot", &slot(900).to_string()]).expect(75).stderr, "older than history");
    let before_the_job = slot(0) - SignedDuration::from_hours(1);
    new.run(&["run", "job", "--slot", &before_the_job.to_string()]).expect(0);
}

/// The body of a page of the host's daemon.
fn get(host: &Host, path: &str) -> String {
    let link = until("the page's link", || {
        host.run(&["status"]).stdout.lines().find_map(|line| line.strip_prefix("page: http://").map(str::to_owned))
    });
    let (address, token) = link.split_once("/?token=").unwrap();
    let (mut socket, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
    write!(socket, "GET {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
    socket.read_to_string(&mut answer).unwrap();
    answer.split_once("\r\n\r\n").unwrap().1.to_owned()
}

fn the_metrics_and_the_page_of_a_new_host_are_the_fleets(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let table = rare_job("store_output = '1KiB'\ncommand = 'echo hello; test ! -e {dir}/broken'");
    let [a, b] = Host::pair(&server, &shared, &format!("listen = '127.0.0.1:0'\n{table}"));
    a.run(&["run", "job"]).expect(0);
    shared.write("broken", "");
    a.run(&["run", "job"]).expect(1);
    let exits = a.all("exit", "job");
    let _daemon = b.daemon();
    let metric = |name: &str| {
        let start = format!("solocron_{name}{{job_name=\"job\"}} ");
        get(&b, "/metrics").lines().find_map(|line| line.strip_prefix(&start)?.parse::<f64>().ok())
    };
    eventually("the store's answer", || metric("store_up") == Some(1.0));
    let times = || ["success", "failure"].map(|end| metric(&format!("last_{end}_timestamp_seconds")).unwrap());
    let before = times();
    for (reported, exit) in before.iter().zip(&exits) {
        assert!((reported - time(&exit["time"]).as_second() as f64).abs() < 5.0, "{reported} {exit}");
    }
    assert_eq!([metric("last_run_failed"), metric("running")], [Some(1.0), Some(0.0)]);

    let json = |path: &str| serde_json::from_str::<Value>(&get(&b, path)).unwrap();
    eventually("the runs on the page", || json("/api/timeline")["jobs"][0]["events"] == json!(history(&a, &["job"])));
    let run = json(&format!("/api/run?id={}", exits[1]["run"].as_str().unwrap()));
    assert_eq!([&run["host"], &run["answer"]["cause"], &run["output"]["head"]], ["web-1", "failed", "hello\n"]);

    server.crash();
    eventually("the outage to show", || metric("store_up") == Some(0.0));
    assert_eq!((times(), metric("last_run_failed")), (before, Some(1.0)));
    assert_has(&json("/api/timeline")["errors"].to_string(), "other hosts' runs are not shown");
}

/// A Redis that has just started grants no lock for a lease.
fn a_slot_that_is_skipped_while_the_store_recovers_is_put_down_to_the_store(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [a, new] = Host::pair(&server, &shared, "[jobs.job]\nschedule = '* * * * * *'\nlease = '5m'\ncommand = 'true'");
    let _daemon = a.daemon();
    a.first("queue", "job");
    let slot = time(&a.next_skip("job", "busy")["slot"]);
    let text = until("the skip in the store", || Some(why(&new, slot).1).filter(|it| it.contains("It was skipped")));
    assert_has(&text, "an earlier run was still waiting for the store");
    assert!(!text.contains("`timeout`") && !text.contains("was held by"), "{text}");
}

fn a_slot_waits_for_a_store_that_recovers_no_longer_than_its_queue_timeout(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = "[jobs.job]\nschedule = '* * * * * *'\nlease = '5m'\nqueue_timeout = '1s'\ncommand = 'true'";
    let host = Host::new("web-1", server.url(), &shared, table);
    let _daemon = host.daemon();
    let run = host.first("queue", "job")["run"].clone();
    let skip = until("it to give up", || host.all("skip", "job").into_iter().find(|skip| skip["run"] == run));
    assert_eq!((&skip["reason"], &skip["store_down"]), (&"lock_error".into(), &true.into()), "{skip}");
}
