//! One URL leads to whichever server is the primary.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};

use crate::security::{WORKS, check_urls};
use crate::*;

/// A host that takes connections and never answers.
fn silent_host() -> (TcpListener, SocketAddr) {
    let address = new_address();
    (TcpListener::bind(address).unwrap(), address)
}

/// The URL with these hosts for the server's. For Redis they are Sentinels.
fn url_with(server: &Server, hosts: &[SocketAddr], parameters: &str) -> String {
    let hosts = hosts.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(",");
    server.kind.pick(
        format!("redis+sentinel://:{PASSWORD_IN_URL}@{hosts}/{SERVICE}?{parameters}"),
        format!("mysql://app:{PASSWORD_IN_URL}@{hosts}/app?{parameters}"),
        format!("postgres://app:{PASSWORD_IN_URL}@{hosts}/postgres?{parameters}"),
    )
}

/// What a URL lists in order to reach this server: the server itself, or a Sentinel that names it.
fn entry_for(server: &Server) -> (SocketAddr, Option<Sentinel>) {
    let sentinel = (server.kind == Kind::Redis).then(|| Sentinel::watching(server.address, ""));
    (sentinel.as_ref().map_or(server.address, |sentinel| sentinel.address), sentinel)
}

on_each_store!(one_url_works_through_failover_after_failover: redis Redis, mariadb MariaDb, postgres Postgres);

fn one_url_works_through_failover_after_failover(kind: Kind) {
    let mut pair = Replicated::synchronous(kind);
    let host = Host::new("web-1", pair.url(), &Sandbox::new(), "");
    for lock in ["a", "b", "c"] {
        host.run(&["lock", "--lease", "4s", lock, "true"]).expect(0);
        if kind == Kind::Redis {
            pair.await_caught_up();
        }
        pair.fail_over();
        assert!(pair.primary.record(&format!("shop/lock/{lock}")).is_some());
    }
}

on_each_store!(a_run_keeps_its_lock_through_a_failover: redis Redis, mariadb MariaDb, postgres Postgres);

fn a_run_keeps_its_lock_through_a_failover(kind: Kind) {
    let (mut pair, shared) = (Replicated::start(kind), Sandbox::new());
    let table = "[jobs.report]\nlease = '20s'\nkill_after = '1s'\ncommand = '{dir}/work'";
    let [a, b] = ["web-1", "web-2"].map(|name| Host::new(name, pair.url(), &shared, table));
    let mut run = a.start(&["run", "report"]);
    shared.entered(1);
    pair.await_caught_up();
    pair.primary.crash();
    let before = pair.replica.record("shop/lock/report");
    pair.promote();
    eventually("a renewal on the new primary", || pair.primary.record("shop/lock/report") != before);
    b.run(&["run", "report"]).expect(75);
    shared.release();
    assert_eq!(run.wait(), 0);
    b.run(&["run", "report"]).expect(0);
    assert_eq!(shared.overlaps(), 0);
}

on_each_store!(hosts_that_are_down_silent_or_replicas_are_passed_over: redis Redis, mariadb MariaDb, postgres Postgres);

fn hosts_that_are_down_silent_or_replicas_are_passed_over(kind: Kind) {
    let pair = Replicated::start(kind);
    let ((primary, _sentinel), (replica, _stale_sentinel)) = (entry_for(&pair.primary), entry_for(&pair.replica));
    let (down, (listener, silent)) = (new_address(), silent_host());
    // With no timeout, the primary is reached only if it is tried beside the silent host.
    let url = url_with(&pair.primary, &[silent, down, replica, primary], "connect_timeout=0");
    let shared = Sandbox::new();
    let host = Host::new("web-1", url, &shared, "[jobs.report]\nlease = '6s'\ncommand = '{dir}/work'");
    let mut run = host.start(&["run", "report"]);
    shared.entered(1);
    let (mut abandoned, _) = listener.accept().unwrap();
    abandoned.set_read_timeout(Some(DEADLINE)).unwrap();
    abandoned.read_to_end(&mut Vec::new()).expect("the connection to the silent host is closed");
    shared.release();
    assert_eq!(run.wait(), 0);

    let url = url_with(&pair.primary, &[silent, down, replica], "");
    let said = Host::new("web-1", url, &shared, "").run(&["lock", "x", "true"]).expect(125).stderr;
    assert_has(&said, &format!("{silent} (no answer in 3s) or {down} ("));
    assert_has(&said, "refused");
    let named = kind.pick(format!("it names {}: ", pair.replica.address), String::new(), String::new());
    assert_has(&said, &format!("{replica} ({named}it is a replica"));
    assert!(!said.contains("hunter"), "{said}");
}

on_each_store!(several_hosts_are_read_as_psql_reads_them: postgres Postgres);

fn several_hosts_are_read_as_psql_reads_them(kind: Kind) {
    let pair = Replicated::start(kind);
    let (ip, replica, primary) = (pair.primary.address.ip(), pair.replica.address.port(), pair.primary.address.port());
    let login = format!("postgres://app:{PASSWORD_IN_URL}@");
    let ports = format!("{replica},{primary}");
    let places = [
        (format!("{ip}:{replica},{ip}:{primary}/postgres?"), String::new()),
        (format!("/postgres?host={ip},{ip}&port={ports}&"), String::new()),
        (format!("{ip},{ip}/postgres?port={ports}&"), String::new()),
        (format!("/postgres?host=a.test,b.test&hostaddr={ip},{ip}&port={ports}&"), String::new()),
        (format!("/postgres?host={{dir}}/absent,{{dir}}&port={primary}&"), String::new()),
        ("/postgres?".to_owned(), format!("PGHOST={ip},{ip} PGPORT={ports}")),
        (format!("{ip}:{replica},{ip}:{primary}/postgres?"), "PGHOST={dir}/absent PGPORT=1".to_owned()),
    ];
    let mut urls = Vec::new();
    for (place, variables) in places {
        let url = format!("{login}{place}target_session_attrs=read-write");
        Ran::of(&mut pair.primary.folder.shell(&format!("{variables} psql -X -c 'SELECT 1' '{url}'"))).expect(0);
        urls.push((url, variables));
    }
    let others = [
        format!("{login}/postgres?hostaddr={ip},{ip}&port={ports}"),
        format!("{login}/postgres?host={ip}:{replica}&host={ip}:{primary}"),
        format!("{login}[::ffff:{ip}]:{replica},[::ffff:{ip}]:{primary}/postgres"),
        format!("{}?target_session_attrs=prefer-standby", pair.url()),
    ];
    urls.extend(others.map(|url| (url, String::new())));
    let cases: Vec<_> = urls.iter().map(|(url, variables)| (&**url, &**variables, WORKS)).collect();
    check_urls(&pair.primary, &cases);

    pair.primary.ask_each("ALTER USER app SET default_transaction_read_only = on");
    check_urls(&pair.primary, &[(&pair.url(), "", Some(&format!("{primary} (it is a replica or read-only")))]);
}

on_each_store!(a_primary_that_is_out_of_connections_is_waited_for_among_several_hosts: postgres Postgres);

fn a_primary_that_is_out_of_connections_is_waited_for_among_several_hosts(kind: Kind) {
    let server = Server::start(kind);
    server.ask_each("ALTER USER app CONNECTION LIMIT 0");
    let host = Host::new("web-1", url_with(&server, &[new_address(), server.address], ""), &Sandbox::new(), "");
    let mut lock = host.start(&["lock", "x", "true"]);
    // Other failures are not tried this often.
    eventually("many tries", || server.log().matches("too many connections").count() > 18);
    server.ask_each("ALTER USER app CONNECTION LIMIT -1");
    assert_eq!(lock.wait(), 0);
}

on_each_store!(sentinel_urls_are_read_as_clients_write_them: redis Redis);

fn sentinel_urls_are_read_as_clients_write_them(kind: Kind) {
    let server = Server::start(kind);
    let acl = "user default off\nuser cron on >pw +sentinel|get-master-addr-by-name";
    let settings = ["", "requirepass s@cret", &format!("requirepass {PASSWORD}"), acl];
    let sentinels = settings.map(|settings| Sentinel::watching(server.address, settings));
    let [open, own_password, same_password, with_acl] = sentinels.each_ref().map(|sentinel| sentinel.address);
    let (password, data) = (PASSWORD_IN_URL, server.address);
    let start = format!("redis+sentinel://:{password}@");

    let in_database_2 = [
        format!("{start}{open}/shop/2"),
        format!("{start}{open}?service=shop&db=2"),
        format!("{start}{open}/2?master_name=shop"),
        format!("valkey+sentinel://default:{password}@{open}/shop/2"),
        format!("redis-sentinel://{password}@{open}/2#shop"),
        format!("redis-sentinel://{password}@{open}/2?sentinelMasterId=shop"),
        format!("{start}{own_password}/shop/2?sentinel_password=s%40cret"),
        format!("{start}{same_password}/shop/2"),
        format!("{start}{with_acl}/shop/2?sentinelUsername=cron&sentinelPassword=pw"),
    ];
    check_urls(&server, &in_database_2.each_ref().map(|url| (&**url, "", WORKS)));
    let keyspace = server.admin().ask("INFO keyspace").remove(0);
    assert!(keyspace.contains("db2:") && !keyspace.contains("db0:"), "{keyspace}");

    let refused = [
        (format!("{start}{own_password}/shop"), "sentinel_password=PASSWORD"),
        (format!("{start}{own_password}/shop?sentinel_password=hunter3"), "WRONGPASS"),
        (format!("redis+sentinel://:hunter3@{open}/shop"), &*format!("it names {data}: ")),
        (format!("{start}{open}/other"), "it knows no primary named `other`"),
        (format!("{start}{data}/shop"), "it is not a Sentinel"),
        (format!("redis://{open}"), "it is a Sentinel"),
    ];
    check_urls(&server, &refused.each_ref().map(|(url, error)| (&**url, "", Some(*error))));
}

on_each_store!(sentinels_and_their_primary_are_verified_over_tls: redis Redis);

fn sentinels_and_their_primary_are_verified_over_tls(kind: Kind) {
    let mut server = Server::start(kind);
    let (primary, secure) = (server.enable_tls(), new_address());
    let settings = format!(
        "tls-port {}\ntls-replication yes\ntls-cert-file {{dir}}/cert.pem\ntls-key-file {{dir}}/key.pem\n\
         tls-ca-cert-file {{dir}}/ca.pem",
        secure.port()
    );
    let _sentinel = Sentinel::watching(primary, &server.folder.fill(&settings));
    let url =
        url_with(&server, &[secure], "ssl-cert={dir}/cert.pem&ssl-key={dir}/key.pem").replace("redis+", "rediss+");
    let cases = [
        (&*format!("{url}&ssl-ca={{dir}}/ca.pem"), "", WORKS),
        (&format!("{url}#insecure"), "", WORKS),
        (&url, "", Some("invalid peer certificate")),
    ];
    check_urls(&server, &cases);
}

on_each_store!(an_open_connection_leaves_a_server_that_the_sentinels_no_longer_name: redis Redis);

fn an_open_connection_leaves_a_server_that_the_sentinels_no_longer_name(kind: Kind) {
    let (old, new, shared) = (Server::start(kind), Server::start(kind), Sandbox::new());
    let sentinel = Sentinel::watching(old.address, "");
    // A run with a `store_key` keeps one connection open.
    let table = "[jobs.report]\nlease = '6s'\nstore_key = 'report'\ncommand = '{dir}/work'";
    let host = Host::new("web-1", url_with(&old, &[sentinel.address], ""), &shared, table);
    let _run = host.start(&["run", "report"]);
    shared.entered(1);
    // Nothing tells the old server, as in the first seconds of a planned failover.
    sentinel.ask("SENTINEL REMOVE shop");
    assert_eq!(sentinel.ask(&format!("SENTINEL MONITOR shop {} {} 1", new.address.ip(), new.address.port())), "OK");
    eventually("the lock on the new primary", || !new.admin().ask("GET report").is_empty());
}

on_each_store!(a_redis_with_no_info_is_used_until_it_is_demoted: redis Redis);

fn a_redis_with_no_info_is_used_until_it_is_demoted(kind: Kind) {
    let rights = "+time +eval +hmget +hget +hset +hdel +zadd +zrem +zrangebyscore";
    for (options, rights) in [(&[][..], rights), (&["--rename-command", "INFO", "secret"], "+@all")] {
        let server = Server::with(kind, options);
        server.ask_each(&format!("ACL SETUSER cron on >pw ~solocron:* {rights}"));
        let url = format!("redis://cron:pw@{}", server.address);
        let host = Host::new("web-1", url, &Sandbox::new(), "[jobs.report]\nlease = '4s'\ncommand = 'echo ran'");
        assert_has(&host.run(&["run", "report"]).expect(0).stdout, "ran");
        server.ask_each(&format!("REPLICAOF {}", new_address().to_string().replace(':', " ")));
        assert_has(&host.run(&["run", "report"]).expect(125).stderr, "it is a replica");
    }
}
