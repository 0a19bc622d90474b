//! The part of a round that blocks, and so is done on a thread of its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::fleet::{self, Member, Operation, OperationResult, View};
use crate::model::{Job, Name, Settings};
use crate::store::{Priority, Session, Store, StoreProblem};

pub struct Plan {
    /// They name the store.
    pub settings: Arc<Settings>,
    pub time_limit: Duration,
    pub member: Member,
    pub operations: Vec<Operation>,
    /// Set if a view is wanted. See [`View::take`].
    pub chains: Option<Vec<(Name, Option<u64>)>>,
    /// New jobs, whose faults should show now and not at their first slot.
    pub to_probe: Vec<Arc<Job>>,
}

pub struct Round {
    /// None if the store's URL cannot be read.
    pub session: Option<Session>,
    pub plan: Plan,
    pub result: Result<RoundResult>,
}

pub struct RoundResult {
    pub outcomes: Vec<Result<OperationResult>>,
    /// Its failure takes nothing from what the operations have done.
    pub view: Option<Result<View>>,
    pub problems: Vec<StoreProblem>,
}

impl Plan {
    pub fn carry_out(self, session: Option<Session>) -> Round {
        let open =
            || Session::new(Store::of(&self.settings)?.context("there is no store")?.with_priority(Priority::Exempt));
        match session.map_or_else(open, Ok) {
            Ok(mut session) => Round { result: self.use_store(&mut session), session: Some(session), plan: self },
            Err(error) => Round { session: None, plan: self, result: Err(error) },
        }
    }

    fn use_store(&self, session: &mut Session) -> Result<RoundResult> {
        session.time_limit = self.time_limit;
        let outcomes = fleet::carry_out(session, &self.member, &self.operations)?;
        let view = self.chains.as_ref().map(|chains| View::take(session, chains));
        // Any error of the store's shows in the next round.
        let problems = (!self.to_probe.is_empty()).then(|| session.probe(&self.to_probe).ok()).flatten();
        Ok(RoundResult { outcomes, view, problems: problems.unwrap_or_default() })
    }
}
