//! Which tables root obeys, and what it leaves on disk for others to find.

use crate::host::{Host, TABLE};

const JOB: &str = "[jobs.job]\ncommand = 'echo ran'";

#[test]
fn the_default_table_must_belong_to_root_and_be_writable_by_nobody_else() {
    let Some(host) = Host::with_table(JOB) else { return };
    for (spoil, cause) in [
        ("chown alice $table", "belongs to alice"),
        ("chmod g+w $table", "others can write"),
        ("chmod o+w $table", "others can write"),
        ("install -o alice $table pub/table; ln -sf {dir}/pub/table $table", "belongs to alice"),
        ("rm $table; mkfifo $table", "not a regular file"),
    ] {
        host.ok("root", &format!("set -e; table=/{TABLE}; {spoil}"));
        for command in ["timeout 60 solocron daemon", "solocron run job"] {
            let refused = host.sh("root", command).expect(78);
            assert!(refused.stderr.contains(cause), "{spoil}: {refused:?}");
        }
        std::fs::remove_file(host.path(TABLE)).unwrap();
        host.write(TABLE, JOB);
        assert_eq!(host.ok("root", "solocron run job"), "ran\n");
    }
}

#[test]
fn an_included_file_of_another_user_is_not_obeyed() {
    let Some(host) = Host::with_table(&format!("include = ['jobs.d/*.toml']\n{JOB}")) else { return };
    host.ok("root", "chmod 1777 /etc/solocron/jobs.d");
    let daemon = host.boot();
    host.ok("alice", "printf '[jobs.planted]\\ncommand = \"id\"\\n' >/etc/solocron/jobs.d/planted.toml");
    daemon.await_output("belongs to alice");
    assert_ne!(host.sh("root", "solocron run planted").code, 0);
    assert_eq!(host.ok("root", "solocron run job"), "ran\n");

    host.ok("root", "chown root /etc/solocron/jobs.d/planted.toml; solocron reload; solocron run planted");
}

#[test]
fn a_table_that_the_caller_names_may_belong_to_anyone() {
    let Some(host) = Host::with_table(JOB) else { return };
    host.ok("root", &format!("install -o alice -m 666 /{TABLE} pub/table.toml"));
    assert_eq!(host.ok("root", "solocron run -c pub/table.toml job"), "ran\n");
}

#[test]
fn nothing_in_the_state_folder_is_open_to_others_and_nothing_is_setuid() {
    let Some(host) = Host::with_table(&format!("{JOB}\nuser = 'alice'")) else { return };
    let mut daemon = host.daemon_from(&mut host.command("root", "umask 0; exec solocron daemon"));
    host.ok("alice", "solocron run job && solocron pause job");
    host.ok("root", "umask 0; solocron lock other -- true; solocron history; solocron tidy; true");
    daemon.stop();
    assert!(host.ok("root", "find /var/lib/solocron -type f").lines().count() > 5);
    assert_eq!(host.ok("root", "find /var/lib/solocron -perm /077 -o ! -user root"), "");
    assert_eq!(host.ok("root", "find /var /run bin ! -type d -perm /6000"), "");
    assert_eq!(host.ok("root", "stat -c '%U %a' /run/solocron"), "root 755\n");
}

#[test]
fn a_fallback_state_folder_that_another_user_made_is_refused() {
    let Some(host) = Host::with_table(JOB) else { return };
    host.ok("root", "rmdir /home/bob");
    host.ok("alice", "mkdir -m 777 /dev/shm/solocron-61002");
    let refused = host.sh("bob", "solocron lock x -- echo ran").expect(125);
    assert!(refused.stdout.is_empty() && refused.stderr.contains("belongs to user alice"), "{refused:?}");
    assert_eq!(host.ok("alice", "ls -A /dev/shm/solocron-61002; rmdir /dev/shm/solocron-61002"), "");
    assert_eq!(host.ok("bob", "solocron lock x -- echo ran"), "ran\n");
}
