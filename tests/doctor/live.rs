//! What only a running host shows: holders, waiters, daemons, stores and history.

use crate::servers::{Kind, Server};
use crate::support::*;

/// The findings about this sandbox. The machine may have faults of its own.
fn findings(sandbox: &Sandbox, kind: &str) -> Vec<Value> {
    let is_ours = |finding: &Value| finding.to_string().contains(sandbox.root().to_str().unwrap());
    let all = sandbox.run(&["doctor", "--json"]).json();
    all.into_iter().filter(|finding| is_ours(finding) && finding["finding"] == kind).collect()
}

#[track_caller]
fn message(sandbox: &Sandbox, kind: &str) -> String {
    until(kind, || findings(sandbox, kind).pop())["message"].as_str().unwrap().to_owned()
}

#[test]
fn a_holder_of_a_deleted_lock_file_is_named_and_a_deleted_scratch_file_is_not() {
    let sandbox = Sandbox::with_table("");
    let holder = sandbox.spawn(&mut sandbox.shell("exec flock {dir}/a.lock ./work"));
    let _scratch = sandbox.spawn(&mut sandbox.shell("exec 8>scratch; flock 8; rm scratch; ./work"));
    sandbox.entered(2);
    assert!(findings(&sandbox, "deleted_lock").is_empty());
    std::fs::remove_file(sandbox.path("a.lock")).unwrap();
    let found = findings(&sandbox, "deleted_lock");
    assert_eq!((found.len(), pid(&found[0]["places"][0]["pid"])), (1, holder.pid()));
    assert!(!sandbox.path("state").exists(), "doctor only reads");
}

#[test]
fn waiters_that_pile_up_are_counted() {
    let sandbox = Sandbox::with_table("");
    let contend = || sandbox.spawn(&mut sandbox.shell("exec flock {dir}/a.lock ./work"));
    let _first = [contend(), contend()];
    sandbox.entered(1);
    assert!(findings(&sandbox, "waiters_pile_up").is_empty());
    let _more = [contend(), contend()];
    assert!(message(&sandbox, "waiters_pile_up").starts_with("3 processes are waiting"));
}

#[test]
fn two_cron_daemons_are_found_and_so_is_a_crontab_that_both_cron_and_solocron_run() {
    let sandbox = Sandbox::new();
    // With an /etc of their own, these are no cron of the machine's to any other test.
    let inside = "mount -t tmpfs none /etc; cp /bin/sh cron; cp /bin/sh crond
        mkdir /etc/cron.d; echo '0 0 * * * root /opt/sync' >/etc/cron.d/app; echo root:x:0:0::/:/bin/sh >/etc/passwd
        solocron doctor --crontab /etc/cron.d/app >alone
        ./cron -c '(touch forked; sleep 600; :); :' & until [ -e forked ]; do sleep 0.05; done; solocron doctor --json >one
        solocron doctor --crontab /etc/cron.d/app >beside
        ./crond -c 'touch second; sleep 600; :' & until [ -e second ]; do sleep 0.05; done; solocron doctor --json >two";
    let unshare = |text: &str| Ran::of(sandbox.program("unshare").args(["-mpf", "--mount-proc", "sh", "-c", text]));
    if !as_root() || !available("namespaces", unshare("true").code == 0) {
        return;
    }
    unshare(inside).expect(1);
    assert_eq!(["alone", "beside"].map(|case| sandbox.read(case).contains("/opt/sync is triggered")), [false, true]);
    assert!(!sandbox.read("one").contains("two_cron_daemons"));
    assert!(sandbox.read("two").contains("2 cron daemons are running"));
}

#[test]
fn history_shows_a_blocked_job_a_slow_one_and_leftovers_that_pile_up() {
    let sandbox = Sandbox::with_table(
        "[defaults]\nbackground = 'detach'
        [jobs.stuck]\nschedule = '* * * * * *'\ncommand = '{dir}/work'
        [jobs.slow]\nschedule = '* * * * * *'\ncommand = 'sleep 0.85'
        [jobs.leaky]\nschedule = '* * * * * *'\ncommand = 'sleep 600 &'
        [jobs.watchdog]\nschedule = '* * * * * *'\ncommand = 'test -e {dir}/up || { touch {dir}/up; sleep 600 & }'",
    );
    let _daemon = sandbox.daemon();
    for job in ["slow", "leaky", "watchdog"] {
        sandbox.nth(4, "exit", job);
    }
    let has = |kind: &str, text: &str| findings(&sandbox, kind).iter().any(|found| found.to_string().contains(text));
    eventually("the skips", || has("skipped", "stuck has skipped"));
    assert!(has("slow_job", "slow takes about") && has("detached_pile_up", "runs of leaky have each left"));
    assert!(!has("detached_pile_up", "watchdog"));
}

#[test]
fn one_long_run_or_two_skips_are_no_trend() {
    let sandbox = Sandbox::with_table("[jobs.sync]\nschedule = '*/10 * * * *'\ncommand = 'true'");
    let log = |minutes: &[u64], skips: usize| {
        let exits =
            minutes.iter().map(|minutes| format!(r#""exit","outcome":"success","duration_ms":{}"#, minutes * 60_000));
        let events = exits.chain(vec![r#""skip","reason":"busy""#.to_owned(); skips]);
        let line = |(number, event): (usize, String)| {
            let time = jiff::Timestamp::now() - std::time::Duration::from_secs(100 - number as u64);
            let rest =
                format!(r#""job":"sync","host":"h","run":"run{number:07}","trigger":"schedule","slot":"{time}""#);
            format!("{{\"time\":\"{time}\",\"event\":{event},{rest}}}\n")
        };
        let _ = std::fs::remove_dir_all(sandbox.path("state"));
        sandbox.write("state/log/events.2027-01-02.jsonl", &events.enumerate().map(line).collect::<String>());
        ["slow_job", "skipped"].map(|kind| findings(&sandbox, kind).len())
    };
    assert_eq!(log(&[1, 2, 7, 7, 30], 2), [0, 0]);
    assert_eq!(log(&[1, 1, 1, 2, 8, 9, 9], 3), [1, 1]);
}

#[test]
fn a_store_that_is_unsafe_or_unreachable_and_a_foreign_lock_with_no_expiry_are_found() {
    if !Kind::Redis.is_available() {
        return;
    }
    let (sandbox, mut server) = (Sandbox::new(), Server::start(Kind::Redis));
    let (store, mut redis) = (format!("lock_store = '{}'", server.url()), server.admin());
    sandbox.table(&format!("fleet = 'f'\n[jobs.sync]\ncommand = 'true'\n{store}\nstore_key = 'legacy'"));
    redis.ask("SET legacy x EX 600");
    assert_eq!(findings(&sandbox, "store"), [] as [Value; 0]);
    redis.ask("PERSIST legacy");
    assert!(message(&sandbox, "store").contains("legacy"));
    redis.ask("DEL legacy");
    redis.ask("CONFIG SET maxmemory-policy allkeys-lru maxmemory 100mb");
    assert!(message(&sandbox, "store").contains("allkeys-lru"));
    server.crash();
    let said = message(&sandbox, "store");
    assert!(said.contains("refused") && !said.contains("hunter"), "{said}");
}
