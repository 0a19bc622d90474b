//! A parsed schedule expression.

use std::fmt;
use std::sync::Arc;

use super::calendar::{Calendar, bits};

/// The ways in which crons read the same fields differently.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Syntax {
    /// Six fields start with seconds. A day field that starts with `*` counts as unrestricted.
    #[default]
    Solocron,
    /// Six fields end with a year. Only a lone `*` is unrestricted.
    Supercronic,
    /// A day field is restricted when it leaves a day out, and steps over the days of the month start at 0.
    Busybox,
}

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
pub(super) enum Rule {
    Calendar(Calendar),
    /// Every so many seconds, counted from the Unix epoch.
    Every(i64),
    Reboot,
    Always,
}

impl Schedule {
    pub(super) fn new(text: String, syntax: Syntax, rule: Rule) -> Self {
        Self(Arc::new(Expression { text: text.into(), syntax, rule }))
    }

    pub(super) fn syntax(&self) -> Syntax {
        self.0.syntax
    }

    pub(super) fn rule(&self) -> &Rule {
        &self.0.rule
    }

    /// The expression in lower case, with single blanks.
    pub fn as_str(&self) -> &str {
        &self.0.text
    }

    /// The days that its day field has by number. In busybox's syntax that can include 0.
    pub fn days_of_month(&self) -> Vec<u32> {
        let Rule::Calendar(calendar) = self.rule() else { return Vec::new() };
        bits(calendar.days.of_month.into()).collect()
    }

    pub fn is_always(&self) -> bool {
        *self.rule() == Rule::Always
    }

    pub fn is_reboot(&self) -> bool {
        *self.rule() == Rule::Reboot
    }

    /// Whether it names a time of day, rather than following real time through clock changes.
    pub(super) fn is_fixed_time(&self) -> bool {
        matches!(self.rule(), Rule::Calendar(calendar) if calendar.fixed_time)
    }

    /// False for `@always`, and for a date that does not exist. The slot of `@reboot` is the daemon's first start.
    pub fn has_slots(&self) -> bool {
        !self.is_always() && !self.never_fires()
    }

    /// Whether no date at all matches, as in `0 0 31 2 *`.
    pub fn never_fires(&self) -> bool {
        matches!(self.rule(), Rule::Calendar(calendar) if calendar.never_matches)
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.as_str())
    }
}
