//! What `store_output` keeps of a run's output: a line of JSON, and then the bytes from the output's two ends.

use std::collections::VecDeque;
use std::io;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::rules::Request;
use crate::model::RunId;
use crate::state::StateDir;
use crate::state::output::{Piece, Reader};
use crate::sys::worker::unless_stalled;

const VERSION: u32 = 1;

pub struct StoredOutput {
    pub run: RunId,
    pub pieces: Vec<Piece>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    run: RunId,
    /// How many bytes are from the beginning, and how many are left out after those.
    head: usize,
    omitted: u64,
}

impl StoredOutput {
    /// The bytes to store for a run that has ended. None if it asks for none, has printed nothing, or its file cannot
    /// be read just now.
    pub fn encode(state: &StateDir, request: &Request) -> Option<Vec<u8>> {
        let (state, run, limit) = (state.clone(), request.run, request.store_output as usize);
        (limit > 0).then(|| unless_stalled(move || excerpt(&state, run, limit))?.ok())?
    }

    pub(super) fn decode(bytes: &[u8]) -> Result<Self> {
        const DAMAGED: &str = "the output in the store is damaged";
        let (line, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n').context(DAMAGED)? + 1);
        let Header { version, run, head, omitted } = serde_json::from_slice(line).context(DAMAGED)?;
        ensure!(version <= VERSION, "the output was stored by a later version of solocron; upgrade this host");
        let (head, tail) = rest.split_at_checked(head).context(DAMAGED)?;
        let gap = (omitted > 0).then_some(Piece::Gap(omitted));
        Ok(Self {
            run,
            pieces: [Piece::Bytes(head.to_vec())].into_iter().chain(gap).chain([Piece::Bytes(tail.to_vec())]).collect(),
        })
    }
}

fn excerpt(state: &StateDir, run: RunId, limit: usize) -> io::Result<Vec<u8>> {
    let (mut reader, mut head, mut tail, mut omitted) =
        (Reader::open(state, run)?, Vec::<u8>::new(), VecDeque::<u8>::new(), 0);
    while let Some(piece) = reader.read()? {
        match piece {
            Piece::Bytes(bytes) => {
                let room = if omitted == 0 && tail.is_empty() { limit / 2 - head.len() } else { 0 };
                let (first, rest) = bytes.split_at(room.min(bytes.len()));
                head.extend(first);
                tail.extend(rest);
                let surplus = tail.len().saturating_sub(limit - head.len());
                omitted += tail.drain(..surplus).len() as u64;
            }
            Piece::Gap(bytes) => omitted += bytes + tail.drain(..).len() as u64,
        }
    }
    let mut bytes = serde_json::to_vec(&Header { version: VERSION, run, head: head.len(), omitted })?;
    bytes.push(b'\n');
    bytes.extend(head.into_iter().chain(tail));
    Ok(bytes)
}
