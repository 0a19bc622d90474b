//! `solocron import`: the table that it prints must load, and do what the crontab did.

use jiff::Timestamp;
use solocron::loader;
use solocron::model::{Background, Command, Dialect, Job, LockFile, Overlap, Sources};

use crate::*;

/// The jobs of a crontab, the jobs of its import in the same order, and the import's text.
fn round_trip(dialect: Dialect, text: &str) -> (Vec<Job>, Vec<Job>, String) {
    let sandbox = Sandbox::new();
    let crontab = sandbox.write("crontab", text);
    let mut command = sandbox.solocron(&["import", "crontab", "--dialect", &format!("{dialect:?}")]);
    let imported =
        Ran::of(command.env_remove("TZ").envs(std::env::var("TZ").map(|zone| ("TZ", zone)))).expect(0).stdout;
    let load = |sources| {
        let loaded = loader::load(&sources);
        assert_eq!(loaded.errors().next(), None, "{imported}");
        let mut jobs: Vec<Job> = loaded.table.jobs.iter().map(|job| Job::clone(job)).collect();
        jobs.sort_by_key(|job| job.origin.line);
        jobs
    };
    let before = load(Sources { crontabs: vec![crontab], dialect: Some(dialect), ..Sources::default() });
    let after = load(Sources { config: Some(sandbox.write("imported.toml", &imported)), ..Sources::default() });
    assert_eq!(before.len(), after.len(), "{imported}");
    (before, after, imported)
}

#[test]
fn every_setting_and_comment_comes_through() {
    let text = r#"# Nightly — 每晚
SHELL=/bin/bash
CRON_TZ=Asia/Tokyo
RANDOM_DELAY=90
it's\odd=1
odd.name='a "b" \ $x'

# The backup.
0 1 * * * /opt/backup.sh "A\b" '''x'''%one%two
0 2 * * * /opt/backup.sh other
# solocron: name = "全部", description = "d", lock = "db", enabled = false, user = "7", group = "8", directory = "here", nice = -3
# solocron: env_file = ["a", "/b"], umask = "027", overlap = "replace", queue_timeout = "1500ms", queue_limit = 3, timeout = "36h"
# solocron: kill_after = "0s", background = "kill", shutdown_wait = "forever", lock_file = false, unless_pidfile = "/p", unless_process = 'a\.b'
# solocron: lease = "1m", on_store_down = "run", retries = 2, retry_delay = "1m", catch_up = "2d", keep_output = "1000B", ping = { env = "P" }
# solocron: notify = [{ webhook = "https://example.com", output = true }, { mail = "a@b" }, { command = ["x", "y"] }], env.S = { file = "/s" }
@reboot all
@every 90m /opt/backup.sh other
"#;
    let (before, after, imported) = round_trip(Dialect::User, text);
    assert_eq!(after.iter().map(|job| job.name.as_str()).collect::<Vec<_>>(), ["backup", "backup-2", "全部"]);
    for (mut before, after) in before.into_iter().zip(after) {
        before.settings_mut().alerts.mail = None;
        assert_eq!(
            (&before.settings, &before.command, &before.schedules),
            (&after.settings, &after.command, &after.schedules)
        );
        assert_eq!(before.lock == before.name, after.lock == after.name);
        assert_eq!(after.description.as_deref(), (after.name.as_str() == "全部").then_some("d"));
    }
    assert_has(&imported, "# Nightly — 每晚\n\n# The backup.\n[jobs.backup]\n");
}

#[test]
fn schedules_of_other_dialects_keep_their_slots() {
    let mut random = fastrand::Rng::with_seed(3);
    let (days, weekdays) =
        (["*", "?", "*/1", "*/2", "*/10,3", "1-31", "13", "5-20/5"], ["*", "*/1", "*/2", "0-6", "1-7", "fri", "1-5"]);
    for dialect in [Dialect::Supercronic, Dialect::Busybox] {
        let with_zero =
            if dialect == Dialect::Busybox { &["0", "0,9", "0-3/5", "28-4/3", "0-9,10-31"][..] } else { &[] };
        let mut text = String::new();
        for (index, (day, weekday)) in
            days.iter().chain(with_zero).flat_map(|day| weekdays.map(|weekday| (day, weekday))).enumerate()
        {
            let (front, back) =
                [("", ""), ("", "2031"), ("30", "*")][if dialect == Dialect::Busybox { 0 } else { random.usize(..3) }];
            text += &format!("{front} 5 4 {day} * {weekday} {back} job {index}\n");
        }
        let (before, after, _) = round_trip(dialect, &text);
        let slots =
            |job: &Job| job.timetable().after(Timestamp::constant(1_920_000_000, 0)).take(70).collect::<Vec<_>>();
        for (before, after) in before.iter().zip(&after) {
            assert_eq!(
                slots(before),
                slots(after),
                "{dialect:?}: {} became {}",
                before.schedules[0],
                after.schedules[0]
            );
        }
    }
}

#[test]
fn wrappers_become_keys() {
    let gist = |line: &str| {
        let job = round_trip(Dialect::User, &format!("@daily {line}\n")).1.remove(0);
        let Command::Shell(command) = &job.command else { unreachable!() };
        let mut gist = command.to_string();
        if let LockFile::At(path) = &job.locking.lock_file {
            gist += &format!(" | {}", path.display());
        }
        gist += &if job.locking.overlap == Overlap::Queue {
            format!(" | queue {:?} x{}", job.locking.queue_timeout, job.locking.queue_limit)
        } else {
            String::new()
        };
        gist.extend(
            job.supervision.timeout.map(|timeout| format!(" | timeout {timeout:?} {:?}", job.supervision.kill_after)),
        );
        gist + if job.supervision.background == Background::Wait { " | wait" } else { "" }
    };
    for (line, expected) in [
        ("/usr/bin/flock -n /run/x work 'a  b' >log 2>&1", "work 'a  b' >log 2>&1 | /run/x | wait"),
        ("flock -x -w 90 \"/run/x\" -c 'a; b'", "a; b | /run/x | queue 90s x2 | wait"),
        ("flock --wait=0 /run/x -c \"a $B\" >log", "/bin/sh -c \"a $B\" >log | /run/x | wait"),
        ("timeout -k 5 1.5m flock -xn /run/x work", "work | /run/x | timeout 90s Some(5s) | wait"),
        ("timeout 300 work", "work | timeout 300s None"),
        ("timeout 60 flock -w 30 /run/x work", "flock -w 30 /run/x work | timeout 60s None"),
        ("run-one work", "work | wait"),
    ] {
        assert_eq!(gist(line), expected);
    }
    for line in [
        "flock -n /run/x a && b",
        "flock -n /run/x a | b",
        "flock -n /run/x a &",
        "flock /run/x a",
        "flock -n -s /run/x a",
        "flock -n -E 0 /run/x a",
        "flock -n x.lock a",
        "flock -n /run/$USER a",
        "cd /; flock -n /run/x a",
        "timeout -s HUP 5 a",
        "timeout 0 a",
    ] {
        assert_eq!(gist(line), line);
    }
}

#[test]
fn a_line_that_cannot_be_imported_is_kept_as_a_comment() {
    let sandbox = Sandbox::new();
    let ran =
        Ran::of(&mut sandbox.shell("printf '61 * * * * a\\nMAILTO=x@y\\n@daily b\\n' | solocron import")).expect(78);
    assert_has(&ran.stdout, "# Not imported: 61 * * * * a\n");
    assert_has(&ran.stdout, "notify = [{ mail = \"x@y\" }]");
    assert_has(&ran.stderr, "`61` is not a valid minute");
}

#[test]
fn a_variable_with_a_blank_in_its_name_becomes_a_comment_and_the_table_loads() {
    let sandbox = Sandbox::new();
    let import = r#"printf '"A B"=1\nC=2\n@daily true\n' | solocron import | tee imported.toml"#;
    let ran = Ran::of(&mut sandbox.shell(&format!("{import} && solocron check -c imported.toml"))).expect(0);
    assert_has(&ran.stdout, "# Not imported: the variable `A B`.");
    assert_has(&ran.stdout, "env.C = \"2\"");
}

#[test]
fn the_hosts_jobs_keep_their_user_folder_and_variables() {
    let Some(machine) = Machine::debian() else { return };
    let show = "echo $(id -un) $PWD $HOME $LOGNAME $PATH $SITE $(umask)";
    machine.write("/etc/environment", "SITE=north\n");
    machine.write("/etc/cron.d/a", &format!("@daily root {show}\n"));
    machine.spool("alice", &format!("# solocron: user = 'root'\n@daily {show}\n"));
    machine.sh("solocron import --system >imported.toml").expect(78);
    for (job, user) in [("echo", "root"), ("alice-echo", "alice")] {
        let home = machine.sandbox.fill(&format!("{{dir}}/home/{user}"));
        let ran = machine.sh(&format!("umask 077; solocron run -c imported.toml {job}")).expect(0);
        assert_eq!(ran.stdout, format!("{user} {home} {home} {user} /usr/bin:/bin:/usr/sbin:/sbin north 0022\n"));
    }
}
