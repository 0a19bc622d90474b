//! What other users can see and do through root's daemon.

use std::io::Write;
use std::os::unix::net::UnixStream;

use solocron::control::{self, Request};

use crate::host::{ALICE, Host};
use crate::support::*;

const TABLE: &str = r#"
    [jobs.of-alice]
    user = "alice"
    command = "sleep 1000"
    [jobs.of-bob]
    user = "bob"
    command = "echo private-output; sleep 1000"
    [jobs.of-root]
    command = "echo private-output; sleep 1000"
"#;

fn running(host: &Host, job: &str) -> (Background, i32) {
    let caller = host.spawn(&mut host.command("root", &format!("exec solocron run {job}")));
    (caller, pid(&host.first("start", job)["pid"]))
}

#[test]
fn a_user_sees_only_their_own_jobs() {
    let Some(host) = Host::with_table(TABLE) else { return };
    host.ok("root", "chmod 600 /etc/solocron/solocron.toml");
    let _daemon = host.boot();
    let _runs = ["of-bob", "of-root"].map(|job| running(&host, job));
    let names = |user| -> Vec<Value> {
        host.sh(user, "solocron status --json").expect(0).json().iter().map(|job| job["job"].clone()).collect()
    };
    assert_eq!(names("root"), ["of-alice", "of-bob", "of-root"]);
    assert_eq!(names("alice"), ["of-alice"]);
    // The guess at a misspelt name must not give one away either.
    for asked in ["status of-rot", "run of-bo", "history", "next", "check", "why of-rot", "logs of-rot"] {
        let answer = format!("{:?}", host.sh("alice", &format!("solocron {asked}")));
        assert!(!["of-root", "of-bob"].iter().any(|name| answer.contains(name)), "{asked}: {answer}");
    }
    for asked in ["logs of-root", "logs of-bob", "--state-dir /var/lib/solocron logs of-root"] {
        let refused = host.sh("alice", &format!("solocron {asked}"));
        assert!(refused.code != 0 && !refused.stdout.contains("private-output"), "{asked}: {refused:?}");
    }
}

#[test]
fn a_user_controls_only_their_own_jobs() {
    let Some(host) = Host::with_table(TABLE) else { return };
    let _daemon = host.boot();
    let [own, others @ ..] = ["of-alice", "of-bob", "of-root"].map(|job| running(&host, job));
    host.ok("root", "solocron pause of-bob");
    for verb in ["status", "run", "stop", "pause", "resume"] {
        // Somebody else's job gets the same answer as one that does not exist.
        let answer = |job| host.sh("alice", &format!("solocron {verb} {job}")).expect(1).stderr.replace(job, "JOB");
        assert_eq!(answer("of-bob"), answer("of-tom"));
        answer("of-root");
    }
    host.sh("alice", "solocron reload").expect(1);
    host.ok("alice", "solocron resume --all && solocron pause --all && solocron stop --all");

    assert!(!is_alive(own.1) && others.iter().all(|(_, pid)| is_alive(*pid)));
    let paused: Vec<bool> =
        host.sh("root", "solocron status --json").json().iter().map(|job| !job["pause"].is_null()).collect();
    assert_eq!(paused, [true, true, false]);
}

#[test]
fn a_user_runs_the_slots_of_their_own_jobs_and_is_named_in_a_pause() {
    let job =
        |user| format!("[jobs.of-{user}]\nuser = '{user}'\nschedule = '{RARELY}'\ncommand = 'echo $SOLOCRON_SLOT'\n");
    let Some(host) = Host::with_table(&["alice", "bob"].map(job).concat()) else { return };
    host.ok("root", "chmod 600 /etc/solocron/solocron.toml");
    let _daemon = host.boot();
    assert_eq!(host.ok("alice", "solocron run of-alice --slot 2024-02-29"), "2024-02-29T03:00:00Z\n");
    host.sh("alice", "solocron run of-alice --slot 2024-02-29").expect(75);
    host.sh("alice", "solocron run of-alice --slot 2024-03-01").expect(2);
    let run = host.ok("alice", "solocron run of-alice --slot 2024-02-29 --again --detach");
    assert_eq!(host.nth(2, "exit", "of-alice")["run"], run.trim());
    assert_eq!(host.ok("alice", "solocron run of-alice --missed --since 2020-01-01 --dry-run"), "");
    for flags in ["--slot 2024-02-29", "--missed --since 2020-01-01", "--detach"] {
        let answer =
            |job| host.sh("alice", &format!("solocron run {job} {flags}")).expect(1).stderr.replace(job, "JOB");
        assert_eq!(answer("of-bob"), answer("of-tom"));
    }

    host.ok("alice", "USER=bob SUDO_USER=bob solocron pause of-alice");
    let author = &host.sh("root", "solocron status --json of-alice").json()[0]["pause"]["by"];
    assert_eq!((&author["user"], &author["sudo_user"]), (&"alice".into(), &Value::Null));
}

#[test]
fn a_users_broken_connections_cost_nobody_else() {
    let Some(host) = Host::with_table(TABLE) else { return };
    let _daemon = host.boot();
    let socket = host.path("run/solocron/control");
    let connect_as_alice = move || {
        // The system call, unlike libc's function, changes this thread alone.
        #[allow(unsafe_code)]
        // SAFETY: setresuid takes three integers.
        let changed = unsafe { libc::syscall(libc::SYS_setresuid, ALICE, ALICE, ALICE) };
        assert_eq!(changed, 0);
        (0..100).map(|_| UnixStream::connect(&socket).unwrap()).collect::<Vec<_>>()
    };
    let mut connections = std::thread::spawn(connect_as_alice).join().unwrap();
    let whole = control::encode(&Request::Health).unwrap();
    for (connection, bytes) in
        connections.iter_mut().zip([&whole[..3], b"GET / HTTP/1.1\r\n\r\n", &[0, 255, 255, 255, 255]])
    {
        let _ = connection.write_all(bytes);
    }
    let last = control::read::<control::Reply>(connections.last_mut().unwrap());
    assert!(format!("{last:?}").contains("too many connections"), "{last:?}");
    assert!(host.ok("bob", "solocron status").contains("of-bob"));
    drop(connections);
    eventually("alice to be served again", || host.sh("alice", "solocron status").stdout.contains("of-alice"));
}

#[test]
fn a_user_cannot_hold_off_roots_job_by_imitating_a_run() {
    let table = r#"
        [jobs.job]
        command = "env | grep ^SOLOCRON_ >{dir}/pub/variables"
        unless_process = "^nightly-import"
    "#;
    let Some(host) = Host::with_table(table) else { return };
    host.ok("root", "solocron run job; chmod 644 pub/variables");
    let imitation = "exec env $(cat pub/variables) bash -c 'echo ready; exec -a nightly-import sleep 1000'";
    let imitator = host.spawn(&mut host.command("alice", imitation));
    imitator.await_output("ready");
    // With its records gone, solocron has only /proc to go by.
    host.ok("root", "rm -r /var/lib/solocron");
    let _daemon = host.boot();
    host.ok("root", "solocron run job && solocron stop --all");
    assert!(is_alive(imitator.pid()));
}

#[test]
fn a_user_cannot_hold_off_roots_job_by_repointing_the_folder_of_a_lock_file() {
    let table = r#"
        [jobs.backup]
        command = "true"
        [jobs.users]
        user = "alice"
        lock_file = "/home/alice/link/backup.lock"
        command = "exec sleep 1000"
    "#;
    let Some(host) = Host::with_table(table) else { return };
    let _daemon = host.boot();
    host.ok("alice", "cd /home/alice; mkdir own; ln -s /var/lib/solocron/locks link");
    // While root's lock is busy, a run that took it for its own would wait, and get it once the link has moved.
    let mut holder = host.spawn(&mut host.command("root", "exec solocron lock backup -- ./work"));
    host.entered(1);
    let mut first = host.spawn(&mut host.command("alice", "exec solocron run users --wait 1h"));
    assert_eq!(first.wait(), 125);
    assert!(first.output().contains("Permission denied") && !first.output().contains("backup,"), "{}", first.output());
    host.release();
    assert_eq!(holder.wait(), 0);

    // The other way round: the run waits for a file of the user's, and the link then moves to root's folder.
    host.ok("alice", "cd /home/alice; ln -sfn own link");
    let flock = "exec flock /home/alice/own/backup.lock sh -c 'echo ready; exec sleep 1000'";
    let holder = host.spawn(&mut host.command("alice", flock));
    holder.await_output("ready");
    let mut second = host.spawn(&mut host.command("alice", "exec solocron run users --wait 1h"));
    host.first("queue", "users");
    host.ok("alice", "cd /home/alice; ln -sfn /var/lib/solocron/locks link");
    assert_eq!(second.wait(), 125);
    host.ok("root", "solocron run backup");
}

#[test]
fn jobs_of_two_users_that_share_a_lock_file_exclude_each_other_even_once_it_is_deleted() {
    let table = r#"
        [defaults]
        lock_file = "{dir}/pub/shared.lock"
        [jobs.roots]
        command = "true"
        [jobs.users]
        user = "alice"
        command = "exec sleep 1000"
    "#;
    let Some(host) = Host::with_table(table) else { return };
    host.ok("root", "umask 022; solocron run roots");
    let records = || host.ok("root", "cd /var/lib/solocron/records; tail -n +1 $(ls | grep -E '^[0-9a-f]+$')");
    let before = records();
    let _run = host.spawn(&mut host.command("root", "exec solocron run users"));
    host.first("start", "users");
    assert_eq!(records(), before, "the user's run has written to root's record");
    host.sh("root", "solocron run roots").expect(75);
    assert!(host.sh("root", "rm pub/shared.lock; solocron run roots").expect(75).stderr.contains("job=users"));
}

#[test]
fn no_signal_goes_to_a_pid_that_was_only_read_from_disk() {
    let table = r#"
        [jobs.replacing]
        command = "true"
        overlap = "replace"
        unless_pidfile = "{dir}/pub/pid"
        [jobs.crashed]
        command = "exec sleep 1000"
    "#;
    let Some(host) = Host::with_table(table) else { return };
    let (mut runner, command) = running(&host, "crashed");
    runner.kill();
    signal(command, Signal::SIGKILL);

    // A process is known by its PID and the clock tick of its start. The kernel cannot reuse a PID within one tick.
    let killed_at = std::time::Instant::now();
    eventually("a later tick", || killed_at.elapsed().as_millis() > 20);

    // As after a reuse of PIDs, the log, the lock's record and a PID file now name another process.
    let mut bystander = host.spawn(&mut host.command("root", "exec sleep 1000"));
    let (old, new) = (format!("{}|{command}", runner.pid()), bystander.pid());
    host.ok("root", &format!(r#"sed -Ei 's/"pid":({old})\b/"pid":{new}/g' state/log/* state/records/*"#));
    assert_eq!(pid(&host.first("start", "crashed")["runner"]["pid"]), new);
    host.ok("alice", &format!("echo {new} >pub/pid"));

    host.ok("root", "solocron stop --all");
    let mut daemon = host.boot();
    host.sh("root", "solocron run replacing").expect(75);
    host.ok("root", "solocron stop --all");
    assert_eq!(daemon.stop(), 0);
    assert_eq!(host.first("exit", "crashed")["outcome"], "lost");
    assert!(bystander.child.try_wait().unwrap().is_none());
}

#[test]
fn a_user_learns_that_the_host_is_not_ready_but_no_name_and_cannot_make_it_unready() {
    let table = "[jobs.job]\nuser = 'bob'\ncommand = 'true'\nenv_file = '{dir}/private.env'";
    let Some(host) = Host::with_table(table) else { return };
    host.ok("root", "install -m 600 /dev/null {dir}/private.env");
    host.ok("root", "mkdir -p /var/spool/cron/crontabs && touch /etc/cron.deny");
    let _daemon = host.daemon_from(&mut host.command("root", "exec solocron daemon --system"));
    host.ok("alice", r#"printf '# solocron: env_file = "/missing"\n@daily true\n' | solocron crontab -"#);
    assert_eq!(host.sh("alice", "solocron status --json").json().len(), 1);
    eventually("the cause", || host.sh("root", "solocron status --ready").stdout.contains("private.env as user bob"));
    assert_eq!(host.sh("alice", "solocron status --ready").expect(1).stdout, "not ready: a secret is missing\n");
    host.ok("root", "chown bob {dir}/private.env");
    eventually("readiness", || host.sh("alice", "solocron status --ready").code == 0);
}
