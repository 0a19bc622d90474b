//! Locks that do not lock, as files show them, and the near misses.

use crate::host::{Host, places};
use crate::support::*;

fn with_script(command: &str, script: &str) -> Host {
    let host = Host::new();
    host.script("/opt/job", &format!("#!/bin/bash\n{script}\n")).crontab("root", &format!("* * * * * {command}"));
    host
}

#[test]
fn one_script_under_two_lock_files_is_found_unless_they_are_one_file() {
    let host = Host::new();
    let lines =
        |other: &str| format!("0 * * * * flock -n /run/lock/a /opt/sync\n30 * * * * flock -n {other} /opt/sync");
    host.crontab("root", &lines("/run/lock/b")).finds(&["split_lock"]);
    host.crontab("root", &lines("/var/lock/a")).finds(&[]);
    let job = |name: &str, minute| format!("[jobs.{name}]\nschedule = '{minute} * * * *'\ncommand = '/opt/sync'\n");
    host.crontab("root", "").table(&(job("a", 0) + &job("b", 30))).finds(&["split_lock"]);
    host.table(&(job("a", 0) + &job("b", 30) + "lock = 'a'")).finds(&[]);
}

#[test]
fn flock_that_waits_for_ever_is_found_only_where_runs_can_pile_up() {
    with_script("flock /run/lock/a -c '/opt/a; /opt/b'", "").finds(&["flock_waits"]);
    let found = with_script("/opt/job", "(\n  flock -x 200\n  /opt/sync\n) 200>/run/lock/a").finds(&["flock_waits"]);
    assert_eq!(places(&found[0]), ["/opt/job:3", "/var/spool/cron/crontabs/root:1"]);
    for bounded in ["flock -xn", "flock --nonblock", "flock -w 10", "flock --timeout=10", "timeout 50 flock"] {
        with_script(&format!("{bounded} /run/lock/a /opt/sync"), "").finds(&[]);
    }
    with_script("/opt/job", "exec 9>/run/lock/a\nflock -n 9 || exit\n/opt/sync\nflock -u 9").finds(&[]);
    let host = Host::new();
    host.timer("sync", "OnCalendar=hourly", "ExecStart=/usr/bin/flock /run/lock/a /opt/sync").finds(&[]);
}

#[test]
fn a_script_that_removes_its_lock_file_is_found() {
    for (command, script, line) in [
        (
            "/opt/job",
            "LOCK=/run/lock/$(basename $0).lock\nexec 9>\"$LOCK\"\nflock -n 9 || exit\nrm -f /run/lock/job.lock",
            5,
        ),
        ("/opt/job", "L=${LOCK:-/run/lock/a}\ntrap 'rm -f \"$L\"' EXIT\nexec {fd}>$L\nflock -n $fd", 3),
        ("/opt/job", "clean() {\n rm \"$HOME/a\"\n}\nexec 9>~/a; flock -n 9", 3),
        ("flock -n /var/lock/a.lock /opt/job", "cd /run/lock\nrm -f *.lock", 3),
    ] {
        let host = with_script(command, script);
        let found = host.file("/root/.profile", "").finds(&["lock_removed"]);
        assert_eq!(places(&found[0])[0], format!("/opt/job:{line}"));
    }
    with_script("flock -n /run/lock/a /opt/job", "echo $$ >/run/a.pid\n# rm /run/lock/a\nrm /run/a.pid /run/lock/ab")
        .finds(&[]);
}

#[test]
fn a_script_that_takes_the_lock_its_own_run_holds_is_found() {
    let script = "exec 9>/run/lock/a\nflock -n 9 || exit";
    with_script("flock -n /run/lock/a /opt/job", script).finds(&["self_lock"]);
    with_script("flock -n /run/lock/b /opt/job", script).finds(&[]);
    let (host, job) = (with_script("true", script), "[jobs.a]\ncommand = '/opt/job'\nlock_file = '/var/lock/a'\n");
    host.table(job).finds(&["self_lock"]);
    host.table(&format!("{job}overlap = 'allow'")).finds(&[]);
    host.table(job).script("/opt/job", "solocron lock /run/lock/a -- /opt/sync").finds(&[]);
    with_script(
        "/opt/job",
        "[ \"$FLOCKER\" != \"$0\" ] && exec env FLOCKER=\"$0\" flock -en \"$0\" \"$0\" \"$@\" || :",
    )
    .finds(&[]);
}

#[test]
fn a_database_lock_in_a_one_shot_client_is_found() {
    for script in [
        "mysql -e \"SELECT GET_LOCK('sync', 0)\"\n/opt/sync",
        "GOT=$(mysql -N -e \"SELECT GET_LOCK('sync', 0);\" app 2>/dev/null)\n/opt/sync",
        "if [ \"$($MYSQL -Nse 'select get_lock(\"sync\",0)')\" = 1 ]; then /opt/sync; fi",
        "echo \"SELECT GET_LOCK('sync', 0);\" | mariadb app",
        "mysql app <<SQL\nSELECT GET_LOCK('sync', 0);\nSQL",
        "psql -Atc 'select pg_try_advisory_lock(7)'",
    ] {
        println!("{script}");
        assert_eq!(places(&with_script("/opt/job", script).finds(&["one_shot_lock"])[0])[0], "/opt/job:2");
    }
    for script in [
        "mysql -e \"SELECT GET_LOCK('sync', 0); CALL sync(); SELECT RELEASE_LOCK('sync')\"",
        "X=$(mysql -e \"SELECT GET_LOCK('sync', 0); CALL sync();\")",
        "mysql <<'SQL'\nSELECT GET_LOCK('sync', 0);\nsystem /opt/sync\nSQL",
        "{ echo \"SELECT GET_LOCK('sync', 0);\"; /opt/sync >&2; } | mysql",
        "# mysql -e \"SELECT GET_LOCK('sync', 0)\"",
        "mysql -e \"SELECT IS_FREE_LOCK('sync')\"",
        "psql -c 'select pg_advisory_lock(7)' -f sync.sql",
    ] {
        println!("{script}");
        with_script("/opt/job", script).finds(&[]);
    }
}

#[test]
fn a_lock_file_on_nfs_is_found() {
    let host = with_script("flock -n /mnt/shared/locks/a /opt/sync", "");
    host.file("/mnt/shared/locks/a", "").file("/etc/fstab", "nas:/x /mnt/shared nfs4 rw,nolock 0 0\n");
    assert!(host.finds(&["lock_on_nfs"])[0]["message"].as_str().unwrap().contains("`nolock`"));
    host.file("/etc/fstab", "nas:/x /mnt/shared nfs rw 0 0\ntmpfs /mnt/shared/locks tmpfs rw 0 0\n").finds(&[]);
    host.file("/etc/fstab", "nas:/x /mnt/share nfs rw 0 0\n#nas:/x /mnt/shared nfs rw 0 0\n").finds(&[]);
}

#[test]
fn a_lock_file_in_tmp_is_found_only_where_tmp_is_cleaned() {
    let host = with_script("flock -n /tmp/a.lock /opt/sync", "");
    host.file("/usr/lib/tmpfiles.d/tmp.conf", "D /tmp 1777 root root -\n#q /tmp 1777 root root 30d\n").finds(&[]);
    let found = host.file("/usr/lib/tmpfiles.d/tmp.conf", "q /tmp 1777 root root 10d\n").finds(&["lock_cleaned"]);
    assert_eq!(places(&found[0])[1], "/usr/lib/tmpfiles.d/tmp.conf:1");
    host.file("/etc/tmpfiles.d/locks.conf", "x /tmp/*.lock\n").finds(&[]);
    host.file("/etc/tmpfiles.d/locks.conf", "").link("/etc/tmpfiles.d/tmp.conf", "/dev/null").finds(&[]);
    host.cron_d("0 4 * * * root find /tmp -name 'sess_*' -mtime +1 -delete").finds(&[]);
    host.cron_d("0 4 * * * root find /tmp -type f -mtime +1 -delete").finds(&["lock_cleaned"]);
    host.cron_d("0 4 * * * root tmpwatch 240 /tmp").finds(&["lock_cleaned"]);
}

#[test]
fn a_lock_that_the_user_cannot_open_is_found() {
    if !as_root() {
        return;
    }
    let (host, unusable) = (Host::new(), &["lock_unusable"]);
    host.crontab("app", "* * * * * flock -n /var/lock/a /opt/sync").finds(&[]);
    host.file("/run/lock/a", "").mode("/run/lock/a", 0o600).finds(unusable);
    host.mode("/run/lock/a", 0o644).finds(&[]);
    host.script("/opt/job", "exec 9>/run/lock/a; flock -n 9").crontab("app", "* * * * * /opt/job").finds(unusable);
    host.crontab("app", "* * * * * flock -n /run/a /opt/sync").finds(unusable);
    host.crontab("app", "* * * * * sudo flock -n /run/a /opt/sync").finds(&[]);
    host.crontab("app", "").cron_d("* * * * * root flock -n /srv/locks/a /opt/sync").finds(unusable);
    host.cron_d("* * * * * root mkdir -p /srv/locks; flock -n /srv/locks/a /opt/sync").finds(&[]);
    host.cron_d("").table("[jobs.a]\ncommand = 'true'\nlock_file = '/srv/locks/a'\n").finds(&[]);
    host.table("[jobs.a]\ncommand = 'true'\nlock_file = '/srv/locks/a'\nuser = 'app'").finds(unusable);

    host.table("").cron_d("* * * * * root flock -n /tmp/a /opt/sync").file("/tmp/a", "");
    std::os::unix::fs::chown(host.path("/tmp/a"), Some(1234), None).unwrap();
    host.file("/proc/sys/fs/protected_regular", "0\n").finds(&[]);
    host.file("/proc/sys/fs/protected_regular", "2\n").finds(unusable);
}

#[test]
fn two_enabled_cron_daemons_are_found() {
    let host = Host::new();
    host.script("/usr/sbin/cron", "\0");
    for (unit, kinds) in [("cron.service", &[][..]), ("cronie.service", &["two_cron_daemons"])] {
        let file = format!("/lib/systemd/system/{unit}");
        host.file(&file, "[Service]\n").link(&format!("/etc/systemd/system/multi-user.target.wants/{unit}"), &file);
        host.finds(kinds);
    }
}

#[test]
fn a_folder_that_is_no_host_is_refused_and_a_broken_table_is_mentioned() {
    let host = Host::new();
    assert!(host.0.run(&["doctor", "--root", "{dir}/host/opt"]).expect(1).stderr.contains("has no etc folder"));
    let ran = host.table("[jobs.a").doctor(&[]);
    assert!(ran.stderr.contains("not all of the table was examined"), "{ran:?}");
}
