//! The queries that retention needs: which runs never expire, and deleting the rest.

use std::collections::HashSet;

use anyhow::Result;
use jiff::Timestamp;

use super::database::History;
use super::query::Selection;
use super::row::{Class, Text, nanos};
use crate::model::{Name, RunId};

const RUNS_KEPT: usize = 10;

impl History {
    /// A job's last ten runs, and its last ten that started, which a long series of skips must not push out.
    pub fn last_runs(&self, job: &Name) -> Result<HashSet<RunId>> {
        let mut kept = HashSet::new();
        for classes in [Class::ALL, &[Class::Start]] {
            let selection = Selection::of(Some(job), classes);
            let mut runs = HashSet::new();
            let mut statement = self.db.prepare_cached(&selection.sql("time, id, run", "DESC"))?;
            let mut rows = statement.query(selection.values(u32::MAX, 0))?;
            while runs.len() < RUNS_KEPT
                && let Some(row) = rows.next()?
            {
                runs.insert(row.get::<_, Text<RunId>>(2)?.0);
            }
            kept.extend(runs);
        }
        Ok(kept)
    }

    /// Removes every event of these runs.
    pub fn delete_runs(&self, runs: impl IntoIterator<Item = RunId>) -> Result<()> {
        for run in runs {
            for sql in ["DELETE FROM events WHERE run = ?", "DELETE FROM open WHERE run = ?"] {
                self.db.prepare_cached(sql)?.execute([run.as_str()])?;
            }
        }
        Ok(())
    }

    /// Deletes the notices before an instant, except the last of each kind, which gives the daemon's state at that
    /// instant.
    pub fn delete_notices(&self, before: Timestamp) -> Result<()> {
        let sql = "DELETE FROM notices AS old WHERE time < (
                       SELECT max(time) FROM notices WHERE milestone = old.milestone AND time < ?)";
        self.db.execute(sql, [nanos(before)])?;
        Ok(())
    }
}
