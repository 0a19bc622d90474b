//! A slot that is run by hand, and a pause, as another host sees them.

use crate::*;

on_each_store!(
    a_slot_that_another_host_ran_is_repeated_only_if_it_failed_or_with_again,
    a_slot_that_is_running_on_another_host_is_refused,
    a_pause_names_its_author_on_every_host,
    of_two_hosts_that_wait_to_repeat_a_slot_one_runs_it,
);
on_each_store!(a_slot_from_before_a_rename_is_known_and_run_by_either_name: postgres Postgres);

fn slot(day: &str) -> [&str; 4] {
    ["run", "job", "--slot", day]
}

fn a_slot_that_another_host_ran_is_repeated_only_if_it_failed_or_with_again(kind: Kind) {
    let (mut server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!("[jobs.job]\nschedule = '{RARELY}'\ncommand = '{WITNESS}; test -e {{dir}}/fixed'");
    let [a, b] = Host::pair(&server, &shared, &table);
    a.run(&slot("2020-02-29")).expect(1);
    shared.write("fixed", "");
    b.run(&slot("2020-02-29")).expect(0);
    assert_has(&a.run(&slot("2020-02-29")).expect(75).stderr, "has succeeded on web-2");

    a.run(&slot("2016-02-29")).expect(0);
    std::fs::remove_file(shared.path("fixed")).unwrap();
    a.run(&slot("2024-02-29")).expect(1);
    shared.write("fixed", "");
    assert_has(&b.run(&slot("2016-02-29")).expect(75).stderr, "has succeeded on web-1");
    assert_has(&a.run(&slot("2020-02-29")).expect(75).stderr, "has succeeded on web-2");
    let missed = b.run(&["run", "job", "--missed", "--since", "2000-01-01", "--dry-run"]).expect(0);
    assert_eq!(missed.stdout.lines().collect::<Vec<_>>(), ["2024-02-29T03:00:00+00:00  failure on web-1"]);
    b.run(&["run", "job", "--slot", "2016-02-29", "--again"]).expect(0);
    server.crash();
    assert_has(&b.run(&slot("2012-02-29")).expect(125).stderr, "cannot tell which slots other hosts have run");

    let attempts = shared.attempts();
    assert_eq!(attempts.iter().map(|attempt| attempt.number).collect::<Vec<_>>(), [1, 2, 1, 1, 2]);
    assert_eq!(attempts[0].key, attempts[1].key);
}

fn a_slot_that_is_running_on_another_host_is_refused(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!("[jobs.job]\nschedule = ['{RARELY}']\ncommand = '{{dir}}/work'");
    let [a, b] = Host::pair(&server, &shared, &table);
    let _daemon = a.daemon();
    let due = a.due_once(&shared.fill(&table).replace(RARELY, "{once}")).to_string();
    b.table(&a.read("table.toml"));
    shared.entered(1);
    let refused = b.run(&["run", "job", "--slot", &due, "--again", "--wait", "1h"]).expect(75);
    assert_has(&refused.stderr, "is running on web-1");
}

fn a_pause_names_its_author_on_every_host(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let [a, b] = Host::pair(&server, &shared, "[jobs.job]\ncommand = 'true'");
    a.run(&["pause", "job", "--reason", "failover"]).expect(0);
    let pause = &b.status("job")["pause"];
    assert_eq!([&pause["by"]["user"], &pause["by"]["host"], &pause["reason"]], ["root", "web-1", "failover"]);
}

fn of_two_hosts_that_wait_to_repeat_a_slot_one_runs_it(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let table = format!("[jobs.job]\nschedule = '{RARELY}'\ncommand = '{WITNESS}; test -e {{dir}}/release'");
    let hosts = Host::pair(&server, &shared, &table);
    hosts[0].run(&slot("2020-02-29")).expect(1);
    let _holder = hosts[0].start(&["lock", "job", "--", &shared.fill("{dir}/work")]);
    shared.entered(1);
    let mut callers = hosts.each_ref().map(|host| host.start(&["run", "job", "--slot", "2020-02-29", "--wait", "1h"]));
    for host in &hosts {
        host.first("queue", "job");
    }
    shared.release();
    let mut codes = callers.each_mut().map(Background::wait);
    codes.sort();
    assert_eq!((codes, shared.attempts().len()), ([0, 75], 2));
}

fn a_slot_from_before_a_rename_is_known_and_run_by_either_name(kind: Kind) {
    let (server, shared) = (Server::start(kind), Sandbox::new());
    let keys = format!("schedule = '{RARELY}'\nlease = '6s'\ncommand = '{WITNESS}; test -e {{dir}}/fixed'");
    let [old, new] = [("web-1", "before"), ("web-2", "after")].map(|(host, job)| {
        let host = Host::new(host, server.url(), &shared, &format!("[jobs.{job}]\n{keys}"));
        let _daemon = host.daemon();
        eventually("the fleet to know the job", || server.record(&format!("shop/runs/{job}")).is_some());
        host
    });
    let run = |host: &Host, job, day| host.run(&["run", job, "--slot", day]);
    // Its host knows of no other name.
    let in_table = "[jobs.after]\ncommand = 'true'";
    old.table(&format!("{}\n{in_table}", old.read("table.toml")));
    for day in ["2016-02-29", "2020-02-29"] {
        run(&old, "before", day).expect(1);
    }
    shared.write("fixed", "");
    run(&old, "before", "2024-02-29").expect(0);

    let missed = new.run(&["run", "after", "--missed", "--since", "2000-01-01", "--dry-run"]).expect(0);
    assert_eq!(missed.stdout.lines().filter(|line| line.ends_with("failure on web-1")).count(), 2);
    assert_has(&run(&new, "after", "2024-02-29").expect(75).stderr, "has succeeded on web-1");
    let why = |job, day| new.run(&["why", job, "--json", "--at", day]).expect(0).json().remove(0);
    assert_eq!(why("after", "2016-02-29")["cause"], "failed");
    run(&new, "after", "2016-02-29").expect(0);
    assert_has(&run(&new, "before", "2020-02-29").expect(0).stderr, "is now after");
    let answer = why("before", "2020-02-29");
    assert_eq!([&answer["job"], &answer["cause"]], ["after", "ran"]);
    assert_eq!(shared.attempts().iter().map(|attempt| attempt.number).collect::<Vec<_>>(), [1, 1, 1, 2, 2]);
}
