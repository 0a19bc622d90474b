//! Reaching a store: passwords, TLS, sockets, privileges, and servers that are down or unfit.

use crate::*;

const JOB: &str = "[jobs.report]\nlease = '4s'\ncommand = 'echo fence=$SOLOCRON_FENCE.'";

on_each_store!(a_store_that_is_down_or_refuses_gives_a_lock_error_and_no_password);

fn a_store_that_is_down_or_refuses_gives_a_lock_error_and_no_password(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!(
        "{JOB}\nschedule = '@reboot'\nqueue_timeout = '1s'\n[jobs.anyway]\non_store_down = 'run'\ncommand = 'echo fence=$SOLOCRON_FENCE.'"
    );
    let host = Host::new("web-1", server.url().replace("%2Fx", "%2Fwrong"), &shared, &table);
    let daemon = host.daemon();
    let error = host.next_skip("report", "lock_error")["error"].as_str().unwrap().to_owned();
    assert_has(&error, &format!("cannot use {} at {}", kind.pick("Redis", "MySQL", "PostgreSQL"), server.address));
    assert_has(&error, kind.pick("WRONGPASS", "Access denied", "authentication failed"));

    server.crash();
    let commands = [&["lock", "x", "true"][..], &["run", "anyway"], &["pause", "report"], &["status"]];
    let mut running = commands.map(|args| host.start(args));
    assert_eq!(running.each_mut().map(Background::wait), [125, 0, 1, 0]);
    let said = running.each_ref().map(Background::output);
    said.iter().for_each(|text| assert_has(text, "refused"));
    assert_has(&said[1], "running under this host's lock alone");
    assert_has(&said[1], "fence=.");
    assert!(!(said.concat() + &daemon.output()).contains("hunter"));
    Ran::of(&mut host.shell("grep -r hunter state")).expect(1);
}

on_each_store!(under_on_store_down_run_a_job_outlives_its_store: redis Redis);

fn under_on_store_down_run_a_job_outlives_its_store(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let table = "[jobs.report]\nlease = '2s'\non_store_down = 'run'\ncommand = '{dir}/work 4'";
    let host = Host::new("web-1", server.url(), &shared, table);
    let mut run = host.start(&["run", "report"]);
    shared.entered(1);
    server.crash();
    assert_eq!(run.wait(), 0);
}

on_each_store!(a_run_that_waits_for_its_store_holds_up_no_shutdown: redis Redis);

fn a_run_that_waits_for_its_store_holds_up_no_shutdown(kind: Kind) {
    let server = Server::start(kind);
    let host = Host::new(
        "web-1",
        server.url(),
        &Sandbox::new(),
        "[jobs.report]\nschedule = '@reboot'\nlease = '1h'\ncommand = 'true'",
    );
    let mut daemon = host.daemon();
    daemon.await_output("has just started");
    assert_eq!(daemon.stop(), 0);
    assert!(host.first("queue", "report")["until"].is_string() && host.all("start", "report").is_empty());
}

on_each_store!(a_run_outlives_the_rotation_of_its_password: redis Redis);

fn a_run_outlives_the_rotation_of_its_password(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    shared.write("url", &format!("{}\n", server.url()));
    let table = "[jobs.report]\nlock_store = { file = '{dir}/url' }\nlease = '5s'\ncommand = '{dir}/work 6'";
    let host = Host::new("web-1", String::new(), &shared, table);
    let mut run = host.start(&["run", "report"]);
    shared.entered(1);
    server.admin().ask("CONFIG SET requirepass fresh");
    shared.write("url", &server.url().replace(PASSWORD_IN_URL, "fresh"));
    assert_eq!(run.wait(), 0);
}

on_each_store!(tls_is_verified_and_unix_sockets_work: redis Redis, mariadb MariaDb, mysql MySql, postgres Postgres);

fn tls_is_verified_and_unix_sockets_work(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let secure = server.enable_tls();
    if kind == Kind::Postgres {
        server.admin().ask(&format!("SET password_encryption = 'scram-sha-256'; ALTER USER app PASSWORD '{PASSWORD}'"));
    }
    let verified = kind.pick(
        server.url_at(secure).replace("redis:", "rediss:") + "?ssl-cert={dir}/cert.pem&ssl-key={dir}/key.pem",
        server.url().replace("disabled", "verify_identity"),
        server.url() + "?sslmode=verify-full",
    );
    let run = |url: &str| Host::new("web-1", server.folder.fill(url), &shared, JOB).run(&["run", "report"]);
    run(&format!("{verified}&ssl-ca={{dir}}/ca.pem")).expect(0);
    assert_has(&run(&format!("{verified}&ssl-ca={{dir}}/other.pem")).expect(125).stderr, "certificate");
    run(&server.socket_url().replace("/mysql?", "/app?")).expect(0);
    if kind == Kind::Redis {
        run(&format!("{verified}#insecure")).expect(0);
    }
}

on_each_store!(a_replica_is_refused: redis Redis, mariadb MariaDb, mysql MySql, postgres Postgres);

fn a_replica_is_refused(kind: Kind) {
    let mut server = Server::start(kind);
    match kind {
        Kind::Redis => drop(server.admin().ask(&format!("REPLICAOF {}", new_address().to_string().replace(':', " ")))),
        Kind::MariaDb | Kind::MySql => drop(server.admin().ask("SET GLOBAL read_only = 1")),
        Kind::Postgres | Kind::PgBouncer => {
            server.admin().ask("CHECKPOINT");
            server.crash();
            server.folder.write("data/standby.signal", "");
            server.launch();
        }
    }
    let host = Host::new("web-1", server.url(), &Sandbox::new(), JOB);
    assert_has(&host.run(&["run", "report"]).expect(125).stderr, "it is a replica");
}

on_each_store!(the_table_is_made_by_racing_hosts_or_by_the_statement_given:
    mariadb MariaDb, mysql MySql, postgres Postgres, pgbouncer PgBouncer);

fn the_table_is_made_by_racing_hosts_or_by_the_statement_given(kind: Kind) {
    let server = Server::start(kind);
    let (host, mut admin) = (Host::new("web-1", server.url(), &Sandbox::new(), JOB), server.admin());
    admin.ask(kind.pick("", "USE app", "SELECT 1"));
    for _ in 0..3 {
        // They are held at the door, and so arrive together.
        server.signal(Signal::SIGSTOP);
        let racers: Vec<_> = (0..6).map(|n| host.start(&["lock", &format!("racer-{n}"), "true"])).collect();
        eventually("them all to start", || (0..6).all(|n| host.path(&format!("state/locks/racer-{n}.lock")).exists()));
        server.signal(Signal::SIGCONT);
        racers.into_iter().for_each(|mut racer| assert_eq!(racer.wait(), 0));
        admin.ask("DROP TABLE solocron_locks");
        std::fs::remove_dir_all(host.path("state")).unwrap();
    }

    admin.ask(kind.pick(
        "",
        "REVOKE ALL ON app.* FROM app; GRANT SELECT ON app.* TO app",
        "REVOKE CREATE ON SCHEMA public FROM app",
    ));
    let error = host.run(&["run", "report"]).expect(125).stderr;
    admin.ask(error.split('`').find(|part| part.starts_with("CREATE TABLE")).expect(&error));
    admin.ask("GRANT SELECT, INSERT, UPDATE, DELETE ON solocron_locks TO app");
    host.run(&["run", "report"]).expect(0);
}

on_each_store!(a_managed_redis_keeps_its_records_and_one_that_evicts_any_key_is_flagged: redis Redis);

fn a_managed_redis_keeps_its_records_and_one_that_evicts_any_key_is_flagged(kind: Kind) {
    let server = Server::with(kind, &["--maxmemory", "4mb", "--maxmemory-policy", "volatile-lru"]);
    let (shared, mut admin) = (Sandbox::new(), server.admin());
    // These are the rights that the manual lists, and CONFIG is not among them.
    admin.ask(
        "ACL SETUSER cron on >pw ~solocron:* +info +time +eval +hmget +hget +hset +hdel +zadd +zrem +zrangebyscore",
    );
    let url = format!("redis://cron:pw@{}", server.address);
    let [a, b] = ["web-1", "web-2"]
        .map(|name| Host::new(name, url.clone(), &shared, "[jobs.report]\nlease = '6s'\ncommand = '{dir}/work'"));
    let mut run = a.start(&["run", "report"]);
    shared.entered(1);
    (0..200).for_each(|n| drop(admin.ask(&format!("SET cache:{n} {} EX 900", "x".repeat(50_000)))));
    assert!(!admin.ask("INFO stats")[0].contains("evicted_keys:0\r"));
    assert!(server.record("shop/job/report").is_some());
    b.run(&["run", "report"]).expect(75);
    shared.release();
    assert_eq!(run.wait(), 0);
    assert!(!run.output().contains("evict"));

    admin.ask("CONFIG SET maxmemory-policy allkeys-lru");
    let flag = "may evict any key (maxmemory-policy allkeys-lru)";
    assert_has(&b.run(&["run", "report"]).expect(0).stderr, flag);
    b.daemon().await_output(flag);
}

on_each_store!(a_redis_that_quotes_the_password_back_is_not_quoted: redis Redis);

fn a_redis_that_quotes_the_password_back_is_not_quoted(kind: Kind) {
    let (shared, address) = (Sandbox::new(), new_address());
    let options = format!("--bind {} --port {} --rename-command AUTH other", address.ip(), address.port());
    let server = shared.spawn(shared.program("redis-server").args(options.split(' ')));
    server.await_output("Ready to accept");
    let host = Host::new("web-1", format!("redis://:hunter2@{address}"), &shared, JOB);
    let said = host.run(&["run", "report"]).expect(125).stderr;
    assert!(said.contains(&format!("cannot use {kind:?}")) && !said.contains("hunter"), "{said}");
}
