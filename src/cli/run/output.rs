//! The output of a job that is run by hand.

use std::io::{self, Write};

use anstream::StripStream;
use anstream::stream::{AsLockedWrite, RawStream};

use crate::model::Stream;

/// Passes a job's output on: unchanged to a pipe or file, and to a terminal without escape sequences, since the
/// job may be another user's.
pub struct Output([Box<dyn Write + Send>; 2]);

impl Output {
    pub fn new() -> Self {
        fn for_stream<S: RawStream + AsLockedWrite + Send + 'static>(stream: S) -> Box<dyn Write + Send> {
            if stream.is_terminal() { Box::new(StripStream::new(stream)) } else { Box::new(stream) }
        }
        Self([for_stream(io::stdout()), for_stream(io::stderr())])
    }

    /// A closed pipe is no reason to stop a job, whose output is kept on disk anyway.
    pub fn write(&mut self, stream: Stream, bytes: &[u8]) {
        let target = &mut self.0[stream as usize];
        let _ = target.write_all(bytes).and_then(|()| target.flush());
    }
}
