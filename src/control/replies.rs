//! Sends the daemon's answers. A client that stops reading is given up on.

use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::frame::{encode, encode_output};
use super::protocol::Reply;
use crate::model::Stream;

/// How long the daemon waits for a client to send or take one frame.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn send_replies(socket: &mut UnixStream, replies: impl IntoIterator<Item = Reply>) -> Result<()> {
    let mut socket = BufWriter::new(socket);
    for reply in replies {
        timeout(CLIENT_TIMEOUT, socket.write_all(&encode(&reply)?)).await??;
    }
    Ok(timeout(CLIENT_TIMEOUT, socket.flush()).await??)
}

pub async fn send_output(socket: &mut UnixStream, bytes: &[u8]) -> Result<()> {
    Ok(timeout(CLIENT_TIMEOUT, socket.write_all(&encode_output(Stream::Stdout, bytes))).await??)
}
