//! What a host that has moved from cron is told of slots that solocron did not run, or did not finish.

use solocron::sys::proc::Process;

use crate::*;

fn shut_down(mut daemon: Background) {
    let inside = Process::descendants(daemon.pid(), &[]).into_iter().find(|it| it.parent == daemon.pid());
    signal(inside.unwrap().id.pid, Signal::SIGTERM);
    daemon.wait();
}

fn why(machine: &Machine, arguments: &str) -> Value {
    machine.sh(&format!("solocron why --json {arguments}")).expect(0).json().remove(0)
}

#[test]
fn a_slot_from_before_solocron_had_the_crontabs_was_left_to_cron() {
    let Some(machine) = Machine::with_cron("2031-05-05T10:00:30Z") else { return };
    let line = |name: &str| format!("# solocron: name = '{name}'\n0 * * * * root echo {name} >>{{dir}}/out/ran\n");
    machine.write("/etc/cron.d/jobs", &line("backup"));
    let _cron = machine.start_cron();
    let _daemon = machine.daemon();
    machine.set_clock("2031-05-05T11:30:10Z".parse().unwrap());
    signal(machine.cron().unwrap(), Signal::SIGKILL);
    eventually("the crontabs", || machine.sh("solocron reload; solocron status backup").code == 0);
    let ran = machine.out("ran");
    for slot in ["10:00", "11:00"] {
        let answer = why(&machine, &format!("backup --at {slot}"));
        assert_eq!((&answer["cause"], answer["advice"].to_string()), (&"left_to_cron".into(), "[]".into()), "{answer}");
        assert_has(&machine.sh(&format!("solocron run backup --slot {slot}")).expect(75).stderr, "left to cron");
    }
    machine.sh("solocron run backup --missed --since 09:00").expect(0);
    assert_eq!(machine.out("ran"), ran);
    machine.sh("solocron run backup --slot 10:00 --again").expect(0);
    assert_eq!(machine.out("ran"), ran + "backup\n");

    machine.set_clock("2031-05-05T12:30:10Z".parse().unwrap());
    machine.write("/etc/cron.d/new", &line("report"));
    machine.sh("solocron reload").expect(0);
    assert_eq!(why(&machine, "report --at 12:00")["cause"], "table_changed");
}
