//! A long job on two hosts, and everything that can befall its holder or the store. The job is its own witness.
//!
//! With `SOLOCRON_TEST_TIMED` set, on a quiet machine, the job must also run again within a lease, a slot and 2 s.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::*;

on_each_store!(pooled =>
    a_dead_host_frees_its_lock_and_its_native_lock,
    killed_connections_and_an_idle_timeout_cost_the_run_nothing,
    an_outage_under_a_third_of_the_lease_costs_the_run_nothing,
);
on_each_store!(
    a_killed_daemon_costs_the_run_nothing,
    a_killed_runner_has_its_job_ended_before_another_starts,
    a_host_cut_off_kills_its_job_before_another_starts,
    a_frozen_store_ends_the_job_and_delays_no_other,
    a_restarted_store_lets_nobody_in_and_the_fence_grows,
    a_host_frozen_past_its_lease_is_fenced_and_frees_nothing,
    a_grant_whose_answer_is_lost_still_runs,
    a_write_that_arrives_after_its_sender_gave_up_takes_nothing,
);

/// The holder is `a`, which reaches the store through the relay. `b` tries every second.
struct Scene {
    daemons: Vec<Background>,
    a: Host,
    b: Host,
    relay: Relay,
    server: Server,
    shared: Sandbox,
    lease: Duration,
    work: i32,
}

impl Scene {
    fn new(server: Server, lease: u64, more: &str) -> Self {
        let (relay, shared) = (Relay::to(server.address), Sandbox::new());
        // It ignores TERM, so only the KILL keeps it from overlapping.
        let table = format!(
            "[jobs.long]\nschedule = '* * * * * *'\nlease = '{lease}s'\n\
             command = 'trap \"\" TERM; echo $SOLOCRON_FENCE >>{{dir}}/fences; exec {{dir}}/work'\n{more}"
        );
        let a = Host::new("web-1", server.url_at(relay.address), &shared, &table);
        let b = Host::new("web-2", server.url(), &shared, &table);
        let mut daemons = vec![a.daemon()];
        let work = shared.entered(1);
        daemons.push(b.daemon());
        b.next_skip("long", "busy");
        Self { daemons, a, b, relay, server, shared, lease: Duration::from_secs(lease), work }
    }

    fn runner(&self) -> i32 {
        pid(&self.a.first("start", "long")["runner"]["pid"])
    }

    /// Call it as the fault ends.
    #[track_caller]
    fn runs_again(&self) {
        let ended = Instant::now();
        self.shared.entered(2);
        let (took, bound) = (ended.elapsed(), self.lease + Duration::from_secs(3));
        println!("{:?}: ran again after {took:.1?} of the {bound:?} allowed", self.server.kind);
        assert!(took < bound || std::env::var_os("SOLOCRON_TEST_TIMED").is_none());
        assert_eq!(self.shared.overlaps(), 0);
        let fences: Vec<u64> = self.shared.lines("fences").iter().map(|fence| fence.parse().unwrap()).collect();
        assert!(fences[0] < fences[1]);
    }

    /// The run goes on for so long, still keeps the other host out, and ends well.
    #[track_caller]
    fn goes_on_for(&self, time: Duration) {
        sleep(time);
        assert_eq!(self.b.next_skip("long", "busy")["holder"]["pid"], self.work);
        assert_eq!((self.a.all("exit", "long"), self.shared.lines("entered").len()), (vec![], 1));
        self.shared.release();
        self.runs_again();
        assert_eq!(self.a.first("exit", "long")["outcome"], "success");
    }

    #[track_caller]
    fn loses_its_lock(&self, why: &str) {
        let exit = self.a.first("exit", "long");
        assert_eq!((&exit["outcome"], &exit["signal"]), (&"lock_lost".into(), &9.into()));
        assert_has(exit["error"].as_str().unwrap(), why);
    }
}

fn a_killed_daemon_costs_the_run_nothing(kind: Kind) {
    let mut scene = Scene::new(Server::start(kind), 6, "");
    scene.daemons[0].kill();
    scene.goes_on_for(scene.lease);
}

fn a_killed_runner_has_its_job_ended_before_another_starts(kind: Kind) {
    let scene = Scene::new(Server::start(kind), 6, "");
    signal(scene.runner(), Signal::SIGKILL);
    scene.runs_again();
    assert_eq!(scene.a.first("exit", "long")["outcome"], "lost");
}

fn a_dead_host_frees_its_lock_and_its_native_lock(kind: Kind) {
    let scene = Scene::new(Server::start(kind), 5, "store_key = 'long'");
    // The server is not told, as it would not be after a power cut.
    scene.relay.cut();
    scene.daemons[0].signal(Signal::SIGKILL);
    eventually("the host to die", || {
        scene.a.processes().iter().filter(|process| process.id.signal(Signal::SIGKILL)).count() == 0
    });
    scene.runs_again();
}

fn a_host_cut_off_kills_its_job_before_another_starts(kind: Kind) {
    let scene = Scene::new(Server::start(kind), 7, "");
    scene.relay.cut();
    scene.runs_again();
    scene.loses_its_lock("not renewed in time: cannot use");
}

fn a_frozen_store_ends_the_job_and_delays_no_other(kind: Kind) {
    let local = "[jobs.local]\nschedule = '* * * * * *'\nlock_store = false\ncommand = 'true'";
    let scene = Scene::new(Server::start(kind), 5, local);
    scene.server.signal(Signal::SIGSTOP);
    let before = scene.b.all("exit", "local").len();
    scene.b.next_skip("long", "lock_error");
    assert!(scene.b.all("exit", "local").len() > before);
    scene.loses_its_lock("not renewed in time");
    scene.server.signal(Signal::SIGCONT);
    scene.runs_again();
}

fn a_restarted_store_lets_nobody_in_and_the_fence_grows(kind: Kind) {
    let server = if kind == Kind::Redis { Server::with(kind, &[]) } else { Server::start(kind) };
    let mut scene = Scene::new(server, 6, "");
    // The holder is slow to come back, so that the other host meets the store first.
    scene.relay.cut();
    scene.server.crash();
    scene.server.launch();
    scene.runs_again();
    scene.loses_its_lock("not renewed in time");
}

on_each_store!(a_holder_restores_the_lease_that_a_restarted_redis_forgot: redis Redis);

fn a_holder_restores_the_lease_that_a_restarted_redis_forgot(kind: Kind) {
    let mut scene =
        Scene::new(Server::with(kind, &[]), 8, "store_key = 'long'\n[jobs.other]\nlease = '8s'\ncommand = 'true'");
    scene.server.crash();
    scene.server.launch();
    let restarted = Instant::now();
    let waited = scene.b.run(&["run", "other"]).expect(0);
    assert_has(&waited.stderr, "has just started, and may have forgotten who holds the lock; waiting");
    assert!(restarted.elapsed() > scene.lease / 2);
    assert_eq!(scene.server.admin().ask("EXISTS long"), ["1"]);
    scene.goes_on_for(Duration::ZERO);
}

fn killed_connections_and_an_idle_timeout_cost_the_run_nothing(kind: Kind) {
    let server = Server::start(kind);
    let settings = kind.pick(
        &["CONFIG SET timeout 2"][..],
        &["SET GLOBAL wait_timeout = 2", "SET GLOBAL autocommit = 0"],
        &[
            "ALTER USER app SET idle_session_timeout = 2000",
            "ALTER USER app SET idle_in_transaction_session_timeout = 2000",
        ],
    );
    settings.iter().for_each(|setting| drop(server.admin().ask(setting)));
    let scene = Scene::new(server, 6, "store_key = 'long'");
    for _ in 0..3 {
        scene.server.kill_connections();
        scene.b.next_skip("long", "busy");
    }
    scene.goes_on_for(scene.lease);
}

fn an_outage_under_a_third_of_the_lease_costs_the_run_nothing(kind: Kind) {
    // The server also keeps the old session, and the native lock with it, until the run takes that over.
    let scene = Scene::new(Server::start(kind), 18, "store_key = 'long'");
    let expires = || scene.server.record("shop/lock/long").unwrap()["lease"]["expires"].clone();
    let before = expires();
    eventually("a renewal", || expires() != before);
    // A renewal falls due in the outage, and its connection never recovers.
    sleep(Duration::from_secs(2));
    scene.relay.cut();
    sleep(Duration::from_secs(5));
    scene.relay.fix();
    scene.goes_on_for(Duration::from_secs(10));
}

/// No lease can keep these two from overlapping.
fn a_host_frozen_past_its_lease_is_fenced_and_frees_nothing(kind: Kind) {
    let Some(freezer) = Cgroup::freezer() else { return };
    let scene = Scene::new(Server::start(kind), 5, "");
    scene.daemons[0].signal(Signal::SIGSTOP);
    freezer.freeze(scene.runner());
    let successor = scene.shared.entered(2);
    eventually("the witness to see the overlap", || scene.shared.overlaps() == 1);
    freezer.thaw();
    scene.daemons[0].signal(Signal::SIGCONT);
    scene.loses_its_lock("");
    eventually("the successor to be named", || scene.a.next_skip("long", "busy")["holder"]["pid"] == successor);
    let fences: Vec<u64> = scene.shared.lines("fences").iter().map(|fence| fence.parse().unwrap()).collect();
    assert!(matches!(fences[..], [stale, fresh] if stale < fresh), "{fences:?}");
}

fn a_grant_whose_answer_is_lost_still_runs(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let relay = Relay::to(server.address);
    for (job, overlap) in [("alone", "skip"), ("free", "allow")] {
        relay.lose_answer_to(write(kind));
        let table =
            format!("[jobs.{job}]\nschedule = '* * * * * *'\noverlap = '{overlap}'\nlease = '4s'\ncommand = 'true'");
        let host = Host::new("web-1", server.url_at(relay.address), &shared, &table);
        let _daemon = host.daemon();
        host.first("exit", job);
        assert!(relay.has_lost_answer());
        let first = host
            .events()
            .into_iter()
            .filter(|event| event.get("slot").is_some() && event["event"] != "queue")
            .min_by_key(|event| time(&event["slot"]));
        assert_eq!(first.unwrap()["event"], "start");
    }
}

fn a_write_that_arrives_after_its_sender_gave_up_takes_nothing(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let relay = Relay::to(server.address);
    let host = Host::new("web-1", server.url_at(relay.address), &shared, "");
    relay.hold_up(write(kind));
    assert_has(&host.run(&["lock", "--lease=3s", "late", "true"]).expect(125).stderr, "no answer in 3s");
    relay.deliver();
    assert_eq!(server.record("shop/lock/late"), None);
}

/// What marks the request that takes a lock.
fn write(kind: Kind) -> &'static str {
    kind.pick("HSET", "UPDATE solocron_locks", "UPDATE solocron_locks")
}
