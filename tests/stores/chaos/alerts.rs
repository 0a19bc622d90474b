//! What on-call hears from five disposable hosts.

use std::collections::BTreeSet;

use super::fleet::{Fleet, HOSTS};
use crate::*;

on_each_store!(a_rolling_restart_is_no_alert_and_a_failing_job_is_one: redis Redis, mariadb MariaDb, postgres Postgres);

const TABLE: &str = r#"
[defaults]
lease = '10s'
notify = [{ command = ['sh', '-c', 'printf "%s\n" "$(cat)" >>{dir}/alerts'] }]

[jobs.report]
schedule = '*/2 * * * * *'
command = 'if [ -e {dir}/broken ]; then hostname >>{dir}/failed; exit 3; fi; hostname >>{dir}/succeeded'

[jobs.steady]
schedule = '*/3 * * * * *'
catch_up = '1h'
command = 'true'
"#;

/// Each alert's job, state and trouble.
fn alerts(shared: &Sandbox) -> Vec<String> {
    let describe = |line: &String| {
        let alert: Value = serde_json::from_str(line).expect(line);
        ["job", "state", "trouble"].map(|field| alert[field].as_str().unwrap_or("-")).join(" ")
    };
    shared.lines("alerts").iter().map(describe).collect()
}

fn await_more(shared: &Sandbox, file: &str, count: usize) {
    let before = shared.lines(file).len();
    eventually(&format!("{count} more lines in {file}"), || shared.lines(file).len() >= before + count);
}

fn a_rolling_restart_is_no_alert_and_a_failing_job_is_one(kind: Kind) {
    let (store, shared) = (Replicated::synchronous(kind), Sandbox::new());
    // A new store holds locks back, and slots would be lost to that.
    Host::new("setup", store.url(), &shared, "").run(&["lock", "--lease", "10s", "setup", "true"]).expect(0);
    let mut fleet = Fleet::start(&store, &shared, TABLE);
    for position in 0..HOSTS {
        await_more(&shared, "succeeded", 1);
        fleet.redeploy(position);
    }
    // Long enough for any slot that was lost to be settled.
    await_more(&shared, "succeeded", 3);
    assert_eq!(shared.read("alerts"), "");

    shared.write("broken", "");
    eventually("the alert", || !shared.lines("alerts").is_empty());
    await_more(&shared, "failed", 2);
    // None of the hosts that have seen the failure is left to see the recovery.
    (0..HOSTS).for_each(|position| fleet.redeploy(position));
    await_more(&shared, "failed", 2);
    assert!(BTreeSet::from_iter(shared.lines("failed")).len() > 1);

    std::fs::remove_file(shared.path("broken")).unwrap();
    eventually("the recovery", || shared.lines("alerts").len() > 1);
    await_more(&shared, "succeeded", 2);
    fleet.stop();
    assert_eq!(alerts(&shared), ["report new failure", "report recovered failure"], "{}", shared.read("alerts"));
}
