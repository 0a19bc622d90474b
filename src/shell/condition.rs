//! Three-valued logic for the conditions of shell text that is read and not run.

/// Whether something succeeds or runs. The order makes `min` a logical and, and `max` a logical or.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    No,
    Maybe,
    Yes,
}

impl std::ops::Not for Certainty {
    type Output = Self;

    fn not(self) -> Self {
        match self {
            Self::No => Self::Yes,
            Self::Maybe => Self::Maybe,
            Self::Yes => Self::No,
        }
    }
}

impl From<bool> for Certainty {
    fn from(is_true: bool) -> Self {
        if is_true { Self::Yes } else { Self::No }
    }
}

#[derive(Clone, Copy)]
pub enum Operator {
    And,
    Or,
}

/// A list such as `a && b || c`, part-way through.
#[derive(Clone, Copy)]
pub struct AndOrList {
    /// Whether it has succeeded so far.
    pub status: Certainty,
    /// What stands before the next command. None if that command starts a new list.
    pub operator: Option<Operator>,
}

impl AndOrList {
    pub const NEW: Self = Self { status: Certainty::Yes, operator: None };

    pub fn next_runs(self) -> Certainty {
        match self.operator {
            Some(Operator::And) => self.status,
            Some(Operator::Or) => !self.status,
            None => Certainty::Yes,
        }
    }

    pub fn add_result(&mut self, result: Certainty) {
        self.status = match self.operator.take() {
            Some(Operator::And) => self.status.min(result),
            Some(Operator::Or) => self.status.max(result),
            None => result,
        };
    }
}
