//! The daemon as PID 1: under a uid with no passwd entry, HOME or capabilities, on a read-only root with no tzdata.

use std::os::unix::fs::{fchown, symlink};

use solocron::sys::proc::Process;

use crate::host::{Host, can_unshare};
use crate::support::*;

const UID: u32 = 54321;

/// Makes the root out of this machine's programs, and becomes the daemon. The sandbox's `pub/` is `/pub`.
const INIT: &str = r#"
set -e
umask 022
mkdir -m 1777 pub shm
mkdir root
mount -n -t tmpfs -o mode=755 root root
mkdir root/proc root/dev root/dev/shm root/pub
for folder in usr bin sbin lib lib64; do
    [ ! -d /$folder ] || { mkdir root/$folder; mount -n --bind -o ro /$folder root/$folder; }
done
mount -n -t tmpfs -o ro empty root/usr/share
mount -n -t proc proc root/proc
touch root/solocron root/dev/null
mount -n --bind "$0" root/solocron
mount -n --bind /dev/null root/dev/null
mount -n --bind shm root/dev/shm
mount -n --bind pub root/pub
ln -s /proc/self/fd/1 root/dev/stdout
cp table.toml root/
mount -n -o remount,ro root
exec chroot root setpriv --reuid $1 --regid $1 --clear-groups --bounding-set -all --inh-caps -all --no-new-privs \
    env -i PATH=/usr/bin:/bin GREETING=hello /solocron daemon -c /table.toml
"#;

struct Container {
    /// Exits with the status of PID 1, and takes it along when killed.
    runtime: Background,
    console: Background,
    /// PID 1, as seen from outside.
    init: i32,
    sandbox: Sandbox,
}

impl Container {
    fn start(table: &str) -> Option<Self> {
        if !can_unshare() {
            return None;
        }
        let sandbox = Sandbox::with_table(table);
        symlink(format!("shm/solocron-{UID}"), sandbox.path("state")).unwrap();
        // Container runtimes give the console, a pipe, to the container's user.
        let (reader, writer) = std::io::pipe().unwrap();
        fchown(&writer, Some(UID), None).unwrap();
        let console = sandbox.spawn(sandbox.program("cat").stdin(reader));
        let mut command = sandbox.program("sh");
        command.stdin(writer).args(["-c", r#"exec unshare --mount --pid --kill-child "$@" >&0 2>&0 </dev/null"#]);
        command.args(["sh", "sh", "-c", INIT, SOLOCRON, &UID.to_string()]);
        let runtime = sandbox.daemon_from(&mut command);
        let init = Process::descendants(runtime.pid(), &[])[0].id.pid;
        Some(Self { runtime, console, init, sandbox })
    }

    /// As `docker exec` does.
    fn exec(&self, text: &str) -> Ran {
        let (mut command, uid) = (self.sandbox.program("nsenter"), UID.to_string());
        command.args(["--mount", "--pid", "--root", "--wd", "-S", &uid, "-G", &uid, "-t", &self.init.to_string()]);
        Ran::of(command.args(["env", "-i", "PATH=/usr/bin:/bin", "sh", "-c", text]))
    }
}

#[test]
fn jobs_run_with_the_containers_environment_and_a_bundled_time_zone() {
    let table = r#"
        [jobs.job]
        schedule = "* * * * * *"
        timezone = "Asia/Kathmandu"
        command = "echo $GREETING from $(id -u) at ${HOME-no home}"
    "#;
    let Some(container) = Container::start(table) else { return };
    container.exec("! touch /file && ! test -e /etc && ! test -e /usr/share/zoneinfo").expect(0);
    assert_eq!(container.exec("cat /proc/1/comm").stdout, "solocron\n");
    container.console.await_output("hello from 54321 at no home");
    assert_eq!(container.sandbox.first("exit", "job")["outcome"], "success");
    assert!(container.exec("/solocron next job").expect(0).stdout.contains("+05:45"));
}

#[test]
fn a_job_can_write_to_the_console_by_either_path() {
    let table = "[jobs.job]\nschedule = '@reboot'\ncommand = 'echo direct >/proc/1/fd/1 && echo named >/dev/stdout'";
    let Some(container) = Container::start(table) else { return };
    assert_eq!(container.sandbox.first("exit", "job")["outcome"], "success");
    container.console.await_output("\ndirect\n");
    container.console.await_output(" named\n");
}

#[test]
fn commands_in_the_container_find_the_daemon_its_table_and_its_locks() {
    let table = "[jobs.busy]\nschedule = '@reboot'\ncommand = 'sleep 1000'\n[jobs.greet]\ncommand = 'echo $GREETING'";
    let Some(container) = Container::start(table) else { return };
    container.sandbox.first("start", "busy");
    assert_eq!(container.exec("/solocron run greet").expect(0).stdout, "hello\n");
    container.exec("/solocron run busy").expect(75);
    container.exec("/solocron lock busy -- true").expect(75);
    container.exec("/solocron status --health").expect(0);
    signal(container.init, Signal::SIGSTOP);
    container.exec("/solocron status --health").expect(1);
}

#[test]
fn pid_1_reaps_every_orphan_and_loses_no_exit_status() {
    const JOBS: i64 = 8;
    // Each run leaves orphans that die around the time that it does, and more that end with a status of their own.
    let job = |code| {
        format!(
            "[jobs.code-{code}]\nschedule = '* * * * * *'\nbackground = 'detach'\n\
             command = 'for i in 1 2 3; do (true &); (sleep 0.1; exit 99) & done; exit {code}'\n"
        )
    };
    let Some(container) = Container::start(&(1..=JOBS).map(job).collect::<String>()) else { return };
    let sandbox = &container.sandbox;
    container.exec("for i in $(seq 100); do (sleep 0.2 &) done >/dev/null 2>&1").expect(0);
    for code in 1..=JOBS {
        sandbox.nth(3, "exit", &format!("code-{code}"));
    }
    container.exec("/solocron pause --all").expect(0);

    // A zombie stays among its parent's children until it is reaped.
    let children = || container.exec("grep -ls '^PPid:.1$' /proc/[0-9]*/status | xargs -r grep -hs ^State").stdout;
    let orphans = || Process::descendants(container.init, &[]).iter().any(|process| process.name == "sleep");
    eventually("the orphans to be reaped", || !orphans() && !children().contains("zombie"));
    for code in 1..=JOBS {
        let all = |event| sandbox.all(event, &format!("code-{code}"));
        eventually("an exit for each start", || all("exit").len() == all("start").len());
        assert!(all("exit").iter().all(|exit| exit["code"] == code), "{:?}", all("exit"));
    }
}

#[test]
fn a_stop_lets_a_short_run_finish_ends_the_others_and_exits_0() {
    let table = r#"
        [jobs.short]
        schedule = "@reboot"
        command = "until [ -e /pub/release ]; do sleep 0.05; done"
        shutdown_wait = "forever"
        [jobs.long]
        schedule = "@reboot"
        command = "sleep 1000"
        [jobs.deaf]
        schedule = "@reboot"
        command = "trap '' TERM; echo deaf-now; sleep 1000"
    "#;
    let Some(mut container) = Container::start(table) else { return };
    let sandbox = &container.sandbox;
    container.console.await_output("deaf-now");
    for job in ["short", "long"] {
        sandbox.first("start", job);
    }
    signal(container.init, Signal::SIGTERM);
    container.console.await_output("starting nothing new");
    sandbox.write("pub/release", "");
    assert_eq!(container.runtime.wait(), 0);
    assert_eq!(sandbox.first("exit", "short")["outcome"], "success");
    for (job, signal) in [("long", 15), ("deaf", 9)] {
        let exit = sandbox.first("exit", job);
        assert_eq!((&exit["outcome"], &exit["signal"]), (&"stopped".into(), &signal.into()));
    }
    container.console.await_output("stopped by SIGTERM");
}

#[test]
fn by_default_the_last_kill_comes_before_dockers_own() {
    let sandbox = Sandbox::with_table("[jobs.job]\ncommand = 'true'");
    let sources = solocron::model::Sources { config: Some(sandbox.path("table.toml")), ..Default::default() };
    let job = &solocron::loader::load(&sources).table.jobs[0];
    assert!((job.supervision.shutdown_wait.unwrap() + job.supervision.kill_delay_at_shutdown()).as_secs() < 10);
}

#[test]
fn a_containers_run_is_not_taken_for_one_of_its_hosts() {
    let Some(host) = Host::with_table("[jobs.job]\ncommand = 'sleep ${PAUSE-0}'") else { return };
    // The container has a state folder of its own, at the same path as the host's.
    let inside = "mount -n -t tmpfs state /var/lib/ && PAUSE=1000 solocron run job";
    let mut container = host
        .spawn(&mut host.command("root", &format!("exec unshare --pid --kill-child --mount-proc sh -c '{inside}'")));
    let work = until("the container's run", || {
        Process::descendants(container.pid(), &[]).into_iter().find(|process| process.name == "sleep")
    });
    let mut daemon = host.boot();
    host.ok("root", "solocron run job");
    assert_eq!(host.ok("root", "solocron stop --all"), "nothing was running\n");
    assert_eq!(daemon.stop(), 0);
    assert!(work.id.is_alive() && container.child.try_wait().unwrap().is_none());
}
