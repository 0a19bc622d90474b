//! Five disposable hosts with one table, and the faults that can befall one of them.

use std::net::SocketAddr;
use std::sync::Arc;
use std::thread::{JoinHandle, sleep, spawn};
use std::time::Duration;

use crate::*;

pub const HOSTS: usize = 5;

pub struct Fleet<'a> {
    members: Vec<Member>,
    shared: &'a Sandbox,
    table: String,
    url: String,
    servers: [SocketAddr; 2],
    sentinel: Option<SocketAddr>,
    hosts_made: usize,
}

struct Member {
    daemon: Background,
    host: Host,
    /// One for each address that the host connects to.
    relays: Arc<Vec<Relay>>,
    /// The thread that ends its latest cut.
    cut: Option<JoinHandle<()>>,
}

impl<'a> Fleet<'a> {
    pub fn start(store: &Replicated, shared: &'a Sandbox, table: &str) -> Self {
        let mut fleet = Self {
            members: Vec::new(),
            shared,
            table: table.to_owned(),
            url: store.url(),
            servers: [store.primary.address, store.replica.address],
            sentinel: store.sentinel.as_ref().map(|sentinel| sentinel.address),
            hosts_made: 0,
        };
        fleet.members = (0..HOSTS).map(|_| fleet.new_member()).collect();
        fleet
    }

    /// A host with a new name and an empty state folder.
    fn new_member(&mut self) -> Member {
        let addresses: Vec<SocketAddr> = self.servers.into_iter().chain(self.sentinel).collect();
        let relays: Vec<Relay> = addresses.iter().map(|address| Relay::to(*address)).collect();
        let mut url = self.url.clone();
        for (address, relay) in addresses.iter().zip(&relays) {
            url = url.replace(&address.to_string(), &relay.address.to_string());
            if let Some(to_sentinel) = relays.get(self.servers.len()) {
                to_sentinel.rename(*address, relay.address);
            }
        }
        self.hosts_made += 1;
        let host = Host::new(format!("web-{}", self.hosts_made).leak(), url, self.shared, &self.table);
        Member { daemon: host.daemon(), host, relays: relays.into(), cut: None }
    }

    pub fn host(&self, position: usize) -> &Host {
        &self.members[position].host
    }

    pub fn hosts(&self) -> impl Iterator<Item = &Host> {
        self.members.iter().map(|member| &member.host)
    }

    /// Waits until a host is running a job, and returns the position of the first such from `first` on.
    pub fn busy_host_from(&self, first: usize) -> usize {
        let is_busy = |position: &usize| self.host(*position).processes().iter().any(|it| it.name == "sleep");
        until("a host to run a job", || (first..first + HOSTS).map(|position| position % HOSTS).find(is_busy))
    }

    pub fn kill_and_replace(&mut self, position: usize) {
        self.host(position).power_off();
        self.members[position] = self.new_member();
    }

    pub fn redeploy(&mut self, position: usize) {
        assert_eq!(self.members[position].daemon.stop(), 0);
        // A container ends with its daemon.
        self.kill_and_replace(position);
    }

    pub fn restart_daemon(&mut self, position: usize) {
        let member = &mut self.members[position];
        assert_eq!(member.daemon.stop(), 0);
        member.daemon = member.host.daemon();
    }

    /// Returns at once, so that other faults can happen meanwhile.
    pub fn cut_off(&mut self, position: usize, length: Duration) {
        let member = &mut self.members[position];
        member.await_end_of_cut();
        let relays = member.relays.clone();
        relays.iter().for_each(Relay::cut);
        member.cut = Some(spawn(move || {
            sleep(length);
            relays.iter().for_each(Relay::fix);
        }));
    }

    pub fn await_end_of_cuts(&mut self) {
        self.members.iter_mut().for_each(Member::await_end_of_cut);
    }

    pub fn stop(&mut self) {
        self.members.iter_mut().for_each(|member| assert_eq!(member.daemon.stop(), 0));
    }
}

impl Member {
    fn await_end_of_cut(&mut self) {
        if let Some(cut) = self.cut.take() {
            cut.join().unwrap();
        }
    }
}
