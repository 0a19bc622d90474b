//! The commands, from start to exit, on small and large inputs.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::schedulers::{Job, Scheduler, When, crontab, solocron, toml};
use crate::{Folder, median, now, target, within};

pub fn once(command: &mut Command) -> f64 {
    let start = Instant::now();
    let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap();
    assert!(status.success(), "{command:?}: {status}");
    start.elapsed().as_secs_f64() * 1000.0
}

/// The median of five, in ms, after one to warm up.
pub fn timed(mut work: impl FnMut() -> f64) -> f64 {
    work();
    median(&(0..5).map(|_| work()).collect::<Vec<_>>())
}

pub fn lock() {
    println!("Guarding `true`, median ms of 500");
    let folder = Folder::new();
    let (mut ours, mut flock) = (solocron(&folder), Command::new("flock"));
    ours.args(["lock", "x", "--", "true"]);
    flock.arg("-n").arg(folder.join("x.lock")).arg("true");
    let (ours, flock): (Vec<f64>, Vec<f64>) = (0..500).map(|_| (once(&mut ours), once(&mut flock))).unzip();
    println!("  {:12}{:10.2}\n  {:12}{:10.2}", "Solocron", median(&ours), "flock(1)", median(&flock));
    target("against flock(1)", Some(median(&ours) / median(&flock)), 1.0);
}

/// Jobs that each have a command and, up to 40,320 of them, a schedule of their own.
pub fn jobs(count: usize) -> Vec<Job> {
    (0..count).map(|index| Job { when: When::Far(index), command: format!("true --customer {index}") }).collect()
}

pub fn await_daemon(folder: &Folder) {
    assert!(within(30.0, || solocron(folder).args(["status", "--health"]).output().unwrap().status.success()));
}

pub fn table() {
    println!("Reading a table, ms: jobs, check, a reload with one job changed, check of the same as a crontab");
    let measure = |count: usize| {
        let mut jobs = jobs(count);
        let running = Scheduler::Solocron.start(Folder::new(), &jobs);
        let folder = &running.folder;
        await_daemon(folder);
        let check = timed(|| once(solocron(folder).arg("check")));
        let reload = timed(|| {
            jobs[0].command += " again";
            folder.write("table.toml", &toml(&jobs));
            once(solocron(folder).arg("reload"))
        });
        let lines = timed(|| {
            once(solocron(folder).args(["check", "--crontab"]).arg(folder.write("crontab", &crontab(&jobs, false))))
        });
        println!("  {count:12}{check:10.1}{reload:10.1}{lines:10.1}");
        check.max(reload)
    };
    let [_, ten_thousand, most] = [10, 10_000, 100_000].map(measure);
    target("ms for 10,000 jobs", Some(ten_thousand), 150.0);
    target("100,000 jobs against 10,000", Some(most / ten_thousand), 12.0);
}

/// Writes a log of runs, half of them of `job-0`, one a second up to `end`. `date` turns the seconds into times.
pub fn write_log(folder: &Folder, events: usize, jobs: usize, end: usize) {
    let runs = events / 2;
    let seconds: String = (0..runs).map(|index| format!("@{}\n", end + 1 - runs + index)).collect();
    let times = Command::new("date")
        .args(["-u", "+%FT%TZ", "-f"])
        .arg(folder.write("seconds", &seconds))
        .output()
        .unwrap()
        .stdout;
    std::fs::create_dir_all(folder.join("state/log")).unwrap();
    for day in
        String::from_utf8(times).unwrap().lines().zip(0..).collect::<Vec<_>>().chunk_by(|a, b| a.0[..10] == b.0[..10])
    {
        let run = |(time, index): &(&str, usize)| {
            let job = if index % 2 == 0 { 0 } else { index / 2 % jobs };
            let of = format!(
                r#""job":"job-{job}","host":"bench","run":"{index:010}","trigger":"schedule","slot":"{time}"}}"#
            );
            let start = r#""event":"start","pid":9,"attempt":1,"waited_ms":0,"runner":{"pid":8,"stamp":1}"#;
            format!(
                "{{\"time\":\"{time}\",{start},{of}\n{{\"time\":\"{time}\",\"event\":\"exit\",\"outcome\":\"success\",\"code\":0,\"attempt\":1,\"duration_ms\":400,{of}\n"
            )
        };
        folder.write(&format!("state/log/events.{}.jsonl", &day[0].0[..10]), &day.iter().map(run).collect::<String>());
    }
}

fn get(address: &str, path: &str) -> f64 {
    let start = Instant::now();
    let (mut socket, mut answer) = (std::net::TcpStream::connect(address).unwrap(), Vec::new());
    socket
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n\r\n").as_bytes())
        .unwrap();
    socket.read_to_end(&mut answer).unwrap();
    assert!(answer.starts_with(b"HTTP/1.1 200"), "{path}: {}", String::from_utf8_lossy(&answer));
    start.elapsed().as_secs_f64() * 1000.0
}

pub fn others() {
    let sizes = [(10, 1000), (100, 1_000_000), (1000, 1_000_000), (10_000, 1_000_000)];
    println!("Other commands, ms, for these numbers of jobs and events: {sizes:?}");
    let measure = |(count, events): (usize, usize)| {
        let (folder, mut jobs) = (Folder::new(), jobs(count));
        jobs[0].command = format!("seq {}", count * 10);
        write_log(&folder, events, count, now() as usize - 60);
        let indexing = once(solocron(&folder).args(["history", "-n", "1"]));
        folder.write("root/etc/crontab", "");
        folder.write("root/var/spool/cron/crontabs/root", &crontab(&jobs, false));
        let running = Scheduler::Solocron.start(folder, &jobs);
        let folder = &running.folder;
        await_daemon(folder);
        #[rustfmt::skip]
        let commands = [
            "run job-0", "status", "status job-0", "history", "history job-0", "history --failed", "why job-0", "logs job-0", "next",
            "import root/var/spool/cron/crontabs/root", "doctor --root root",
        ];
        let name = |command: &str| command.split(" root").next().unwrap().to_owned();
        let mut times: Vec<_> = commands
            .iter()
            .map(|command| (name(command), timed(|| once(solocron(folder).args(command.split(' '))))))
            .collect();
        let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
        folder.write("table.toml", &format!("listen = '{address}'\n{}", toml(&jobs)));
        once(solocron(folder).arg("reload"));
        let mut token = None;
        assert!(within(10.0, || {
            let status =
                String::from_utf8(solocron(folder).args(["status", "job-0"]).output().unwrap().stdout).unwrap();
            token = status.split_once("token=").and_then(|(_, rest)| rest.split_whitespace().next().map(str::to_owned));
            token.is_some()
        }));
        times.push(("/metrics".into(), timed(|| get(&address, "/metrics"))));
        times.push((
            "the page's data".into(),
            timed(|| get(&address, &format!("/api/timeline?token={}", token.as_deref().unwrap()))),
        ));
        assert!(Command::new("kill").arg(running.child.id().to_string()).status().unwrap().success());
        assert!(within(15.0, || !solocron(folder).args(["status", "--health"]).output().unwrap().status.success()));
        for command in ["status", "why job-0"] {
            let time = timed(|| once(solocron(folder).args(command.split(' ')).args(["-c", "table.toml"])));
            times.push((format!("{command}, daemon down"), time));
        }
        times.push(("history, rebuilt from the log".into(), indexing));
        times
    };
    let columns = sizes.map(measure);
    for (row, (name, _)) in columns[0].iter().enumerate() {
        println!("  {name:32}{}", columns.iter().map(|column| format!("{:10.1}", column[row].1)).collect::<String>());
    }
    let reports = columns[1]
        .iter()
        .filter(|(name, _)| ["status", "history", "why", "logs"].contains(&name.split(' ').next().unwrap()));
    target("ms for a report on a million events", reports.map(|(_, time)| *time).reduce(f64::max), 50.0);
}
