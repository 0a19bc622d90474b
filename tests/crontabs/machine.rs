//! A host of a test's own: mount and PID namespaces with a private /etc, /run, spool, state folder and accounts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use jiff::Timestamp;
use solocron::sys::proc::Process;

use crate::*;

const PASSWD: &str = "root:x:0:0::{dir}/home/root:/bin/bash
alice:x:4001:4001::{dir}/home/alice:/bin/bash
bob:x:4002:4002::{dir}/home/bob:/bin/sh
gone:x:4003:4003::{dir}/home/gone:/bin/sh
";
const GROUP: &str = "root:x:0:\ncrontab:x:4000:\nalice:x:4001:\nbob:x:4002:\ngone:x:4003:\nstaff:x:4010:alice\n";
/// The account `gone` has expired.
const SHADOW: &str = "root:*:19000::::::\nalice:*:19000::::::\nbob:*:19000::::::\ngone:*:19000:::::1:\n";
const USERS: [(&str, u32); 4] = [("root", 0), ("alice", 4001), ("bob", 4002), ("gone", 4003)];

/// /dev/shm is private because libfaketime makes files there that are named after the PID, and exits if the name is
/// taken. Each machine has the same small PIDs, so a command would now and then fail for another test's file.
const BOOT: &str = r#"set -e
cd {dir}/root
mkdir -p etc/cron.d run var/spool var/lib usr/local/bin usr/sbin
for kept in ld.so.cache alternatives login.defs; do cp -a /etc/$kept etc/ 2>/dev/null || true; done
touch usr/local/bin/solocron
mount --bind "$1" usr/local/bin/solocron
mount -t overlay overlay -o lowerdir={dir}/root/usr/sbin:/usr/sbin /usr/sbin
for folder in usr/local/bin var/spool var/lib run etc; do mount -n --rbind $folder /$folder; done
mount -n -t tmpfs tmpfs /dev/shm
[ ! -e /usr/bin/crontab ] || mount -n --bind /bin/false /usr/bin/crontab
touch {dir}/booted
exec sleep infinity
"#;

/// Keeps each mail in a file, with its arguments and the sender's name in front.
const SENDMAIL: &str =
    "#!/bin/sh\n{ echo \"$(id -un): $*\"; cat; } >{dir}/out/draft.$$; mv {dir}/out/draft.$$ {dir}/out/mail.$$\n";

pub struct Machine {
    _namespaces: Background,
    pub sandbox: Sandbox,
    init: i32,
    faketime: Option<PathBuf>,
}

/// A cron that is run beside solocron, from Debian's packages. They are unpacked and not installed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Original {
    Debian12,
    Debian13,
    Cronie,
    Busybox,
}

impl Original {
    pub const DEBIAN: [Self; 2] = [Self::Debian12, Self::Debian13];

    /// The folder in which each package of its release has one.
    fn packages(self) -> Option<&'static Path> {
        static FOLDERS: [OnceLock<Option<PathBuf>>; 2] = [OnceLock::new(), OnceLock::new()];
        let (at, release, packages) = match self {
            Self::Debian12 => (0, "bookworm", "cron"),
            _ => (1, "trixie", "cron cronie libc6 busybox-static"),
        };
        let unpack = || {
            let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("crons-{release}"));
            let mut fetch = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/crontabs/fetch"));
            let fetched = Ran::of(fetch.arg(&folder).arg(release).args(packages.split(' ')));
            eprint!("{}", fetched.stderr);
            (fetched.code == 0).then_some(folder)
        };
        FOLDERS[at].get_or_init(unpack).as_deref()
    }

    /// Shell text that puts it in a machine's files. `$0` is the folder of the packages.
    fn installation(self) -> &'static str {
        match self {
            Self::Debian12 | Self::Debian13 => {
                r#"cp "$0/cron/etc/pam.d/cron" root/etc/pam.d/; install "$0/cron/usr/sbin/cron" root/usr/sbin/
                install -m 2755 -g 4000 "$0/cron/usr/bin/crontab" root/usr/sbin/debian-crontab"#
            }
            // It needs its release's C library. The loader is copied, so that the process has the program's name.
            Self::Cronie => {
                r##"cp "$0/cronie/etc/pam.d/cronie" root/etc/pam.d/; mkdir loader; libraries=$(echo "$0"/libc6/usr/lib/*-linux-gnu)
                for program in sbin/crond bin/cronnext; do
                    name=${program#*/}; cp "$libraries"/ld-linux*.so.? loader/$name
                    echo "#!/bin/sh
                    exec $PWD/loader/$name --library-path $libraries $0/cronie/usr/$program \"\$@\"" >root/usr/sbin/$name
                    chmod 755 root/usr/sbin/$name
                done"##
            }
            Self::Busybox => {
                r#"install "$0/busybox-static/usr/bin/busybox" root/usr/sbin/crond; echo 3.22 >root/etc/alpine-release"#
            }
        }
    }
}

impl Machine {
    /// A host with no marks of any distribution, whose crontabs are therefore read as cronie reads them.
    pub fn plain() -> Option<Self> {
        Self::boot(|_| {})
    }

    pub fn debian() -> Option<Self> {
        Self::plain().inspect(|machine| machine.write("/etc/debian_version", "12\n"))
    }

    /// A host with that cron in /usr/sbin. Debian's crontab(1) is there as `debian-crontab`.
    pub fn with(original: Original) -> Option<Self> {
        if !as_root() || !available("Debian's packages of crons", original.packages().is_some()) {
            return None;
        }
        let packages = original.packages()?;
        let machine = Self::boot(|sandbox| {
            let prepare =
                "set -e; mkdir -p root/etc; cp -a /etc/pam.d /etc/security root/etc/; rm -f root/etc/pam.d/cron*
                install -d -m 1730 -g 4000 root/var/spool/cron/crontabs";
            Ran::of(sandbox.shell(&format!("{prepare}\n{}", original.installation())).arg(packages)).expect(0);
            // It fails in many containers.
            Ran::of(&mut sandbox.shell("sed -i /pam_loginuid/d root/etc/pam.d/*")).expect(0);
        })?;
        if Original::DEBIAN.contains(&original) {
            machine.write("/etc/debian_version", if original == Original::Debian12 { "12\n" } else { "13\n" });
            let control = fs::read_to_string(packages.join("cron/DEBIAN/control")).unwrap();
            machine.record_package("cron", control.lines().find_map(|line| line.strip_prefix("Version: ")).unwrap());
        }
        Some(machine)
    }

    /// The same with a clock that the test sets.
    pub fn with_clock(original: Original, now: &str) -> Option<Self> {
        let faketime = faketime();
        let mut machine = Self::with(original).filter(|_| available("libfaketime", faketime.is_some()))?;
        machine.faketime = faketime;
        machine.set_clock(now.parse().unwrap());
        Some(machine)
    }

    pub fn with_cron(now: &str) -> Option<Self> {
        Self::with_clock(Original::Debian12, now)
    }

    /// Links these names to solocron, ahead of any other program in `PATH`.
    pub fn link(&self, names: &str) {
        self.sh(&format!("for name in {names}; do ln -sf solocron /usr/local/bin/$name; done")).expect(0);
    }

    fn boot(prepare: impl FnOnce(&Sandbox)) -> Option<Self> {
        let unshares = || {
            Command::new("unshare").args(["-mpf", "--mount-proc", "true"]).status().is_ok_and(|ended| ended.success())
        };
        if !as_root() || !available("mount and PID namespaces", unshares()) {
            return None;
        }
        let sandbox = Sandbox::new();
        sandbox.script("root/usr/sbin/sendmail", SENDMAIL);
        prepare(&sandbox);
        for (name, text) in
            [("passwd", PASSWD), ("group", GROUP), ("shadow", SHADOW), ("nsswitch.conf", "passwd: files\n")]
        {
            sandbox.write(&format!("root/etc/{name}"), text);
        }
        for (user, id) in USERS {
            fs::create_dir_all(sandbox.path("home").join(user)).unwrap();
            chown(sandbox.path("home").join(user), Some(id), Some(id)).unwrap();
        }
        fs::create_dir(sandbox.path("out")).unwrap();
        fs::set_permissions(sandbox.path("out"), Permissions::from_mode(0o1777)).unwrap();
        symlink("root/var/lib/solocron", sandbox.path("state")).unwrap();
        let mut command = sandbox.program("unshare");
        command.args(["-mpf", "--mount-proc", "--kill-child", "sh", "-c", &sandbox.fill(BOOT), "sh", SOLOCRON]);
        let mut namespaces = sandbox.spawn(&mut command);
        eventually("the namespaces", || {
            assert!(namespaces.child.try_wait().unwrap().is_none(), "{}", namespaces.output());
            sandbox.path("booted").exists()
        });
        let init = Process::descendants(namespaces.pid(), &[])[0].id.pid;
        Some(Self { _namespaces: namespaces, sandbox, init, faketime: None })
    }

    /// Where a path of the machine is from outside.
    pub fn path(&self, path: &str) -> PathBuf {
        self.sandbox.path(&format!("root{path}"))
    }

    /// Puts a file in place in one step.
    fn put(&self, path: &str, text: &str, owner: u32, mode: u32) {
        let draft = self.sandbox.write("draft", text);
        chown(&draft, Some(owner), None).unwrap();
        fs::set_permissions(&draft, Permissions::from_mode(mode)).unwrap();
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::rename(draft, self.path(path)).unwrap();
    }

    pub fn write(&self, path: &str, text: &str) {
        self.put(path, text, 0, 0o644);
    }

    /// Makes this the only package that dpkg lists as installed.
    pub fn record_package(&self, name: &str, version: &str) {
        let entry = format!("Package: {name}\nStatus: install ok installed\nVersion: {version}\n\n");
        self.write("/var/lib/dpkg/status", &entry);
    }

    pub fn spool(&self, user: &str, text: &str) {
        let owner = USERS.iter().find(|(name, _)| *name == user).map_or(0, |(_, id)| *id);
        self.put(&format!("/var/spool/cron/crontabs/{user}"), text, owner, 0o600);
    }

    /// What the jobs have written to `{dir}/out/NAME`, with `{dir}` in place of the sandbox's path.
    pub fn out(&self, name: &str) -> String {
        self.sandbox.read(&format!("out/{name}")).replace(self.sandbox.root().to_str().unwrap(), "{dir}")
    }

    pub fn mails(&self) -> Vec<String> {
        let names = fs::read_dir(self.sandbox.path("out")).unwrap().map(|entry| entry.unwrap().file_name());
        let names = names.filter_map(|name| name.into_string().ok()).filter(|name| name.starts_with("mail."));
        names.map(|name| self.out(&name)).collect()
    }

    /// Shell text, run inside by a user.
    pub fn command(&self, user: &str, text: &str) -> Command {
        let mut command = self.sandbox.program("nsenter");
        command.args([
            "-m",
            "-p",
            "-t",
            &self.init.to_string(),
            "setpriv",
            "--init-groups",
            "--reuid",
            user,
            "--regid",
            user,
        ]);
        command.args([
            "env",
            "-u",
            "SOLOCRON_STATE_DIR",
            "-u",
            "TZ",
            "PATH=/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
        ]);
        if let Some(library) = &self.faketime {
            command.args([
                format!("LD_PRELOAD={}", library.display()),
                self.sandbox.fill("FAKETIME_TIMESTAMP_FILE={dir}/clock"),
            ]);
            command.args(["FAKETIME_NO_CACHE=1", "FAKETIME_DONT_FAKE_MONOTONIC=1", "NO_FAKE_STAT=1"]);
        }
        command.args(["sh", "-c", &self.sandbox.fill(&format!("cd {{dir}}; {text}"))]);
        command
    }

    pub fn by(&self, user: &str, text: &str) -> Ran {
        Ran::of(&mut self.command(user, text))
    }

    pub fn sh(&self, text: &str) -> Ran {
        self.by("root", text)
    }

    pub fn check(&self) -> Ran {
        self.sh("solocron check --system --json")
    }

    #[track_caller]
    pub fn daemon(&self) -> Background {
        self.daemon_from("solocron daemon --system")
    }

    #[track_caller]
    pub fn daemon_from(&self, text: &str) -> Background {
        self.sandbox.daemon_from(&mut self.command("root", &format!("exec {text}")))
    }

    /// The jobs in the daemon's table that a user can see.
    pub fn jobs_of(&self, user: &str) -> Vec<String> {
        job_stems(&self.by(user, "solocron status --json"))
    }

    /// Starts Debian's cron, and returns once it has read the crontabs.
    pub fn start_cron(&self) -> Background {
        let cron = self.sandbox.spawn(&mut self.command("root", "exec cron -f"));
        eventually("cron to start", || self.path("/run/crond.reboot").exists());
        self.await_cron();
        cron
    }

    /// The daemon of Debian's cron, by its PID outside.
    pub fn cron(&self) -> Option<i32> {
        let namespace = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
        let is_daemon = |process: &Process| process.arguments().first().is_some_and(|name| name.ends_with("cron"));
        let crons = Process::all()
            .filter(|process| process.name == "cron" && namespace(process.id.pid) == namespace(self.init));
        crons.filter(is_daemon).min_by_key(|process| process.started).map(|process| process.id.pid)
    }

    /// Waits until cron sleeps, and returns how often it has gone to sleep.
    pub fn await_cron(&self) -> u64 {
        until("cron to sleep", || {
            let pid = self.cron()?;
            let call = fs::read_to_string(format!("/proc/{pid}/syscall")).ok()?;
            call.starts_with(&format!("{} ", libc::SYS_clock_nanosleep)).then_some(())?;
            let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
            status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:")?.trim().parse().ok())
        })
    }

    /// Has cron look at the clock, and waits until it has started what is due.
    pub fn wake_cron(&self) {
        let before = self.await_cron();
        signal(self.cron().unwrap(), Signal::SIGHUP);
        eventually("cron to wake", || self.await_cron() > before);
    }

    pub fn set_clock(&self, to: Timestamp) {
        let offset = format!("{:+.3}", to.duration_since(Timestamp::now()).as_secs_f64());
        fs::rename(self.sandbox.write("clock.new", &offset), self.sandbox.path("clock")).unwrap();
    }
}
