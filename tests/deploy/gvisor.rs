//! The daemon under gVisor, whose kernel refuses some flags and calls that Linux accepts.

use std::path::Path;

use crate::host::can_unshare;
use crate::support::*;

const TABLE: &str = r#"
    [jobs.quick]
    schedule = "* * * * * *"
    command = "id -u"
    user = "nobody"
    [jobs.slow]
    schedule = "* * * * * *"
    command = "sleep 1000 &"
    timeout = "1500ms"
"#;

/// gVisor keeps what is written to itself, so the events are read from the console.
const SCRIPT: &str = r#"
    solocron daemon >console 2>&1 &
    for try in $(seq 600); do
        grep -q 'exit  *slow' console && grep -q 'exit  *quick' console && break
        sleep 0.1
    done
    solocron status --health
    kill $!
    wait $!
    echo "status=$?"
    cat console
"#;

#[test]
fn jobs_start_skip_and_time_out_under_gvisor() {
    if !can_unshare() || !available("runsc", Path::new("/usr/bin/runsc").exists()) {
        return;
    }
    let sandbox = Sandbox::with_table(TABLE);
    let mut runsc = sandbox.program("runsc");
    runsc.args([
        "--root",
        &sandbox.fill("{dir}/runsc"),
        "--network=none",
        "--ignore-cgroups",
        "do",
        "sh",
        "-c",
        SCRIPT,
    ]);
    let console = Ran::of(&mut runsc).expect(0).stdout;
    for expected in
        ["stdout: 65534", "exit   quick  success", "skip   slow  still running", "exit   slow  timeout", "status=0"]
    {
        assert!(console.contains(expected), "no `{expected}` in:\n{console}");
    }
}
