//! Floods of output, a stalled console, a full disk and a failing fork stop nothing.

use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use crate::*;

fn memory_kb(pid: i32, field: &str) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next()?.parse().ok()).unwrap()
}

fn with_flood(command: &str) -> Sandbox {
    Sandbox::with_table(&format!(
        "{}[jobs.flood]\nschedule = '@reboot'\ncommand = '''{command}'''",
        every_second("true", "")
    ))
}

#[test]
fn binary_output_and_an_endless_line_leave_memory_flat_and_the_log_valid() {
    let sandbox = with_flood(
        "head -c 300000 /dev/urandom; printf '\\033[2J\\n'; head -c 100000000 /dev/zero | tr '\\0' x; printf end; {dir}/work",
    );
    let mut daemon = sandbox.solocron(&["daemon", "--log-format", "json"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut console = BufReader::new(daemon.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut bytes_read = 0;
    // The last line is shown when the run ends, and all of it but 16 KiB before.
    for line in console.by_ref() {
        bytes_read += line.len();
        assert!(line.len() < 128 << 10);
        assert!(bytes_read > 2_000_000 || serde_json::from_str::<Value>(&line).is_ok(), "{line}");
        if bytes_read > 100_000_000 || line.contains("missed ") {
            break;
        }
    }
    let reader = std::thread::spawn(move || console.count());
    sandbox.entered(1);
    let start = sandbox.first("start", "flood");
    for process in [daemon.id() as i32, pid(&start["runner"]["pid"])] {
        assert!(memory_kb(process, "VmHWM:") < 50_000);
    }
    sandbox.release();
    assert_eq!(sandbox.first("exit", "flood")["output_bytes"], 100_300_008);
    assert_eq!(
        sandbox.path(&format!("state/output/{}", start["run"].as_str().unwrap())).metadata().unwrap().len(),
        (1 << 20) + 24
    );
    daemon.kill().unwrap();
    daemon.wait().unwrap();
    reader.join().unwrap();
}

#[test]
fn output_cannot_drive_the_terminal_or_forge_a_line() {
    let sandbox = with_flood(r"printf 'a\033[2Jb\rforged\r\n\377last'");
    let daemon = sandbox.daemon();
    daemon.await_output("exit   flood");
    assert!(
        daemon.output().contains("stdout: a\\u{1b}[2Jb\\rforged\n")
            && daemon.output().contains("stdout: \u{fffd}last\n")
    );
}

#[test]
fn a_slow_console_slows_only_the_flood_and_loses_nothing() {
    let sandbox = with_flood("seq 150000");
    let mut daemon = sandbox.solocron(&["daemon"]).stdout(Stdio::piped()).spawn().unwrap();
    let (mut console, mut text) = (daemon.stdout.take().unwrap(), Vec::new());
    while sandbox.all("exit", "job").len() < 3 {
        console.by_ref().take(4096).read_to_end(&mut text).unwrap();
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    assert!(text.len() > 1 << 20 || sandbox.all("exit", "flood").is_empty(), "the flood was not held back");
    let lines = BufReader::new(text.chain(console))
        .lines()
        .map(Result::unwrap)
        .take_while(|line| !line.contains("exit   flood"));
    let numbers: Vec<u32> = lines.filter_map(|line| line.split_once("stdout: ")?.1.parse().ok()).collect();
    assert!(numbers.iter().copied().eq(1..=150_000), "{} lines", numbers.len());
    daemon.kill().unwrap();
    daemon.wait().unwrap();
}

#[test]
fn a_stalled_console_is_bypassed_with_a_count_until_it_recovers() {
    let sandbox = with_flood("seq 300000");
    let mut daemon = sandbox.solocron(&["daemon"]).stdout(Stdio::piped()).spawn().unwrap();
    assert_eq!(sandbox.first("exit", "flood")["outcome"], "success");
    sandbox.next("exit", "job");
    sandbox.run(&["status", "--health"]).expect(0);
    let mut console = BufReader::new(daemon.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert!(console.any(|line| line.contains("the console took nothing for a while and missed ")));
    assert!(console.any(|line| line.contains("exit   job")));
    drop(console);
    sandbox.next("exit", "job");
    signal(daemon.id() as i32, Signal::SIGTERM);
    assert!(daemon.wait().unwrap().success());
}

#[test]
fn on_a_full_disk_jobs_run_under_their_locks_and_health_says_so() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table(&every_second("echo hello; {dir}/work 1.5", ""));
    let script =
        "mkdir state; mount -t tmpfs -o size=256k none state; head -c 1M /dev/zero >state/filler; exec solocron daemon";
    let daemon = sandbox.spawn(sandbox.program("unshare").args(["--mount", "sh", "-c", script]));
    for line in ["No space left", "stdout: hello", "still running", "exit   job  success"] {
        daemon.await_output(line);
    }
    sandbox.entered(2);
    let inside = |text: &str| {
        Ran::of(sandbox.program("nsenter").args([
            "--mount",
            "--target",
            &daemon.pid().to_string(),
            "sh",
            "-c",
            &sandbox.fill(text),
        ]))
    };
    assert!(inside("solocron status --health").expect(1).stdout.contains("No space left"));
    inside("rm {dir}/state/filler").expect(0);
    eventually("health to return", || inside("solocron status --health").code == 0);
    assert_eq!(sandbox.overlaps(), 0);
}

#[test]
fn a_failing_fork_is_reported_and_survived() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table(&every_second_with_a_new_runner("overlap = 'queue'\nqueue_timeout = '3s'"));
    let daemon = sandbox.spawn(&mut as_nobody(&sandbox, &["daemon"]));
    daemon.await_output("exit   job  success");
    let processes = solocron::sys::proc::Process::descendants(daemon.pid(), &[]);
    let fork_server =
        processes.iter().find(|process| process.name == solocron::model::FORK_SERVER_NAME).unwrap().id.pid;
    let limit = |soft: &str| {
        let prlimit =
            format!("setpriv --reuid=65534 --regid=65534 --clear-groups prlimit --pid {fork_server} --nproc={soft}:");
        Ran::of(&mut sandbox.shell(&prlimit)).expect(0);
    };
    limit("1");
    daemon.await_output("runs are waiting to be started: cannot create a process");
    daemon.await_output("exit   job  spawn_failed");
    assert!(
        Ran::of(&mut as_nobody(&sandbox, &["status", "--health"])).expect(1).stdout.contains("cannot create a process")
    );
    limit("2000");
    daemon.await_output("starting runs works again");
}

#[test]
fn a_slow_look_up_delays_no_other_job() {
    // The first job's runner blocks for good on opening its stand-in for a slow name service: a FIFO as /etc/passwd.
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table(&format!(
        "{}[jobs.slow]\nschedule = '* * * * * *'\ncommand = 'true'\nuser = 'anyone'",
        every_second("true", "")
    ));
    let mut daemon = sandbox.spawn(sandbox.program("unshare").args([
        "--mount",
        "sh",
        "-c",
        "mkfifo passwd; mount --bind passwd /etc/passwd; exec solocron daemon",
    ]));
    sandbox.nth(3, "exit", "job");
    daemon.await_output("skip   slow");
    assert!(sandbox.all("exit", "slow").is_empty());
    assert_eq!(daemon.stop(), 0);
}

#[test]
fn a_line_that_a_full_disk_cuts_short_leaves_the_log_valid() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::new();
    let script = "mkdir state; mount -t tmpfs -o size=64m none state; solocron lock x -- true; head -c 64M /dev/zero >state/filler
        for run in $(seq 15); do solocron lock x -- true; done; rm state/filler; solocron lock x -- true; cat state/log/events.*";
    let ran = Ran::of(sandbox.program("unshare").args(["--mount", "sh", "-c", script]));
    assert!(ran.stderr.contains("cannot write to the log") && ran.stdout.contains("\n "), "{ran:?}");
    assert!((10..34).contains(&ran.json().len()));
}
