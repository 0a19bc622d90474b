//! A host is a good guest in the application's database, however many jobs are due.

use std::time::Duration;

use jiff::Timestamp;

use crate::burst::{Burst, MAX_CONNECTIONS};
use crate::*;

on_each_store!(
    a_burst_takes_few_connections_and_one_runner_for_each_slot,
    with_the_daemon_killed_runs_renew_their_leases_over_few_connections,
);

const LEAD: Duration = Duration::from_secs(3);

#[track_caller]
fn assert_few_connections(burst: &Burst) {
    let most = burst.most_connections();
    assert!(most.iter().all(|count| (1..=MAX_CONNECTIONS).contains(count)), "{most:?}");
}

fn a_burst_takes_few_connections_and_one_runner_for_each_slot(kind: Kind) {
    const JOBS: usize = 120;
    let server = Server::start(kind);
    let mut burst = Burst::prepare(&server, 3, JOBS, "1m", LEAD);
    assert!(burst.await_starts() >= burst.slot);
    burst.await_decisions();
    assert_eq!(burst.runners(), JOBS);
    burst.finish();
    assert_eq!(burst.starts(), JOBS);
    assert_few_connections(&burst);
}

fn with_the_daemon_killed_runs_renew_their_leases_over_few_connections(kind: Kind) {
    const JOBS: usize = 30;
    let server = Server::start(kind);
    let mut burst = Burst::prepare(&server, 1, JOBS, "15s", LEAD);
    burst.await_starts();
    burst.members[0].daemon.kill();
    // Each lease that the daemon has renewed has lapsed by then.
    let lapsed = Timestamp::now() + Duration::from_secs(15);
    eventually("the daemon's last leases to lapse", || Timestamp::now() > lapsed);
    for number in 0..JOBS {
        let lock = server.record(&format!("shop/lock/job-{number}")).unwrap();
        assert!(time(&lock["lease"]["expires"]) > lapsed, "{lock}");
    }
    burst.finish();
    eventually("every lock to be freed", || {
        (0..JOBS).all(|number| server.record(&format!("shop/lock/job-{number}")).unwrap()["lease"].is_null())
    });
    assert_few_connections(&burst);
}
