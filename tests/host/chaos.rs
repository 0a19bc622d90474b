//! Twenty jobs due every second, with manual runs and flock(1) contending. At random the daemon, the fork server,
//! runners and jobs are killed or stopped, lock files are deleted, the table is rewritten, the state disk is frozen,
//! and processes and descriptors run short.
//!
//! `CHAOS_RUNS=10000 CHAOS_KILLS=500` is the full run, and `SEED` replays the choices. `SOLOCRON_BINARY` names a
//! release build.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use solocron::model::{FORK_SERVER_NAME, RUNNER_NAME};
use solocron::sys::proc::{Process, ProcessId};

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

/// One of the sandbox's processes that has one of these names.
fn victim(sandbox: &Sandbox, names: &[&str], random: &mut fastrand::Rng) -> Option<Process> {
    let mut victims = sandbox.processes();
    victims.retain(|process| names.contains(&process.name.as_str()));
    // A fork uses one number however many processes there are, so later choices follow from the seed alone.
    random.fork().choice(victims)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum FaultKind {
    StoppedDaemon,
    StoppedForkServer,
    StoppedRunner,
    FrozenDisk,
    FewProcesses,
    FewDescriptors,
}

const FAULT_KINDS: [FaultKind; 6] = [
    FaultKind::StoppedDaemon,
    FaultKind::StoppedForkServer,
    FaultKind::StoppedRunner,
    FaultKind::FrozenDisk,
    FaultKind::FewProcesses,
    FaultKind::FewDescriptors,
];

/// A fault that lasts until it is dropped.
enum Fault<'a> {
    Stopped(ProcessId),
    FrozenDisk { _stall: Stall },
    FewProcesses(&'a Cgroup),
    FewDescriptors { daemon: i32, usual_limit: String },
}

impl Drop for Fault<'_> {
    fn drop(&mut self) {
        match self {
            Self::Stopped(process) => _ = process.signal(Signal::SIGCONT),
            Self::FrozenDisk { .. } => {}
            Self::FewProcesses(cgroup) => cgroup.write("pids.max", "max"),
            Self::FewDescriptors { daemon, usual_limit } => _ = limit_descriptors(*daemon, usual_limit),
        }
    }
}

/// The sandbox and what can be made to fail around it. Without root there is no disk and no cgroup.
struct Rig {
    disk: Option<StateDisk>,
    sandbox: Sandbox,
    pids: Option<Cgroup>,
}

impl Rig {
    fn new(table: &str) -> Self {
        let sandbox = Sandbox::with_table(table);
        sandbox.script("job", WORK);
        Self { disk: StateDisk::that_freezes(&sandbox), sandbox, pids: Cgroup::with_controller("pids") }
    }

    fn daemon(&self) -> Background {
        match &self.pids {
            Some(cgroup) => self.sandbox.daemon_from(&mut cgroup.daemon_command(&self.sandbox)),
            None => self.sandbox.daemon(),
        }
    }

    fn begin(&self, kind: FaultKind, daemon: &Background, random: &mut fastrand::Rng) -> Option<Fault<'_>> {
        let stop = |process: Process| process.id.signal(Signal::SIGSTOP).then(|| Fault::Stopped(process.id));
        match kind {
            FaultKind::StoppedDaemon => stop(Process::of(daemon.pid())?),
            FaultKind::StoppedForkServer => stop(victim(&self.sandbox, &[FORK_SERVER_NAME], random)?),
            FaultKind::StoppedRunner => stop(victim(&self.sandbox, &[RUNNER_NAME], random)?),
            FaultKind::FrozenDisk => Some(Fault::FrozenDisk { _stall: self.disk.as_ref()?.stall() }),
            FaultKind::FewProcesses => {
                let cgroup = self.pids.as_ref()?;
                cgroup.write("pids.max", random.u32(1..60));
                Some(Fault::FewProcesses(cgroup))
            }
            FaultKind::FewDescriptors => {
                let usual_limit = limit_descriptors(daemon.pid(), &random.u32(3..40).to_string());
                Some(Fault::FewDescriptors { daemon: daemon.pid(), usual_limit })
            }
        }
    }
}

/// Shows a job's events, and what the test did, in the seconds around a slot.
fn print_surroundings(events: &[Value], history: &[(Timestamp, String)], job: &str, slot: i64) {
    let of_job =
        events.iter().filter(|event| event["job"] == job).map(|event| (time(&event["time"]), event.to_string()));
    let mut lines: Vec<_> = of_job.chain(history.iter().cloned()).collect();
    lines.retain(|(time, _)| (slot - 2..slot + 12).contains(&time.as_second()));
    lines.sort();
    println!("around the slot {} of {job}:", Timestamp::from_second(slot).unwrap());
    lines.iter().for_each(|(time, line)| println!("  {time:.3} {line}"));
}

#[test]
fn chaos_leaves_no_overlap_no_unaccounted_slot_and_no_process() {
    let setting = |name, default| std::env::var(name).map_or(default, |value| value.parse::<usize>().unwrap());
    let (runs, kills_wanted, seed) = (setting("CHAOS_RUNS", 400), setting("CHAOS_KILLS", 40), setting("SEED", 1));
    let mut random = fastrand::Rng::with_seed(seed as u64);
    let rig = Rig::new(&table(&mut random));
    let (sandbox, mut daemon) = (&rig.sandbox, rig.daemon());
    let (mut contenders, mut kills, mut daemon_kills, mut footprints) = (Vec::new(), 0, 0, Vec::new());
    // The faults in force, each with its end. They come last, so that a failure ends them first.
    let (mut fault_counts, mut faults) = (BTreeMap::new(), BTreeMap::<FaultKind, (Instant, Fault)>::new());
    // The kinds take turns, so that a short run has them all.
    let mut fault_kinds = FAULT_KINDS.into_iter().cycle().skip(random.usize(..FAULT_KINDS.len()));
    let (mut killed, mut history) = (HashSet::new(), Vec::new());
    let mut progress = (0, Instant::now());
    loop {
        let entered = sandbox.lines("entered").len();
        if entered >= runs && kills >= kills_wanted {
            break;
        }
        let scheduled = sandbox.lines("entered").iter().filter(|line| line.contains(' ')).count();
        if scheduled > progress.0 {
            progress = (scheduled, Instant::now());
        }
        assert!(progress.1.elapsed() < DEADLINE, "slots have stopped starting");
        std::thread::sleep(Duration::from_millis(random.u64(20..200)));
        faults.retain(|_, (end, _)| *end > Instant::now());
        // One daemon lives through the last third, so that a leak would show.
        let steady = entered * 3 > runs * 2;
        footprints.extend(footprint(&daemon).filter(|_| steady));
        let mut victims = random.fork();
        let mut kill_one = |names: &[&str]| {
            if let Some(victim) = victim(sandbox, names, &mut victims)
                && victim.id.signal(Signal::SIGKILL)
            {
                killed.insert(victim.id.pid);
                history.push((Timestamp::now(), format!("killed {} {}", victim.name, victim.id.pid)));
                kills += 1;
            }
        };
        // flock(1) cannot be excluded from a file that has been deleted, so it contends for the other jobs.
        let (any, flocked, deleted) = (random.usize(..JOBS), random.usize(..JOBS / 2), random.usize(JOBS / 2..JOBS));
        match random.u8(..24) {
            0 if !steady => {
                // The kill strikes during the faults, but a process that waits for a frozen disk cannot die.
                daemon.signal(Signal::SIGKILL);
                history.push((Timestamp::now(), "killed the daemon".to_owned()));
                faults.clear();
                daemon.kill();
                (kills, daemon_kills) = (kills + 1, daemon_kills + 1);
                std::thread::sleep(Duration::from_millis(random.u64(..3).pow(3) * 300));
                daemon = rig.daemon();
            }
            0..=4 => kill_one(&[RUNNER_NAME]),
            5..=7 => kill_one(&["job", "sleep"]),
            8..=10 => drop(fs::remove_file(sandbox.path(&format!("locks/{deleted}")))),
            11 => sandbox.table(&table(&mut random)),
            20 => kill_one(&[FORK_SERVER_NAME]),
            21..=23 => {
                let (kind, length) = (fault_kinds.next().unwrap(), Duration::from_millis(random.u64(100..2000)));
                faults.remove(&kind);
                if let Some(fault) = rig.begin(kind, &daemon, &mut random) {
                    history.push((Timestamp::now(), format!("{kind:?} for {length:?}")));
                    faults.insert(kind, (Instant::now() + length, fault));
                    *fault_counts.entry(kind).or_insert(0) += 1;
                }
            }
            12..=15 => contenders.push(sandbox.start(&["run", &format!("j{any}"), "--wait", "300ms"])),
            _ => contenders.push(
                sandbox.spawn(&mut sandbox.shell(&format!("exec flock -w 1 locks/{flocked} ./job {flocked} 0.3"))),
            ),
        }
        contenders.retain_mut(|contender| contender.child.try_wait().unwrap().is_none());
    }
    faults.clear();
    // Every job starts again once the faults are over.
    let before = sandbox.lines("entered").len();
    eventually("a slot of each job to start", || {
        let entered = sandbox.lines("entered");
        entered[before..].iter().filter_map(|line| Some(line.split_once(' ')?.0)).collect::<HashSet<_>>().len() == JOBS
    });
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
    for (job, slot, _) in unaccounted.iter().take(10) {
        print_surroundings(&events, &history, &format!("j{job}"), *slot);
    }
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
    println!("stalls and shortages: {fault_counts:?}");
    println!("entered while the last copy was dying: {:?}", sandbox.lines("dying"));
    assert_eq!(exited.len(), of_kind("exit").count(), "a run has two exits");
    let with_outcome = |outcome: &'static str| of_kind("exit").filter(move |exit| exit["outcome"] == outcome);
    let lost: HashSet<&Value> = with_outcome("lost").map(|exit| &exit["run"]).collect();
    for start in of_kind("start").filter(|start| lost.contains(&start["run"])) {
        assert!(killed.contains(&pid(&start["runner"]["pid"])), "lost, although its runner was not killed: {start}");
    }
    // Until its exec, a command has its runner's name, and so can be killed as one.
    let failed_start = with_outcome("spawn_failed").find(|exit| exit["signal"] != Signal::SIGKILL as i32);
    assert_eq!(failed_start, None, "a shortage must only make a run late");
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
