//! The state folder through copies, damage, reboots, a full disk and read errors.

use std::fs;
use std::process::Command;

use jiff::Timestamp;
use serde_json::json;

use crate::*;

/// `flag` fails until `ok` exists. Alerts about one job arrive in order, and `alerts` gets the state of each.
const FLAG: &str = r#"[jobs.flag]
command = "test -e ok"
notify = { command = '''grep -o '"state":"[a-z]*' | cut -d '"' -f 4 >>{dir}/alerts''' }
"#;

fn edit_json(sandbox: &Sandbox, name: &str, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_str(&sandbox.read(name)).unwrap();
    edit(&mut value);
    sandbox.write(name, &value.to_string());
}

fn let_slots_pass(count: i64) {
    let until = Timestamp::now().as_second() + count;
    eventually("slots to pass", || Timestamp::now().as_second() > until);
}

/// Makes `flag` fail or succeed, and waits for alert number `count`.
#[track_caller]
fn run_flag(sandbox: &Sandbox, succeeds: bool, count: usize) {
    Ran::of(&mut sandbox.shell(if succeeds { "touch ok" } else { "rm -f ok" })).expect(0);
    sandbox.run(&["run", "flag"]).expect(i32::from(!succeeds));
    eventually("an alert", || sandbox.lines("alerts").len() >= count);
}

/// Stops the daemon once its outbox is empty, and returns all the alerts that have been sent.
fn alerts_at_stop(sandbox: &Sandbox, daemon: &mut Background) -> Vec<String> {
    eventually("an empty outbox", || sandbox.read("state/alerts.json").contains(r#""outbox":[]"#));
    daemon.stop();
    sandbox.lines("alerts")
}

fn strace(sandbox: &Sandbox) -> Option<Command> {
    let works = Command::new("strace").args(["-o", "/dev/null", "true"]).status().is_ok_and(|status| status.success());
    available("strace", works).then(|| sandbox.program("strace"))
}

#[test]
fn a_copy_of_the_state_folder_sends_no_old_alert() {
    for is_from_0_1_0 in [false, true] {
        let sandbox = Sandbox::with_table(FLAG);
        let mut daemon = sandbox.daemon();
        run_flag(&sandbox, false, 1);
        run_flag(&sandbox, true, 2);
        daemon.stop();
        // Whether or not the end of the last delivery was saved in time, it has been made.
        edit_json(&sandbox, "state/alerts.json", |saved| {
            saved["outbox"] = json!([]);
            for position in saved["cursor"].as_object_mut().unwrap().values_mut().filter(|_| is_from_0_1_0) {
                *position = json!({ "file": position["file"], "offset": position["offset"] });
            }
        });
        Ran::of(&mut sandbox.shell("mv state old && cp -a old state")).expect(0);

        let mut daemon = sandbox.daemon();
        eventually("the position to be saved", || sandbox.read("state/alerts.json") != sandbox.read("old/alerts.json"));
        assert_eq!(alerts_at_stop(&sandbox, &mut daemon), ["new", "recovered"]);
    }
}

#[test]
fn a_daemon_that_cannot_read_its_log_is_unhealthy_and_then_misses_and_repeats_no_alert() {
    let sandbox = Sandbox::with_table(FLAG);
    let mut daemon = sandbox.daemon();
    run_flag(&sandbox, false, 1);
    run_flag(&sandbox, true, 2);
    // A link to itself fails every listing, as a lack of descriptors does.
    Ran::of(&mut sandbox.shell("mv state/log away && ln -s log state/log")).expect(0);
    sandbox.run(&["status"]);
    eventually("ill health", || sandbox.run(&["status", "--health"]).stdout.contains("cannot list"));
    Ran::of(&mut sandbox.shell("mkdir other && mv away other/log && ln -sfn ../other/log state/log")).expect(0);
    eventually("health to return", || sandbox.run(&["status", "--health"]).code == 0);
    run_flag(&sandbox, false, 3);
    assert_eq!(alerts_at_stop(&sandbox, &mut daemon), ["new", "recovered", "new"]);
}

#[test]
fn a_damaged_ledger_is_reported_and_rebuilt_from_the_log() {
    let table = every_second("true", "") + "[jobs.boot]\nschedule = '@reboot'\ncommand = 'true'\n";
    for damage in ["", "\0\0\0\0", "null", r#"{"version":1,"cursor":{"#] {
        let sandbox = Sandbox::with_table(&table);
        let mut daemon = sandbox.daemon();
        sandbox.first("exit", "boot");
        sandbox.first("exit", "job");
        daemon.stop();
        sandbox.write("state/ledger.json", damage);
        let_slots_pass(3);
        assert!(sandbox.run(&["status"]).stdout.contains("ledger.json"));

        let mut daemon = sandbox.daemon();
        daemon.await_output("ledger.json");
        assert!(sandbox.first("missed", "job")["uncertain"].is_null());
        sandbox.next("exit", "job");
        daemon.stop();
        assert_each_slot_once(&sandbox);
        assert_eq!(sandbox.events().iter().filter(|event| event["job"] == "boot").count(), 2);
    }
}

#[test]
fn damaged_alerts_are_reported_and_start_afresh_with_no_old_alert() {
    let sandbox = Sandbox::with_table(FLAG);
    let mut daemon = sandbox.daemon();
    run_flag(&sandbox, false, 1);
    run_flag(&sandbox, true, 2);
    daemon.stop();
    sandbox.write("state/alerts.json", "");
    let mut daemon = sandbox.daemon();
    daemon.await_output("alerts.json");
    run_flag(&sandbox, false, 3);
    assert_eq!(alerts_at_stop(&sandbox, &mut daemon), ["new", "recovered", "new"]);
}

#[test]
fn damaged_pauses_never_mean_that_nothing_is_paused() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    for damage in ["", "\0\0\0\0", "null", "{}"] {
        sandbox.write("state/pauses.json", damage);
        let mut daemon = sandbox.start(&["daemon"]);
        assert!(daemon.wait() != 0 && daemon.output().contains("pauses.json"), "{}", daemon.output());
        for command in [&["status"][..], &["pause", "job"]] {
            assert!(sandbox.run(command).expect(1).stderr.contains("pauses.json"));
        }
    }
    assert!(sandbox.events().is_empty());
}

#[test]
fn a_pause_is_synced_with_its_folder_before_the_command_returns() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    let Some(mut strace) = strace(&sandbox) else { return };
    let calls = "trace=fsync,fdatasync,rename,renameat,renameat2";
    Ran::of(strace.args(["-fy", "-o", "calls", "-e", calls, SOLOCRON, "pause", "job"])).expect(0);
    let calls = sandbox.lines("calls");
    let find = |call: &str, part: &str| calls.iter().position(|line| line.contains(call) && line.contains(part));
    let order = [find("sync(", "pauses.json."), find("rename", "pauses.json\""), find("fsync(", "/state>")];
    assert!(order[0].is_some() && order.is_sorted(), "{calls:#?}");
}

#[test]
fn the_log_and_its_folder_are_synced_before_a_position_in_it_is_saved() {
    let sandbox = Sandbox::with_table(&on_request("true", ""));
    let Some(mut strace) = strace(&sandbox) else { return };
    sandbox.run(&["run", "job"]).expect(0);
    let calls = "trace=fsync,fdatasync,rename,renameat,renameat2";
    let _daemon = sandbox.daemon_from(strace.args(["-fy", "-o", "calls", "-e", calls, SOLOCRON, "daemon"]));
    eventually("the ledger to be saved", || sandbox.read("calls").contains("ledger.json\""));
    let calls = sandbox.lines("calls");
    let find = |call: &str, part: &str| calls.iter().position(|line| line.contains(call) && line.contains(part));
    let order = [
        find("sync(", "/log/events."),
        find("fsync(", "/state/log>"),
        find("sync(", "ledger.json."),
        find("rename", "ledger.json\""),
    ];
    assert!(order[0].is_some() && order.is_sorted(), "{calls:#?}");

    let syncs = || sandbox.lines("calls").iter().filter(|line| line.contains("/log/events.")).count();
    let before = syncs();
    sandbox.run(&["run", "job"]).expect(0);
    eventually("the new events to be synced", || syncs() > before);
}

/// Writes the ledger of a daemon that was last heard of in another boot, a minute before this one began. Returns a
/// slot from that minute.
fn ledger_of_an_earlier_boot(sandbox: &Sandbox, stop: impl FnOnce(&mut Background)) -> Timestamp {
    stop(&mut sandbox.daemon());
    eventually("its runners to end", || sandbox.processes().is_empty());
    let booted = (Timestamp::now() - solocron::sys::clock::uptime()).as_second();
    let [through, slot] = [60, 30].map(|before| Timestamp::from_second(booted - before).unwrap());
    fs::remove_dir_all(sandbox.path("state/log")).unwrap();
    edit_json(sandbox, "state/ledger.json", |saved| {
        let ledger = &mut saved["ledger"];
        ledger["boot"] = json!(ledger["boot"].as_u64().unwrap() ^ 1);
        ledger["clock"] = json!(through);
        ledger["accounts"]["job"]["slots"]["since"] = json!(through);
        ledger["accounts"]["job"]["slots"]["through"] = json!(through);
    });
    slot
}

fn why(sandbox: &Sandbox, slot: Timestamp) -> Value {
    sandbox.run(&["why", "job", "--json", "--at", &slot.to_string()]).expect(0).json().remove(0)
}

#[test]
fn after_a_crash_and_a_reboot_slots_up_to_the_boot_may_have_run() {
    let sandbox = Sandbox::with_table(&every_second("true", "notify = { command = 'cat >>{dir}/alert' }"));
    let slot = ledger_of_an_earlier_boot(&sandbox, Background::kill);
    assert_eq!(why(&sandbox, slot)["cause"], "uncertain");

    let daemon = sandbox.daemon();
    let (before, after) = (sandbox.first("missed", "job"), sandbox.nth(2, "missed", "job"));
    assert!(before["uncertain"] == true && after["uncertain"].is_null(), "{before} {after}");
    assert!((time(&before["first"])..time(&before["last"])).contains(&slot));
    assert_eq!(time(&before["last"]).as_second() + 1, time(&after["first"]).as_second());
    let answer = why(&sandbox, slot);
    assert!(answer["cause"] == "uncertain" && answer["explanation"].to_string().contains("may have run"), "{answer}");
    assert!(answer["advice"][0].as_str().unwrap().starts_with("Check whether its work was done"), "{answer}");
    daemon.await_output("may have run");
    eventually("the alert", || sandbox.read("alert").contains("may have run"));
}

#[test]
fn after_a_shutdown_and_a_reboot_slots_are_plainly_missed() {
    let sandbox = Sandbox::with_table(&every_second("true", ""));
    let slot = ledger_of_an_earlier_boot(&sandbox, |daemon| assert_eq!(daemon.stop(), 0));
    assert_eq!(why(&sandbox, slot)["cause"], "daemon_down");
    let _daemon = sandbox.daemon();
    let missed = sandbox.first("missed", "job");
    assert!(missed["uncertain"].is_null() && time(&missed["first"]) < slot, "{missed}");
}

#[test]
fn slots_that_ran_while_the_disk_was_full_are_not_later_called_plainly_missed() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::with_table(&every_second("echo $SOLOCRON_SLOT >>{dir}/ran", ""));
    // The log is padded to the end of its page, where it would otherwise still have room.
    let script = r#"mkdir state; mount -t tmpfs -o size=1m,nr_inodes=100 none state
        await() { until eval "$1"; do sleep 0.05; done; }
        runs() { await "[ \$(wc -l <ran) -ge $(($(wc -l <ran) + $1)) ]"; }
        touch ran; solocron daemon & runs 1; kill $!; wait
        for log in state/log/events.*; do printf "%$((4095 - $(wc -c <$log) % 4096))s\n" >>$log; done
        head -c 2M /dev/zero >state/filler; for name in $(seq 100); do touch state/filler$name; done 2>/dev/null
        solocron daemon & runs 4; kill $!; wait
        rm state/filler*
        solocron daemon & runs 1; kill $!; wait
        solocron history --json -n 1000 >events"#;
    assert_eq!(sandbox.spawn(sandbox.program("unshare").args(["--mount", "sh", "-c", script])).wait(), 0);
    let events: Vec<Value> = sandbox.lines("events").iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    let ran: Vec<Timestamp> = sandbox.lines("ran").iter().map(|slot| slot.parse().unwrap()).collect();
    let has_run =
        |missed: &&Value| ran.iter().any(|slot| (time(&missed["first"])..=time(&missed["last"])).contains(slot));
    let missed: Vec<&Value> = events.iter().filter(|event| event["event"] == "missed").filter(has_run).collect();
    assert!(!missed.is_empty() && missed.iter().all(|missed| missed["uncertain"] == true), "{events:#?}");
}

#[test]
fn a_job_is_either_refused_with_its_place_or_small_enough_to_start() {
    let variable = |length: usize| format!("env.BIG = '{}'", "x".repeat(length - "BIG=".len()));
    let stdin = |length: usize| format!("stdin = '{}'", "x".repeat(length));
    let sandbox = Sandbox::new();
    for (keys, limit) in [
        (stdin(1 << 20), "1 MiB"),
        (format!("stdin = \"{}\"", "\\n".repeat(600_000)), "1 MiB"),
        (variable(128 << 10), "128 KiB"),
        (format!("notify = {{ command = '{}' }}", "x".repeat(128 << 10)), "128 KiB"),
    ] {
        sandbox.table(&format!("\n{}", on_request("true", &keys)));
        let ran = sandbox.run(&["check"]);
        let said = ran.stdout + &ran.stderr;
        assert!(ran.code != 0 && said.contains("table.toml:2") && said.contains(limit), "{said:.500}");
    }
    let crontab = sandbox.write("crontab", &format!("BIG={}\n@daily true\n", "x".repeat(128 << 10)));
    let ran = sandbox.run(&["check", "--crontab", crontab.to_str().unwrap()]);
    assert!(ran.code != 0 && (ran.stdout + &ran.stderr).contains("crontab:"));

    sandbox.table(&on_request("wc -c; echo ${#BIG}", &format!("{}\n{}", stdin(900_000), variable((128 << 10) - 1))));
    let _daemon = sandbox.daemon();
    assert_eq!(sandbox.run(&["run", "job"]).expect(0).stdout, "900000\n131067\n");
}
