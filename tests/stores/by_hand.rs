//! A slot that is run by hand, and a pause, as another host sees them.

use crate::*;

on_each_store!(
    a_slot_that_another_host_ran_is_repeated_only_if_it_failed_or_with_again,
    a_slot_that_is_running_on_another_host_is_refused,
    a_pause_names_its_author_on_every_host,
);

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

    // The store keeps only the latest exit.
    a.run(&slot("2016-02-29")).expect(0);
    a.run(&slot("2024-02-29")).expect(0);
    assert_has(&b.run(&slot("2016-02-29")).expect(75).stderr, "claimed by web-1, and the store cannot say");
    assert_has(&a.run(&slot("2020-02-29")).expect(75).stderr, "claimed by web-2, and the store cannot say");
    assert_has(
        &b.run(&["run", "job", "--missed", "--since", "2000-01-01"]).expect(0).stderr,
        "left out 1 slot claimed",
    );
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
