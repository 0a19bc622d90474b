//! A run's output on disk, within a fixed size: its beginning, and a ring that holds its end.
//!
//! The file is 8 bytes of format name, the size limit, and the count of bytes written (both little-endian, the count
//! kept up only once the limit is passed); then the first half of the limit; then the ring.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::dir::StateDir;
use crate::model::RunId;

const FORMAT: &[u8; 8] = b"soloout1";
const HEADER: u64 = 24;

#[derive(Clone, Copy)]
struct Layout {
    limit: u64,
}

impl Layout {
    fn head(self) -> u64 {
        self.limit / 2
    }

    fn ring(self) -> u64 {
        self.limit - self.head()
    }

    /// The offset in the file of the output's byte at `position`, and how many bytes fit there before the ring wraps.
    fn locate(self, position: u64) -> (u64, u64) {
        let index = position.checked_sub(self.head()).map_or(position, |past| self.head() + past % self.ring());
        (HEADER + index, self.limit - index)
    }
}

/// Output that waits for the disk. What later output would overwrite in the ring is dropped here already, so it never
/// has more than the limit.
pub struct Unsaved {
    layout: Layout,
    /// How many bytes have been pushed in all.
    total: u64,
    head: Vec<u8>,
    /// The bytes between `head` and `tail`.
    dropped: u64,
    tail: VecDeque<u8>,
}

impl Unsaved {
    pub fn new(limit: u64) -> Self {
        Self { layout: Layout { limit }, total: 0, head: Vec::new(), dropped: 0, tail: VecDeque::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) {
        let (head, tail) =
            bytes.split_at(self.layout.head().saturating_sub(self.total).min(bytes.len() as u64) as usize);
        self.total += bytes.len() as u64;
        self.head.extend(head);
        self.tail.extend(tail);
        let excess = (self.tail.len() as u64).saturating_sub(self.layout.ring());
        self.tail.drain(..excess as usize);
        self.dropped += excess;
    }

    pub fn size(&self) -> usize {
        self.head.len() + self.tail.len()
    }

    /// Takes out all that waits, for [`Writer::save`].
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self { total: self.total, ..Self::new(self.layout.limit) })
    }
}

pub struct Writer {
    run: RunId,
    layout: Layout,
    file: Option<File>,
    written: u64,
}

impl Writer {
    /// No file is made for a run that prints nothing.
    pub fn new(run: RunId, limit: u64) -> Self {
        Self { run, layout: Layout { limit }, file: None, written: 0 }
    }

    pub fn save(&mut self, state: &StateDir, mut unsaved: Unsaved) -> io::Result<()> {
        self.write(state, &unsaved.head)?;
        self.written += unsaved.dropped;
        self.write(state, unsaved.tail.make_contiguous())
    }

    pub fn write(&mut self, state: &StateDir, mut bytes: &[u8]) -> io::Result<()> {
        if self.layout.limit == 0 || bytes.is_empty() {
            return Ok(());
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                let file = state.open(&state.output_file(self.run))?;
                // An earlier runner of this run may have written to it. Under the same limit, this goes on from there.
                let earlier = Reader::open(state, self.run).and_then(|reader| reader.header()).ok().flatten();
                if let Some((_, written)) = earlier.filter(|(layout, _)| layout.limit == self.layout.limit) {
                    self.written += written;
                } else {
                    if earlier.is_some() {
                        file.set_len(0)?;
                    }
                    file.write_all_at(&[*FORMAT, self.layout.limit.to_le_bytes(), [0; 8]].concat(), 0)?;
                }
                none.insert(file)
            }
        };
        while !bytes.is_empty() {
            let (offset, room) = self.layout.locate(self.written);
            let (part, rest) = bytes.split_at(room.min(bytes.len() as u64) as usize);
            file.write_all_at(part, offset)?;
            self.written += part.len() as u64;
            bytes = rest;
        }
        if self.written > self.layout.limit { file.write_all_at(&self.written.to_le_bytes(), 16) } else { Ok(()) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Bytes(Vec<u8>),
    /// So many bytes were not kept.
    Gap(u64),
}

/// Reads output in order, also while it is being written.
pub struct Reader {
    file: File,
    position: u64,
}

impl Reader {
    /// Fails with `NotFound` when the run has printed nothing, or its output has expired.
    pub fn open(state: &StateDir, run: RunId) -> io::Result<Self> {
        Ok(Self { file: File::open(state.output_file(run))?, position: 0 })
    }

    /// The next piece, or None at what is now the end.
    pub fn read(&mut self) -> io::Result<Option<Piece>> {
        let Some((layout, written)) = self.header()?.filter(|(_, written)| self.position < *written) else {
            return Ok(None);
        };
        let oldest = written.saturating_sub(layout.ring());
        if (layout.head()..oldest).contains(&self.position) {
            let skipped = oldest - self.position;
            self.position = oldest;
            return Ok(Some(Piece::Gap(skipped)));
        }
        let end = if self.position < layout.head() { written.min(layout.head()) } else { written };
        let (offset, room) = layout.locate(self.position);
        let mut bytes = vec![0; (end - self.position).min(room).min(1 << 16) as usize];
        self.file.read_exact_at(&mut bytes, offset)?;
        self.position += bytes.len() as u64;
        Ok(Some(Piece::Bytes(bytes)))
    }

    fn header(&self) -> io::Result<Option<(Layout, u64)>> {
        let Some(stored) = self.file.metadata()?.len().checked_sub(HEADER) else { return Ok(None) };
        let mut header = [[0; 8]; 3];
        self.file.read_exact_at(header.as_flattened_mut(), 0)?;
        let (limit, written) = (u64::from_le_bytes(header[1]), u64::from_le_bytes(header[2]));
        if header[0] != *FORMAT || limit == 0 {
            return Err(io::Error::other("this is not an output file of a format that this version knows"));
        }
        Ok(Some((Layout { limit }, written.max(stored))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_beginning_and_the_end_are_kept_however_the_output_is_cut() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir::locate(Some(folder.path())).unwrap();
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (run, limit) = (RunId::random(&mut random), random.usize(1..60));
            let output: Vec<u8> = (0..random.usize(1..200)).map(|_| random.u8(..)).collect();
            let mut writer = Writer::new(run, limit as u64);
            let mut unsaved = Unsaved::new(limit as u64);
            for chunk in output.chunks(random.usize(1..90)) {
                unsaved.push(chunk);
                assert!(unsaved.size() <= limit, "seed {seed}");
                if random.bool() {
                    writer.save(&state, unsaved.take()).unwrap();
                    // The next attempt may have another runner.
                    if random.u8(..4) == 0 {
                        (writer, unsaved) = (Writer::new(run, limit as u64), Unsaved::new(limit as u64));
                    }
                }
            }
            writer.save(&state, unsaved.take()).unwrap();

            let mut reader = Reader::open(&state, run).unwrap();
            let mut seen = Vec::new();
            while let Some(piece) = reader.read().unwrap() {
                match piece {
                    Piece::Bytes(bytes) => seen.extend(bytes.into_iter().map(Some)),
                    Piece::Gap(count) => seen.extend((0..count).map(|_| None)),
                }
            }
            let kept = |at: usize| at < limit / 2 || at + limit.div_ceil(2) >= output.len();
            let expected: Vec<_> = output.iter().enumerate().map(|(at, byte)| kept(at).then_some(*byte)).collect();
            assert_eq!(seen, expected, "seed {seed}");
        }
    }
}
