//! Schedules: their syntax, and the slots they give in a time zone.
//!
//! `parse` turns text into a [`Schedule`], `calendar` finds the dates and times that it matches, and [`Timetable`]
//! places those in a [`Zone`].

mod calendar;
mod error;
mod expression;
mod foreign;
pub mod names;
mod parse;
mod timetable;
mod zone;

pub use error::SyntaxError;
pub use expression::{Schedule, Syntax};
pub use timetable::{SlotCache, Slots, Timetable};
pub use zone::{TZDATA_VERSION_FILE, Zone, clear_zone_cache, tzdb_in_use};
