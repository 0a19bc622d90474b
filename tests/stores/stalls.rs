//! A lease ends its run before another host can start one, whatever is stalled or stopped on the holder's host.
//!
//! The stall is the host's own, so one kind of store is enough.

use std::thread::sleep;
use std::time::Duration;

use crate::*;

on_each_store!(hosts_do_not_overlap_when_one_is_cut_off_with_its_state_disk_frozen: redis Redis);
on_each_store!(hosts_do_not_overlap_when_one_is_cut_off_with_its_runner_stopped: redis Redis);
on_each_store!(hosts_do_not_overlap_when_one_is_cut_off_with_its_runner_and_daemon_stopped: redis Redis);
on_each_store!(hosts_do_not_overlap_when_ones_runner_is_frozen: redis Redis);
on_each_store!(a_frozen_state_disk_costs_a_run_no_lease: redis Redis);
on_each_store!(a_daemon_that_was_stopped_for_longer_than_a_lease_leaves_its_run_alone: redis Redis);
on_each_store!(a_run_that_is_killed_late_for_its_lease_is_not_said_to_be_unkillable: redis Redis);

const LEASE: Duration = Duration::from_secs(5);

/// The holder is `a`, which reaches the store through the relay. `b` tries every second.
struct Scene {
    daemons: Vec<Background>,
    disk: Option<StateDisk>,
    a: Host,
    b: Host,
    relay: Relay,
    _server: Server,
    shared: Sandbox,
}

impl Scene {
    fn new(kind: Kind) -> Self {
        let (server, shared) = (Server::start(kind), Sandbox::new());
        let relay = Relay::to(server.address);
        // Only KILL ends it, and it has output to save all the time.
        let table = format!(
            "[jobs.long]\nschedule = '* * * * * *'\nlease = '{LEASE:?}'\n\
             command = 'trap \"\" TERM; while echo output; do sleep 0.05; done & exec {{dir}}/work'"
        );
        let a = Host::new("web-1", server.url_at(relay.address), &shared, &table);
        let b = Host::new("web-2", server.url(), &shared, &table);
        Self { daemons: Vec::new(), disk: None, a, b, relay, _server: server, shared }
    }

    fn started(mut self) -> Self {
        self.daemons.push(self.a.daemon());
        self.shared.entered(1);
        self.a.first("start", "long");
        self.daemons.push(self.b.daemon());
        self.b.next_skip("long", "busy");
        self
    }

    fn started_on_a_disk(mut self) -> Option<Self> {
        self.disk = Some(StateDisk::that_freezes(&self.a)?);
        Some(self.started())
    }

    fn freeze_the_disk(&self) -> Stall {
        self.disk.as_ref().unwrap().stall()
    }

    #[track_caller]
    fn moves_to_the_other_host(&self) {
        self.shared.entered(2);
        assert_eq!(self.shared.overlaps(), 0);
    }
}

fn hosts_do_not_overlap_when_one_is_cut_off_with_its_state_disk_frozen(kind: Kind) {
    let Some(scene) = Scene::new(kind).started_on_a_disk() else { return };
    let stall = scene.freeze_the_disk();
    scene.relay.cut();
    scene.moves_to_the_other_host();
    drop(stall);
    assert_eq!(scene.a.first("exit", "long")["outcome"], "lock_lost");
}

fn hosts_do_not_overlap_when_one_is_cut_off_with_its_runner_stopped(kind: Kind) {
    let scene = Scene::new(kind).started();
    signal(scene.a.runner("long"), Signal::SIGSTOP);
    scene.relay.cut();
    scene.moves_to_the_other_host();
    assert_eq!(scene.a.first("exit", "long")["outcome"], "lock_lost");
}

fn hosts_do_not_overlap_when_one_is_cut_off_with_its_runner_and_daemon_stopped(kind: Kind) {
    let scene = Scene::new(kind).started();
    let runner = scene.a.runner("long");
    for process in scene.a.processes().iter().filter(|process| process.name.starts_with("solocron")) {
        if process.id.pid != runner {
            process.id.signal(Signal::SIGSTOP);
        }
    }
    signal(runner, Signal::SIGSTOP);
    scene.relay.cut();
    scene.moves_to_the_other_host();
}

fn hosts_do_not_overlap_when_ones_runner_is_frozen(kind: Kind) {
    let Some(freezer) = Cgroup::freezer() else { return };
    let scene = Scene::new(kind).started();
    freezer.freeze(scene.a.runner("long"));
    scene.moves_to_the_other_host();
}

fn a_frozen_state_disk_costs_a_run_no_lease(kind: Kind) {
    let Some(scene) = Scene::new(kind).started_on_a_disk() else { return };
    let work = scene.shared.entered(1);
    let _stall = scene.freeze_the_disk();
    // Each slot is a second, so these outlast the lease.
    let skips = scene.b.skips("long", "busy").len() + LEASE.as_secs() as usize + 2;
    eventually("the other host to be kept out", || {
        assert!(is_alive(work) && scene.shared.lines("entered").len() == 1, "the run lost its lease");
        scene.b.skips("long", "busy").len() >= skips
    });
}

fn a_run_that_is_killed_late_for_its_lease_is_not_said_to_be_unkillable(kind: Kind) {
    let Some(freezer) = Cgroup::freezer() else { return };
    let scene = Scene::new(kind);
    let mut lock = scene.a.start(&["lock", "--lease=3s", "name", "--", "./work"]);
    scene.a.entered(1);
    freezer.freeze(scene.a.runner("name"));
    // The fault is that the runner wakes well after its lease has ended.
    sleep(Duration::from_secs(5));
    freezer.thaw();
    assert_eq!(lock.wait(), 125);
    assert!(!lock.output().contains("could not be ended"), "{}", lock.output());
}

fn a_daemon_that_was_stopped_for_longer_than_a_lease_leaves_its_run_alone(kind: Kind) {
    let scene = Scene::new(kind).started();
    let work = scene.shared.entered(1);
    scene.daemons[0].signal(Signal::SIGSTOP);
    sleep(LEASE + Duration::from_secs(1));
    scene.daemons[0].signal(Signal::SIGCONT);
    scene.a.next("skip", "long");
    scene.a.next("skip", "long");
    assert!(is_alive(work) && scene.a.all("exit", "long").is_empty());
}
