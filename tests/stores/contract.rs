//! What every store does the same: exclusion, queues, pauses, catching up, and its records.

use jiff::Timestamp;

use crate::*;

on_each_store!(pooled =>
    a_run_excludes_every_way_in_on_other_hosts_and_is_named,
);
on_each_store!(
    lock_files_are_told_apart_and_a_nested_lock_does_not_block_itself,
    a_pause_holds_for_the_fleet_and_any_host_lifts_it,
    a_new_host_catches_up_once_on_what_the_fleet_missed,
    allow_and_crontab_jobs_claim_slots_but_reboot_is_per_host,
    a_host_over_ten_minutes_off_claims_nothing,
    a_fleet_and_a_store_key_stay_text,
    records_of_version_1_are_read_later_ones_refused_and_old_ones_swept,
);

const JOBS: &str = "[defaults]\nlease = '6s'
[jobs.backup]\ncommand = 'echo $SOLOCRON_FENCE >>{dir}/fences; exec {dir}/work'
[jobs.mate]\nlock = 'backup'\ncommand = 'true'
[jobs.Backup]\ncommand = 'true'\n";

fn a_run_excludes_every_way_in_on_other_hosts_and_is_named(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [a, mut b] = Host::pair(&server, &shared, JOBS);
    b.ahead = 180.0;
    let mut first = a.start(&["run", "backup"]);
    let work = shared.entered(1);
    eventually("the store to name the command", || b.status("backup")["running"][0]["pid"] == work);
    let status = b.status("backup");
    assert_eq!((&status["state"], &status["running"][0]["host"]), (&"running".into(), &"web-1".into()));
    assert_eq!(b.status("mate")["state"], "idle");
    for way in [&["run", "backup"][..], &["run", "mate"], &["lock", "backup", "true"]] {
        assert_has(&b.run(way).expect(75).stderr, &format!("pid={work} on web-1 for "));
    }
    let skip = b.first("skip", "mate");
    assert!((0..170).contains(&time(&skip["time"]).duration_since(time(&skip["holder"]["since"])).as_secs()), "{skip}");

    b.ahead = 0.0;
    assert_has(&b.run(&["lock", "-w", "0.3", "backup", "true"]).expect(75).stderr, "waited too long");
    b.run(&["run", "Backup"]).expect(0);
    b.fleet = "staging";
    b.run(&["run", "mate"]).expect(0);
    b.fleet = "shop";

    b.table(&shared.fill(&JOBS.replace("[jobs.backup]", "[jobs.backup]\nschedule = '* * * * * *'\noverlap = 'queue'")));
    let mut daemon = b.daemon();
    let queued =
        until("a slot to queue", || b.all("queue", "backup").into_iter().find(|queue| queue["trigger"] == "schedule"));
    assert_eq!(queued["holder"]["host"], "web-1");
    assert_eq!(server.record("shop/job/backup").unwrap()["claims"]["steps"], serde_json::json!({}));
    shared.release();
    assert_eq!(first.wait(), 0);
    assert_eq!(b.first("exit", "backup")["run"], queued["run"]);
    assert_eq!(daemon.stop(), 0);

    let last = &a.status("backup")["last_exit"];
    assert_eq!((&last["host"], &last["outcome"]), (&"web-2".into(), &"success".into()));
    let fences: Vec<u64> = shared.lines("fences").iter().map(|fence| fence.parse().unwrap()).collect();
    assert!(fences[0] < fences[1] && shared.overlaps() == 0);
}

fn lock_files_are_told_apart_and_a_nested_lock_does_not_block_itself(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [a, b] = Host::pair(&server, &shared, "");
    let lock = |host: &Host, name: &str, command: &str| {
        host.solocron(&["lock", "--lease=6s", &shared.fill(name), "sh", "-c", &shared.fill(command)])
    };
    let mut holder = a.spawn(&mut lock(&a, "{dir}/a/x.lock", "{dir}/work"));
    shared.entered(1);
    Ran::of(&mut lock(&b, "{dir}/b/x.lock", "true")).expect(0);
    Ran::of(&mut lock(&b, "x", "true")).expect(0);
    // The other host has a file of its own at that path, and does not see this one's processes.
    let mut elsewhere = b.program("unshare");
    let script = shared.fill("mount -t tmpfs none {dir}/a && exec solocron lock {dir}//a/x.lock true");
    elsewhere
        .args(["--pid", "--fork", "--mount-proc", "sh", "-c", &script])
        .env("SOLOCRON_LOCK_STORE", &b.url)
        .env("SOLOCRON_FLEET", b.fleet);
    assert_has(&Ran::of(&mut elsewhere).expect(75).stderr, "on web-1");
    shared.release();
    assert_eq!(holder.wait(), 0);

    let nested =
        "solocron lock x echo same && solocron --state-dir {dir}/other lock x echo other && ! solocron lock --held y";
    assert_eq!(Ran::of(&mut lock(&a, "x", nested)).expect(0).stdout, "same\nother\n");
}

fn a_pause_holds_for_the_fleet_and_any_host_lifts_it(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [mut a, b] =
        Host::pair(&server, &shared, "[jobs.tick]\nschedule = '* * * * * *'\nlease = '3s'\ncommand = 'true'");
    a.ahead = 300.0;
    a.run(&["pause", "tick"]).expect(0);
    let _daemon = b.daemon();
    b.next_skip("tick", "paused");
    assert_eq!(b.status("tick")["state"], "paused");
    assert_eq!(b.all("start", "tick").len(), 0);
    a.run(&["run", "tick", "--wait", "1m"]).expect(0);
    b.run(&["resume", "tick"]).expect(0);
    b.first("start", "tick");
    assert_eq!(a.status("tick")["pause"], Value::Null);

    b.run(&["pause", "tick"]).expect(0);
    b.next_skip("tick", "paused");
    // It ends by the store's clock, and not five minutes later.
    a.run(&["pause", "tick", "--for", "1s"]).expect(0);
    b.next("start", "tick");
}

fn a_new_host_catches_up_once_on_what_the_fleet_missed(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let old = Host::new("old", server.url(), &shared, "");
    let mut daemon = old.daemon();
    let keys = "catch_up = '1h'\nlease = '3s'\ncommand = 'true'";
    let owed = Timestamp::from_second(Timestamp::now().as_second() + 12).unwrap();
    let later = owed.strftime("%S %M %H * * *");
    old.due_once(&format!("[jobs.report]\nschedule = ['{{once}}', '{later}']\n{keys}"));
    old.first("exit", "report");
    assert_eq!(daemon.stop(), 0);
    eventually("the slot to pass", || Timestamp::now() > owed);

    let [a, b] = Host::pair(&server, &shared, &old.read("table.toml"));
    assert_eq!(a.status("report")["last_exit"]["host"], "old");
    // The store is down when they start, and is asked again.
    server.crash();
    let daemons = [a.daemon(), b.daemon()];
    daemons.iter().for_each(|daemon| daemon.await_output("cannot use"));
    server.launch();
    // On a loaded machine the old host may have lasted until that slot.
    let all = || [&old, &a, &b].into_iter().flat_map(|host| host.all("exit", "report"));
    let exits = || all().filter(|exit| time(&exit["slot"]) == owed).collect::<Vec<_>>();
    assert_eq!(until("the run that was owed", || exits().pop())["outcome"], "success");
    for mut daemon in daemons {
        assert_eq!(daemon.stop(), 0);
    }
    assert_eq!(exits().len(), 1);
}

fn allow_and_crontab_jobs_claim_slots_but_reboot_is_per_host(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table =
        "[defaults]\nlease = '4s'\n[jobs.free]\nschedule = '* * * * * *'\noverlap = 'allow'\ncommand = '{dir}/work'
        [jobs.boot]\nschedule = '@reboot'\noverlap = 'queue'\ncommand = 'true'";
    let crontab =
        shared.write("crontab", "# solocron: name = \"line\"\n* * * * * * * echo $SOLOCRON_SLOT >>{dir}/line\n");
    let hosts = Host::pair(&server, &shared, table);
    let _daemons = hosts.each_ref().map(|host| {
        let (table, crontab) = (host.path("table.toml"), crontab.to_str().unwrap());
        let args = ["daemon", "-c", table.to_str().unwrap(), "--crontab", crontab, "--dialect", "supercronic"];
        host.daemon_from(&mut host.solocron(&args))
    });
    eventually("copies to overlap", || shared.overlaps() > 0);
    shared.release();
    for job in ["free", "line"] {
        eventually("claimed slots", || hosts.iter().map(|host| host.skips(job, "claimed").len()).sum::<usize>() >= 3);
        let mut slots: Vec<_> =
            hosts.iter().flat_map(|host| host.all("start", job)).map(|start| time(&start["slot"])).collect();
        slots.sort();
        assert!(slots.is_sorted_by(|earlier, later| earlier < later), "{slots:?}");
    }
    hosts.iter().for_each(|host| assert_eq!(host.first("exit", "boot")["outcome"], "success"));
}

fn a_host_over_ten_minutes_off_claims_nothing(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = "[jobs.tick]\nschedule = '* * * * * *'\nlease = '3s'\non_store_down = 'run'\ncommand = 'true'";
    let [mut fast, mut slow] = Host::pair(&server, &shared, table);
    (fast.ahead, slow.ahead) = (660.0, -660.0);
    let _daemon = fast.daemon();
    assert_has(
        fast.next_skip("tick", "lock_error")["error"].as_str().unwrap(),
        "ahead of the store's, and the limit is 10m",
    );
    assert_has(&slow.run(&["run", "tick"]).expect(125).stderr, "behind the store's");
    assert_eq!(server.record("shop/job/tick"), None);
}

fn records_of_version_1_are_read_later_ones_refused_and_old_ones_swept(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = "[jobs.backup]\nschedule = '@daily'\ncatch_up = '2d'\nlease = '3s'\ncommand = 'echo $SOLOCRON_FENCE'";
    let host = Host::new("web-2", server.url(), &shared, table);
    host.run(&["lock", "--lease=3s", "first", "true"]).expect(0);
    let host = Host::new("web-2", server.url(), &shared, table);
    for (name, value) in include_str!("records-1.txt").lines().map(|line| line.split_once(' ').unwrap()) {
        server.put_record(name, value, i64::from(u32::MAX));
    }
    let status = host.status("backup");
    assert_eq!((&status["running"][0]["pid"], &status["last_exit"]["code"]), (&4711.into(), &3.into()));
    assert_has(&host.run(&["run", "backup"]).expect(75).stderr, "pid=4711 on web-1");

    // The slot owed is hours old, as is one that has waited long in a queue. Only the clock must be near the store's.
    server.put_record(
        "shop/lock/backup",
        r#"{"version":1,"fence":9000000000000000,"lease":null}"#,
        i64::from(u32::MAX),
    );
    let mut daemon = host.daemon();
    assert_eq!(host.first("exit", "backup")["outcome"], "success");
    daemon.await_output("9000000000000001");
    assert_eq!(daemon.stop(), 0);

    server.put_record("shop/lock/backup", r#"{"version":2}"#, i64::from(u32::MAX));
    assert_has(&host.run(&["run", "backup"]).expect(125).stderr, "written by a later version");

    server.put_record("shop/lock/gone", r#"{"version":1,"fence":1}"#, Timestamp::now().as_second() - 5);
    assert!(server.record("shop/lock/gone").is_some());
    host.run(&["lock", "--lease=3s", "new", "true"]).expect(0);
    assert!(server.record("shop/lock/gone").is_none() && server.record("shop/job/backup").is_some());
}

fn a_fleet_and_a_store_key_stay_text(kind: Kind) {
    const TEXT: &str = r"it\'s'); DROP TABLE solocron_locks; -- é";
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!("[jobs.import]\nlease = '5s'\nstore_key = {TEXT:?}\ncommand = 'true'");
    let mut host = Host::new("web-1", server.url(), &shared, &table);
    host.run(&["run", "import"]).expect(0);
    host.fleet = TEXT;
    host.run(&["pause", "import"]).expect(0);
    assert_eq!(host.status("import")["state"], "paused");
    host.run(&["run", "import"]).expect(0);
    assert_eq!(server.record("shop/job/import").unwrap()["pause"], Value::Null);
}
