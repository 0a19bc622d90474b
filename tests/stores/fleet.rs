//! Hosts are disposable: what one was running or waiting for, another finishes.

use crate::*;

on_each_store!(
    a_run_on_a_lost_host_is_retried_on_another,
    a_waiting_slot_outlasts_every_host_that_knew_of_it,
    a_table_that_vanishes_lets_no_second_run_in,
);
on_each_store!(a_run_that_ends_while_its_store_is_down_frees_its_lock_when_that_is_back: mariadb MariaDb, postgres Postgres);
on_each_store!(a_daemon_releases_a_run_that_ended_with_no_daemon_and_no_store: postgres Postgres);
on_each_store!(stop_ends_a_run_on_another_host_and_calls_off_its_retry: postgres Postgres);
on_each_store!(stop_calls_off_a_slot_that_waits_on_other_hosts: redis Redis);
on_each_store!(pause_all_holds_jobs_with_no_store_and_jobs_that_are_added: postgres Postgres);
on_each_store!(a_job_that_a_deploy_renames_is_the_same_job: mariadb MariaDb);
on_each_store!(hosts_whose_lines_differ_in_discarding_output_run_one_job: redis Redis);
on_each_store!(an_edited_line_keeps_its_pause_in_the_store: redis Redis);
on_each_store!(a_chain_goes_on_when_its_jobs_have_run_on_different_hosts: postgres Postgres);
on_each_store!(a_host_with_room_in_its_pool_takes_the_slot: postgres Postgres);
on_each_store!(a_slot_whose_lock_file_is_busy_on_one_host_goes_to_another: postgres Postgres);
on_each_store!(a_worker_moves_when_its_host_is_lost: redis Redis);

pub const LEASE: &str = "[defaults]\nlease = '6s'\nretry_delay = '100ms'\n";

impl Host {
    /// Ends everything on the host at once, as a lost machine does.
    pub fn vanish(&self, daemon: &Background) {
        daemon.signal(Signal::SIGSTOP);
        eventually("the host to die", || {
            let processes = self.processes();
            processes.iter().for_each(|process| _ = process.id.signal(Signal::SIGSTOP));
            processes.iter().filter(|process| process.id.signal(Signal::SIGKILL)).count() == 0
        });
    }

    /// A host with the same table, and nothing else in common.
    pub fn another(&self, name: &'static str, shared: &Sandbox) -> Self {
        Self::new(name, self.url.clone(), shared, &self.read("table.toml"))
    }
}

/// A host whose daemon has been given a table in which `{once}` is one slot.
pub fn host_with_slot(server: &Server, shared: &Sandbox, jobs: &str) -> (Host, Background) {
    let host = Host::new("web-1", server.url(), shared, "");
    let daemon = host.daemon();
    host.due_once(&shared.fill(&format!("{LEASE}{jobs}")));
    (host, daemon)
}

fn long_job(keys: &str) -> String {
    format!("[jobs.job]\nschedule = '{{once}}'\ncommand = '{WITNESS}; exec {{dir}}/work'\n{keys}\n")
}

pub fn unsettled(server: &Server, job: &str) -> Vec<Value> {
    let record = server.record(&format!("shop/runs/{job}"));
    record.and_then(|record| record["unsettled"].as_array().cloned()).unwrap_or_default()
}

#[track_caller]
fn await_owed(server: &Server, job: &str) {
    eventually("the slot to be owed", || unsettled(server, job).iter().any(|run| run["state"]["owed"].is_object()));
}

fn a_run_on_a_lost_host_is_retried_on_another(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let (a, daemon) = host_with_slot(&server, &shared, &long_job("retries = 1"));
    shared.entered(1);
    a.vanish(&daemon);
    let others = ["web-2", "web-3"].map(|name| a.another(name, &shared));
    let _daemons = others.each_ref().map(Host::daemon);
    shared.entered(2);
    shared.release();
    let exit = until("the retry's exit", || others.iter().flat_map(|host| host.all("exit", "job")).next());
    assert_eq!((&exit["outcome"], &exit["attempt"]), (&"success".into(), &2.into()));
    eventually("the slot to be settled", || unsettled(&server, "job").is_empty());
    let [first, second] = &shared.attempts()[..] else { panic!("{:?}", shared.attempts()) };
    assert_eq!((first.slot, &first.key, second.number, shared.overlaps()), (second.slot, &second.key, 2, 0));
    assert!(second.fence > first.fence);
}

/// A table in which `job` waits for the pool's one place, which `hog` has on this host.
fn waiting_host(server: &Server, shared: &Sandbox) -> (Host, Background) {
    let hog = "[pools]\none = 1\n[jobs.hog]\npool = 'one'\nlock_store = false\ncommand = '{dir}/work'\n";
    let host = Host::new("web-1", server.url(), shared, hog);
    let daemon = host.daemon();
    host.run(&["run", "hog", "--detach"]).expect(0);
    host.due_once(
        &shared.fill(&format!("{LEASE}{hog}[jobs.job]\nschedule = '{{once}}'\npool = 'one'\ncommand = '{WITNESS}'")),
    );
    assert_eq!(host.first("queue", "job")["wait"]["for"], "pool");
    await_owed(server, "job");
    (host, daemon)
}

fn a_waiting_slot_outlasts_every_host_that_knew_of_it(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let (a, daemon) = waiting_host(&server, &shared);
    a.vanish(&daemon);
    let b = a.another("web-2", &shared);
    let _daemon = b.daemon();
    let exit = b.first("exit", "job");
    assert_eq!((&exit["slot"], &exit["attempt"]), (&a.first("queue", "job")["slot"], &1.into()));
    assert_eq!(shared.attempts().len(), 1);
}

fn a_host_with_room_in_its_pool_takes_the_slot(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let (a, _full) = waiting_host(&server, &shared);
    let b = a.another("web-2", &shared);
    let _daemon = b.daemon();
    b.first("exit", "job");
    // Its pool is still full.
    assert_eq!(a.first("skip", "job")["reason"], "claimed");
    assert_eq!(shared.attempts().len(), 1);
}

fn stop_calls_off_a_slot_that_waits_on_other_hosts(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let (a, _daemon) = waiting_host(&server, &shared);
    assert_has(&a.another("web-2", &shared).run(&["stop", "job"]).expect(0).stdout, "stopped 1 run");
    assert_eq!(a.first("skip", "job")["stopped"], true);
    assert!(shared.attempts().is_empty() && unsettled(&server, "job").is_empty());
}

fn stop_ends_a_run_on_another_host_and_calls_off_its_retry(kind: Kind) {
    for has_daemons in [true, false] {
        let (server, shared) = (Server::start(kind), Sandbox::new());
        let (a, mut daemon) = host_with_slot(&server, &shared, &long_job("retries = 1"));
        let (work, b) = (shared.entered(1), a.another("web-2", &shared));
        let _other = has_daemons.then(|| b.daemon());
        if !has_daemons {
            daemon.kill();
        }
        for only_here in ["--local", "--graceful"] {
            assert_has(&b.run(&["stop", "job", only_here]).expect(0).stdout, "nothing was running");
        }
        assert_has(&b.run(&["stop", "job"]).expect(0).stdout, "stopped 1 run");
        assert!(!is_alive(work) && unsettled(&server, "job").is_empty());
        assert_eq!(a.first("exit", "job")["outcome"], "stopped");
    }
}

/// The lease is so long that only a release can free the lock during the test.
fn ending_with_no_store(kind: Kind, has_daemon: bool) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let (a, mut daemon) = host_with_slot(&server, &shared, &long_job("lease = '1h'"));
    shared.entered(1);
    let runner = a.runner("job");
    server.crash();
    if !has_daemon {
        daemon.kill();
    }
    shared.release();
    await_end("the runner", runner);
    let _next = (!has_daemon).then(|| a.daemon());
    server.launch();
    let b = a.another("web-2", &shared);
    eventually("the lock to be free", || b.run(&["lock", "job", "true"]).code == 0);
    assert_eq!(b.status("job")["last_exit"]["outcome"], "success");
}

fn a_run_that_ends_while_its_store_is_down_frees_its_lock_when_that_is_back(kind: Kind) {
    ending_with_no_store(kind, true);
}

fn a_daemon_releases_a_run_that_ended_with_no_daemon_and_no_store(kind: Kind) {
    ending_with_no_store(kind, false);
}

fn a_table_that_vanishes_lets_no_second_run_in(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let relay = Relay::to(server.address);
    let table = format!("{LEASE}[jobs.job]\nschedule = '* * * * * *'\ncommand = 'exec {{dir}}/work'");
    let a = Host::new("web-1", server.url_at(relay.address), &shared, &table);
    let _holder = a.daemon();
    shared.entered(1);
    let b = Host::new("web-2", server.url(), &shared, &table);
    let _other = b.daemon();
    b.next_skip("job", "busy");
    // The holder cannot restore its lease.
    relay.cut();
    server.admin().ask(kind.pick("FLUSHALL", "DROP TABLE app.solocron_locks", "DROP TABLE solocron_locks"));
    shared.entered(2);
    assert_eq!((shared.overlaps(), &a.first("exit", "job")["outcome"]), (0, &"lock_lost".into()));
}

fn pause_all_holds_jobs_with_no_store_and_jobs_that_are_added(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let tick = |name, keys| format!("[jobs.{name}]\nschedule = '* * * * * *'\ncommand = 'echo {name}'\n{keys}\n");
    let table = format!("{LEASE}{}{}", tick("shared", ""), tick("local", "lock_store = false"));
    let [a, b] = Host::pair(&server, &shared, &table);
    let mut daemon = b.daemon();
    b.first("exit", "local");
    a.run(&["pause", "--all", "--reason", "migration"]).expect(0);
    assert_eq!(b.next_skip("local", "paused")["pause"]["reason"], "migration");
    b.table(&format!("{table}{}{}", tick("added", ""), tick("also", "lock_store = false")));
    ["shared", "added", "also"].iter().for_each(|job| drop(b.next_skip(job, "paused")));

    // The pause holds on a host that restarts while the store is down.
    assert_eq!(daemon.stop(), 0);
    server.crash();
    let _daemon = b.daemon();
    b.next_skip("also", "paused");
    assert!(b.all("start", "added").is_empty() && b.all("start", "also").is_empty());
    server.launch();

    a.run(&["resume", "local"]).expect(0);
    b.next("start", "local");
    b.next_skip("also", "paused");
    a.run(&["resume", "--all"]).expect(0);
    ["shared", "added", "also"].iter().for_each(|job| drop(b.next("start", job)));
}

fn a_job_that_a_deploy_renames_is_the_same_job(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table =
        |name| format!("{LEASE}[jobs.{name}]\nschedule = '* * * * * *'\ncommand = '{WITNESS}; exec {{dir}}/work'");
    let [old, new] = [("web-1", "before"), ("web-2", "after")]
        .map(|(host, job)| Host::new(host, server.url(), &shared, &table(job)));
    let mut daemon = old.daemon();
    shared.entered(1);
    let _daemon = new.daemon();
    assert_eq!(new.next_skip("after", "busy")["holder"]["job"], "before");
    new.run(&["run", "after"]).expect(75);
    shared.release();
    eventually("slots to be shared", || {
        old.skips("before", "claimed").len() + new.skips("after", "claimed").len() >= 3
    });
    assert_eq!(daemon.stop(), 0);
    new.next("start", "after");
    let mut slots: Vec<_> = shared.attempts().iter().map(|attempt| attempt.slot).collect();
    slots.sort();
    assert!(slots.is_sorted_by(|earlier, later| earlier < later) && shared.overlaps() == 0, "{slots:?}");
}

fn daemon_with_crontab(host: &Host, crontab: &str) -> Background {
    host.write("crontab", crontab);
    host.daemon_from(&mut host.solocron(&["daemon", "--crontab", "crontab"]))
}

fn hosts_whose_lines_differ_in_discarding_output_run_one_job(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [old, new] = Host::pair(&server, &shared, LEASE);
    let _old = daemon_with_crontab(&old, &shared.fill("@every 1s {dir}/work\n"));
    shared.entered(1);
    let twins = "@every 1s echo $SOLOCRON_JOB >>ran\n@every 1s echo $SOLOCRON_JOB >>ran 2>/dev/null\n";
    let _new = daemon_with_crontab(&new, &(shared.fill("@every 1s {dir}/work > /dev/null 2>&1\n") + twins));
    let count = |kind: &str, stem: &str| {
        new.events().iter().filter(|it| it["event"] == kind && it["job"].as_str().unwrap().starts_with(stem)).count()
    };
    eventually("two slots", || count("skip", "work") >= 2 || shared.overlaps() > 0);
    assert_eq!(shared.overlaps(), 0);
    // Two lines of one table stay two jobs.
    eventually("both lines to run for one slot", || {
        let starts = new.events().into_iter().filter(|event| event["event"] == "start");
        let mut slots: Vec<_> = starts.map(|start| time(&start["slot"])).collect();
        slots.sort();
        slots.windows(2).any(|pair| pair[0] == pair[1])
    });
}

fn an_edited_line_keeps_its_pause_in_the_store(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let host = Host::new("web-1", server.url(), &shared, LEASE);
    let _daemon = daemon_with_crontab(&host, "@every 1s true\n");
    host.run(&["pause", "true"]).expect(0);
    host.write("crontab", "@every 1s nice echo\n");
    host.run(&["reload"]).expect(0);
    let is_decided = |event: &Value| {
        event["job"].as_str().unwrap().starts_with("echo") && (event["event"] == "start" || event["reason"] == "paused")
    };
    assert_eq!(until("a slot", || host.events().into_iter().find(is_decided))["reason"], "paused");
}

fn a_chain_goes_on_when_its_jobs_have_run_on_different_hosts(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let job = |name, keys| format!("[jobs.{name}]\n{keys}\ncommand = ': {name}; {WITNESS}'\n");
    let rarely = format!("schedule = '{RARELY}'");
    let jobs = [job("dump", &*rarely), job("export", &rarely), job("upload", "after = ['dump', 'export']")].concat();
    let [a, b] = Host::pair(&server, &shared, &format!("{LEASE}{jobs}"));
    let mut daemon = a.daemon();
    eventually("the fleet to know the chain", || server.record("shop/runs/upload").is_some());
    a.run(&["run", "dump", "--slot", "2020-02-29"]).expect(0);
    assert_eq!(daemon.stop(), 0);
    // No daemon sees this one end.
    b.run(&["run", "export", "--slot", "2020-02-29"]).expect(0);
    let others = ["web-3", "web-4"].map(|name| a.another(name, &shared));
    let _daemons = others.each_ref().map(Host::daemon);
    let exit = until("the last job", || others.iter().flat_map(|host| host.all("exit", "upload")).next());
    assert_eq!((&exit["trigger"], &exit["slot"]), (&"after".into(), &a.first("exit", "dump")["slot"]));
    assert_eq!(shared.attempts().iter().map(|attempt| &*attempt.job).collect::<Vec<_>>(), ["dump", "export", "upload"]);
}

fn a_slot_whose_lock_file_is_busy_on_one_host_goes_to_another(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let file = std::fs::File::create(shared.path("busy")).unwrap();
    file.lock().unwrap();
    let keys = format!("schedule = '{{once}}'\noverlap = 'queue'\ncommand = '{WITNESS}'");
    let (a, _daemon) = host_with_slot(&server, &shared, &format!("[jobs.job]\nlock_file = '{{dir}}/busy'\n{keys}"));
    await_owed(&server, "job");
    let b = Host::new("web-2", server.url(), &shared, &a.read("table.toml").replace("/busy", "/free"));
    let _daemon = b.daemon();
    assert_eq!(b.first("exit", "job")["attempt"], 1);
    assert_eq!(shared.attempts().len(), 1);
}

fn a_worker_moves_when_its_host_is_lost(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [a, b] = Host::pair(
        &server,
        &shared,
        &format!("{LEASE}[jobs.job]\nschedule = '@always'\ncommand = 'exec {{dir}}/work'"),
    );
    let daemon = a.daemon();
    shared.entered(1);
    let _standby = b.daemon();
    let has_tried = |status: &Value| status["state"] == "running" && status["waiting_for"]["launch"].is_null();
    let status = until("the standby to try the lock", || Some(b.status("job")).filter(has_tried));
    assert_eq!(status["queued"], 0, "{status}");
    a.vanish(&daemon);
    shared.entered(2);
    let lost = b.first("exit", "job");
    assert_eq!((&lost["outcome"], &lost["host"], shared.overlaps()), (&"lost".into(), &"web-1".into(), 0));
}
