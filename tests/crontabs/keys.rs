//! Workers, pools and chains in crontabs.

use solocron::loader;
use solocron::model::{Background, Dialect, Overlap, Sources};
use solocron::table::Loaded;

use crate::*;

fn load(dialect: Dialect, text: &str) -> Loaded {
    let sandbox = Sandbox::new();
    let crontabs = vec![sandbox.write("crontab", text)];
    loader::load(&Sources { crontabs, dialect: Some(dialect), overlapping: true, ..Sources::default() })
}

#[test]
fn always_makes_a_worker_in_each_dialect_whatever_the_line_inherits() {
    for dialect in [Dialect::User, Dialect::Supercronic, Dialect::Busybox] {
        let loaded = load(dialect, "RANDOM_DELAY=5\n@always php artisan schedule:run\n");
        assert_eq!(loaded.errors().next(), None);
        let [job] = &loaded.table.jobs[..] else { panic!() };
        let settings = (job.locking.overlap, job.timing.jitter, job.supervision.background);
        assert_eq!((job.is_worker(), settings), (true, (Overlap::Skip, None, Background::Wait)));
    }
}

#[test]
fn a_key_that_does_not_fit_is_reported_and_the_worker_runs_without_it() {
    for key in ["retries = 2", "overlap = 'queue'", "after = 'other'"] {
        let loaded = load(Dialect::User, &format!("# solocron: {key}\n@always work\n"));
        let ([job], [problem]) = (&loaded.table.jobs[..], &loaded.problems[..]) else { panic!("{key}") };
        assert!(problem.is_error() && problem.line == Some(1), "{problem}");
        assert_eq!((job.supervision.retries, job.locking.overlap, job.timing.after.len()), (0, Overlap::Skip, 0));
    }
}

#[test]
fn a_worker_is_not_merged_with_a_line_that_has_a_time() {
    for (first, second, errors) in [("@always", "@daily", 1), ("@daily", "@always", 1), ("@always", "@always", 0)] {
        let loaded = load(Dialect::User, &format!("{first} work\n{second} work\n"));
        let [job] = &loaded.table.jobs[..] else { panic!() };
        assert_eq!(job.schedules.iter().map(ToString::to_string).collect::<Vec<_>>(), [first]);
        assert_eq!(loaded.errors().filter(|error| error.line == Some(2)).count(), errors);
    }
}

#[test]
fn an_imported_worker_is_valid_and_keeps_a_flock_that_waits() {
    let sandbox = Sandbox::new();
    sandbox
        .write("crontab", "# solocron: success_codes = [0, 24], warn_after = '2h'\n@always flock -w 5 /run/a work\n");
    let imported = sandbox.run(&["import", "crontab"]).expect(0).stdout;
    for line in ["schedule = \"@always\"", "flock -w 5 /run/a work", "success_codes = [0, 24]", "warn_after = \"2h\""] {
        assert_has(&imported, line);
    }
    sandbox.table(&imported);
    assert_has(&sandbox.run(&["check"]).expect(0).stdout, "always");
}

#[test]
fn debians_own_files_have_no_workers() {
    let Some(machine) = Machine::debian() else { return };
    machine.write("/etc/cron.d/a", "@always root work\n");
    assert_has(&problems(&machine.check().expect(78)), "Debian's cron ignores this whole file");
}

const TABLE: &str = "/etc/solocron/solocron.toml";

#[test]
fn a_user_can_name_no_pool_or_job_and_does_not_learn_which_exist() {
    let Some(machine) = Machine::debian() else { return };
    machine.write(TABLE, "[pools]\nhidden = 1\n[jobs.hidden]\nschedule = '@daily'\ncommand = 'true'\n");
    let _daemon = machine.daemon();
    for key in ["pool", "after"] {
        let [exact, near] = ["hidden", "hiddem"].map(|name| {
            let install = format!("printf '# solocron: {key} = \"{name}\"\\n@daily x\\n' | solocron crontab -");
            machine.by("alice", &install).expect(1).stderr.replace(name, "NAME")
        });
        assert_eq!(exact, near);
        assert_has(&exact, &format!("`{key}` cannot be set here"));
        machine.spool("bob", &format!("# solocron: {key} = 'hidden'\n@daily x\n"));
        assert_has(&problems(&machine.check().expect(78)), &format!("bob:1 error: `{key}` cannot be set here"));
    }
}

#[test]
fn root_can_install_a_crontab_that_names_a_pool_of_the_table() {
    let Some(machine) = Machine::debian() else { return };
    machine.write(TABLE, "[pools]\nheavy = 1\n");
    let install =
        |pool| machine.sh(&format!("printf '# solocron: pool = \"{pool}\"\\n@daily x\\n' | solocron crontab -"));
    assert_has(&install("haevy").expect(1).stderr, "did you mean `heavy`?");
    install("heavy").expect(0);
    machine.check().expect(0);
}

#[test]
fn the_table_cannot_depend_on_a_users_crontab() {
    let Some(machine) = Machine::debian() else { return };
    machine.write(TABLE, "[jobs.a]\nafter = 'alice.sync'\ncommand = 'true'\n");
    machine.spool("alice", "# solocron: name = 'sync'\n@daily x\n");
    assert_has(&problems(&machine.check().expect(78)), "which is in a user's crontab");
}
