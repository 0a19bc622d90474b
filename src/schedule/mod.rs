//! Schedules: their syntax, and the slots they give in a time zone.

mod calendar;
mod foreign;
mod parse;
mod timetable;
mod zone;

use std::fmt;
use std::sync::Arc;

use calendar::Calendar;
pub use parse::{Syntax, SyntaxError};
pub use timetable::{Searches, Slots, Timetable};
pub use zone::{TZDATA_VERSION_FILE, Zone, forget_zones, tzdb_in_use};

/// One parsed expression. Cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct Schedule(Arc<Expression>);

#[derive(Debug, PartialEq)]
struct Expression {
    text: Box<str>,
    syntax: Syntax,
    rule: Rule,
}

#[derive(Clone, Debug, PartialEq)]
enum Rule {
    Calendar(Calendar),
    /// Every so many seconds, counted from the Unix epoch.
    Every(i64),
    Reboot,
}

impl Schedule {
    fn rule(&self) -> &Rule {
        &self.0.rule
    }

    /// The expression in lower case, with single blanks.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    pub fn is_reboot(&self) -> bool {
        *self.rule() == Rule::Reboot
    }

    /// Whether it names a time of day, rather than following real time through clock changes.
    fn is_fixed_time(&self) -> bool {
        matches!(self.rule(), Rule::Calendar(calendar) if calendar.fixed_time)
    }

    /// Whether no date at all matches, as in `0 0 31 2 *`.
    pub fn never_fires(&self) -> bool {
        matches!(self.rule(), Rule::Calendar(calendar) if calendar.never)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}
