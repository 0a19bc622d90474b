//! A host's network path to its store, which a test can break.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};
use std::thread::spawn;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{eventually, new_address};

pub struct Relay {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    is_cut: bool,
    /// A connection works only until the next cut.
    cuts: u32,
    lose_answer_to: Option<&'static str>,
    hold_up: Option<&'static str>,
    /// The request that was held up, and the way to the server.
    held_up: Option<(Vec<u8>, TcpStream)>,
    reads: u64,
    is_closed: bool,
    /// Ends that were cut off, and are kept open so that nobody learns of it.
    stranded: Vec<TcpStream>,
    /// The host's connections, some of which it may have closed since.
    connections: Vec<TcpStream>,
    most_connections: usize,
    /// Each text that is replaced as it passes, and its replacement.
    replacements: Vec<(String, String)>,
}

impl State {
    /// The kernel is asked which are still open. The threads that forward them may learn of a close much later.
    fn count_connection(&mut self, new: &TcpStream) {
        let closed_by_peer = PollFlags::from_bits_retain(libc::POLLRDHUP);
        self.connections.push(new.try_clone().unwrap());
        self.connections.retain(|it| poll(&mut [PollFd::new(it.as_fd(), closed_by_peer)], PollTimeout::ZERO) == Ok(0));
        self.most_connections = self.most_connections.max(self.connections.len());
    }
}

impl Relay {
    pub fn to(server: SocketAddr) -> Self {
        let relay = Self { address: new_address(), state: Arc::default() };
        let (listener, state) = (TcpListener::bind(relay.address).unwrap(), relay.state.clone());
        spawn(move || {
            for near in listener.incoming().flatten() {
                let mut now = state.lock().unwrap();
                if now.is_closed {
                    break;
                }
                now.count_connection(&near);
                if now.is_cut {
                    now.stranded.push(near);
                } else if let Ok(far) = TcpStream::connect(server) {
                    for (from, to) in [(near.try_clone().unwrap(), far.try_clone().unwrap()), (far, near)] {
                        let (state, cuts) = (state.clone(), now.cuts);
                        spawn(move || forward(from, to, &state, cuts));
                    }
                } else {
                    let _ = near.shutdown(Shutdown::Both);
                }
            }
        });
        relay
    }

    /// Nothing passes, and neither side is told. The connections that are open now never recover.
    pub fn cut(&self) {
        let mut state = self.state.lock().unwrap();
        (state.is_cut, state.cuts) = (true, state.cuts + 1);
    }

    pub fn fix(&self) {
        self.state.lock().unwrap().is_cut = false;
    }

    /// The next request with this text reaches the server, and its sender's connection breaks.
    pub fn lose_answer_to(&self, text: &'static str) {
        self.state.lock().unwrap().lose_answer_to = Some(text);
    }

    /// The next request with this text goes no further for now, as if the server had frozen just then.
    pub fn hold_up(&self, text: &'static str) {
        self.state.lock().unwrap().hold_up = Some(text);
    }

    /// Passes that request on, and waits until the server is done with it.
    pub fn deliver(&self) {
        let reads = || self.state.lock().unwrap().reads;
        let (request, mut server) = self.state.lock().unwrap().held_up.take().expect("a request was held up");
        let before = reads();
        server.write_all(&request).unwrap();
        eventually("the server's answer", || reads() > before);
    }

    /// The most connections that the host has had open at once.
    pub fn most_connections(&self) -> usize {
        self.state.lock().unwrap().most_connections
    }

    /// For a relay to a Sentinel: has it name `relay` in place of `server`. The two differ only in their ports.
    pub fn rename(&self, server: SocketAddr, relay: SocketAddr) {
        let [server, relay] = [server, relay].map(|address| format!("\r\n{}\r\n", address.port()));
        self.state.lock().unwrap().replacements.push((server, relay));
    }

    pub fn has_lost_answer(&self) -> bool {
        self.state.lock().unwrap().lose_answer_to.is_none()
    }
}

fn forward(mut from: TcpStream, mut to: TcpStream, state: &Mutex<State>, cuts: u32) {
    let mut buffer = vec![0; 1 << 16];
    let _ = to.set_nodelay(true);
    loop {
        let length = from.read(&mut buffer).unwrap_or(0);
        let mut state = state.lock().unwrap();
        state.reads += u64::from(length > 0);
        if state.cuts != cuts {
            return state.stranded.extend([from, to]);
        }
        let is_meant = |text: &mut &str| String::from_utf8_lossy(&buffer[..length]).contains(*text);
        if state.hold_up.take_if(is_meant).is_some() {
            state.held_up = Some((buffer[..length].to_vec(), to));
            return state.stranded.push(from);
        }
        if state.lose_answer_to.take_if(is_meant).is_some() {
            let _ = (from.shutdown(Shutdown::Write), to.write_all(&buffer[..length]));
            return state.stranded.extend([from, to]);
        }
        for (old, new) in &state.replacements {
            if let Some(at) = buffer[..length].windows(old.len()).position(|part| part == old.as_bytes()) {
                buffer[at..at + old.len()].copy_from_slice(new.as_bytes());
            }
        }
        drop(state);
        if length == 0 || to.write_all(&buffer[..length]).is_err() {
            let _ = to.shutdown(Shutdown::Write);
            return;
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.state.lock().unwrap().is_closed = true;
        let _ = TcpStream::connect(self.address);
    }
}
