//! A file's text, which turns a byte range into a problem with its line number and excerpt.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use crate::model::Problem;

pub struct Source<'a> {
    pub path: Arc<Path>,
    pub text: &'a str,
    line_starts: Vec<usize>,
}

impl<'a> Source<'a> {
    pub fn new(path: &Path, text: &'a str) -> Self {
        let line_starts = std::iter::once(0).chain(text.match_indices('\n').map(|(at, _)| at + 1)).collect();
        Self { path: path.into(), text, line_starts }
    }

    /// The number of the line that holds a byte.
    pub fn line_of(&self, offset: usize) -> u32 {
        self.line_starts.partition_point(|start| *start <= offset) as u32
    }

    /// An error at these bytes. What follows the first `; ` of the text is the remedy.
    pub fn error(&self, span: Range<usize>, text: impl std::fmt::Display) -> Problem {
        let line = self.line_of(span.start);
        let start = self.line_starts[line as usize - 1];
        let end = self.line_starts.get(line as usize).copied().unwrap_or(self.text.len());
        let shown = self.text[start..end].trim_end_matches(['\r', '\n']);
        Problem::error(self.path.clone(), text)
            .on_line(line)
            .showing(shown, span.start - start..span.end.max(span.start) - start)
    }

    pub fn warning(&self, span: Range<usize>, text: impl std::fmt::Display) -> Problem {
        Problem { level: crate::model::Level::Warning, ..self.error(span, text) }
    }
}
