//! Each slot once, among hosts whose clocks disagree.
//!
//! `SOLOCRON_TEST_SLOTS=1000` makes the long version.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use jiff::Timestamp;

use crate::*;

on_each_store!(five_hosts_run_each_slot_once);
on_each_store!(pooled => two_hundred_jobs_due_at_once_all_run);

/// The job notes its slot and fence. A copy that finds another's flock notes that instead.
const TICK: &str = "[jobs.tick]\nschedule = '* * * * * *'\nlease = '6s'\ncommand = '''
    exec 9>>{dir}/witness; flock -n 9 || echo $$ >>{dir}/overlaps
    echo $SOLOCRON_SLOT $SOLOCRON_FENCE >>{dir}/ran'''";

fn slots_run(shared: &Sandbox) -> BTreeMap<Timestamp, u32> {
    let mut counts = BTreeMap::new();
    for line in shared.lines("ran") {
        *counts.entry(line.split(' ').next().unwrap().parse().unwrap()).or_default() += 1;
    }
    counts
}

fn five_hosts_run_each_slot_once(kind: Kind) {
    let count: u64 = std::env::var("SOLOCRON_TEST_SLOTS").map_or(10, |count| count.parse().unwrap());
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let clocks = [("web-1", 0.0), ("web-2", 0.0), ("web-3", 1.5), ("web-4", 1.5), ("web-5", -1.5)];
    let hosts = clocks.map(|(name, ahead)| {
        let mut host = Host::new(name, server.url(), &shared, TICK);
        host.ahead = ahead;
        host
    });
    let mut daemons = hosts.each_ref().map(Host::daemon);
    eventually("the first slot", || !shared.lines("ran").is_empty());
    let first = Timestamp::from_second(Timestamp::now().as_second() + 3).unwrap();
    let slots: Vec<Timestamp> = (0..count).map(|n| first + Duration::from_secs(n)).collect();
    std::thread::sleep(Duration::from_secs(count));
    for host in &hosts {
        eventually("the last slot", || {
            host.events().iter().any(|event| event.get("slot").is_some_and(|slot| Some(&time(slot)) > slots.last()))
        });
    }
    daemons.iter().for_each(|daemon| daemon.signal(Signal::SIGTERM));
    daemons.iter_mut().for_each(|daemon| assert_eq!(daemon.wait(), 0));

    let ran = slots_run(&shared);
    assert!(ran.values().all(|times| *times == 1), "{ran:?}");
    assert_eq!(shared.overlaps(), 0);
    let fences: Vec<u64> =
        shared.lines("ran").iter().map(|line| line.split(' ').nth(1).unwrap().parse().unwrap()).collect();
    assert!(fences.is_sorted_by(|earlier, later| earlier < later), "{fences:?}");
    let logs = hosts.each_ref().map(|host| host.events());
    let unrun: Vec<_> = slots.iter().filter(|slot| !ran.contains_key(slot)).collect();
    for (slot, log) in unrun.iter().flat_map(|slot| logs.iter().map(move |log| (**slot, log))) {
        let of_slot = log.iter().find(|event| event.get("slot").is_some_and(|own| time(own) == slot));
        // A daemon that a loaded machine stalls for a whole slot logs it as missed.
        let missed = |event: &Value| {
            event["event"] == "missed" && (time(&event["first"])..=time(&event["last"])).contains(&slot)
        };
        let is_explained = |event: &Value| event["reason"] == "busy" || event["reason"] == "shutdown";
        assert!(of_slot.is_some_and(is_explained) || log.iter().any(missed), "{slot}: {of_slot:?}");
    }
    assert!(unrun.len() < slots.len());
    let starters: BTreeMap<_, _> = logs
        .iter()
        .flatten()
        .filter(|event| event["event"] == "start")
        .map(|start| (time(&start["slot"]), &start["host"]))
        .collect();
    let claimed: Vec<&Value> = logs
        .iter()
        .flatten()
        .filter(|event| event["reason"] == "claimed" && slots.contains(&time(&event["slot"])))
        .collect();
    assert!(
        !claimed.is_empty() && claimed.iter().all(|skip| skip["holder"]["host"] == *starters[&time(&skip["slot"])])
    );
    let errors =
        logs.iter().flatten().filter(|event| event["reason"] == "lock_error" || event["outcome"] == "lock_lost");
    println!("{kind:?}: {count} slots, {} not run, {} lock errors", unrun.len(), errors.count());
}

#[test]
fn without_a_store_two_hosts_run_the_same_slot() {
    let shared = Sandbox::new();
    let hosts = [(); 2].map(|()| Sandbox::with_table(&shared.fill(TICK)));
    let _daemons = hosts.each_ref().map(Sandbox::daemon);
    eventually("a slot to run twice", || slots_run(&shared).values().any(|times| *times > 1));
}

on_each_store!(a_clock_three_minutes_fast_neither_swallows_slots_nor_repeats_them);

fn a_clock_three_minutes_fast_neither_swallows_slots_nor_repeats_them(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [mut fast, mut slow] = Host::pair(&server, &shared, TICK);
    fast.ahead = 180.0;
    let mut daemons = vec![fast.daemon()];
    let first = time(&fast.first("start", "tick")["slot"]);
    // The slots that the fast host was not there for are still free. Alone, it could keep the lock at every tick.
    slow.ahead = 0.5;
    daemons.push(slow.daemon());
    assert!(time(&slow.first("start", "tick")["slot"]) < first);
    // The long version waits for the slow host to reach the fast one's slots. The short one moves it there.
    if std::env::var_os("SOLOCRON_TEST_SLOTS").is_some() {
        std::thread::sleep(Duration::from_secs(180));
    } else {
        assert_eq!(daemons[1].stop(), 0);
        slow.ahead = first.duration_since(Timestamp::now()).as_secs_f64().floor();
        daemons.push(slow.daemon());
    }
    assert_eq!(slow.next_skip("tick", "claimed")["holder"]["host"], "web-1");
    assert!(slots_run(&shared).values().all(|times| *times == 1));
    assert_eq!(shared.overlaps(), 0);
}

fn two_hundred_jobs_due_at_once_all_run(kind: Kind) {
    // Several of these at once would starve the servers. Redis's jobs mostly wait for it to be a lease old.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = (kind != Kind::Redis).then(|| TURN.lock());
    let (server, shared) = (Server::start(kind), Sandbox::new());
    // Each lasts until all are running, which is more than the SQL servers have connections.
    let gate = std::fs::File::create(shared.path("gate")).unwrap();
    gate.lock().unwrap();
    // On a loaded machine, a debug build cannot make the forty connections a second that 30 s leases would need.
    let lease = kind.pick("20s", "2m", "2m");
    let job = |n| {
        format!(
            "[jobs.j{n}]\nlease = '{lease}'\nschedule = '@reboot'\ncommand = ['flock', '-s', '{{dir}}/gate', 'true']\n"
        )
    };
    let host = Host::new("web-1", server.url(), &shared, &(0..200).map(job).collect::<String>());
    let _daemon = host.daemon();
    let count = |kind: &str| {
        let events = host.events();
        assert_eq!(events.iter().find(|event| event["event"] == "skip"), None);
        events.iter().filter(|event| event["event"] == kind || event["outcome"] == kind).count()
    };
    let await_all = |kind| {
        eventually(kind, || {
            std::thread::sleep(Duration::from_millis(300));
            count(kind) == 200
        })
    };
    await_all("start");
    gate.unlock().unwrap();
    await_all("exit");
    assert_eq!(count("success"), 200);
}

on_each_store!(a_slot_that_a_crashed_redis_forgot_does_not_run_again: redis Redis);

fn a_slot_that_a_crashed_redis_forgot_does_not_run_again(kind: Kind) {
    let (mut server, shared) = (Server::with(kind, &[]), Sandbox::new());
    let [first, mut late] = Host::pair(&server, &shared, &TICK.replace("'6s'", "'3s'"));
    let mut daemon = first.daemon();
    daemon.await_output("has no appendonly, so a crash of it ends all pauses");
    let slot = time(&first.first("exit", "tick")["slot"]);
    daemon.stop();
    server.crash();
    server.launch();
    late.ahead = slot.duration_since(Timestamp::now()).as_secs_f64().floor() - 8.0;
    let daemon = late.daemon();
    daemon.await_output("cannot say whether it ran");
    late.first("exit", "tick");
    assert!(slots_run(&shared).values().all(|times| *times == 1));
}
