//! Twenty jobs due every second, with manual runs and flock(1) contending, while the daemon, runners and jobs are
//! killed at random, lock files deleted and the table rewritten.
//!
//! `CHAOS_RUNS=10000 CHAOS_KILLS=500` is the full run, and `SEED` replays the choices.

use std::collections::HashSet;
use std::fs;
use std::time::Duration;

use solocron::model::RUNNER_NAME;

use crate::*;

const JOBS: usize = 20;

/// Each job has a witness of its own: a flock, which a second copy finds taken. The kernel closes a dying process's
/// files one by one, so the job's lock can come free just before the witness does. A holder that has already lost its
/// memory, and so its command line, is counted apart for that reason.
const WORK: &str = r#"#!/bin/sh
cd {dir}
exec 9>>witness.$1
echo $$ >&9
if ! flock -n 9; then
    verdict=dying
    for other in $(tail -n 4 witness.$1); do
        [ $other != $$ ] && grep -qs . /proc/$other/cmdline && verdict=overlaps
    done
    echo $1 $SOLOCRON_RUN >>$verdict
fi
echo $1 $SOLOCRON_SLOT >>entered
exec sleep $2
"#;

fn table(random: &mut fastrand::Rng) -> String {
    let job = |index| {
        let (policy, length) = (
            ["skip", "skip", "queue", "replace"][random.usize(..4)],
            ["0", "0.1", "0.4", "0.6", "1.3"][random.usize(..5)],
        );
        format!(
            "[jobs.j{index}]\nschedule = '* * * * * *'\ncommand = '{{dir}}/job {index} {length}'\noverlap = '{policy}'\nlock_file = 'locks/{index}'\n"
        )
    };
    (0..JOBS).map(job).collect()
}

/// The daemon's anonymous memory in kB, and its descriptors.
fn footprint(daemon: &Background) -> Option<(u64, usize)> {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.pid())).ok()?;
    let memory =
        status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse().ok())?;
    Some((memory, fs::read_dir(format!("/proc/{}/fd", daemon.pid())).ok()?.count()))
}

#[test]
fn chaos_leaves_no_overlap_no_unaccounted_slot_and_no_process() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse::<usize>().unwrap());
    let (runs, kills_wanted, seed) = (setting("CHAOS_RUNS", 400), setting("CHAOS_KILLS", 40), setting("SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let sandbox = Sandbox::with_table(&table(&mut random));
    sandbox.script("job", WORK);
    let mut daemon = sandbox.daemon();
    let (mut contenders, mut kills, mut daemon_kills, mut footprints) = (Vec::new(), 0, 0, Vec::new());
    loop {
        let entered = sandbox.lines("entered").len();
        if entered >= runs && kills >= kills_wanted {
            break;
        }
        std::thread::sleep(Duration::from_millis(random.u64(20..200)));
        // One daemon lives through the last third, so that a leak would show.
        let steady = entered * 3 > runs * 2;
        footprints.extend(footprint(&daemon).filter(|_| steady));
        let mut kill_one = |names: &[&str]| {
            let processes = sandbox.processes();
            let victims: Vec<_> = processes.iter().filter(|process| names.contains(&process.name.as_str())).collect();
            kills += usize::from(
                fastrand::Rng::with_seed(entered as u64)
                    .choice(victims)
                    .is_some_and(|victim| victim.id.signal(Signal::SIGKILL)),
            );
        };
        // flock(1) cannot be excluded from a file that has been deleted, so it contends for the other jobs.
        let (any, flocked, deleted) = (random.usize(..JOBS), random.usize(..JOBS / 2), random.usize(JOBS / 2..JOBS));
        match random.u8(..20) {
            0 if !steady => {
                daemon.kill();
                (kills, daemon_kills) = (kills + 1, daemon_kills + 1);
                std::thread::sleep(Duration::from_millis(random.u64(..3).pow(3) * 300));
                daemon = sandbox.daemon();
            }
            0..=4 => kill_one(&[RUNNER_NAME]),
            5..=7 => kill_one(&["job", "sleep"]),
            8..=10 => drop(fs::remove_file(sandbox.path(&format!("locks/{deleted}")))),
            11 => sandbox.table(&table(&mut random)),
            12..=15 => contenders.push(sandbox.start(&["run", &format!("j{any}"), "--wait", "300ms"])),
            _ => contenders.push(
                sandbox.spawn(&mut sandbox.shell(&format!("exec flock -w 1 locks/{flocked} ./job {flocked} 0.3"))),
            ),
        }
        contenders.retain_mut(|contender| contender.child.try_wait().unwrap().is_none());
    }
    contenders.iter_mut().for_each(|contender| _ = contender.wait());
    assert_eq!(daemon.stop(), 0);
    eventually("no process to be left", || sandbox.processes().is_empty());

    let events = sandbox.events();
    let of_kind = |kind: &'static str| events.iter().filter(move |event| event["event"] == kind);
    let exited: HashSet<&str> = of_kind("exit").filter_map(|exit| exit["run"].as_str()).collect();
    let without_exit: Vec<_> =
        of_kind("start").filter(|start| !exited.contains(start["run"].as_str().unwrap())).collect();
    let slots: Vec<(usize, i64, usize)> = (0..JOBS)
        .flat_map(|job| accounts(&events, &format!("j{job}")).into_iter().map(move |(slot, count)| (job, slot, count)))
        .collect();
    let unaccounted: Vec<_> = slots.iter().filter(|(.., count)| *count == 0).collect();
    let entered = sandbox.lines("entered");
    let mut once = HashSet::new();
    let repeated: Vec<_> = entered.iter().filter(|line| line.contains(' ') && !once.insert(*line)).collect();
    let peak = |part: &[(u64, usize)]| part.iter().fold((0, 0), |peak, now| (peak.0.max(now.0), peak.1.max(now.1)));
    let (early, late) = footprints.split_at(footprints.len() / 2);
    println!(
        "seed {seed}: {} runs, {} slots, {kills} kills ({daemon_kills} of the daemon), {} lost runs; {} overlaps, {} slots run twice, {} unaccounted, \
         {} starts without an exit; peak kB and descriptors {:?} then {:?}",
        entered.len(),
        slots.len(),
        of_kind("exit").filter(|exit| exit["outcome"] == "lost").count(),
        sandbox.overlaps(),
        repeated.len(),
        unaccounted.len(),
        without_exit.len(),
        peak(early),
        peak(late),
    );
    assert_eq!(
        (sandbox.read("overlaps"), repeated, unaccounted, without_exit),
        (String::new(), vec![], vec![], vec![])
    );
    println!("entered while the last copy was dying: {:?}", sandbox.lines("dying"));
    assert_eq!(exited.len(), of_kind("exit").count(), "a run has two exits");
    assert!(peak(late).0 < peak(early).0 + 1024 && peak(late).1 < 40 + 4 * JOBS);
}

#[test]
fn the_witness_of_the_chaos_run_sees_an_overlap() {
    let sandbox = Sandbox::new();
    sandbox.script("job", WORK);
    let _first = sandbox.spawn(&mut sandbox.shell("exec ./job 1 600"));
    eventually("the first copy", || sandbox.processes().iter().any(|process| process.name == "sleep"));
    Ran::of(&mut sandbox.shell("./job 1 0")).expect(0);
    assert_eq!(sandbox.overlaps(), 1);
}
