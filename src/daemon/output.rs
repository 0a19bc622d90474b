//! Turns a run's output into console lines that name the run, and stay valid whatever the bytes were.

use jiff::Timestamp;

use super::console::{Console, OutputQuota};
use crate::model::text::printable;
use crate::model::{RunSpec, Stream};

/// A longer line is shown in parts.
const MAX_LINE_BYTES: usize = 16 << 10;

#[derive(Default)]
pub struct OutputLines {
    /// For each stream, what has come since its last newline.
    unfinished: [Vec<u8>; 2],
    quota: OutputQuota,
}

impl OutputLines {
    pub async fn show(&mut self, console: &Console, spec: &RunSpec, stream: Stream, bytes: &[u8]) {
        let pending = &mut self.unfinished[stream as usize];
        pending.extend_from_slice(bytes);
        let mut whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        while pending.len() - whole > MAX_LINE_BYTES {
            whole += split_point(&pending[whole..]);
        }
        self.show_first(console, spec, stream, whole).await;
    }

    /// Shows the last lines, which have no newline.
    pub async fn finish(&mut self, console: &Console, spec: &RunSpec) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.show_first(console, spec, stream, self.unfinished[stream as usize].len()).await;
        }
    }

    /// Shows the first `length` bytes that are pending for a stream.
    async fn show_first(&mut self, console: &Console, spec: &RunSpec, stream: Stream, length: usize) {
        let (pending, options) = (&mut self.unfinished[stream as usize], console.options());
        if length > 0 && options.raw_output {
            console.output(&self.quota, stream, pending[..length].to_vec()).await;
        } else if length > 0 && !options.quiet {
            console.output(&self.quota, Stream::Stdout, format_lines(console, spec, stream, &pending[..length])).await;
        }
        pending.drain(..length);
    }
}

/// Where to cut a line that is too long: at the limit, but not inside a character.
fn split_point(line: &[u8]) -> usize {
    (MAX_LINE_BYTES - 3..=MAX_LINE_BYTES).rfind(|at| line[*at] & 0xc0 != 0x80).unwrap_or(MAX_LINE_BYTES)
}

fn format_lines(console: &Console, spec: &RunSpec, stream: Stream, bytes: &[u8]) -> Vec<u8> {
    let (now, RunSpec { job, run, .. }, json) = (Timestamp::now(), spec, console.options().json);
    let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    let prefix = if json {
        format!(r#"{{"time":"{now}","event":"output","job":"{job}","run":"{run}","stream":"{stream}","line":"#)
    } else {
        format!("{} output {job}  run={run} {stream}: ", console.zone().wall_time(now))
    };
    let mut text = Vec::with_capacity(bytes.len() * 2 + prefix.len());
    let mut add = |part: &[u8]| {
        let part = String::from_utf8_lossy(part);
        text.extend_from_slice(prefix.as_bytes());
        if json {
            let _ = serde_json::to_writer(&mut text, &part);
            text.push(b'}');
        } else {
            text.extend_from_slice(printable(part.strip_suffix('\r').unwrap_or(&part)).as_bytes());
        }
        text.push(b'\n');
    };
    for mut line in bytes.strip_suffix(b"\n").unwrap_or(bytes).split(|byte| *byte == b'\n') {
        while line.len() > MAX_LINE_BYTES {
            let (part, rest) = line.split_at(split_point(line));
            add(part);
            line = rest;
        }
        add(line);
    }
    text
}
