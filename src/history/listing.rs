//! Lists events a page at a time, so that the database is not kept locked while a slow reader prints them.

use anyhow::Result;

use super::fleet::FleetHistory;
use super::query::Selection;
use crate::model::Event;
use crate::state::StateDir;

const MIN_PAGE_SIZE: u32 = 5000;

/// The events of a selection, oldest first.
pub struct Listing<'a> {
    state: &'a StateDir,
    fleet: &'a FleetHistory,
    page_size: u32,
    /// The events after the present page.
    rest: Selection<'a>,
    /// How many events are still wanted, those of the present page included.
    remaining: u32,
    page: Vec<Event>,
    is_truncated: bool,
}

impl<'a> Listing<'a> {
    /// Fetches the first page: of the latest events if `last` gives their number, or else of all.
    pub fn open(
        state: &'a StateDir,
        fleet: &'a FleetHistory,
        selection: Selection<'a>,
        last: Option<u32>,
    ) -> Result<Self> {
        let remaining = last.unwrap_or(u32::MAX);
        // The fleet's events are merged in again for each page, so a page is at least as large as they are.
        let page_size = MIN_PAGE_SIZE.max(fleet.count_events() as u32);
        fleet.query(state, |history| {
            let start = match last {
                Some(count) => history.before_latest(selection, count)?,
                None => None,
            };
            let wanted = Selection { from: start.unwrap_or(selection.from), ..selection };
            let (page, next) = history.earliest(wanted, remaining.min(page_size))?;
            let rest = Selection { from: next, ..selection };
            Ok(Self { state, fleet, page_size, rest, remaining, page, is_truncated: start.is_some() })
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
        if self.page.len() < self.page_size as usize {
            return Ok(false);
        }
        self.remaining -= self.page_size;
        let (page, next) =
            self.fleet.query(self.state, |history| history.earliest(self.rest, self.remaining.min(self.page_size)))?;
        self.page = page;
        self.rest.from = next;
        Ok(true)
    }
}
