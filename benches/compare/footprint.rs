//! Memory, wake-ups, and the cost of carrying output.

use crate::schedulers::{Job, Running, Scheduler, When};
use crate::{Folder, now, sleep_until, target, within};

fn daemons() -> impl Iterator<Item = Scheduler> {
    Scheduler::present().filter(|scheduler| *scheduler != Scheduler::Floor)
}

fn far_off(count: usize) -> Vec<Job> {
    (0..count)
        .map(|index| Job { when: When::Far(index), command: format!("/opt/scripts/report --customer {index}") })
        .collect()
}

fn wake_ups(running: &Running) -> f64 {
    let threads = running.processes().into_iter().flat_map(Running::threads);
    let ids = threads.map(|path| path.file_name().unwrap().to_str().unwrap().parse().unwrap());
    ids.map(|thread| Running::figure(thread, "status", "voluntary_ctxt")).sum()
}

pub fn idle() {
    println!(
        "Idle, MB: resident and private with 10 jobs after two runs of each; private with 10,000; wake-ups a minute with nothing due"
    );
    let start = |scheduler: Scheduler| {
        let folder = Folder::new();
        let every_minute = || Job { when: When::Seconds { remainder: 0, of: 60 }, command: folder.stamp() };
        let small: Vec<Job> = (0..10).map(|_| every_minute()).collect();
        // One of these runs too, since solocron has no fork server before its first run.
        let large: Vec<Job> = far_off(9_999).into_iter().chain([every_minute()]).collect();
        [
            scheduler.start(folder, &small),
            scheduler.start(Folder::new(), &large),
            scheduler.start(Folder::new(), &far_off(10)),
        ]
    };
    let running: Vec<[Running; 3]> = daemons().map(start).collect();
    let end = (now() / 60.0).ceil() * 60.0 + 90.0;
    sleep_until(end - 60.0);
    let before: Vec<f64> = running.iter().map(|[.., quiet]| wake_ups(quiet)).collect();
    sleep_until(end);
    let mut rows = Vec::new();
    for ([small, large, quiet], before) in running.iter().zip(before) {
        assert!(small.folder.stamps().len() >= 10, "{:?} ran nothing", small.scheduler);
        let row = [small.memory().0, small.memory().1, large.memory().1, wake_ups(quiet) - before];
        println!("  {:12}{:10.2}{:10.2}{:10.1}{:6}", format!("{:?}", small.scheduler), row[0], row[1], row[2], row[3]);
        rows.push((small.scheduler, row));
    }
    let (ours, theirs) =
        (rows[0].1, rows.iter().find(|(scheduler, _)| *scheduler == Scheduler::Supercronic).map(|(_, row)| row));
    target("private against supercronic", theirs.map(|theirs| ours[1] / theirs[1]), 0.5);
    target("the same with 10,000 jobs", theirs.map(|theirs| ours[2] / theirs[2]), 0.1);
    target("wake-ups", Some(ours[3]), 0.0);
}

fn soon(command: String) -> (f64, Job) {
    let due = now() as u64 + 4;
    (due as f64, Job { when: When::Seconds { remainder: due % 60, of: 60 }, command })
}

pub fn overhead() {
    const JOBS: usize = 50;
    println!("A running job's overhead, private MB: its runner and its share of the daemon's growth");
    let (due, jobs): (Vec<f64>, Vec<Job>) = (0..JOBS).map(|_| soon("echo started; exec sleep 4".into())).unzip();
    let running = Scheduler::Solocron.start(Folder::new(), &jobs);
    sleep_until(due[0] - 2.0);
    let idle = running.memory().1;
    sleep_until(due[0] + 3.0);
    let is_command = |pid: &u32| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap() == "sleep\n";
    let (commands, own): (Vec<u32>, Vec<u32>) = running.processes().into_iter().partition(is_command);
    assert_eq!(commands.len(), JOBS);
    let each = (own.into_iter().map(Running::private_memory).sum::<f64>() - idle) / JOBS as f64;
    println!("  {:12}{each:10.3}", "Solocron");
    target("MB", Some(each), 0.4);
}

pub fn output() {
    println!(
        "A job prints lines, each logged with its job: lines, seconds until the last is in the log, lines there, peak MB"
    );
    let mut seconds = Vec::new();
    let cases =
        [(Scheduler::Solocron, 1_000_000), (Scheduler::Solocron, 10_000_000), (Scheduler::Supercronic, 1_000_000)];
    for (scheduler, lines) in cases.into_iter().filter(|(scheduler, _)| daemons().any(|present| present == *scheduler))
    {
        let (due, job) = soon(format!("seq {lines}; echo the-$((1+1))nd-part"));
        let running = scheduler.start(Folder::new(), &[job]);
        let tail = || {
            use std::os::unix::fs::FileExt;
            let (file, mut tail) = (std::fs::File::open(running.folder.join("console")).unwrap(), [0; 2048]);
            let _ = file.read_at(&mut tail, file.metadata().unwrap().len().saturating_sub(2048));
            String::from_utf8_lossy(&tail).into_owned()
        };
        sleep_until(due);
        assert!(within(55.0, || tail().contains("the-2nd-part")), "{scheduler:?} did not finish");
        let taken = now() - due;
        let console = std::io::BufReader::new(std::fs::File::open(running.folder.join("console")).unwrap());
        let is_output = |line: &String| line.contains("stdout") && !line.contains("the-2nd-part");
        let logged = std::io::BufRead::lines(console).map(Result::unwrap).filter(is_output).count();
        let peak = Running::figure(running.child.id(), "status", "VmHWM:") / 1024.0;
        println!("  {:12}{lines:10}{taken:10.2}{logged:10}{peak:10.1}", format!("{scheduler:?}"));
        seconds.push(taken);
        if scheduler == Scheduler::Solocron {
            target("lines lost", Some(f64::from(lines) - logged as f64), 0.0);
        }
    }
    target("against supercronic", seconds.get(2).map(|theirs| seconds[0] / theirs), 0.1);
}
