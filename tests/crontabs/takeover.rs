//! Leaving the crontabs to cron, and taking them over: with Debian's real cron, and a stand-in for systemctl.

use crate::*;

/// As in systemd, stopping cron also kills its jobs, unless the unit is not masked and has `KillMode=process`.
const SYSTEMCTL: &str = r#"#!/bin/sh
echo "$(date -u +%H:%M) $*" >>{dir}/out/systemctl
load_unit() {
    echo KillMode=control-group
    [ -L /etc/systemd/system/cron.service ] ||
        cat /usr/local/lib/systemd/system/cron.service /run/systemd/system/cron.service.d/*.conf
}
reload() { load_unit 2>/dev/null | sed -n s/^KillMode=//p | tail -n 1 >/run/kill-mode; }
kill_tree() { for child in $(cat /proc/$1/task/$1/children); do kill_tree $child; done; kill $1; }
stop() {
    [ ! -e {dir}/stubborn ] || return 0
    if [ $(cat /run/kill-mode) = process ]; then kill $(cat /run/crond.pid); else kill_tree $(cat /run/crond.pid); fi
}
[ -e /run/kill-mode ] || reload
case "$*" in
"enable --now solocron.service")
    solocron daemon --system >>{dir}/out/daemon 2>&1 &
    until solocron status --health; do sleep 0.05; done ;;
"enable solocron.service") ;;
daemon-reload) reload ;;
"show --value --property=KillMode cron.service") cat /run/kill-mode ;;
"stop cron.service") stop ;;
"mask cron.service") ln -s /dev/null /etc/systemd/system/cron.service; reload ;;
"mask --now cron.service") ln -s /dev/null /etc/systemd/system/cron.service; reload; stop ;;
"unmask cron.service") rm -f /etc/systemd/system/cron.service; reload ;;
"start cron.service") cron >/dev/null 2>&1 || kill -0 $(cat /run/crond.pid) ;;
*) exit 1 ;;
esac
"#;

const CRONTAB: &str = "* * * * * root echo $(cat {dir}/minute) ${SOLOCRON_JOB:+solo}cron >>{dir}/out/ticks
@reboot root echo >>{dir}/out/boots
# solocron: name = 'work'
* * * * * root {dir}/work
";

/// A host on which systemd has cron enabled.
fn host(now: &str) -> Option<Machine> {
    let machine = Machine::with_cron(now)?;
    machine.sandbox.script("root/usr/local/bin/systemctl", SYSTEMCTL);
    machine.write("/etc/cron.d/jobs", CRONTAB);
    let units = "mkdir -p /run/systemd/system /etc/systemd/system/multi-user.target.wants /usr/local/lib
        mount -t tmpfs tmpfs /usr/local/lib; install -D /dev/null /usr/local/lib/systemd/system/cron.service
        ln -s /usr/local/lib/systemd/system/cron.service /etc/systemd/system/multi-user.target.wants/";
    machine.sh(units).expect(0);
    Some(machine)
}

/// Moves the clock, and has whichever daemons there are look at it.
fn reach(machine: &Machine, minute: &str) {
    machine.sandbox.write("minute", minute);
    reach_second(machine, &format!("{minute}:05"));
    if machine.cron().is_some() {
        machine.wake_cron();
    }
    if machine.path("/var/lib/solocron").exists() {
        machine.sh("solocron reload").expect(0);
    }
    eventually(minute, || machine.out("ticks").contains(minute));
}

#[test]
fn takeover_and_undo_lose_and_repeat_nothing() {
    let Some(machine) = host("2031-05-05T10:00:01Z") else { return };
    let _cron = machine.start_cron();
    reach(&machine, "10:01");
    machine.sandbox.entered(1);

    let plan = machine.sh("solocron takeover --dry-run").expect(0).stdout;
    for shown in [
        "3 jobs",
        "systemctl enable --now solocron.service",
        "systemctl stop cron.service, leaving its jobs running\n  systemctl mask cron.service",
        "/usr/local/bin/crontab",
    ] {
        assert_has(&plan, shown);
    }
    assert!(machine.out("systemctl").is_empty() && !machine.path("/var/lib/solocron").exists());

    reach_second(&machine, "10:01:05");
    machine.sh("solocron takeover").expect(0);
    assert_eq!((machine.cron(), machine.sh("crontab -l").stderr), (None, "no crontab for root\n".into()));
    reach(&machine, "10:02");
    // Waiting for a skip alone would hide a slot that went wrong: the clock runs on, the next slot is skipped instead,
    // and the only sign is a second tick under the name 10:02.
    let skip = until("an event of work", || machine.sandbox.events().into_iter().find(|event| event["job"] == "work"));
    assert_eq!(skip["event"], "skip", "{skip}");
    assert!(skip["reason"] == "busy" && skip["holder"]["program"] == "work", "{skip}");
    assert_eq!(machine.sh("solocron status --json work").json()[0]["state"], "running");
    assert_has(&machine.sh("solocron status work").stdout, "started by cron");
    machine.sandbox.release();
    eventually("cron's copy to end", || cron_has_no_runs(&machine));
    reach(&machine, "10:03");
    machine.sandbox.first("exit", "work");
    machine.sh("solocron takeover").expect(0);

    reach_second(&machine, "10:03:06");
    machine.sh("solocron takeover --undo").expect(0);
    assert!(machine.jobs_of("root").is_empty() && machine.path("/usr/local/bin/crontab").symlink_metadata().is_err());
    reach(&machine, "10:04");
    assert_eq!(machine.out("ticks"), "10:01 cron\n10:02 solocron\n10:03 solocron\n10:04 cron\n");
    assert_eq!((machine.out("boots").len(), machine.sandbox.overlaps()), (1, 0));
    assert_has(&machine.sh("solocron takeover --undo").expect(0).stdout, "nothing to undo");
}

#[test]
fn takeover_leaves_crons_jobs_running_whatever_the_units_kill_mode() {
    for mode in ["process", "control-group"] {
        let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
        machine.sh(&format!("echo KillMode={mode} >/usr/local/lib/systemd/system/cron.service")).expect(0);
        machine.write("/etc/cron.d/jobs", "@reboot root echo $$ >{dir}/out/pid; exec sleep infinity\n");
        let _cron = machine.start_cron();
        eventually("the job", || machine.out("pid").ends_with('\n'));
        reach_second(&machine, "10:00:05");
        machine.sh("solocron takeover").expect(0);
        assert_eq!(machine.cron(), None);
        machine.sh("grep -q infinity /proc/$(cat out/pid)/cmdline").expect(0);
        assert!(!machine.path("/run/systemd/system/cron.service.d").exists());
    }
}

#[test]
fn takeover_leaves_cron_running_when_stopping_it_would_kill_its_jobs() {
    let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
    let _cron = machine.start_cron();
    let cron = machine.cron();
    machine.sh("systemctl mask cron.service").expect(0);
    assert_has(&machine.sh("solocron takeover").expect(1).stderr, "run `systemctl unmask cron.service`");
    machine.sh("systemctl unmask cron.service").expect(0);

    machine.write("/run/systemd/system/cron.service.d/zzz-last.conf", "KillMode=mixed\n");
    reach_second(&machine, "10:00:05");
    assert_has(&machine.sh("solocron takeover").expect(1).stderr, "a drop-in sets KillMode=mixed");
    assert_eq!(machine.cron(), cron);
    assert_eq!(machine.sh("ls /run/systemd/system/cron.service.d").stdout, "zzz-last.conf\n");
}

fn reach_second(machine: &Machine, time: &str) {
    machine.set_clock(format!("2031-05-05T{time}Z").parse().unwrap());
}

fn cron_has_no_runs(machine: &Machine) -> bool {
    machine.sh("! grep -qs CRO[N] /proc/[0-9]*/cmdline").code == 0
}

#[test]
fn late_in_a_minute_takeover_lets_cron_start_the_next_minutes_jobs() {
    let Some(machine) = host("2031-05-05T10:04:01Z") else { return };
    machine.sandbox.release();
    let _cron = machine.start_cron();
    let _daemon = machine.daemon();
    machine.sandbox.write("minute", "10:05");
    reach_second(&machine, "10:04:57");
    machine.wake_cron();
    machine.sh("solocron takeover").expect(0);
    assert_has(&machine.out("systemctl"), "10:05 stop cron.service");
    eventually("cron's jobs to end", || cron_has_no_runs(&machine));
    machine.sh("solocron reload").expect(0);
    assert_eq!(machine.out("ticks"), "10:05 cron\n");
}

#[test]
fn takeover_changes_nothing_when_a_job_would_be_lost_and_goes_back_when_it_fails() {
    let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
    let _cron = machine.start_cron();
    machine
        .sh(r"printf '@daily root ls /caf\351\n' >/etc/cron.d/latin; echo nonsense >/etc/cron.d/never-ran")
        .expect(0);
    assert_has(&machine.sh("solocron takeover").expect(78).stderr, "nothing is changed");
    assert_has(&machine.by("alice", "solocron takeover").expect(1).stderr, "only root");
    assert_eq!(machine.out("systemctl"), "");
    reach_second(&machine, "10:00:05");
    let failed = machine.sh("rm /etc/cron.d/latin; touch stubborn; solocron takeover").expect(1);
    assert_has(
        &failed.stderr,
        "although systemd was told to stop it\nsolocron: the takeover failed, and has been undone",
    );
    assert!(!machine.path("/etc/systemd/system/cron.service").is_symlink() && machine.jobs_of("root").is_empty());
}

#[track_caller]
fn assert_refused(machine: &Machine, reason: &str) {
    assert_has(&machine.sh("solocron takeover").expect(78).stderr, reason);
    assert!(machine.out("systemctl").is_empty() && !machine.path("/var/lib/solocron").exists());
}

#[test]
fn takeover_leaves_out_a_file_only_if_the_installed_cron_is_known_to() {
    let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
    machine.write("/etc/cron.d/other", "@every 5m root job\n");
    machine.write("/etc/cron.d/jobs.dpkg-old", "@daily root job\n");
    machine.sh("solocron takeover --dry-run").expect(0);
    machine.record_package("cron", "3.0pl1-999");
    assert_refused(&machine, "cron 3.0pl1-999 is newer");
    machine.record_package("cronie", "1.7.2-1");
    assert_refused(&machine, "or remove them: /etc/cron.d/other\n");
    machine.sh("rm /etc/cron.d/other; solocron takeover --dry-run").expect(0);
}

#[test]
fn takeover_refuses_to_drop_a_file_that_cron_runs_under_its_lsb_option() {
    let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
    machine.write("/etc/cron.d/example.org-backup", "@reboot root echo ran >{dir}/out/lsb\n");
    let _cron = machine.sandbox.spawn(&mut machine.command("root", "exec cron -f -l"));
    eventually("cron to run the file", || machine.out("lsb") == "ran\n");
    assert_refused(&machine, "cron runs with -l");
}

#[test]
fn takeover_refuses_when_a_job_that_cron_starts_would_fail_to_start() {
    let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
    machine.spool("gone", "@daily job\n");
    machine.sh("solocron takeover --dry-run").expect(0);
    machine.spool("alice", "HOME=/missing\n@daily job\n");
    assert_refused(&machine, "crontabs/alice:2, which solocron could not start: /missing is not a folder");
}

#[test]
fn takeover_goes_back_when_the_daemon_loads_less_than_the_command_did() {
    let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
    machine.write("/etc/cron.d/quiet", "MAILTO=\n@daily root job\n");
    machine.record_package("cron", "3.0pl1-197");
    let _cron = machine.start_cron();
    // This daemon sees no list of packages, and so reads the file as Debian 12 does.
    let _daemon =
        machine.daemon_from("unshare -m sh -c 'mount -t tmpfs tmpfs /var/lib/dpkg; exec solocron daemon --system'");
    reach_second(&machine, "10:00:05");
    assert_has(&machine.sh("solocron takeover").expect(1).stderr, "has not loaded the job at /etc/cron.d/quiet:2");
    assert!(machine.cron().is_some() && machine.jobs_of("root").is_empty());
}

#[test]
fn undo_reads_a_version_1_record_and_copes_with_cron_being_gone() {
    let Some(machine) = host("2031-05-05T10:00:05Z") else { return };
    machine.write("/var/lib/solocron/takeover.json", include_str!("takeover-1.json"));
    machine
        .sh("rm /usr/local/lib/systemd/system/cron.service; ln -s /dev/null /etc/systemd/system/cron.service")
        .expect(0);
    assert_has(&machine.sh("solocron takeover --undo").expect(0).stdout, "no cron to start");
    assert!(machine.out("systemctl").ends_with(" unmask cron.service\n"));
}

#[test]
fn an_enabled_cron_keeps_the_crontabs_though_it_is_stopped() {
    let Some(machine) = host("2031-05-05T10:00:01Z") else { return };
    let daemon = machine.daemon();
    daemon.await_output("cron.service is enabled, so the host's crontabs are left to it");
    assert_eq!((machine.jobs_of("root").len(), job_stems(&machine.check().expect(0)).len()), (0, 3));
    machine.sh("rm /etc/systemd/system/multi-user.target.wants/cron.service").expect(0);
    eventually("the jobs", || machine.jobs_of("root").len() == 3);
}

#[test]
fn the_crontabs_follow_a_cron_that_is_started_and_stopped_by_hand() {
    let Some(machine) = Machine::with_cron(&jiff::Timestamp::now().to_string()) else { return };
    machine.write("/etc/cron.d/jobs", "@reboot root echo >>{dir}/out/boots\n");
    let stop = || signal(machine.cron().unwrap(), Signal::SIGTERM);
    let mut cron = machine.start_cron();
    eventually("@reboot", || machine.out("boots") == "\n");
    assert_has(&machine.sh("solocron takeover").expect(1).stderr, "not under systemd");
    stop();
    cron.wait();
    let _daemon = machine.daemon();
    assert_eq!(machine.jobs_of("root"), ["echo"]);
    let _cron = machine.start_cron();
    eventually("the job to be left to cron", || machine.jobs_of("root").is_empty());
    stop();
    eventually("the job to be back", || machine.jobs_of("root") == ["echo"]);
    assert!(machine.sandbox.events().is_empty() && machine.out("boots") == "\n");
}

#[test]
fn neither_a_users_program_called_cron_nor_a_containers_cron_is_the_hosts() {
    let Some(machine) = Machine::debian() else { return };
    machine.write("/etc/cron.d/jobs", "@daily root job\n");
    machine.sh("install /bin/sleep out/cron").expect(0);
    let start = |user: &str, text: &str| {
        let process = machine.sandbox.spawn(&mut machine.command(user, text));
        let is_cron = |process: &solocron::sys::proc::Process| process.name == "cron";
        eventually("the process", || solocron::sys::proc::Process::descendants(process.pid(), &[]).iter().any(is_cron));
        process
    };
    let _users = start("alice", "exec out/cron 600");
    let _containers = start("root", "exec unshare -m sh -c 'mount -t tmpfs tmpfs /etc; exec out/cron 600'");
    assert_eq!(problems(&machine.check()), "");
    let _hosts = start("root", "exec out/cron 600");
    assert_has(&problems(&machine.check()), "cron is running (pid ");
}
