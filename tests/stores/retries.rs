//! A job's attempts are counted across hosts.

use crate::*;

on_each_store!(a_host_that_is_cut_off_starts_no_retry_that_the_fleet_would_repeat);

fn a_host_that_is_cut_off_starts_no_retry_that_the_fleet_would_repeat(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let relay = Relay::to(server.address);
    let first = Host::new("web-1", server.url_at(relay.address), &shared, "");
    let _first = first.daemon();
    let keys = "schedule = '{once}'\nlease = '6s'\nretries = 1\nretry_delay = '100ms'";
    first.due_once(&shared.fill(&format!("[jobs.job]\n{keys}\ncommand = '{WITNESS}; {{dir}}/work; exit 1'")));
    shared.entered(1);
    relay.cut();
    shared.release();
    let second = Host::new("web-2", server.url(), &shared, &first.read("table.toml"));
    let _second = second.daemon();
    eventually("the retry on the other host", || second.all("exit", "job").iter().any(|exit| exit["attempt"] == 2));
    assert_eq!(Vec::from_iter(shared.attempts().iter().map(|attempt| attempt.number)), [1, 2]);
}
