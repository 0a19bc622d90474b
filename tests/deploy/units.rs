//! The shipped systemd units, and what the package's scripts do to them. `packaging/trials` boots them.

use std::fs;
use std::path::Path;

use crate::support::*;

const PACKAGING: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/packaging");
const SCOPES: [&str; 2] = ["system", "user"];
const UNITS: [&str; 3] = ["solocron.service", "solocron-runs.service", "solocron-cgroup.service"];

fn text(scope: &str, unit: &str) -> String {
    fs::read_to_string(format!("{PACKAGING}/systemd/{scope}/{unit}")).unwrap()
}

/// The words of every line that sets a key.
fn setting(scope: &str, unit: &str, key: &str) -> Vec<String> {
    let text = text(scope, unit);
    let values = text.lines().filter_map(|line| line.strip_prefix(key)?.strip_prefix('='));
    values.flat_map(str::split_whitespace).map(str::to_owned).collect()
}

#[test]
fn systemd_accepts_every_unit_without_a_warning() {
    if !available("systemd-analyze", Path::new("/usr/bin/systemd-analyze").exists()) {
        return;
    }
    for scope in SCOPES {
        let sandbox = Sandbox::new();
        assert_eq!(fs::read_dir(format!("{PACKAGING}/systemd/{scope}")).unwrap().count(), UNITS.len());
        let units = UNITS.map(|unit| sandbox.write(unit, &text(scope, unit).replace("/usr/bin/solocron", SOLOCRON)));
        let mut verify = sandbox.program("systemd-analyze");
        verify.args([&format!("--{scope}"), "verify", "--man=no"]).args(units).env("XDG_RUNTIME_DIR", sandbox.root());
        // It may also complain of the host's own units.
        let said = Ran::of(&mut verify).expect(0).stderr;
        assert!(!said.contains("solocron"), "{said}");
    }
}

#[test]
fn the_daemon_is_given_a_delegated_cgroup_whose_restart_ends_nothing() {
    for scope in SCOPES {
        let [variable] = &setting(scope, "solocron.service", "Environment")[..] else { panic!("one variable") };
        let parent = variable.strip_prefix("SOLOCRON_CGROUP=../").unwrap();
        assert_eq!(setting(scope, parent, "Delegate"), ["yes"]);
        assert_eq!(setting(scope, "solocron.service", "Wants"), [parent]);
        assert!(setting(scope, "solocron.service", "After").iter().any(|unit| unit == parent));
        // systemd cannot start a main process in a cgroup that has controllers enabled for its children.
        assert!(setting(scope, parent, "ExecStart").is_empty());
        for unit in ["solocron.service", parent] {
            assert_eq!(setting(scope, unit, "KillMode"), ["process"], "{scope} {unit}");
            assert_eq!(setting(scope, unit, "OOMPolicy"), ["continue"], "{scope} {unit}");
        }
    }
}

#[test]
fn a_shutdown_stops_the_daemon_then_the_runs_and_then_their_cgroup() {
    for scope in SCOPES {
        assert!(setting(scope, "solocron.service", "After").iter().any(|unit| unit == "solocron-runs.service"));
        assert_eq!(setting(scope, "solocron-cgroup.service", "Before"), ["solocron-runs.service"]);
    }
}

#[test]
fn an_upgrade_restarts_only_the_daemon_and_a_removal_stops_each_unit_when_that_ends_no_run() {
    let sandbox = Sandbox::new();
    for program in ["solocron", "systemctl", "deb-systemd-helper"] {
        sandbox.script(program, "#!/bin/sh\n");
    }
    sandbox.script("deb-systemd-invoke", "#!/bin/sh\necho \"$*\" >>{dir}/calls\n");
    for (script, arguments, calls) in [
        ("prerm", "upgrade 0.2.0-1", ""),
        ("postrm", "upgrade 0.2.0-1", ""),
        ("postinst", "configure 0.1.0-1", "restart solocron.service\n"),
        ("prerm", "remove", "stop solocron.service solocron-cgroup.service\n"),
        ("postrm", "remove", "stop solocron-runs.service\n"),
    ] {
        let text = fs::read_to_string(format!("{PACKAGING}/deb/{script}")).unwrap();
        sandbox.write(script, &text.replace("/run/systemd/system", "{dir}"));
        // With only the stand-ins on its PATH, the script can do nothing to the host.
        Ran::of(&mut sandbox.shell(&format!(": >calls; PATH={{dir}} /bin/sh {script} {arguments}"))).expect(0);
        assert_eq!(sandbox.read("calls"), calls, "{script} {arguments}");
    }
}
