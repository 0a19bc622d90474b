//! The daemon's side of sd_notify(3), against a socket of the test's own.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::Command;

use crate::support::*;

const JOB: &str = "[jobs.a]\ncommand = 'env'\n";

struct Manager {
    socket: UnixDatagram,
    address: String,
}

impl Manager {
    fn at(address: String) -> Self {
        let parsed = address
            .strip_prefix('@')
            .map_or_else(|| SocketAddr::from_pathname(&address), SocketAddr::from_abstract_name);
        let socket = UnixDatagram::bind_addr(&parsed.unwrap()).unwrap();
        socket.set_read_timeout(Some(DEADLINE)).unwrap();
        Self { socket, address }
    }

    /// Starts the daemon with these variables too, in which `$$` is its PID.
    fn command(&self, sandbox: &Sandbox, variables: &str) -> Command {
        sandbox.shell(&format!("exec env NOTIFY_SOCKET={} {variables} solocron daemon", self.address))
    }

    fn receive(&self) -> String {
        let mut message = [0; 4096];
        let length = self.socket.recv(&mut message).expect("a message from the daemon");
        String::from_utf8_lossy(&message[..length]).into_owned()
    }

    /// The messages before the first that starts so.
    fn until(&self, start: &str) -> Vec<String> {
        std::iter::repeat_with(|| self.receive()).take_while(|message| !message.starts_with(start)).collect()
    }
}

#[test]
fn systemd_hears_of_readiness_the_tables_state_and_the_stop() {
    for address in ["{dir}/notify", "@{dir}/notify"] {
        let sandbox = Sandbox::with_table(JOB);
        let manager = Manager::at(sandbox.fill(address));
        let mut daemon = sandbox.spawn(&mut manager.command(&sandbox, ""));
        assert_eq!(manager.receive(), "READY=1\nSTATUS=1 job");
        sandbox.run(&["status", "--health"]).expect(0);

        sandbox.table(&format!("{JOB}[jobs.b]\ncommand = 'true'"));
        manager.until("STATUS=2 jobs");
        sandbox.table("[jobs.a]\ncommand = 1");
        manager.until("STATUS=2 jobs; 1 error");
        assert_eq!(daemon.stop(), 0);
        manager.until("STOPPING=1");
    }
}

#[test]
fn a_daemon_that_cannot_start_never_says_it_is_ready() {
    let sandbox = Sandbox::with_table("[jobs.a]");
    let manager = Manager::at(sandbox.fill("{dir}/notify"));
    Ran::of(&mut manager.command(&sandbox, "")).expect(78);
    manager.socket.set_nonblocking(true).unwrap();
    assert!(manager.socket.recv(&mut [0]).is_err());
}

#[test]
fn the_watchdog_is_answered_and_jobs_do_not_get_its_variables() {
    let sandbox = Sandbox::with_table(JOB);
    let manager = Manager::at(sandbox.fill("{dir}/notify"));
    let _daemon = sandbox.spawn(&mut manager.command(&sandbox, "WATCHDOG_USEC=100000 WATCHDOG_PID=$$"));
    for _ in 0..3 {
        manager.until("WATCHDOG=1");
    }
    let variables = sandbox.run(&["run", "a"]).expect(0).stdout;
    assert!(!variables.contains("NOTIFY_SOCKET") && !variables.contains("WATCHDOG_"), "{variables}");
}

#[test]
fn a_watchdog_that_is_off_or_meant_for_another_process_is_not_fed() {
    for variables in ["WATCHDOG_USEC=0", "WATCHDOG_USEC=2000 WATCHDOG_PID=1"] {
        let sandbox = Sandbox::with_table(&format!("{JOB}schedule = '* * * * * *'"));
        let manager = Manager::at(sandbox.fill("{dir}/notify"));
        let mut daemon = sandbox.spawn(&mut manager.command(&sandbox, variables));
        manager.until("READY=1");
        sandbox.next("exit", "a");
        daemon.stop();
        assert!(!manager.until("STOPPING=1").contains(&"WATCHDOG=1".into()));
    }
}

#[test]
fn a_full_queue_delays_the_word_to_systemd_and_no_job() {
    let sandbox = Sandbox::with_table(&format!("{JOB}schedule = '* * * * * *'"));
    let manager = Manager::at(sandbox.fill("{dir}/notify"));
    // One sender's buffer may fill before the queue does.
    let fill = || {
        let sender = UnixDatagram::unbound().unwrap();
        sender.set_nonblocking(true).unwrap();
        std::iter::from_fn(|| sender.send_to(b"filler", &manager.address).ok()).count()
    };
    while fill() > 0 {}
    let _daemon = sandbox.spawn(&mut manager.command(&sandbox, ""));
    sandbox.nth(2, "exit", "a");
    manager.until("READY=1");
}
