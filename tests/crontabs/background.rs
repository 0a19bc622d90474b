//! What a crontab line leaves running: which of it counts as the run, and when it piles up.

use crate::*;

fn start(lines: &str) -> (Sandbox, Background) {
    let sandbox = Sandbox::new();
    sandbox.write("crontab", &format!("MAILTO=\"\"\n{lines}"));
    let daemon = sandbox.daemon_from(&mut sandbox.solocron(&["daemon", "--crontab", "crontab"]));
    (sandbox, daemon)
}

#[test]
fn work_in_the_background_and_the_children_of_a_killed_command_keep_the_lock() {
    for command in [
        "cd {dir} && nohup ./work >/dev/null 2>&1 &",
        "bash -c '({dir}/work &)'",
        "{dir}/work & sleep 0.1; kill -9 $$",
        "sh -c '{dir}/work & sleep 0.1; kill -9 $$'; exit",
    ] {
        let (sandbox, _daemon) = start(&format!("# solocron: name = 'job'\n@every 1s {command}\n"));
        sandbox.entered(1);
        sandbox.nth(2, "skip", "job");
        assert_eq!((sandbox.lines("entered").len(), sandbox.all("exit", "job").len()), (1, 0), "{command}");
        sandbox.release();
        sandbox.entered(2);
        assert_eq!(sandbox.overlaps(), 0, "{command}");
    }
}

#[test]
fn watchdogs_run_parts_and_reboot_lines_start_daemons_freely_and_only_a_pile_is_marked() {
    let (sandbox, _daemon) = start(
        "# solocron: name = 'watchdog'\n@every 1s test -e {dir}/up || (touch {dir}/up; sleep 600 &)\n\
         # solocron: name = 'boot'\n@reboot sleep 601 &\n\
         # solocron: name = 'parts'\n@every 1s run-parts {dir}/parts\n",
    );
    sandbox.script("parts/leak", "#!/bin/sh\n{dir}/work >/dev/null 2>&1 &\n");
    let is_piled_up = |exit: &Value| !exit["piled_up"].is_null();
    let pile = until("a pile", || sandbox.all("exit", "parts").into_iter().find(is_piled_up));
    assert!(pile["piled_up"]["program"] == "work" && is_alive(pid(&pile["piled_up"]["pid"])), "{pile}");
    assert_eq!(sandbox.first("exit", "boot")["detached"], 1);
    sandbox.nth(5, "exit", "watchdog");
    assert!(!sandbox.all("exit", "watchdog").iter().any(is_piled_up));
    sandbox.release();
    eventually("the pile to go", || !is_piled_up(&sandbox.next("exit", "parts")));
}

#[test]
fn laravels_scheduler_may_overlap_under_any_shell_and_nothing_else_does() {
    for (command, may_overlap) in [
        ("php /a/artisan schedule:run", true),
        ("docker exec app bash -lc 'php artisan schedule:run -q'", true),
        ("php artisan --env production -q schedule:run", true),
        ("$PHP $ARTISAN schedule:run", true),
        ("php /a/artisan queue:work", false),
        ("/opt/backup.sh; echo schedule:run done", false),
        ("docker exec app bash -c 'php artisan migrate; echo schedule:run'", false),
    ] {
        let lines = format!("SHELL=/usr/local/cpanel/bin/jailshell\n* * * * * {command}\n");
        let (jobs, _) = crate::parser::jobs_of(&[(None, solocron::model::Dialect::User.into(), &lines)]);
        assert_eq!(jobs[0].exclusive_lock().is_none(), may_overlap, "{command}");
    }
}

#[test]
fn leftovers_that_pile_up_are_mailed_once_and_their_end_too() {
    let Some(machine) = Machine::debian() else { return };
    machine.sandbox.script("start-helper", "#!/bin/sh\n{dir}/work >/dev/null 2>&1 &\n");
    machine.write("/etc/cron.d/app", "@daily root {dir}/start-helper\n");
    let _daemon = machine.daemon();
    let run = || machine.sh("solocron run start-helper").expect(0);
    (0..5).for_each(|_| drop(run()));
    let mail = until("the alert", || machine.mails().pop()).replace("=\n", "");
    assert_has(&mail, "leaves more processes behind with each run");
    assert_has(&mail, "piled_up=3Dwork");
    assert_has(&mail, "The job is: start-helper  /etc/cron.d/app:1");
    assert!(!mail.contains("--slot") && mail.matches("/etc/cron.d/app:1").count() == 1, "{mail}");
    machine.sandbox.release();
    eventually("the recovery", || {
        run();
        machine.mails().iter().any(|mail| mail.contains("has recovered"))
    });
    assert_eq!(machine.mails().len(), 2);
}
