//! Hands a delivery to `solocron deliver`. A delivery may change its process's user, so each has a process of its own.

use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::process::Command;

use super::notification::Failure;
use super::payload::DeliveryRequest;
use crate::sys::fd;

/// The file to which the child writes its result.
pub struct DeliveryOutput(File);

impl DeliveryOutput {
    /// Makes a command that runs this program deliver the request. The caller starts it.
    pub fn attach(command: &mut Command, request: &DeliveryRequest) -> io::Result<Self> {
        let (input, output) = (fd::memory_file(&serde_json::to_vec(request)?)?, fd::memory_file(b"")?);
        command.arg("deliver").stdin(input).stdout(output.try_clone()?);
        Ok(Self(output))
    }

    /// Call it once the child has ended.
    pub fn read(mut self) -> Result<String, Failure> {
        let result = self.0.rewind().ok().and_then(|()| serde_json::from_reader(BufReader::new(self.0)).ok());
        result.unwrap_or_else(|| Err(Failure::temporary("the process that sends it hung or was killed")))
    }
}
