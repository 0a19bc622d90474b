//! Saving the table is all it takes to change it, and no edit stops the schedule.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;

use crate::*;

fn named(name: &str) -> String {
    format!("[jobs.{name}]\ncommand = 'true'\n")
}

#[test]
fn saves_by_rename_and_in_place_are_picked_up_again_and_again_and_lose_no_slot() {
    let mut text = every_second("true", "");
    let sandbox = Sandbox::with_table(&text);
    let mut daemon = sandbox.daemon();
    for (index, how) in ["rename", "in place", "delete and create"].repeat(2).into_iter().enumerate() {
        text += &named(&format!("new{index}"));
        match how {
            "rename" => sandbox.table(&text),
            "in place" => drop(sandbox.write("table.toml", &text)),
            _ => drop((fs::remove_file(sandbox.path("table.toml")), sandbox.write("table.toml", &text))),
        }
        daemon.await_output(&format!("added new{index}"));
    }
    sandbox.table(&text.replace("new0", "other").replace("new1]", "new1]\nnice = 1"));
    daemon.await_output("added other; changed new1; removed new0");
    sandbox.next("exit", "job");
    assert_eq!(daemon.stop(), 0);
    assert_each_slot_once(&sandbox);
}

#[test]
fn kubernetes_swaps_of_a_linked_folder_are_picked_up_again_and_again() {
    let sandbox = Sandbox::new();
    let swap = |version: usize| {
        sandbox.write(
            &format!("map/..v{version}/table.toml"),
            &(0..=version).map(|index| named(&format!("v{index}"))).collect::<String>(),
        );
        symlink(format!("..v{version}"), sandbox.path("map/..data_tmp")).unwrap();
        fs::rename(sandbox.path("map/..data_tmp"), sandbox.path("map/..data")).unwrap();
        let _ = fs::remove_dir_all(sandbox.path(&format!("map/..v{}", version.wrapping_sub(1))));
    };
    swap(0);
    symlink("..data/table.toml", sandbox.path("map/table.toml")).unwrap();
    let daemon = sandbox.daemon_from(&mut sandbox.solocron(&["daemon", "-c", "map/table.toml"]));
    for version in 1..4 {
        swap(version);
        daemon.await_output(&format!("added v{version}"));
    }
}

#[test]
fn a_half_written_file_drops_no_job() {
    let sandbox = Sandbox::with_table(&(named("first") + &every_second("true", "")));
    let daemon = sandbox.daemon();
    let mut file = File::create(sandbox.path("table.toml")).unwrap();
    file.write_all(named("first").as_bytes()).unwrap();
    sandbox.nth(sandbox.all("exit", "job").len() + 4, "exit", "job");
    file.write_all((every_second("true", "") + &named("last")).as_bytes()).unwrap();
    drop(file);
    daemon.await_output("added last");
    assert!(!daemon.output().contains("removed"));
}

#[test]
fn a_bad_edit_keeps_the_last_good_table_and_says_why_until_it_is_fixed() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    let daemon = sandbox.daemon();
    sandbox.table(&every_second("true", "timeout = 30"));
    daemon.await_output("table.toml:4: `30` has no unit");
    sandbox.next("exit", "job");
    assert!(sandbox.run(&["status"]).expect(0).stdout.contains("has no unit"));
    assert!(sandbox.run(&["reload"]).expect(78).stderr.contains("has no unit"));
    fs::remove_file(sandbox.path("table.toml")).unwrap();
    daemon.await_output("there is no table here");
    sandbox.next("exit", "job");
    sandbox.table(&every_second("true", ""));
    daemon.await_output("reloaded: 1 job, none changed");
    assert!(!sandbox.run(&["status"]).stdout.contains("table.toml"));
}

#[test]
fn a_bad_main_table_is_fatal_and_a_bad_included_file_costs_only_itself() {
    let sandbox = Sandbox::with_table(&(every_second("touch ran", "") + "[jobs.bad]"));
    assert!(sandbox.run(&["daemon"]).expect(78).stderr.contains("has no command"));
    assert!(!sandbox.path("ran").exists() && !sandbox.path("state").exists());

    sandbox.table("include = 'jobs.d/*.toml'");
    let daemon = sandbox.daemon();
    sandbox.write("jobs.d/bad.toml", "[jobs.bad]");
    sandbox.write("jobs.d/good.toml", &every_second("true", ""));
    daemon.await_output("bad.toml:1: job `bad` has no command");
    sandbox.first("exit", "job");
    sandbox.write("jobs.d/good.toml", "[jobs.job");
    sandbox.write("jobs.d/bad.toml", &named("fixed"));
    daemon.await_output("added fixed");
    sandbox.next("exit", "job");
    drop(daemon);

    let daemon = sandbox.daemon();
    daemon.await_output("good.toml:1");
    sandbox.run(&["run", "fixed"]).expect(0);
    sandbox.run(&["check"]).expect(78);
}

#[test]
fn hup_and_usr2_reload() {
    let sandbox = Sandbox::with_table("");
    let daemon = sandbox.daemon();
    for (count, signal) in [(1, Signal::SIGHUP), (2, Signal::SIGUSR2)] {
        daemon.signal(signal);
        eventually("the reload", || daemon.output().matches("reloaded").count() == count);
    }
}

#[test]
fn a_second_daemon_exits_and_names_the_first_also_after_the_state_folder_was_deleted() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    let daemon = sandbox.daemon();
    sandbox.run(&["pause", "job"]).expect(0);
    for round in 1..=2 {
        assert!(sandbox.run(&["daemon"]).expect(1).stderr.contains(&format!("pid {}", daemon.pid())));
        fs::rename(sandbox.path("state"), sandbox.path(&format!("gone{round}"))).unwrap();
        eventually("the folder to be made again", || sandbox.read("state/pauses.json").contains("job"));
        sandbox.run(&["status", "--health"]).expect(0);
    }
}

#[test]
fn a_newer_tzdata_on_the_host_is_taken_up_without_a_restart() {
    if !as_root() || !available("tzdata", fs::exists("/usr/share/zoneinfo/Asia/Tokyo").unwrap()) {
        return;
    }
    let sandbox = Sandbox::with_table(&on_request("true", "schedule = '0 0 0 1 1 * 2099'\ntimezone = 'Europe/Berlin'"));
    sandbox.write("zones/Europe/.keep", "");
    fs::copy("/usr/share/zoneinfo/Asia/Tokyo", sandbox.path("zones/Europe/Berlin")).unwrap();
    let script = "mount --bind zones /usr/share/zoneinfo; exec solocron daemon";
    let daemon = sandbox.daemon_from(sandbox.program("unshare").args(["--mount", "sh", "-c", script]));
    let next = || sandbox.run(&["status", "--json"]).json()[0]["next"].clone();
    assert_eq!(next(), "2098-12-31T23:00:00Z");
    sandbox.write("zones/tzdata.zi", "# version 2098a\n");
    daemon.await_output("changed job");
    assert_eq!(next(), "2098-12-31T15:00:00Z");
}

#[test]
fn an_edit_during_a_shutdown_does_not_keep_the_daemon_from_waiting_for_its_runs() {
    let slow = "[jobs.a]\nschedule = '@reboot'\ncommand = '{dir}/work'\nshutdown_wait = 'forever'\n";
    // The second job is removed while its slot is still ahead.
    let slot = jiff::Timestamp::now() + jiff::SignedDuration::from_secs(6);
    let schedule = format!("{} * * * * *", slot.strftime("%S"));
    let sandbox = Sandbox::with_table(&format!("{slow}[jobs.b]\nschedule = '{schedule}'\ncommand = 'true'\n"));
    let mut daemon = sandbox.daemon();
    sandbox.entered(1);
    daemon.signal(Signal::SIGTERM);
    daemon.await_output("starting nothing new");
    sandbox.table(slow);
    sandbox.run(&["reload"]).expect(0);
    eventually("the slot to pass", || jiff::Timestamp::now() > slot);
    sandbox.release();
    assert_eq!(daemon.wait(), 0);
    assert_eq!(sandbox.first("exit", "a")["outcome"], "success");
}

#[test]
fn an_edit_of_the_pools_alone_is_put_in_force() {
    let sandbox = Sandbox::with_table("[pools]\nheavy = 1\n");
    let daemon = sandbox.daemon();
    sandbox.table("[pools]\nheavy = 2\n");
    daemon.await_output("changed [pools]");
    // The next reload compares with the table that the engine has.
    let again = sandbox.run(&["reload"]).expect(0);
    assert!((again.stdout + &again.stderr).contains("none changed"));
}
