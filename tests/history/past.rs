//! State folders with a past: the fixture, which is a morning on which everything happened, and logs made to order.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, SystemTime};

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::support::*;

pub const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/history/fixtures");

pub fn has(program: &str) -> bool {
    available(
        program,
        Command::new("sh").args(["-c", &format!("command -v {program}")]).output().unwrap().status.success(),
    )
}

/// The morning of 2 March 2026.
pub fn morning() -> Sandbox {
    let sandbox = Sandbox::with_table(include_str!("fixtures/table.toml"));
    Ran::of(sandbox.program("cp").args(["-r", &format!("{FIXTURES}/state"), "state"])).expect(0);
    sandbox
}

/// Runs solocron on a terminal of 80 columns.
pub fn on_terminal(sandbox: &Sandbox, command: &str) -> String {
    let mut script = sandbox.program("script");
    script.args(["-qec", &format!("stty cols 80; {command}"), "/dev/null"]).env("TERM", "xterm").env_remove("NO_COLOR");
    Ran::of(&mut script).expect(0).stdout.replace("\r\n", "\n")
}

pub fn system_time(time: Timestamp) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.as_second() as u64)
}

pub fn days_ago(days: i64) -> Timestamp {
    Timestamp::from_second(Timestamp::now().as_second() - days * 86_400).unwrap()
}

/// Logs `count` successful runs of a job, `step` seconds apart, each with `output` bytes of it. Returns their ids.
pub fn log_runs(
    sandbox: &Sandbox,
    job: &str,
    first: Timestamp,
    (count, step): (i64, i64),
    output: usize,
) -> Vec<String> {
    fs::create_dir_all(sandbox.path("state/log")).unwrap();
    fs::create_dir_all(sandbox.path("state/output")).unwrap();
    let mut random = fastrand::Rng::with_seed(solocron::sys::stable_hash([job, &first.to_string()]));
    let mut log = |index: i64| {
        let (run, time) =
            (solocron::model::RunId::random(&mut random), first + SignedDuration::from_secs(index * step));
        let rest = format!(r#""job":{},"host":"web-1","run":"{run}","trigger":"schedule","slot":"{time}""#, json!(job));
        let start = r#""event":"start","pid":2,"attempt":1,"waited_ms":0,"runner":{"pid":2,"stamp":1}"#;
        let exit = format!(
            r#""event":"exit","outcome":"success","code":0,"attempt":1,"duration_ms":5,"cpu_ms":1,"max_rss_kb":1800,"detached":0,"output_bytes":{output}"#
        );
        let path = sandbox.path(&format!("state/log/events.{}.jsonl", time.strftime("%F")));
        let lines = format!("{{\"time\":\"{time}\",{start},{rest}}}\n{{\"time\":\"{time}\",{exit},{rest}}}\n");
        File::options().create(true).append(true).open(path).unwrap().write_all(lines.as_bytes()).unwrap();
        if output > 0 {
            let mut file = File::create(sandbox.path(&format!("state/output/{run}"))).unwrap();
            file.write_all(&[&b"soloout1"[..], &(1_u64 << 20).to_le_bytes(), &[0; 8], &vec![b'x'; output]].concat())
                .unwrap();
            file.set_modified(system_time(time)).unwrap();
        }
        run.to_string()
    };
    (0..count).map(&mut log).collect()
}

/// The runs of a job that history has an exit of, oldest first.
pub fn runs_in_history(sandbox: &Sandbox, job: &str) -> Vec<String> {
    let events = sandbox.run(&["history", job, "--json", "-n", "1000000"]).json();
    events.iter().filter(|event| event["event"] == "exit").map(|event| event["run"].as_str().unwrap().into()).collect()
}

/// What `du` says of a folder, or with `--apparent-size` if that is more.
pub fn size_of(folder: &Path) -> u64 {
    let du = |flag: &str| {
        let said = Ran::of(Command::new("du").args(["-s", flag]).arg(folder)).stdout;
        said.split('\t').next().unwrap().parse::<u64>().unwrap()
    };
    du("-b").max(du("-B1"))
}
