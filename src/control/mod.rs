//! How the daemon, its runners and the commands talk to each other.

mod client;
mod frame;
mod protocol;
mod replies;
mod socket;

pub use client::Client;
pub use frame::{Frame, MAX_MESSAGE_BYTES, encode, encode_output, read, read_async};
pub use protocol::*;
pub use replies::{CLIENT_TIMEOUT, send_output, send_replies};
pub use socket::{PUBLIC_SOCKET, connect, listen, socket_path};
