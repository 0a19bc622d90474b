//! A host of the test's own: a mount namespace with its own accounts, `/etc`, `/run`, `/var` and `/home`.

use std::ops::Deref;
use std::os::unix::fs::symlink;
use std::process::Command;

use crate::support::*;

pub const ALICE: u32 = 61001;
pub const TABLE: &str = "etc/solocron/solocron.toml";

const PASSWD: &str = "root:x:0:0::/root:/bin/sh
alice:x:61001:61001::/home/alice:/bin/sh
bob:x:61002:61002::/home/bob:/bin/sh
";
const GROUP: &str = "root:x:0:
wheel:x:61010:root
alice:x:61001:
bob:x:61002:
team:x:61020:alice
";

/// The program is mounted at `bin/`, since other users may have no way into the folder that it was built in.
/// A lock is known by its real path, and these hosts see each other's processes, so each has its own for `/var/lib`.
const SETUP: &str = r#"
set -e
umask 022
mkdir -p bin run lib var/tmp home/alice home/bob etc/solocron/jobs.d
ln -s "$PWD/lib" var/lib
mkdir -m 1777 shm pub
chown 61001:61001 home/alice
chown 61002:61002 home/bob
chmod 700 home/*
for kept in alternatives ld.so.cache; do [ ! -e /etc/$kept ] || cp -a /etc/$kept etc/; done
: >bin/solocron
mount --bind "$0" bin/solocron
for folder in run var home etc; do mount -n --bind $folder /$folder; done
mount -n --bind shm /dev/shm
echo ready
exec sleep infinity
"#;

/// The sandbox's `etc/`, `run/`, `var/` and `home/` are the host's, and anyone may write to its `pub/`.
pub struct Host {
    namespace: Background,
    sandbox: Sandbox,
}

impl Deref for Host {
    type Target = Sandbox;

    fn deref(&self) -> &Sandbox {
        &self.sandbox
    }
}

/// Whether this process may mount file systems, which root in a container may not.
pub fn can_unshare() -> bool {
    as_root() && available("namespaces", Ran::of(Command::new("unshare").args(["--mount", "true"])).code == 0)
}

impl Host {
    /// A host with root's table in its usual place, or None where the test cannot run.
    pub fn with_table(table: &str) -> Option<Self> {
        if !can_unshare() {
            return None;
        }
        let sandbox = Sandbox::new();
        sandbox.write("etc/passwd", PASSWD);
        sandbox.write("etc/group", GROUP);
        sandbox.write(TABLE, table);
        symlink("var/lib/solocron", sandbox.path("state")).unwrap();
        let namespace = sandbox.spawn(sandbox.program("unshare").args(["--mount", "sh", "-c", SETUP, SOLOCRON]));
        namespace.await_output("ready");
        Some(Self { namespace, sandbox })
    }

    /// A shell command as a user of this host, with that user's default table and state folder.
    pub fn command(&self, user: &str, text: &str) -> Command {
        let mut command = self.program("nsenter");
        command.args(["--mount", "--wd", "--target", &self.namespace.pid().to_string()]);
        command.args(["setpriv", "--reuid", user, "--regid", user, "--init-groups", "sh", "-c", &self.fill(text)]);
        command.env_remove("SOLOCRON_STATE_DIR").env_remove("XDG_CONFIG_HOME");
        command.env("PATH", self.fill("{dir}/bin:/usr/sbin:/usr/bin:/sbin:/bin"));
        command
    }

    pub fn sh(&self, user: &str, text: &str) -> Ran {
        Ran::of(&mut self.command(user, text))
    }

    /// The output of a command that must succeed.
    #[track_caller]
    pub fn ok(&self, user: &str, text: &str) -> String {
        self.sh(user, text).expect(0).stdout
    }

    /// Starts root's daemon.
    pub fn boot(&self) -> Background {
        self.daemon_from(&mut self.command("root", "exec solocron daemon"))
    }
}
