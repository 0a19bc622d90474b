//! `store_key`: sharing a lock with scripts that take it themselves.

use crate::*;

on_each_store!(pooled => a_script_and_a_run_exclude_each_other, a_native_lock_that_is_lost_is_retaken_or_ends_the_run);

/// A script's try at its lock, where `key` is as the script writes it.
fn take(kind: Kind, script: &mut Client, key: &str) -> bool {
    let statement = kind.pick(
        format!("SET {key} 1 NX"),
        format!("SELECT GET_LOCK('{key}', 0)"),
        format!("SELECT pg_try_advisory_lock({key})"),
    );
    script.ask(&statement) == [kind.pick("OK", "1", "t")]
}

fn give_back(kind: Kind, script: &mut Client, key: &str) {
    script.ask(&kind.pick(
        format!("DEL {key}"),
        format!("DO RELEASE_LOCK('{key}')"),
        format!("SELECT pg_advisory_unlock({key})"),
    ));
}

fn a_script_and_a_run_exclude_each_other(kind: Kind) {
    let server = Server::start(kind);
    let keys = kind.pick(
        &[("lock:größe's", "lock:größe's")][..],
        &[("lock:größe's", "lock:größe''s")],
        &[("größe's", "hashtext('größe''s')"), ("-8000000000", "-8000000000"), ("7, -3", "7, -3")],
    );
    for (store_key, key) in keys {
        let shared = Sandbox::new();
        let table = format!("[jobs.import]\nstore_key = \"{store_key}\"\nlease = '6s'\ncommand = '{{dir}}/work'");
        let (host, mut script) = (Host::new("web-1", server.url(), &shared, &table), server.admin());
        assert!(take(kind, &mut script, key));
        let id = script.ask(kind.pick("ECHO x", "SELECT CONNECTION_ID()", "SELECT pg_backend_pid()")).remove(0);
        let named =
            kind.pick("with no expiry".into(), format!("MySQL connection {id},"), format!("PostgreSQL backend {id},"));
        assert_has(&host.run(&["run", "import"]).expect(75).stderr, &named);
        if kind == Kind::Redis {
            host.daemon().await_output("has no expiry, so if its script dies");
        }

        let mut run = host.start(&["run", "import", "--wait", "1m"]);
        host.first("queue", "import");
        give_back(kind, &mut script, key);
        shared.entered(1);
        assert!(!take(kind, &mut script, key));
        shared.release();
        assert_eq!(run.wait(), 0);
        assert!(take(kind, &mut script, key));
    }
}

fn a_native_lock_that_is_lost_is_retaken_or_ends_the_run(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let host = Host::new(
        "web-1",
        server.url(),
        &shared,
        "[jobs.import]\nstore_key = '42'\nlease = '8s'\ncommand = '{dir}/work'",
    );
    let (mut run, mut script) = (host.start(&["run", "import"]), server.admin());
    let work = shared.entered(1);
    let is_held = |script: &mut Client| {
        let look =
            kind.pick("GET 42", "SELECT IS_USED_LOCK('42')", "SELECT pid FROM pg_locks WHERE locktype = 'advisory'");
        !script.ask(look).is_empty()
    };
    // The runner is stopped meanwhile, so that the loss can be seen.
    let lose = |script: &mut Client| {
        run.signal(Signal::SIGSTOP);
        eventually("the lock to be lost", || {
            if kind == Kind::Redis {
                give_back(kind, script, "42")
            } else {
                server.kill_connections()
            }
            !is_held(script)
        });
    };
    lose(&mut script);
    run.signal(Signal::SIGCONT);
    eventually("the lock to be retaken", || is_held(&mut script));
    assert!(is_alive(work));

    lose(&mut script);
    assert!(take(kind, &mut script, "42"));
    run.signal(Signal::SIGCONT);
    assert_eq!(run.wait(), 125);
    let exit = host.first("exit", "import");
    assert_eq!((&exit["outcome"], &exit["signal"]), (&"lock_lost".into(), &15.into()));
    assert_has(exit["error"].as_str().unwrap(), "the lock was taken by");
    assert!(is_held(&mut script), "the script's lock is not solocron's to free");
}
