//! Work that stays owed when a store goes away, and a worker in a fleet.

use crate::*;

on_each_store!(
    a_slot_waits_for_its_store_through_a_restart_and_then_runs,
    an_attempt_that_loses_its_lease_is_retried_with_a_higher_fence,
    one_copy_of_a_worker_runs_on_two_hosts_and_moves_when_its_host_stops,
);

/// A host that reaches its store through the relay, and has no jobs yet.
fn behind_relay(server: &Server, shared: &Sandbox) -> (Relay, Host) {
    let relay = Relay::to(server.address);
    let host = Host::new("web-1", server.url_at(relay.address), shared, "");
    (relay, host)
}

fn a_slot_waits_for_its_store_through_a_restart_and_then_runs(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let (relay, host) = behind_relay(&server, &shared);
    let mut daemon = host.daemon();
    relay.cut();
    let slot =
        host.due_once(&shared.fill(&format!("[jobs.job]\nschedule = '{{once}}'\nlease = '6s'\ncommand = '{WITNESS}'")));
    let queued = host.first("queue", "job");
    assert_eq!(queued["wait"]["for"], "store");
    assert_eq!(daemon.stop(), 0);
    let _daemon = host.daemon();
    relay.fix();
    let exit = host.first("exit", "job");
    assert_eq!([&exit["outcome"], &exit["run"]], [&"success".into(), &queued["run"]]);
    let ran: Vec<_> = shared.attempts().iter().map(|attempt| (attempt.slot, attempt.number)).collect();
    assert_eq!((ran, host.all("skip", "job")), (vec![(slot, 1)], vec![]));
}

fn an_attempt_that_loses_its_lease_is_retried_with_a_higher_fence(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let (relay, host) = behind_relay(&server, &shared);
    let _daemon = host.daemon();
    let keys = "schedule = '{once}'\nlease = '6s'\nretries = 1\nretry_delay = '100ms'";
    host.due_once(&shared.fill(&format!("[jobs.job]\n{keys}\ncommand = '{WITNESS}; exec {{dir}}/work'")));
    shared.entered(1);
    relay.cut();
    let exit = host.first("exit", "job");
    assert!(exit["outcome"] == "lock_lost" && exit["retry_in_ms"].is_number(), "{exit}");
    relay.fix();
    shared.entered(2);
    shared.release();
    assert_eq!(host.nth(2, "exit", "job")["outcome"], "success");
    let [first, second] = &shared.attempts()[..] else { panic!("{:?}", shared.attempts()) };
    assert_eq!((first.slot, &first.run, &first.key), (second.slot, &second.run, &second.key));
    assert!(second.number == 2 && second.fence > first.fence && shared.overlaps() == 0, "{first:?} {second:?}");
}

fn one_copy_of_a_worker_runs_on_two_hosts_and_moves_when_its_host_stops(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = "[jobs.job]\nschedule = '@always'\nshutdown_wait = '0s'\ncommand = 'exec {dir}/work'\n\
        [jobs.tick]\nschedule = '* * * * * *'\nlock_store = false\ncommand = 'true'";
    let [a, b] = Host::pair(&server, &shared, table);
    let mut first = a.daemon();
    shared.entered(1);
    let _second = b.daemon();
    b.nth(3, "exit", "tick");
    assert_eq!(shared.lines("entered").len(), 1);
    assert!(b.events().iter().all(|event| event["job"] == "tick"));
    assert_eq!(first.stop(), 0);
    assert_eq!(b.first("start", "job")["trigger"], "always");
    shared.entered(2);
    assert_eq!(shared.overlaps(), 0);
}
