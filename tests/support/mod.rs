//! What the tests with real processes share: a private folder with its own table and state, and ways to wait.
#![allow(dead_code, unused_imports, reason = "each test program uses a part")]

mod cgroup;
mod fuse;
mod mounts;
mod one_slot;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

pub use cgroup::Cgroup;
pub use fuse::{DeadMount, FailingMount};
pub use mounts::{Mount, Stall, StateDisk, private_mounts};
pub use nix::sys::signal::Signal;
pub use one_slot::{Attempt, RARELY, WITNESS};
pub use serde_json::Value;
use solocron::sys::proc::{self, Process};

/// The program under test. Give `cargo test` the variable `SOLOCRON_BINARY` to test another, such as a release build.
/// It must be the absolute path of a file named `solocron`.
pub const SOLOCRON: &str = match option_env!("SOLOCRON_BINARY") {
    Some(path) if matches!(path.as_bytes(), [b'/', ..]) => path,
    Some(_) => panic!("SOLOCRON_BINARY must be an absolute path"),
    None => env!("CARGO_BIN_EXE_solocron"),
};
/// Long enough for a machine that is badly overloaded. Only a failing test waits it out.
pub const DEADLINE: Duration = Duration::from_secs(90);
/// Marks the processes that a sandbox has started.
const OWNER: &str = "SOLOCRON_TEST_SANDBOX";

/// The job that is its own witness. It holds a flock of its own, which solocron knows nothing of, and notes in
/// `overlaps` when another copy has it. `work SECONDS` takes that long; plain `work` lasts until `release` exists.
const WORK: &str = r#"#!/bin/sh
cd "$(dirname "$0")" || exit
exec 9>>witness
flock -n 9 || echo $$ >>overlaps
echo $$ >>entered
if [ -n "$1" ]; then sleep "$1"; else until [ -e release ]; do sleep 0.05; done; fi
"#;

/// Waits until a look finds something.
#[track_caller]
pub fn until<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

/// Whether a test that needs something beyond Rust can run. Under `tests/run`, which installs it all, it must.
pub fn available(what: &str, present: bool) -> bool {
    assert!(present || std::env::var_os("SOLOCRON_TEST_ALL").is_none(), "this test needs {what}");
    if !present {
        eprintln!("skipped: this test needs {what}");
    }
    present
}

pub fn as_root() -> bool {
    available("root", solocron::sys::user::uid() == 0)
}

/// The library to preload for a fake clock.
pub fn faketime() -> Option<PathBuf> {
    glob::glob("/usr/lib/*/faketime/libfaketimeMT.so.1").unwrap().flatten().next()
}

pub fn signal(pid: i32, signal: Signal) {
    let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid), signal);
}

pub fn is_alive(pid: i32) -> bool {
    Process::of(pid).is_some()
}

#[track_caller]
pub fn await_end(what: &str, pid: i32) {
    eventually(&format!("{what} to end"), || !is_alive(pid));
}

/// A number in an event, such as `pid(&start["runner"]["pid"])`.
#[track_caller]
pub fn pid(value: &Value) -> i32 {
    value.as_i64().expect("a pid") as i32
}

/// How a command ended.
#[derive(Debug)]
pub struct Ran {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().expect("the program starts");
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    #[track_caller]
    pub fn expect(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).expect("a line of JSON")).collect()
    }
}

/// A process in the background, with its output in a file.
pub struct Background {
    pub child: Child,
    log: PathBuf,
}

impl Background {
    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    pub fn signal(&self, which: Signal) {
        signal(self.pid(), which);
    }

    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    /// The exit status, or -1 after a signal.
    #[track_caller]
    pub fn wait(&mut self) -> i32 {
        until("a process to exit", || self.child.try_wait().unwrap()).code().unwrap_or(-1)
    }

    #[track_caller]
    pub fn stop(&mut self) -> i32 {
        self.signal(Signal::SIGTERM);
        self.wait()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn await_output(&self, text: &str) {
        eventually(text, || self.output().contains(text));
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let output = self.output();
            eprintln!(
                "--- {}\n{}",
                self.log.display(),
                &output[output.ceil_char_boundary(output.len().saturating_sub(6000))..]
            );
        }
        // Once it is gone, nothing would tie to this test a descendant that has another environment and folder.
        let running = self.child.try_wait().is_ok_and(|status| status.is_none());
        let descendants = if running { Process::descendants(self.pid(), &[]) } else { Vec::new() };
        self.kill();
        descendants.iter().for_each(|process| _ = process.id.signal(Signal::SIGKILL));
        // A release build aborts at a panic. In a test build it would end only one of the daemon's tasks, unnoticed.
        let output = self.output();
        let panic = output.find("panicked at src/").map(|at| &output[at..]);
        assert!(std::thread::panicking() || panic.is_none(), "solocron {}", panic.unwrap_or_default());
    }
}

/// A temporary folder with `table.toml`, `state/` and the `work` script. Dropping it kills all that was started in it.
pub struct Sandbox {
    folder: tempfile::TempDir,
    started: AtomicU32,
    /// The parent of its runs' cgroups. Without one, its runs have none.
    cgroup: Option<Cgroup>,
}

impl Sandbox {
    /// Its runs have cgroups only under `SOLOCRON_TEST_CGROUPS=1`, so that the whole suite can be run both ways.
    pub fn new() -> Self {
        if std::env::var_os("SOLOCRON_TEST_CGROUPS").is_some_and(|value| value == "1") {
            Self::with_cgroups().expect("SOLOCRON_TEST_CGROUPS=1 needs a writable cgroup v2")
        } else {
            Self::without_cgroups()
        }
    }

    /// A sandbox whose runs have cgroups, or `None` if the test has to be skipped.
    pub fn with_cgroups() -> Option<Self> {
        let cgroup = Cgroup::v2();
        available("a writable cgroup v2", cgroup.is_some()).then(|| Self::create(cgroup))
    }

    pub fn without_cgroups() -> Self {
        Self::create(None)
    }

    /// One sandbox whose runs have no cgroups and, where they can be had, one whose runs do.
    pub fn each_way() -> impl Iterator<Item = Self> {
        std::iter::once_with(Self::without_cgroups).chain(std::iter::once_with(Self::with_cgroups).flatten())
    }

    fn create(cgroup: Option<Cgroup>) -> Self {
        let sandbox = Self {
            folder: tempfile::Builder::new().prefix("solocron-").tempdir().unwrap(),
            started: AtomicU32::new(0),
            cgroup,
        };
        fs::set_permissions(sandbox.root(), fs::Permissions::from_mode(0o755)).unwrap();
        sandbox.script("work", WORK);
        sandbox
    }

    pub fn with_table(text: &str) -> Self {
        let sandbox = Self::new();
        sandbox.table(text);
        sandbox
    }

    pub fn root(&self) -> &Path {
        self.folder.path()
    }

    pub fn cgroup(&self) -> Option<&Cgroup> {
        self.cgroup.as_ref()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root().join(name)
    }

    /// Puts the folder's path in place of each `{dir}`.
    pub fn fill(&self, text: &str) -> String {
        text.replace("{dir}", self.root().to_str().unwrap())
    }

    pub fn write(&self, name: &str, text: &str) -> PathBuf {
        let path = self.path(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, self.fill(text)).unwrap();
        path
    }

    /// Another process makes the file: were it open for writing here, a fork by another test would make it "busy".
    pub fn script(&self, name: &str, text: &str) -> PathBuf {
        let (draft, path) = (self.write(&format!("{name}.text"), text), self.path(name));
        Ran::of(Command::new("install").args([&draft, &path])).expect(0);
        fs::remove_file(draft).unwrap();
        path
    }

    /// Saves the table by rename, as editors do.
    pub fn table(&self, text: &str) {
        fs::rename(self.write("table.new", text), self.path("table.toml")).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(name)).unwrap_or_default()).into_owned()
    }

    pub fn lines(&self, name: &str) -> Vec<String> {
        self.read(name).lines().map(str::to_owned).collect()
    }

    /// Any program, in the folder, with this sandbox's table and state and with `solocron` on its `PATH`.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path = format!(
            "{}:{}:/usr/sbin:/sbin",
            Path::new(SOLOCRON).parent().unwrap().display(),
            std::env::var("PATH").unwrap_or_default()
        );
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"SOLOCRON_")) {
            command.env_remove(name);
        }
        command
            .current_dir(self.root())
            .stdin(Stdio::null())
            .env(OWNER, self.root())
            .env("PATH", path)
            .env("TZ", "UTC");
        command.env("SOLOCRON_STATE_DIR", self.path("state"));
        command.env("SOLOCRON_CGROUP", self.cgroup().map_or(Path::new("none"), |cgroup| &cgroup.name));
        if self.path("table.toml").exists() {
            command.env("SOLOCRON_CONFIG", self.path("table.toml"));
        }
        command
    }

    pub fn solocron(&self, args: &[&str]) -> Command {
        let mut command = self.program(SOLOCRON);
        command.args(args.iter().map(|arg| self.fill(arg)));
        command
    }

    pub fn shell(&self, text: &str) -> Command {
        let mut command = self.program("/bin/sh");
        command.args(["-c", &self.fill(text)]);
        command
    }

    pub fn run(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.solocron(args))
    }

    pub fn spawn(&self, command: &mut Command) -> Background {
        let log = self.path(&format!("output-{}", self.started.fetch_add(1, Ordering::Relaxed)));
        let file = File::options().create(true).append(true).open(&log).unwrap();
        Background {
            child: command.stdout(file.try_clone().unwrap()).stderr(file).spawn().expect("the program starts"),
            log,
        }
    }

    pub fn start(&self, args: &[&str]) -> Background {
        self.spawn(&mut self.solocron(args))
    }

    #[track_caller]
    pub fn daemon(&self) -> Background {
        self.daemon_from(&mut self.solocron(&["daemon"]))
    }

    /// Starts a daemon on this sandbox's state folder, and waits until it is scheduling.
    #[track_caller]
    pub fn daemon_from(&self, command: &mut Command) -> Background {
        let saved = || fs::metadata(self.path("state/ledger.json")).and_then(|file| file.modified()).ok();
        let before = saved();
        let mut daemon = self.spawn(command);
        eventually("the daemon to start", || {
            assert!(daemon.child.try_wait().unwrap().is_none(), "the daemon exited");
            saved().is_some_and(|saved| Some(saved) != before)
        });
        daemon
    }

    /// Every whole line of the event log.
    pub fn events(&self) -> Vec<Value> {
        let entries = fs::read_dir(self.path("state/log")).into_iter().flatten().flatten();
        let mut files: Vec<_> = entries
            .filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"events."))
            .map(|entry| entry.path())
            .collect();
        files.sort();
        let text: String = files.iter().map(|file| fs::read_to_string(file).unwrap_or_default()).collect();
        text.split_inclusive('\n')
            .filter(|line| line.ends_with('\n'))
            .map(|line| serde_json::from_str(line).expect("a valid event"))
            .collect()
    }

    /// The events of one kind for one job.
    pub fn all(&self, event: &str, job: &str) -> Vec<Value> {
        self.events().into_iter().filter(|found| found["event"] == event && found["job"] == job).collect()
    }

    /// Waits for a job's `count`th event of a kind.
    #[track_caller]
    pub fn nth(&self, count: usize, event: &str, job: &str) -> Value {
        until(&format!("{event} number {count} of {job}"), || self.all(event, job).into_iter().nth(count - 1))
    }

    #[track_caller]
    pub fn first(&self, event: &str, job: &str) -> Value {
        self.nth(1, event, job)
    }

    /// Waits for an event of a kind beyond those there are now.
    #[track_caller]
    pub fn next(&self, event: &str, job: &str) -> Value {
        self.nth(self.all(event, job).len() + 1, event, job)
    }

    /// Waits until `work` has been entered so many times, and returns that copy's PID.
    #[track_caller]
    pub fn entered(&self, count: usize) -> i32 {
        until(&format!("copy {count} of the work"), || self.lines("entered").get(count - 1)?.parse().ok())
    }

    /// The runner of a job's first run.
    #[track_caller]
    pub fn runner(&self, job: &str) -> i32 {
        pid(&self.first("start", job)["runner"]["pid"])
    }

    /// Lets every copy of `work` finish, now and from now on.
    pub fn release(&self) {
        self.write("release", "");
    }

    pub fn overlaps(&self) -> usize {
        self.lines("overlaps").len()
    }

    /// The live processes that were started from this sandbox.
    pub fn processes(&self) -> Vec<Process> {
        let ours = |process: &Process| {
            let folder = fs::read_link(format!("/proc/{}/cwd", process.id.pid));
            folder.is_ok_and(|folder| folder.starts_with(self.root()))
                || proc::variable(process.id.pid, OWNER).is_some_and(|owner| Path::new(&owner) == self.root())
        };
        let marked: Vec<Process> = Process::all().filter(ours).collect();
        let ids: Vec<_> = marked.iter().map(|process| process.id).collect();
        ids.iter().flat_map(|id| Process::descendants(id.pid, &ids)).chain(marked).collect()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        for _ in 0..100 {
            if self.processes().iter().filter(|process| process.id.signal(Signal::SIGKILL)).count() == 0 {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}
