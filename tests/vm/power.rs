//! Power cuts at random moments, with the state folder on ext4.
//!
//! `POWER_CUTS` sets how many there are, and `POWER_SEED` repeats the choices of an earlier run.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::Duration;

use crate::guest::Guest;
use crate::image::Image;
use crate::machine::{Machine, make_disk};
use crate::support::*;

const TABLE: &str = "
[jobs.tick]
schedule = '* * * * * *'
command = '{witness}'
[jobs.catching-up]
schedule = '*/3 * * * * *'
catch_up = '1h'
command = '{witness}'
[jobs.long]
schedule = '*/5 * * * * *'
command = '{witness}; exec sleep 4'
[jobs.toggled]
schedule = '*/2 * * * * *'
command = '{witness}'
";

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Boots and starts the daemon, without waiting for it.
fn power_on(image: &Image, disk: &Path, cuts: u64) -> Guest {
    let guest = Guest(Machine::boot(image, Some(disk)));
    // The hardware clock has whole seconds, so with no time off the guest could seem to boot before the last cut.
    guest.ok(&format!("date -s @$(($(date +%s) + {cuts} * 10))"));
    guest.ok("mount -t ext4 /dev/vda /var/lib");
    guest.table(TABLE);
    guest.spawn_daemon("SOLOCRON_CGROUP=../runs");
    guest
}

/// Every event, as history gives it.
fn history(guest: &Guest) -> Vec<Value> {
    guest.sh("solocron history --json -n 1000000").expect(0).json()
}

/// The daemon is healthy, finds nothing damaged, and obeys the last `pause` or `resume` that returned.
fn assert_recovered(guest: &Guest, paused: bool) {
    guest.await_daemon();
    if paused {
        eventually("a skip or a run of the paused job", || {
            guest.sh("grep 'skip.*toggled.*paused' /run/console").code == 0 || !guest.slots("toggled").is_empty()
        });
        assert_eq!(guest.slots("toggled"), [""; 0], "the pause was lost");
    } else {
        eventually("a run of the resumed job", || !guest.slots("toggled").is_empty());
    }
    eventually("a tick", || !guest.slots("tick").is_empty());
    // This also writes to the index, which the next cut may then damage.
    guest.ok("solocron history -n 1");
    // A slow host can make a job overrun its next slots, and a cut makes it miss some. Neither is a fault.
    let console = guest.ok("grep -v -e 'in a row' -e 'skipped or missed' -e 'missed its schedule' /run/console");
    assert!(!console.contains(" error ") && !console.contains(" warning "), "{console}");
}

/// History agrees with the lines `JOB SLOT` that the jobs wrote as they started. Returns those that it is unsure of.
fn assert_history_is_true<'a>(events: &[Value], witnessed: &'a [String]) -> Vec<(&'a str, &'a str)> {
    let (mut seen, mut uncertain) = (BTreeSet::new(), Vec::new());
    for (job, slot) in witnessed.iter().map(|line| line.split_once(' ').expect("a job and a slot")) {
        assert!(seen.insert((job, slot)), "{job} ran {slot} twice");
        let of_kind = |kind| events.iter().filter(move |event| event["job"] == job && event["event"] == kind);
        let covers = |missed: &&Value| (missed["first"].as_str()..=missed["last"].as_str()).contains(&Some(slot));
        let missed: Vec<&Value> = of_kind("missed").filter(covers).collect();
        assert!(missed.iter().all(|missed| missed["uncertain"] == true), "{job} ran {slot}, but: {missed:?}");
        if of_kind("start").chain(of_kind("exit")).any(|event| event["slot"] == slot) {
            assert!(of_kind("exit").any(|exit| exit["slot"] == slot), "the run of {job} for {slot} has no exit");
        } else {
            assert!(!missed.is_empty(), "{job} ran {slot}, and history has nothing about it");
            uncertain.push((job, slot));
        }
    }
    uncertain
}

#[test]
fn power_cuts_lose_no_pause_repeat_no_slot_and_leave_history_true() {
    let Some(image) = Image::get() else { return };
    let (cuts, seed) = (variable("POWER_CUTS").unwrap_or(4), variable("POWER_SEED").unwrap_or(fastrand::u64(..)));
    eprintln!("POWER_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let disk = tempfile::NamedTempFile::new().unwrap();
    make_disk(disk.path());

    let (mut witnessed, mut paused) = (Vec::new(), false);
    for cut in 0..cuts {
        let mut guest = power_on(image, disk.path(), cut);
        // One cut in four falls while the daemon is still recovering from the one before.
        if cut % 4 == 2 {
            std::thread::sleep(Duration::from_millis(random.u64(..1500)));
        } else {
            assert_recovered(&guest, paused);
            std::thread::sleep(Duration::from_millis(random.u64(..3000)));
            paused = !paused;
            guest.ok(if paused { "solocron pause toggled" } else { "solocron resume toggled" });
            // The others fall just after that answer, just after a job has started, or at any time.
            let starts = guest.witnessed().len();
            match cut % 4 {
                0 => {}
                1 => eventually("a job to start", || guest.witnessed().len() > starts),
                _ => std::thread::sleep(Duration::from_millis(random.u64(..7000))),
            }
        }
        guest.cut_power();
        witnessed.extend(guest.witnessed());
    }

    let guest = power_on(image, disk.path(), cuts);
    assert_recovered(&guest, paused);
    guest.end_daemon("TERM");
    guest.await_ok("! grep -q ^solocron /proc/*/comm");
    witnessed.extend(guest.witnessed());
    let uncertain = assert_history_is_true(&history(&guest), &witnessed);
    for (job, slot) in &uncertain {
        let why = guest.why(&format!("{job} --at {slot}"));
        assert!(why["explanation"].to_string().contains("may have run"), "{why}");
    }
    eprintln!("{cuts} cuts, {} runs, of which history is unsure of {}", witnessed.len(), uncertain.len());
}
