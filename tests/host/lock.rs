//! `solocron lock`, the guard for any script.

use std::ffi::OsStr;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use crate::*;

#[test]
fn the_status_is_the_commands_or_says_why_there_is_none() {
    let sandbox = Sandbox::new();
    sandbox.write("plain", "not executable");
    sandbox.script("bare", "exit 5");
    for (args, code) in [
        (&["x", "--", "sh", "-c", "exit 3"][..], 3),
        (&["x", "sh", "-c", "kill -9 $$"], 137),
        (&["x", "--", "no-such-program"], 127),
        (&["x", "--", "./plain"], 126),
        (&["x", "--", "./bare"], 5),
        (&["--timeout", "100ms", "x", "--", "sleep", "600"], 124),
        (&["plain/x", "--", "true"], 125),
        (&["not a name", "--", "true"], 2),
        (&["x"], 2),
    ] {
        sandbox.run(&[&["lock"], args].concat()).expect(code);
    }
}

#[test]
fn it_excludes_flock_and_is_excluded_by_it_and_waits_only_when_told() {
    let sandbox = Sandbox::new();
    let holder = sandbox.spawn(&mut sandbox.shell("exec flock x.lock ./work 600"));
    let work = sandbox.entered(1);
    let refusal = sandbox.run(&["lock", "./x.lock", "--", "./work", "0"]).expect(75).stderr;
    assert!(
        refusal.contains(&format!("held by pid={}", holder.pid()))
            && refusal.contains("(work)")
            && !refusal.contains("600"),
        "{refusal}"
    );
    sandbox.run(&["lock", "-n", "-E", "0", "./x.lock", "--", "false"]).expect(0);
    sandbox.run(&["lock", "./x.lock", "-w", "0.2", "--", "true"]).expect(75);
    let mut waiter = sandbox.start(&["lock", "-w", "5m", "./x.lock", "--", "./work"]);
    sandbox.nth(2, "queue", "x");
    sandbox
        .processes()
        .iter()
        .filter(|process| process.parent == work)
        .for_each(|sleep| signal(sleep.id.pid, Signal::SIGKILL));
    signal(work, Signal::SIGKILL);
    sandbox.entered(2);
    Ran::of(&mut sandbox.shell("flock -n x.lock true")).expect(1);
    sandbox.release();
    assert_eq!((waiter.wait(), sandbox.overlaps()), (0, 0));
}

#[test]
fn the_command_keeps_the_callers_input_environment_folder_umask_and_descriptors() {
    let sandbox = Sandbox::new();
    let text = "umask 027; echo input | A=1 solocron lock x -- sh -c 'cat; echo $A; pwd; umask; echo three >&3; printf %s \"$1\" | od -An -tx1' sh \"$1\" 3>&1";
    let ran = Ran::of(sandbox.shell(text).arg("sh").arg(OsStr::from_bytes(b"\xff"))).expect(0);
    assert_eq!((ran.stdout, ran.stderr), (sandbox.fill("input\n1\n{dir}\n0027\nthree\n ff\n"), String::new()));
}

#[test]
fn a_script_can_guard_itself_even_with_a_logger_of_its_own() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "job",
        "#!/bin/bash\nexec > >(cat >>log)\nsolocron lock --held x || exec solocron lock x -- \"$0\" \"$@\"\n./work\n",
    );
    let mut first = sandbox.spawn(&mut sandbox.program("./job"));
    sandbox.entered(1);
    Ran::of(&mut sandbox.program("./job")).expect(75);
    sandbox.run(&["lock", "--held", "x"]).expect(1);
    sandbox.run(&["lock", "y", "--", "solocron", "lock", "--held", "x"]).expect(1);
    sandbox.release();
    assert_eq!(first.wait(), 0);
    sandbox.run(&["lock", "x", "--", "solocron", "lock", "y", "--", "solocron", "lock", "x", "--", "true"]).expect(0);
}

#[test]
fn term_ends_the_whole_command_and_nohup_is_respected() {
    let sandbox = Sandbox::new();
    let mut guard = sandbox.spawn(&mut sandbox.shell("exec nohup solocron lock x -- sh -c './work & wait'"));
    let work = sandbox.entered(1);
    guard.signal(Signal::SIGHUP);
    guard.signal(Signal::SIGUSR1);
    assert_eq!(guard.stop(), 143);
    assert!(!is_alive(work));
}

#[test]
fn on_a_terminal_the_command_has_it_and_decides_what_ctrl_c_means() {
    let sandbox = Sandbox::new();
    if !available("script(1)", Ran::of(&mut sandbox.shell("command -v script")).code == 0) {
        return;
    }
    sandbox.script("ask", "#!/bin/sh\ntrap 'touch caught' INT\ntouch ready\nuntil [ -e caught ]; do sleep 0.05; done\nread -r answer </dev/tty\nexit \"$answer\"\n");
    let mut terminal = sandbox.spawn(
        sandbox.program("script").args(["-qec", "exec solocron lock x -- ./ask", "/dev/null"]).stdin(Stdio::piped()),
    );
    let mut keyboard = terminal.child.stdin.take().unwrap();
    eventually("the command", || sandbox.path("ready").exists());
    keyboard.write_all(b"\x03").unwrap();
    eventually("the interrupt", || sandbox.path("caught").exists());
    keyboard.write_all(b"42\n").unwrap();
    assert_eq!(terminal.wait(), 42);
}

#[test]
fn the_default_state_folder_depends_on_the_uid_alone() {
    if !as_root() {
        return;
    }
    let sandbox = Sandbox::new();
    as_nobody(&sandbox, &[]);
    let script = "mount -t tmpfs none /dev/shm; unset SOLOCRON_STATE_DIR; as='setpriv --reuid=54321 --regid=54321 --clear-groups'
        HOME=/tmp $as ./solocron lock x -- env -i XDG_STATE_HOME=/tmp ./solocron lock x -- true; echo $?
        stat -c %a /dev/shm/solocron-54321; chown 1 /dev/shm/solocron-54321; chmod 777 /dev/shm/solocron-54321
        $as ./solocron lock x -- true; echo $?";
    let ran = Ran::of(sandbox.program("unshare").args(["--mount", "sh", "-c", script]));
    assert!(ran.stdout == "75\n700\n125\n" && ran.stderr.contains("belongs to user"), "{ran:?}");
}
