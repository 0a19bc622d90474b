//! Turns a run's output into console lines that name the run, and stay valid whatever the bytes were.

use jiff::Timestamp;

use super::console::{Console, Credit};
use crate::model::text::printable;
use crate::model::{RunSpec, Stream};

/// A longer line is shown in parts.
const LONGEST_LINE: usize = 16 << 10;

#[derive(Default)]
pub struct Lines {
    /// For each stream, what has come since its last newline.
    unfinished: [Vec<u8>; 2],
    credit: Credit,
}

impl Lines {
    pub async fn show(&mut self, console: &Console, spec: &RunSpec, stream: Stream, bytes: &[u8]) {
        let pending = &mut self.unfinished[stream as usize];
        pending.extend_from_slice(bytes);
        let mut whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        while pending.len() - whole > LONGEST_LINE {
            whole += cut(&pending[whole..]);
        }
        self.show_first(console, spec, stream, whole).await;
    }

    /// Shows the last lines, which have no newline.
    pub async fn finish(&mut self, console: &Console, spec: &RunSpec) {
        for stream in [Stream::Stdout, Stream::Stderr] {
            self.show_first(console, spec, stream, self.unfinished[stream as usize].len()).await;
        }
    }

    async fn show_first(&mut self, console: &Console, spec: &RunSpec, stream: Stream, length: usize) {
        let (pending, options) = (&mut self.unfinished[stream as usize], console.options());
        if length > 0 && options.raw_output {
            console.output(&self.credit, stream, pending[..length].to_vec()).await;
        } else if length > 0 && !options.quiet {
            console.output(&self.credit, Stream::Stdout, wrap(console, spec, stream, &pending[..length])).await;
        }
        pending.drain(..length);
    }
}

/// Where to cut a line that is too long: at the limit, but not inside a character.
fn cut(line: &[u8]) -> usize {
    (LONGEST_LINE - 3..=LONGEST_LINE).rfind(|at| line[*at] & 0xc0 != 0x80).unwrap_or(LONGEST_LINE)
}

fn wrap(console: &Console, spec: &RunSpec, stream: Stream, bytes: &[u8]) -> Vec<u8> {
    let (now, RunSpec { job, run, .. }, json) = (Timestamp::now(), spec, console.options().json);
    let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    let opening = match json {
        true => format!(r#"{{"time":"{now}","event":"output","job":"{job}","run":"{run}","stream":"{stream}","line":"#),
        false => format!("{} output {job}  run={run} {stream}: ", console.zone().wall_time(now)),
    };
    let mut text = Vec::with_capacity(bytes.len() * 2 + opening.len());
    let mut add = |part: &[u8]| {
        let part = String::from_utf8_lossy(part);
        text.extend_from_slice(opening.as_bytes());
        if json {
            let _ = serde_json::to_writer(&mut text, &part);
            text.push(b'}');
        } else {
            text.extend_from_slice(printable(part.strip_suffix('\r').unwrap_or(&part)).as_bytes());
        }
        text.push(b'\n');
    };
    for mut line in bytes.strip_suffix(b"\n").unwrap_or(bytes).split(|byte| *byte == b'\n') {
        while line.len() > LONGEST_LINE {
            let (part, rest) = line.split_at(cut(line));
            add(part);
            line = rest;
        }
        add(line);
    }
    text
}
