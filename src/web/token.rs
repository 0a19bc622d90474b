//! The secret that opens the status page. It is kept in the state folder, so that a link outlasts a restart.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use crate::state::StateDir;

const FILE: &str = "page.token";

pub struct Token(String);

/// 128 random bits, in hexadecimal.
pub fn random() -> io::Result<String> {
    let mut bytes = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(format!("{:032x}", u128::from_ne_bytes(bytes)))
}

impl Token {
    /// The saved token, or a new one. If a full disk keeps a new one from being saved, it is valid until the daemon
    /// ends.
    pub fn of(state: &StateDir) -> io::Result<Self> {
        let saved = fs::read_to_string(state.join(FILE)).unwrap_or_default().trim().to_owned();
        if saved.len() >= 32 && saved.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Ok(Self(saved));
        }
        let token = random()?;
        let _ =
            state.open(&state.join(FILE)).and_then(|mut file| file.set_len(0).and_then(|()| writeln!(file, "{token}")));
        Ok(Self(token))
    }

    /// Compares in constant time, so that timing does not reveal how much of a guess is right.
    pub fn matches(&self, given: &str) -> bool {
        let differences =
            self.0.bytes().zip(given.bytes()).fold(0, |sum, (ours, theirs)| std::hint::black_box(sum | ours ^ theirs));
        given.len() == self.0.len() && differences == 0
    }

    pub fn link(&self, mut address: SocketAddr) -> String {
        if address.ip().is_unspecified() {
            address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        format!("http://{address}/?token={}", self.0)
    }
}
