//! Lists events a page at a time, so that the database is not kept locked while a slow reader prints them.

use anyhow::Result;

use super::index::query;
use super::query::Selection;
use crate::model::Event;
use crate::state::StateDir;

const PAGE_SIZE: u32 = 5000;

/// The events of a selection, oldest first.
pub struct Listing<'a> {
    state: &'a StateDir,
    /// The events after the present page.
    rest: Selection<'a>,
    /// How many events are still wanted, those of the present page included.
    remaining: u32,
    page: Vec<Event>,
    is_truncated: bool,
}

impl<'a> Listing<'a> {
    /// Fetches the first page: of the latest events if `last` gives their number, or else of all.
    pub fn open(state: &'a StateDir, selection: Selection<'a>, last: Option<u32>) -> Result<Self> {
        let remaining = last.unwrap_or(u32::MAX);
        query(state, |history| {
            let start = match last {
                Some(count) => history.before_latest(selection, count)?,
                None => None,
            };
            let wanted = Selection { from: start.unwrap_or(selection.from), ..selection };
            let (page, next) = history.earliest(wanted, remaining.min(PAGE_SIZE))?;
            let rest = Selection { from: next, ..selection };
            Ok(Self { state, rest, remaining, page, is_truncated: start.is_some() })
        })
    }

    /// Whether the selection has earlier events than those that are listed.
    pub fn is_truncated(&self) -> bool {
        self.is_truncated
    }

    pub fn page(&self) -> &[Event] {
        &self.page
    }

    /// Fetches the next page. Returns false if the present one is the last.
    pub fn next_page(&mut self) -> Result<bool> {
        if self.page.len() < PAGE_SIZE as usize {
            return Ok(false);
        }
        self.remaining -= PAGE_SIZE;
        let (page, next) = query(self.state, |history| history.earliest(self.rest, self.remaining.min(PAGE_SIZE)))?;
        self.page = page;
        self.rest.from = next;
        Ok(true)
    }
}
