//! Starts each scheduler on the same jobs, with its default settings.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use crate::{Folder, now, sleep_until};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheduler {
    /// A bare loop that sleeps to the tick and spawns the commands, with no lock, pipe or log.
    Floor,
    Solocron,
    Supercronic,
    Cronstable,
    Cron,
    Busybox,
}

use Scheduler::*;

#[derive(Clone, Copy)]
pub enum When {
    /// At the seconds of each minute that leave this remainder. Cron and busybox run it once a minute.
    Seconds { remainder: u64, of: u64 },
    /// Once a year, six months from now, at a minute that this number picks.
    Far(usize),
}

pub struct Job {
    pub when: When,
    pub command: String,
}

pub struct Running {
    pub scheduler: Scheduler,
    pub child: Child,
    pub folder: Folder,
}

pub fn solocron(folder: &Folder) -> Command {
    let mut command = Command::new(std::env::var_os("SOLOCRON_BINARY").expect("benches/run names the binary"));
    command.env("SOLOCRON_STATE_DIR", folder.join("state")).current_dir(&folder.0).stdin(Stdio::null());
    command
}

/// Five fields, or with `seconds` seven.
fn schedule(when: When, seconds: bool) -> String {
    let (second, rest) = match when {
        When::Seconds { remainder, of: 60 } => (remainder.to_string(), "* * * * *".to_owned()),
        When::Seconds { remainder, of } => (format!("{remainder}-59/{of}"), "* * * * *".to_owned()),
        When::Far(pick) => {
            let month = ((now() / 2_629_746.0) as usize + 6) % 12 + 1;
            ("0".to_owned(), format!("{} {} {} {month} *", pick % 60, pick / 60 % 24, pick / 1440 % 28 + 1))
        }
    };
    if seconds { format!("{second} {rest} *") } else { rest }
}

pub fn toml(jobs: &[Job]) -> String {
    jobs.iter()
        .enumerate()
        .map(|(index, job)| {
            format!("[jobs.job-{index}]\nschedule = '{}'\ncommand = '{}'\n", schedule(job.when, true), job.command)
        })
        .collect()
}

pub fn crontab(jobs: &[Job], seconds: bool) -> String {
    jobs.iter().map(|job| format!("{} {}\n", schedule(job.when, seconds), job.command)).collect()
}

/// Runs its further arguments with their own /etc, spool and /run, away from the machine's crontabs.
pub fn with_own_crontabs(folder: &Folder, roots_crontab: &str) -> Command {
    folder.write("root", roots_crontab);
    let script = r#"mkdir upper work && mount -t overlay overlay -o lowerdir=/etc,upperdir=upper,workdir=work /etc &&
        mount -t tmpfs none /run && mount -t tmpfs none /var/spool &&
        rm -rf /etc/crontab /etc/cron.d /etc/solocron && mkdir /etc/cron.d && cp "$PEERS/cron/etc/pam.d/cron" /etc/pam.d/ &&
        install -D -m 600 root /var/spool/cron/crontabs/root && exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script, "sh"]);
    command
}

impl Scheduler {
    /// Those that can be run here.
    pub fn present() -> impl Iterator<Item = Self> {
        [Floor, Solocron, Supercronic, Cronstable, Cron, Busybox]
            .into_iter()
            .filter(|scheduler| scheduler.program().is_some())
    }

    pub fn has_seconds(self) -> bool {
        !matches!(self, Cron | Busybox)
    }

    fn program(self) -> Option<PathBuf> {
        let peer = |path: &str| Some(Path::new(&std::env::var_os("PEERS")?).join(path));
        let can_unshare = || {
            Command::new("unshare")
                .args(["--mount", "true"])
                .stderr(Stdio::null())
                .status()
                .is_ok_and(|status| status.success())
        };
        let program = match self {
            Floor => std::env::current_exe().ok(),
            Solocron => std::env::var_os("SOLOCRON_BINARY").map(PathBuf::from),
            Supercronic => std::env::split_paths(&std::env::var_os("PATH")?)
                .map(|folder| folder.join("supercronic"))
                .find(|path| path.exists()),
            Cronstable => peer("venv/bin/cronstable"),
            Cron => peer("cron/usr/sbin/cron").filter(|_| can_unshare()),
            Busybox => peer("busybox-static/bin/busybox").filter(|_| can_unshare()),
        };
        program.filter(|program| program.exists())
    }

    pub fn start(self, folder: Folder, jobs: &[Job]) -> Running {
        let program = self.program().unwrap();
        let mut command = Command::new(&program);
        match self {
            Floor => {
                let line = |job: &Job| {
                    if let When::Seconds { remainder, of } = job.when {
                        format!("{remainder} {of} {}\n", job.command)
                    } else {
                        String::new()
                    }
                };
                command.arg("floor").arg(folder.write("table", &jobs.iter().map(line).collect::<String>()))
            }
            Solocron => {
                folder.write("table.toml", &toml(jobs));
                return Self::start_table(folder);
            }
            Supercronic => command.arg(folder.write("table", &crontab(jobs, true))),
            Cronstable => {
                let job = |(index, job): (usize, &Job)| {
                    format!(
                        "  - name: job-{index}\n    command: '{}'\n    schedule: '{}'\n",
                        job.command,
                        schedule(job.when, true)
                    )
                };
                command.arg("-c").arg(
                    folder.write(
                        "table.yaml",
                        &format!("jobs:\n{}", jobs.iter().enumerate().map(job).collect::<String>()),
                    ),
                )
            }
            Cron | Busybox => {
                command = with_own_crontabs(&folder, &crontab(jobs, false));
                command.arg(program).args(if self == Cron { &["-f"][..] } else { &["crond", "-f"] })
            }
        };
        self.start_command(command, folder)
    }

    /// Starts solocron's daemon on a table that the folder has already.
    pub fn start_table(folder: Folder) -> Running {
        let mut command = solocron(&folder);
        command.args(["daemon", "-c"]).arg(folder.join("table.toml"));
        Solocron.start_command(command, folder)
    }

    pub fn start_command(self, mut command: Command, folder: Folder) -> Running {
        let console = File::create(folder.join("console")).unwrap();
        let child = command
            .current_dir(&folder.0)
            .stdin(Stdio::null())
            .stdout(console.try_clone().unwrap())
            .stderr(console)
            .spawn()
            .unwrap();
        Running { scheduler: self, child, folder }
    }
}

impl Running {
    /// A figure from a file of `/proc/PID`, summed over the lines that start with `field`.
    pub fn figure(pid: u32, file: &str, field: &str) -> f64 {
        let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap_or_default();
        text.lines()
            .filter(|line| line.starts_with(field))
            .filter_map(|line| line.split_whitespace().nth(1)?.parse::<f64>().ok())
            .sum()
    }

    /// The scheduler's process, and all below it.
    pub fn processes(&self) -> Vec<u32> {
        let (mut processes, mut visited) = (vec![self.child.id()], 0);
        while let Some(&parent) = processes.get(visited) {
            for thread in Self::threads(parent) {
                let children = std::fs::read_to_string(thread.join("children")).unwrap_or_default();
                processes.extend(children.split_whitespace().map(|pid| pid.parse::<u32>().unwrap()));
            }
            visited += 1;
        }
        processes
    }

    /// The resident memory of its first process, and the private memory of all its processes, in MB.
    pub fn memory(&self) -> (f64, f64) {
        let resident = Self::figure(self.child.id(), "smaps_rollup", "Rss:") / 1024.0;
        (resident, self.processes().into_iter().map(Self::private_memory).sum())
    }

    /// In MB. A page that a fork has left in several processes is divided between them.
    pub fn private_memory(pid: u32) -> f64 {
        Self::figure(pid, "smaps_rollup", "Pss_Anon:") / 1024.0
    }

    pub fn threads(pid: u32) -> Vec<PathBuf> {
        std::fs::read_dir(format!("/proc/{pid}/task"))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = Command::new("kill").arg(self.child.id().to_string()).status();
        if !crate::within(15.0, || self.child.try_wait().unwrap().is_some()) {
            let _ = self.child.kill();
        }
        let _ = self.child.wait();
    }
}

pub fn floor(table: &Path) {
    let table = std::fs::read_to_string(table).unwrap();
    // Ordinary sleeps may run 50 µs over, which a timerfd does not.
    let _ = std::fs::write("/proc/self/timerslack_ns", "1");
    loop {
        let second = now() as u64 + 1;
        let due = table.lines().filter_map(|line| {
            let [remainder, of, text] = line.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
            let words: Vec<&str> =
                if text.contains('>') { vec!["/bin/sh", "-c", text] } else { text.split(' ').collect() };
            let mut command = Command::new(words[0]);
            command.args(&words[1..]);
            (second % 60 % of.parse::<u64>().unwrap() == remainder.parse().unwrap()).then_some(command)
        });
        let mut commands: Vec<Command> = due.collect();
        sleep_until(second as f64);
        let children: Vec<Child> = commands.iter_mut().map(|command| command.spawn().unwrap()).collect();
        children.into_iter().for_each(|mut child| drop(child.wait()));
    }
}
