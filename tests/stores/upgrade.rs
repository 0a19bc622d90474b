//! The rows that 0.1.0 wrote, as found by a new host that has no state folder to go by.

use jiff::{SignedDuration, Timestamp};
use regex_lite::{Captures, Regex};

use crate::*;

on_each_store!(the_claims_leases_pauses_and_exits_of_0_1_0_hold);

/// When the jobs in the dumps were due. `frequent` ran then, and in each of the next three seconds.
const DUMPED_SLOT: &str = "2027-01-04T22:43:00Z";
const CLAIMED: [&str; 6] = ["done", "failed", "retried", "retrying", "running", "frequent"];

/// Loads a dump with all of its times moved, so that its jobs were due at `slot`. A store's clock cannot be set.
fn load_dump(server: &Server, slot: Timestamp) {
    let dump = server.kind.pick(
        include_str!("dumps/0.1.0/redis.txt"),
        include_str!("dumps/0.1.0/mariadb.sql"),
        include_str!("dumps/0.1.0/postgres.sql"),
    );
    let shift = slot.duration_since(DUMPED_SLOT.parse().unwrap());
    let moved = |time: &Captures| match time[0].parse::<i64>() {
        Ok(second) => (second + shift.as_secs()).to_string(),
        Err(_) => (time[0].parse::<Timestamp>().unwrap() + shift).to_string(),
    };
    let times = Regex::new(r"\d{4}-\d\d-\d\dT[\d:.]+Z|\b\d{10}\b").unwrap();
    let mut admin = server.admin();
    for statement in times.replace_all(dump, moved).lines() {
        admin.ask(statement);
    }
}

/// Each job would catch up on its latest slot. Only that of `frequent` is one that 0.1.0 has not claimed.
fn table(slot: Timestamp) -> String {
    let schedule = |second| (slot + SignedDuration::from_secs(second)).strftime("'%S %M %H * * *'").to_string();
    format!(
        "[defaults]\nlease = '3s'\ncatch_up = '1h'\ntimezone = 'UTC'\n[jobs]
        done = {{ schedule = {first}, {command} }}
        failed = {{ schedule = {first}, {command} }}
        retried = {{ schedule = {first}, {command}, retries = 1 }}
        retrying = {{ schedule = {first}, {command}, retries = 1 }}
        running = {{ schedule = {first}, {command}, lock = 'shared' }}
        queued = {{ {command}, lock = 'shared' }}
        frequent = {{ schedule = [{frequent}], {command} }}
        paused = {{ schedule = '* * * * * *', {command} }}
        paused-timed = {{ schedule = '* * * * * *', {command} }}",
        first = schedule(0),
        frequent = [0, 1, 2, 3, 4].map(schedule).join(", "),
        command = "command = 'echo $SOLOCRON_JOB $SOLOCRON_SLOT >>{dir}/ran'",
    )
}

fn the_claims_leases_pauses_and_exits_of_0_1_0_hold(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let slot = Timestamp::from_second(Timestamp::now().as_second() - 10).unwrap();
    let after = |seconds| (slot + SignedDuration::from_secs(seconds)).to_string();
    load_dump(&server, slot);
    let host = Host::new("web-2", server.url(), &shared, &table(slot));

    for (job, outcome, attempt) in [("done", "success", 1), ("failed", "failure", 1), ("retried", "success", 2)] {
        let exit = host.status(job)["last_exit"].clone();
        assert_eq!((&exit["outcome"], &exit["attempt"]), (&outcome.into(), &attempt.into()), "{job}");
        assert_eq!(host.run(&["history", job, "--json"]).expect(0).json()[0]["run"], exit["run"], "{job}");
    }
    for job in ["running", "retrying"] {
        assert_eq!(host.status(job)["running"][0]["host"], "web-1", "{job}");
    }
    assert_has(&host.run(&["run", "queued"]).expect(75).stderr, "on web-1");
    let (untimed, timed) = (host.status("paused")["pause"].clone(), host.status("paused-timed")["pause"].clone());
    assert!(untimed["since"].is_string() && untimed["until"].is_null(), "{untimed}");
    assert_eq!(time(&timed["until"]).duration_since(time(&timed["since"])).as_secs(), 3600);
    for second in 0..4 {
        host.run(&["run", "frequent", "--slot", &after(second)]).expect(75);
    }

    let mut daemon = host.daemon();
    host.first("exit", "frequent");
    for job in ["paused", "paused-timed"] {
        host.next_skip(job, "paused");
    }
    eventually("all slots to be settled", || {
        CLAIMED.iter().all(|job| host.status(job)["queued"] == 0)
            && server.record("shop/runs/frequent").is_some_and(|runs| runs["gaps"] == serde_json::json!([]))
    });
    assert_eq!(daemon.stop(), 0);
    assert_eq!(shared.lines("ran"), [format!("frequent {}", after(4))]);
    for job in CLAIMED {
        assert_eq!(host.all("missed", job), [Value::Null; 0], "{job}");
    }
}
