//! Reads the lines of a log file, which a power cut may have left torn or full of NULs.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom, Take};
use std::ops::Range;

/// Far longer than any real line. It bounds what a stretch of NULs can cost.
const MAX_LINE_BYTES: usize = 1 << 20;

pub struct Lines<'a> {
    reader: BufReader<Take<&'a File>>,
    line: Vec<u8>,
    /// Where in the file the last line that was returned ends.
    pub offset: u64,
}

impl<'a> Lines<'a> {
    pub fn new(mut file: &'a File, range: Range<u64>) -> io::Result<Self> {
        file.seek(SeekFrom::Start(range.start))?;
        let reader = BufReader::new(file.take(range.end.saturating_sub(range.start)));
        Ok(Self { reader, line: Vec::new(), offset: range.start })
    }

    /// The next whole line. Of one that is too long it gives the end, since that is where an entry would be.
    pub fn next_line(&mut self) -> io::Result<Option<&[u8]>> {
        self.line.clear();
        let mut length = 0;
        while !self.line.ends_with(b"\n") {
            self.line.drain(..self.line.len().saturating_sub(MAX_LINE_BYTES));
            match self.reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut self.line)? {
                0 => return Ok(None),
                read => length += read as u64,
            }
        }
        self.offset += length;
        Ok(Some(&self.line))
    }
}
