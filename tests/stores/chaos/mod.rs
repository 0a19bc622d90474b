//! Five hosts run many jobs while hosts are killed, replaced, cut off and redeployed, and their store restarts and
//! fails over.
//!
//! `SOLOCRON_TEST_SLOTS=1000` makes the long version. `SOLOCRON_TEST_SEED` repeats the faults of an earlier run.

mod alerts;
mod checks;
mod fleet;
pub mod history;
mod jobs;

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::Duration;

use fleet::{Fleet, HOSTS};
use jiff::Timestamp;

use crate::*;

on_each_store!(every_slot_is_settled_and_none_overlaps: redis Redis, mariadb MariaDb, postgres Postgres);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    /// A host is lost with all its processes, and a new one takes its place.
    Kill,
    /// A host cannot reach the store for a while.
    CutOff,
    /// A host is stopped, and a new one takes its place.
    Redeploy,
    /// A host's daemon is stopped, and started again with its state folder.
    RestartDaemon,
    RestartStore,
    FailOver,
}

use Fault::*;

/// The short version is one round. Hosts fail more often than stores, so that jobs get to run between outages.
const FIRST_ROUND: &[Fault] = &[Kill, CutOff, Redeploy, RestartStore, FailOver];
const LATER_ROUND: &[Fault] =
    &[Kill, Kill, Kill, Kill, CutOff, CutOff, CutOff, Redeploy, Redeploy, RestartDaemon, RestartStore, FailOver];

fn number_from(variable: &str) -> Option<u64> {
    std::env::var(variable).ok().map(|text| text.parse().expect("a number"))
}

fn every_slot_is_settled_and_none_overlaps(kind: Kind) {
    let wanted_slots = number_from("SOLOCRON_TEST_SLOTS").unwrap_or(0) as usize;
    let seed = number_from("SOLOCRON_TEST_SEED").unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("{kind:?}: SOLOCRON_TEST_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut store, shared) = (Replicated::synchronous(kind), Sandbox::new());
    let mut fleet = Fleet::start(&store, &shared, &jobs::table(&shared));
    eventually("the first run", || !shared.lines("ran").is_empty());

    let began = Timestamp::now();
    let mut faults = BTreeMap::<Fault, u32>::new();
    let mut round = FIRST_ROUND.to_vec();
    while !round.is_empty() {
        sleep(Duration::from_millis(random.u64(500..3000)));
        let (fault, first_choice) = (round.swap_remove(random.usize(..round.len())), random.usize(..HOSTS));
        let outage = jobs::LEASE.mul_f64(0.2 + 1.8 * random.f64());
        // A fault in an idle fleet would show little.
        let position = fleet.busy_host_from(first_choice);
        let host = if matches!(fault, RestartStore | FailOver) { "" } else { fleet.host(position).name };
        println!("{:.3} {kind:?}: {fault:?} {host}", Timestamp::now());
        match fault {
            Kill => fleet.kill_and_replace(position),
            CutOff => fleet.cut_off(position, outage),
            Redeploy => fleet.redeploy(position),
            RestartDaemon => fleet.restart_daemon(position),
            RestartStore => store.restart(),
            FailOver => store.fail_over(),
        }
        *faults.entry(fault).or_default() += 1;
        if round.is_empty() && jobs::slots(began, Timestamp::now()).len() < wanted_slots {
            round = LATER_ROUND.to_vec();
        }
    }
    fleet.await_end_of_cuts();

    let ended = Timestamp::now();
    let slots = jobs::slots(began, ended);
    let summary = checks::await_settled_and_check(&fleet, &shared, &slots);
    println!(
        "{kind:?}: {} slots in {:.0} s; faults {faults:?}",
        slots.len(),
        ended.duration_since(began).as_secs_f64()
    );
    println!("{kind:?}: {summary}");
    // The calm must also let every job succeed again.
    eventually("each job to succeed after the faults", || {
        let done = jobs::Witness::read(&shared).completed;
        jobs::names().all(|name| done.iter().any(|((job, slot), _)| *job == name && *slot > ended))
    });
    assert_eq!(shared.lines("overlaps"), [""; 0]);
}
