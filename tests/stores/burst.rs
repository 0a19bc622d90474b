//! Many new jobs that are due at once on several hosts, and that all go on running until they are let go.

use std::fs::{self, File};
use std::time::Duration;

use jiff::Timestamp;
use solocron::model::FORK_SERVER_NAME;
use solocron::sys::proc::Process;

use crate::*;

/// The most connections that one host may have to its store.
pub const MAX_CONNECTIONS: usize = 8;

/// Only the shell's builtins are used, so a job is one process. Opening the pipe blocks until it has a writer.
const COMMAND: &str = "echo >>{dir}/started/$SOLOCRON_JOB; : <{dir}/gate";

pub struct Member {
    pub daemon: Background,
    pub host: Host,
    pub relay: Relay,
}

pub struct Burst {
    pub members: Vec<Member>,
    pub slot: Timestamp,
    jobs: usize,
    /// Open once the jobs have been let go.
    gate: Option<File>,
    shared: Sandbox,
}

impl Burst {
    /// Starts the daemons, and gives them jobs named `job-0` and so on, which are due in `lead`.
    pub fn prepare(server: &Server, hosts: usize, jobs: usize, lease: &str, mut lead: Duration) -> Self {
        let shared = Sandbox::new();
        Ran::of(&mut shared.shell("mkdir started && mkfifo gate")).expect(0);
        // This returns once the new store has stopped holding locks back.
        Host::new("setup", server.url(), &shared, "").run(&["lock", "--lease", lease, "setup", "true"]).expect(0);
        let member = |number| {
            let relay = Relay::to(server.address);
            let host = Host::new(format!("web-{number}").leak(), server.url_at(relay.address), &shared, "");
            Member { daemon: host.daemon(), host, relay }
        };
        let members: Vec<Member> = (1..=hosts).map(member).collect();
        loop {
            let slot = Timestamp::from_second((Timestamp::now() + lead).as_second() + 1).unwrap();
            let schedule = slot.strftime("%-S %-M %-H %-d %-m *");
            let job = |number| format!("[jobs.job-{number}]\nschedule = '{schedule}'\ncommand = '{COMMAND}'\n");
            let table = format!("[defaults]\nlease = '{lease}'\n{}", (0..jobs).map(job).collect::<String>());
            for Member { host, .. } in &members {
                host.table(&shared.fill(&table));
                host.run(&["reload"]).expect(0);
            }
            // On a loaded machine the slot may have passed before any daemon knew of it.
            if Timestamp::now() < slot || fs::read_dir(shared.path("started")).unwrap().next().is_some() {
                return Self { members, slot, jobs, gate: None, shared };
            }
            lead *= 2;
        }
    }

    /// Waits until each job has started, and returns when the last did, by the file that it wrote.
    pub fn await_starts(&self) -> Timestamp {
        let files = || fs::read_dir(self.shared.path("started")).unwrap();
        eventually("every job to start", || {
            std::thread::sleep(Duration::from_millis(200));
            files().count() == self.jobs
        });
        let written = files().map(|file| file.unwrap().metadata().unwrap().modified().unwrap());
        written.max().unwrap().try_into().unwrap()
    }

    /// How many times a job's command has started, for all jobs together.
    pub fn starts(&self) -> usize {
        (0..self.jobs).map(|number| self.shared.lines(&format!("started/job-{number}")).len()).sum()
    }

    /// Waits until each host has started each job, or has found that another host has it.
    pub fn await_decisions(&self) {
        self.await_events(self.jobs * self.members.len(), |it| it["event"] == "start" || it["reason"] == "claimed");
    }

    /// How many runners the hosts have ever started. This holds only until the jobs are let go.
    pub fn runners(&self) -> usize {
        let all: Vec<Process> = Process::all().collect();
        let children = |parent: i32| all.iter().filter(move |process| process.parent == parent);
        let daemons_children = self.members.iter().flat_map(|member| children(member.daemon.pid()));
        let runners_of = |server: &Process| {
            // The kernel adds a child's page faults to this when the child is reaped, and every process has some.
            let of_ended_children = procfs::process::Process::new(server.id.pid).unwrap().stat().unwrap().cminflt;
            assert_eq!(of_ended_children, 0, "a runner has ended, so it was started for no job");
            children(server.id.pid).count()
        };
        daemons_children.filter(|child| child.name == FORK_SERVER_NAME).map(runners_of).sum()
    }

    /// Lets the jobs end, and waits until each has succeeded.
    pub fn finish(&mut self) {
        self.gate = Some(File::options().read(true).write(true).open(self.shared.path("gate")).unwrap());
        let exits = self.await_events(self.jobs, |event| event["event"] == "exit");
        assert_eq!(exits.iter().find(|exit| exit["outcome"] != "success"), None);
    }

    /// For each host, the most connections that it has had at once.
    pub fn most_connections(&self) -> Vec<usize> {
        self.members.iter().map(|member| member.relay.most_connections()).collect()
    }

    fn await_events(&self, count: usize, is_wanted: impl Fn(&Value) -> bool) -> Vec<Value> {
        until(&format!("{count} events"), || {
            std::thread::sleep(Duration::from_millis(200));
            let events = self.members.iter().flat_map(|member| member.host.events());
            Some(events.filter(&is_wanted).collect::<Vec<_>>()).filter(|wanted| wanted.len() >= count)
        })
    }
}
