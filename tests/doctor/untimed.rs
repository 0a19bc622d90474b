//! What `check`, `next`, `doctor` and `verify` say of workers, and of jobs that run after others.

use crate::host::Host;
use crate::support::*;

const TABLE: &str = "[pools]\nheavy = 1\n[defaults]\nsuccess_codes = [24]\npool = 'heavy'\n\
                     [jobs.export]\nschedule = '@daily'\ncommand = 'true'\n\
                     [jobs.upload]\nafter = 'export'\ncommand = 'sleep 1'\n\
                     [jobs.worker]\nschedule = '@always'\ncommand = 'sleep 2'\n";

#[test]
fn check_and_next_say_how_they_are_started() {
    let sandbox = Sandbox::with_table(TABLE);
    let checked = sandbox.run(&["check"]).expect(0);
    assert!(checked.stdout.contains("upload  after export\nworker  always\n"), "{}", checked.stdout);
    assert_eq!(checked.stderr, "");
    let lines = sandbox.run(&["check", "--json"]).expect(0).json();
    assert!(lines[1]["after"][0] == "export" && lines[2]["always"] == true, "{lines:?}");
    for (job, reason) in [("upload", "upload runs after export"), ("worker", "worker runs always")] {
        let next = sandbox.run(&["next", job]).expect(0);
        assert!(next.stdout.is_empty() && next.stderr.contains(reason), "{}", next.stderr);
    }
}

#[test]
fn verify_is_not_misled_by_their_keys() {
    let sandbox = Sandbox::with_table(TABLE);
    for job in ["upload", "worker"] {
        assert_eq!(sandbox.run(&["verify", job]).expect(0).stdout.lines().count(), 5);
    }
}

#[test]
fn doctor_finds_a_crontab_line_that_does_the_same_work() {
    for (key, place) in [("after = 'export'", "job sync, after export"), ("schedule = '@always'", "job sync, always")] {
        let host = Host::new();
        host.table(&format!("{TABLE}[jobs.sync]\n{key}\ncommand = '/opt/sync'\n")).finds(&[]);
        let found = host.cron_d("0 3 * * * root /opt/sync").finds(&["duplicate_trigger"])[0].to_string();
        assert!(found.contains(place) && found.contains("keeps no fixed time"), "{found}");
    }
}
