//! A fixture host: a small Debian with systemd, in a folder.

use std::os::unix::fs::{PermissionsExt, symlink};

use crate::support::*;

pub struct Host(pub Sandbox);

impl Host {
    pub fn new() -> Self {
        let host = Self(Sandbox::new());
        host.file("/etc/debian_version", "12\n").file("/run/systemd/system/.keep", "").file("/run/lock/.keep", "");
        host.file("/etc/passwd", "root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n");
        host.link("/var/lock", "/run/lock").mode("/run/lock", 0o1777).file("/tmp/.keep", "").mode("/tmp", 0o1777);
        host.script("/opt/sync", "#!/usr/bin/python3\n").script("/usr/bin/make", "\0").script("/usr/bin/curl", "\0");
        host
    }

    pub fn path(&self, path: &str) -> std::path::PathBuf {
        self.0.path(&format!("host{path}"))
    }

    pub fn file(&self, path: &str, text: &str) -> &Self {
        self.0.write(&format!("host{path}"), text);
        self
    }

    pub fn mode(&self, path: &str, mode: u32) -> &Self {
        std::fs::set_permissions(self.path(path), PermissionsExt::from_mode(mode)).unwrap();
        self
    }

    pub fn script(&self, path: &str, text: &str) -> &Self {
        self.file(path, text).mode(path, 0o755)
    }

    pub fn link(&self, path: &str, target: &str) -> &Self {
        std::fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        symlink(target, self.path(path)).unwrap();
        self
    }

    pub fn crontab(&self, user: &str, lines: &str) -> &Self {
        let path = format!("/var/spool/cron/crontabs/{user}");
        self.file(&path, &format!("{lines}\n")).mode(&path, 0o600)
    }

    pub fn cron_d(&self, lines: &str) -> &Self {
        self.file("/etc/cron.d/app", &format!("{lines}\n"))
    }

    pub fn table(&self, text: &str) -> &Self {
        self.file("/etc/solocron/solocron.toml", text)
    }

    pub fn timer(&self, name: &str, timer: &str, service: &str) -> &Self {
        let unit = format!("/lib/systemd/system/{name}");
        self.file(&format!("{unit}.timer"), &format!("[Timer]\n{timer}\n"));
        self.file(&format!("{unit}.service"), &format!("[Service]\n{service}\n"));
        self.link(&format!("/etc/systemd/system/timers.target.wants/{name}.timer"), &format!("{unit}.timer"))
    }

    pub fn doctor(&self, more: &[&str]) -> Ran {
        self.0.run(&[&["doctor", "--root", "{dir}/host"], more].concat())
    }

    /// Checks the kinds of finding and the exit status, and returns the findings.
    #[track_caller]
    pub fn finds(&self, kinds: &[&str]) -> Vec<Value> {
        let ran = self.doctor(&["--json"]);
        let findings = ran.json();
        let found: Vec<&str> = findings.iter().map(|finding| finding["finding"].as_str().unwrap()).collect();
        assert_eq!(found, kinds, "{}{}", ran.stdout, ran.stderr);
        assert_eq!((ran.code, ran.stderr.as_str()), (i32::from(!kinds.is_empty()), ""));
        findings
    }
}

/// A finding's places, as `file:line`.
pub fn places(finding: &Value) -> Vec<String> {
    let place = |place: &Value| {
        place["file"].as_str().unwrap().to_owned()
            + &place.get("line").map(|line| format!(":{line}")).unwrap_or_default()
    };
    finding["places"].as_array().unwrap().iter().map(place).collect()
}
