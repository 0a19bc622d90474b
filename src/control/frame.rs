//! Frames: a byte for the kind, four for the length, and then a JSON message or a piece of output.

use std::io::{self, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::model::{Job, Stream};

/// 1 MiB: the largest job, with the state folder's path and the names of the fields.
pub const MAX_MESSAGE_BYTES: usize = Job::MAX_ENCODED_BYTES + (8 << 10);

#[derive(Debug)]
pub enum Frame<M> {
    Message(M),
    Output(Stream, Vec<u8>),
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    within_limit(json.len())?;
    Ok(frame(0, &json))
}

/// `bytes` must be within the limit on a message.
pub fn encode_output(stream: Stream, bytes: &[u8]) -> Vec<u8> {
    frame(if stream == Stream::Stdout { 1 } else { 2 }, bytes)
}

fn frame(kind: u8, body: &[u8]) -> Vec<u8> {
    [&[kind][..], &(body.len() as u32).to_le_bytes(), body].concat()
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE_BYTES {
        Err(io::Error::new(io::ErrorKind::InvalidData, "the message is larger than the limit of 1 MiB"))
    } else {
        Ok(length)
    }
}

fn body_for([_, length @ ..]: [u8; 5]) -> io::Result<Vec<u8>> {
    Ok(vec![0; within_limit(u32::from_le_bytes(length) as usize)?])
}

fn decode<M: DeserializeOwned>([kind, ..]: [u8; 5], body: Vec<u8>) -> io::Result<Frame<M>> {
    let invalid = |cause: &dyn std::fmt::Display| {
        io::Error::new(io::ErrorKind::InvalidData, format!("not a message that this version knows: {cause}"))
    };
    match kind {
        0 => serde_json::from_slice(&body).map(Frame::Message).map_err(|error| invalid(&error)),
        1 => Ok(Frame::Output(Stream::Stdout, body)),
        2 => Ok(Frame::Output(Stream::Stderr, body)),
        _ => Err(invalid(&kind)),
    }
}

/// Fails with `UnexpectedEof` when the other side has closed.
pub fn read<M: DeserializeOwned>(source: &mut impl Read) -> io::Result<Frame<M>> {
    let mut header = [0; 5];
    source.read_exact(&mut header)?;
    let mut body = body_for(header)?;
    source.read_exact(&mut body)?;
    decode(header, body)
}

pub async fn read_async<M: DeserializeOwned>(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Frame<M>> {
    let mut header = [0; 5];
    source.read_exact(&mut header).await?;
    let mut body = body_for(header)?;
    source.read_exact(&mut body).await?;
    decode(header, body)
}
