//! `verify`: that it passes where the lock holds, fails where it does not, and leaves real runs alone.

use crate::servers::{Kind, Server};
use crate::support::*;

fn job(keys: &str) -> String {
    let fleet = if keys.contains("lock_store") { "fleet = 'f'\n" } else { "" };
    format!("{fleet}[jobs.sync]\ncommand = '{{dir}}/work'\n{keys}")
}

fn passed(ran: &Ran) -> Vec<String> {
    let checks = ran.json().into_iter().filter(|check| check["passed"] == true);
    checks.map(|check| check["check"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn it_proves_the_lock_and_leaves_nothing_behind() {
    let sandbox = Sandbox::with_table(&job("lock_file = 'new/folder/sync.lock'"));
    let said = sandbox.run(&["verify", "sync"]).expect(0).stdout.replace(&sandbox.fill("{dir}"), "");
    insta::assert_snapshot!(said.replacen(&solocron::sys::user::name_of(solocron::sys::user::uid()), "USER", 1), @r"
    ok      USER can open /new/folder/sync.lock
    ok      of 20 contenders on this host, 1 got the lock
    ok      flock(1) is kept out while a run holds the lock
    ok      a killed command frees the lock
    ok      with its runner killed a command keeps the lock, and its death frees it
    ");
    assert!(!sandbox.path("entered").exists() && !sandbox.path("new").exists() && !sandbox.path("state/log").exists());
    eventually("no process to be left", || sandbox.processes().is_empty());
}

#[test]
fn a_real_run_and_its_history_are_left_alone() {
    for keys in ["", "lock_file = 'sync.lock'", "lock_file = false\nunless_process = 'work$'"] {
        let sandbox = Sandbox::with_table(&job(&keys.replace("work$", "{dir}/work$")));
        let mut real = sandbox.start(&["run", "sync"]);
        sandbox.entered(1);
        assert!(passed(&sandbox.run(&["verify", "sync", "--json"]).expect(0)).contains(&"killed_runner".into()));
        sandbox.release();
        assert_eq!((real.wait(), sandbox.lines("entered").len(), sandbox.events().len()), (0, 1, 2));
    }
}

#[test]
fn it_fails_for_a_job_with_no_lock_or_one_that_cannot_be_used() {
    for (keys, cause) in [("overlap = 'allow'", "takes no lock"), ("lock_file = '/dev/null/x'", "not a directory")] {
        let said = Sandbox::with_table(&job(keys)).run(&["verify", "sync"]).expect(1).stdout;
        assert!(said.starts_with("FAILED") && said.contains(cause), "{said}");
    }
}

#[test]
fn it_fails_where_flock_grants_everything() {
    let sandbox = Sandbox::with_table(&job(""));
    let lenient =
        |command| Ran::of(&mut sandbox.shell(&format!("strace -fo /dev/null -e inject=flock:retval=0 {command}")));
    if available("strace", lenient("true").code == 0) {
        let said = lenient("solocron verify sync").expect(1).stdout;
        assert!(said.contains("FAILED  flock(1) gets the lock") || said.contains("FAILED  of 20"), "{said}");
    }
}

#[test]
fn it_acts_as_the_jobs_user() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table(&job("user = 'nobody'\nlock_file = 'sync.lock'"));
    assert!(sandbox.run(&["verify", "sync"]).expect(1).stdout.contains("nobody cannot write to"));
    sandbox.write("sync.lock", "");
    assert!(sandbox.run(&["verify", "sync"]).expect(0).stdout.contains("but write nothing beside it"));
}

#[test]
fn an_interrupt_cleans_up() {
    let sandbox = Sandbox::with_table(&job("lock_file = 'locks/sync.lock'"));
    let mut verify = sandbox.start(&["verify", "sync"]);
    verify.await_output("can open");
    verify.signal(Signal::SIGINT);
    verify.wait();
    assert!(!sandbox.path("locks").exists());
    eventually("no process to be left", || sandbox.processes().is_empty());
}

/// A script holds the job's real `store_key` throughout, by `take`, and `check` shows that it still does.
fn races_hosts_and_fails_when_the_store_is_down(kind: Kind, take: &str, check: &str) {
    if !kind.is_available() {
        return;
    }
    let mut server = Server::start(kind);
    let sandbox = Sandbox::with_table(&job(&format!("lock_store = '{}'\nstore_key = '7'", server.url())));
    let mut script = server.admin();
    script.ask(take);
    assert!(passed(&sandbox.run(&["verify", "sync", "--json"]).expect(0)).contains(&"one_winner_across_hosts".into()));
    assert_eq!(script.ask(check), ["1"]);
    server.crash();
    assert_eq!(passed(&sandbox.run(&["verify", "sync", "--json"]).expect(1)), ["settings"]);
}

#[test]
fn with_redis_it_races_hosts() {
    races_hosts_and_fails_when_the_store_is_down(Kind::Redis, "SET 7 1", "GET 7");
}

#[test]
fn with_mariadb_it_races_hosts() {
    let check = "SELECT CAST(IS_USED_LOCK('7') = CONNECTION_ID() AS CHAR)";
    races_hosts_and_fails_when_the_store_is_down(Kind::MariaDb, "DO GET_LOCK('7', 0)", check);
}

#[test]
fn with_postgres_it_races_hosts() {
    let check = "SELECT pg_advisory_unlock(7)::int::text";
    races_hosts_and_fails_when_the_store_is_down(Kind::Postgres, "SELECT pg_advisory_lock(7)::text", check);
}
