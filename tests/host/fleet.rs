//! A fleet without its store runs nothing, since each of its hosts would run every slot.

use crate::*;

const FLEET: &str = "fleet = 'shop'\n";
const STORE: &str = "SOLOCRON_LOCK_STORE";

#[test]
fn a_fleet_with_an_empty_or_missing_store_runs_nothing_and_still_passes_check() {
    let job = every_second("touch {dir}/ran", "store_key = 'billing'");
    for (table, variables, cause) in [
        (format!("{FLEET}{job}"), &[(STORE, "")][..], "is empty"),
        (format!("{FLEET}{job}"), &[(STORE, " \n")], "is empty"),
        (format!("{FLEET}{job}"), &[], "no store is named"),
        (job.clone(), &[("SOLOCRON_FLEET", "shop")], "no store is named"),
        // The second job has a store, and the first was to get it from the variable.
        (
            format!("{FLEET}{job}{}", "[jobs.b]\ncommand = 'true'\nlock_store = { env = 'URL' }"),
            &[(STORE, "")],
            "is empty",
        ),
    ] {
        let sandbox = Sandbox::with_table(&table);
        let run = |args: &[&str]| {
            let mut process = sandbox.spawn(sandbox.solocron(args).envs(variables.iter().copied()));
            (process.wait(), process.output())
        };
        for args in [&["daemon"][..], &["run", "job"], &["pause", "job"]] {
            let (code, output) = run(args);
            assert!(code == 78 && output.contains(cause), "{args:?}: {code}, {output}");
        }
        let (code, output) = run(&["check"]);
        assert!(code == 0 && output.contains("warning") && output.contains(cause), "{code}, {output}");
        assert_eq!(run(&["next"]).0, 0);
        assert!(!sandbox.path("ran").exists());
    }
}

#[test]
fn lock_refuses_a_fleet_without_its_store() {
    let sandbox = Sandbox::new();
    let lock = || sandbox.solocron(&["lock", "name", "--", "touch", "ran"]);
    Ran::of(lock().env("SOLOCRON_FLEET", "shop").env(STORE, "")).expect(125);
    Ran::of(lock().env("SOLOCRON_FLEET", "shop")).expect(125);
    assert!(!sandbox.path("ran").exists());
    Ran::of(lock().env(STORE, "")).expect(0);
}

#[test]
fn an_empty_variable_does_no_harm_where_the_table_names_every_store() {
    let defaults = "[defaults]\nlock_store = { env = 'URL' }\n";
    let sandbox = Sandbox::with_table(&format!("{FLEET}{defaults}{}", on_request("true", "lock_store = false")));
    Ran::of(sandbox.solocron(&["run", "job"]).env(STORE, "")).expect(0);
}

#[test]
fn a_host_can_be_told_to_act_alone() {
    let sandbox = Sandbox::with_table(&format!("{FLEET}{}", every_second("true", "")));
    let _daemon = sandbox.daemon_from(sandbox.solocron(&["daemon"]).env(STORE, "none"));
    assert_eq!(sandbox.first("exit", "job")["outcome"], "success");
}

#[test]
fn an_edit_that_leaves_a_fleet_without_a_store_is_rejected() {
    let job = |keys| format!("{FLEET}{}", on_request("touch {dir}/ran", keys));
    let sandbox = Sandbox::with_table(&job("lock_store = { env = 'UNSET' }"));
    let _daemon = sandbox.daemon();
    sandbox.table(&job(""));
    assert!(sandbox.run(&["reload"]).expect(78).stderr.contains("no store is named"));
    sandbox.run(&["run", "job"]).expect(125);
    assert!(!sandbox.path("ran").exists());
}
