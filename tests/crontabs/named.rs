//! Crontabs named with `--crontab`, under a real daemon.

use crate::*;

fn daemon(sandbox: &Sandbox, more: &[&str]) -> Background {
    sandbox.daemon_from(sandbox.solocron(&["daemon", "--crontab", "crontab"]).args(more).env("FROM_OUTSIDE", "yes"))
}

fn skips(sandbox: &Sandbox) -> usize {
    sandbox.events().iter().filter(|event| event["event"] == "skip" && event["reason"] == "busy").count()
}

#[test]
fn a_job_does_not_overlap_even_when_its_line_is_edited() {
    let sandbox = Sandbox::new();
    sandbox.write("crontab", "@every 1s {dir}/work\n@every 2s {dir}/work\n");
    let daemon = daemon(&sandbox, &[]);
    sandbox.entered(1);
    sandbox.write("crontab", "A=1\n@every 1s nice {dir}/work >/dev/null\n");
    daemon.await_output("reloaded: 1 job, added work-");
    let before = skips(&sandbox);
    eventually("two more skips", || skips(&sandbox) >= before + 2);
    sandbox.release();
    sandbox.entered(2);
    assert_eq!(sandbox.overlaps(), 0);
}

#[test]
fn the_witness_sees_overlaps_when_they_are_allowed() {
    let sandbox = Sandbox::new();
    sandbox.write("crontab", "# solocron: overlap = 'allow'\n@every 1s {dir}/work\n");
    let _daemon = daemon(&sandbox, &[]);
    eventually("an overlap", || sandbox.overlaps() > 0);
}

#[test]
fn a_job_has_the_daemons_variables_and_may_leave_a_process_and_use_flock() {
    let sandbox = Sandbox::new();
    let lines = "# solocron: name = 'watchdog'\n@every 1s sleep 600 & flock -n {dir}/own.lock sh -c 'echo $FROM_OUTSIDE $(cat)' >>{dir}/seen%in\n";
    sandbox.write("crontab", lines);
    let _daemon = daemon(&sandbox, &[]);
    assert_eq!(sandbox.nth(2, "exit", "watchdog")["outcome"], "success");
    assert_eq!(sandbox.lines("seen")[..2], ["yes in", "yes in"]);
}

#[test]
fn defaults_apply_and_a_crontab_that_goes_missing_keeps_its_jobs() {
    let sandbox = Sandbox::with_table("[defaults]\nbackground = 'wait'\nenv.A = 'default'\nenv.B = 'default'\n");
    sandbox.write(
        "crontab",
        "B=own\n# solocron: name = 'job'\n@every 1s echo $A $B >>{dir}/seen; {dir}/work &\nnonsense\n",
    );
    let daemon = daemon(&sandbox, &[]);
    daemon.await_output("crontab:4: ");
    sandbox.first("skip", "job");
    assert_eq!(sandbox.lines("seen"), ["default own"]);
    std::fs::remove_file(sandbox.path("crontab")).unwrap();
    daemon.await_output("cannot read this crontab");
    sandbox.release();
    sandbox.next("start", "job");
}

#[test]
fn check_exits_78_for_a_bad_line_and_names_the_flag_for_another_dialect() {
    let sandbox = Sandbox::new();
    sandbox.write("crontab", "@daily root backup\n@daily sync now\n61 * * * * x\n");
    let checked = sandbox.run(&["check", "--json", "--crontab", "crontab"]).expect(78);
    assert_eq!((job_stems(&checked), problems(&checked).lines().count()), (vec!["root".into(), "sync".into()], 2));
    assert_has(
        &problems(&checked),
        "crontab:1 warning: the command starts with the user name `root`; for a file with a user column, use --dialect system",
    );
    sandbox.write("crontab", "@daily python3 backup.py\n");
    let checked = sandbox.run(&["check", "--json", "--crontab", "crontab", "--dialect", "system"]).expect(0);
    assert_has(&problems(&checked), "there is no user `python3`; put one after the schedule, or use --dialect user");
}

#[test]
fn a_user_who_cannot_be_found_is_looked_for_again() {
    let sandbox = Sandbox::new();
    for (user, retry) in [("root", false), ("nobody-here", true)] {
        let crontabs = vec![sandbox.write("crontab", &format!("@daily {user} true\n"))];
        let dialect = Some(solocron::model::Dialect::System);
        assert_eq!(
            solocron::loader::load(&solocron::model::Sources { crontabs, dialect, ..Default::default() }).retry,
            retry
        );
    }
}

#[test]
fn under_supercronics_rules_background_work_keeps_the_lock() {
    let sandbox = Sandbox::new();
    sandbox.write("crontab", "@every 1s ({dir}/work) &\n");
    let _daemon = daemon(&sandbox, &["--dialect", "supercronic"]);
    eventually("two skips", || skips(&sandbox) >= 2);
    assert_eq!(sandbox.overlaps(), 0);
}

#[test]
fn a_secret_that_only_a_broken_file_names_is_not_inherited_by_another_users_job() {
    if !as_root() {
        return;
    }
    let job = "[jobs.a]\ncommand = 'true'\n";
    let utf16: String = format!("{job}ping = {{ env = 'TOKEN' }}").chars().flat_map(|c| [c, '\0']).collect();
    for (file, text) in [
        ("jobs.d/a.toml", format!("{job}env.KEY = {{ env = 'TOKEN' }}\ntimeout = 5")),
        ("jobs.d/a.toml", format!("{job}ping = {{ evn = \"TOKEN\" }}")),
        ("jobs.d/a.toml", format!("{job}ping = {{ env = “TOKEN” }}")),
        ("jobs.d/a.toml", format!("{job}ping = {{ env = TOKEN")),
        ("jobs.d/a.toml", utf16),
        ("other", "# solocron: env.KEY = { env = 'TOKEN' }\n61 * * * * root true\n".to_owned()),
    ] {
        let sandbox = Sandbox::with_table("include = 'jobs.d/*.toml'");
        sandbox.write("crontab", "# solocron: name = 'job'\n@daily nobody echo $OPEN:$TOKEN\n");
        sandbox.write("other", "");
        sandbox.write(file, &text);
        let mut run =
            sandbox.solocron(&["run", "job", "--dialect", "system", "--crontab", "crontab", "--crontab", "other"]);
        assert_eq!(Ran::of(run.env("OPEN", "yes").env("TOKEN", "hunter2")).expect(0).stdout, "yes:\n", "{text}");
    }
}

#[test]
fn a_secret_stays_one_when_a_broken_edit_takes_its_name_out_of_the_file() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table("include = 'a.toml'");
    sandbox.write("a.toml", "[jobs.a]\ncommand = 'true'\nenv.KEY = { env = 'TOKEN' }");
    sandbox.write("crontab", "# solocron: name = 'job'\n@daily nobody echo $OPEN:$TOKEN\n");
    let mut command = sandbox.solocron(&["daemon", "--dialect", "system", "--crontab", "crontab"]);
    let _daemon = sandbox.daemon_from(command.env("OPEN", "yes").env("TOKEN", "hunter2"));
    sandbox.write("a.toml", "[jobs.a]\ncomm");
    sandbox.run(&["reload"]).expect(78);
    assert_eq!(sandbox.run(&["run", "job"]).expect(0).stdout, "yes:\n");
}
