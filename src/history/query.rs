//! The questions that history answers. Each walks an index, so that its cost goes by the answer and not by the past.

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{OptionalExtension, Params, params};
use serde::Serialize;

use super::History;
use super::row::{self, COLUMNS, Class, Json, Word, instant, nanos};
use crate::model::{Blocked, Event, Milestone, Name, Notice, RunId};

/// The events in the index of slots. A success is left out of it, since it always has a start.
const SLOTTED: &str = "events INDEXED BY by_slot WHERE job = ?1 AND class != 'success'";

/// A place between two events, in the order of their times.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    time: i64,
    id: i64,
}

impl Mark {
    /// Before the events of this instant.
    pub fn at(time: Timestamp) -> Self {
        Self { time: nanos(time), id: 0 }
    }
}

/// Which events are meant.
#[derive(Clone, Copy)]
pub struct Selection<'a> {
    pub job: Option<&'a Name>,
    pub classes: &'a [Class],
    pub from: Mark,
    /// The last instant that is included.
    pub until: Timestamp,
}

impl<'a> Selection<'a> {
    pub fn of(job: Option<&'a Name>, classes: &'a [Class]) -> Self {
        Self { job, classes, from: Mark::at(Timestamp::MIN), until: Timestamp::MAX }
    }

    pub fn between(self, from: Timestamp, until: Timestamp) -> Self {
        Self { from: Mark::at(from), until, ..self }
    }

    /// One walk of an index for each class, which SQLite merges. The job is parameter 1.
    pub(super) fn sql(&self, columns: &str, order: &str) -> String {
        let (index, job) = if self.job.is_some() { ("by_job", "job = ?1") } else { ("by_time", "?1 IS NULL") };
        let walk = |class: &Class| {
            format!(
                "SELECT {columns} FROM events INDEXED BY {index} WHERE {job} AND class = '{}' \
                 AND time BETWEEN ?2 AND ?4 AND (time > ?2 OR id > ?3)",
                class.as_str()
            )
        };
        let walks: Vec<String> = self.classes.iter().map(walk).collect();
        format!("{} ORDER BY time {order}, id {order} LIMIT ?5 OFFSET ?6", walks.join(" UNION ALL "))
    }

    pub(super) fn values(&self, limit: u32, offset: u32) -> impl Params {
        (self.job.map(Name::as_str), self.from.time, self.from.id, nanos(self.until), limit, offset)
    }
}

/// How a job has been doing of late. Runs of `solocron lock` under its name are left out.
#[derive(Debug, Default)]
pub struct Trend {
    /// Its latest `exit` events, oldest first: up to 20, each with its duration and its count of detached processes.
    pub exits: Vec<Event>,
    /// The slots skipped for a busy or unusable lock since it last started here or elsewhere, counted up to 1,000.
    pub blocked: Option<Blocked>,
}

/// How many events of a class fell in one of the equal parts of a stretch of time.
#[derive(Debug, PartialEq, Serialize)]
pub struct Density {
    pub part: u32,
    pub class: Class,
    pub count: u32,
}

impl History {
    fn events(&self, sql: &str, values: impl Params) -> Result<Vec<Event>> {
        Ok(self.db.prepare_cached(sql)?.query_map(values, row::event)?.collect::<Result<_, _>>()?)
    }

    /// The first `count` events, and the mark from which the next ones follow.
    pub fn earliest(&self, selection: Selection, count: u32) -> Result<(Vec<Event>, Mark)> {
        let (mut statement, mut mark) = (self.db.prepare_cached(&selection.sql(COLUMNS, "ASC"))?, selection.from);
        let rows = statement.query_map(selection.values(count, 0), |row| {
            mark = Mark { time: row.get(0)?, id: row.get(1)? };
            row::event(row)
        })?;
        Ok((rows.collect::<Result<_, _>>()?, mark))
    }

    /// The last `count` events, oldest first.
    pub fn latest(&self, selection: Selection, count: u32) -> Result<Vec<Event>> {
        let mut events = self.events(&selection.sql(COLUMNS, "DESC"), selection.values(count, 0))?;
        events.reverse();
        Ok(events)
    }

    pub fn last(&self, selection: Selection) -> Result<Option<Event>> {
        Ok(self.latest(selection, 1)?.pop())
    }

    /// The mark that the last `count` events follow, if any come before them.
    pub fn before_latest(&self, selection: Selection, count: u32) -> Result<Option<Mark>> {
        let mut statement = self.db.prepare_cached(&selection.sql("time, id", "DESC"))?;
        let mark = |row: &rusqlite::Row| Ok(Mark { time: row.get(0)?, id: row.get(1)? });
        Ok(statement.query_row(selection.values(1, count), mark).optional()?)
    }

    /// The events of one run, in the order in which they were logged.
    pub fn run(&self, run: RunId) -> Result<Vec<Event>> {
        self.events(&format!("SELECT {COLUMNS} FROM events WHERE run = ? ORDER BY id"), [run.as_str()])
    }

    /// The latest start of each run that has not been seen to end.
    pub fn open_runs(&self) -> Result<Vec<Event>> {
        let starts =
            "SELECT (SELECT max(id) FROM events INDEXED BY by_run WHERE run = open.run AND class = 'start') FROM open";
        self.events(&format!("SELECT {COLUMNS} FROM events WHERE id IN ({starts}) ORDER BY time"), [])
    }

    /// The job's first slot at or after an instant that has an event. Missed slots count as the last of them.
    pub fn slot_from(&self, job: &Name, time: Timestamp) -> Result<Option<Timestamp>> {
        self.nearest_slot(job, time, "slot >= ?2 ORDER BY slot")
    }

    /// The job's last slot at or before an instant that has an event.
    pub fn slot_until(&self, job: &Name, time: Timestamp) -> Result<Option<Timestamp>> {
        self.nearest_slot(job, time, "slot <= ?2 ORDER BY slot DESC")
    }

    fn nearest_slot(&self, job: &Name, time: Timestamp, rest: &str) -> Result<Option<Timestamp>> {
        let sql = format!("SELECT slot FROM {SLOTTED} AND {rest} LIMIT 1");
        Ok(self.db.query_row(&sql, params![job.as_str(), nanos(time)], |row| row.get(0)).optional()?.map(instant))
    }

    /// The runs that were meant for a slot. There are two when one was still queued as its daemon died.
    pub fn runs_of_slot(&self, job: &Name, slot: Timestamp) -> Result<Vec<RunId>> {
        let mut statement =
            self.db.prepare(&format!("SELECT run FROM {SLOTTED} AND slot = ?2 GROUP BY run ORDER BY min(id)"))?;
        let runs =
            statement.query_map(params![job.as_str(), nanos(slot)], |row| Ok(row.get::<_, Word<RunId>>(0)?.0))?;
        Ok(runs.collect::<Result<_, _>>()?)
    }

    /// Every job and lock that has an event, in order.
    pub fn names(&self) -> Result<Vec<Name>> {
        // Steps from name to name, where DISTINCT would read every row.
        let mut statement = self.db.prepare_cached(
            "WITH RECURSIVE names (job) AS (
                 SELECT min(job) FROM events
                 UNION ALL SELECT (SELECT min(job) FROM events WHERE job > names.job) FROM names WHERE job IS NOT NULL
             ) SELECT job FROM names WHERE job IS NOT NULL",
        )?;
        Ok(statement.query_map([], |row| Ok(row.get::<_, Word<Name>>(0)?.0))?.collect::<Result<_, _>>()?)
    }

    /// The last notice of this kind up to an instant.
    pub fn milestone_until(&self, milestone: Milestone, time: Timestamp) -> Result<Option<Notice>> {
        self.milestone(milestone, time, "time <= ?2 ORDER BY time DESC")
    }

    /// The first notice of this kind after an instant.
    pub fn milestone_after(&self, milestone: Milestone, time: Timestamp) -> Result<Option<Notice>> {
        self.milestone(milestone, time, "time > ?2 ORDER BY time")
    }

    fn milestone(&self, milestone: Milestone, time: Timestamp, rest: &str) -> Result<Option<Notice>> {
        let sql = format!("SELECT notice FROM notices WHERE milestone = ?1 AND {rest} LIMIT 1");
        let notice = self.db.query_row(&sql, params![milestone.as_str(), nanos(time)], |row| row.get::<_, Json<_>>(0));
        Ok(notice.optional()?.map(|notice| notice.0))
    }

    pub fn trend(&self, job: &Name) -> Result<Trend> {
        let mut exits = self.latest(Selection::of(Some(job), Class::EXITS), 20)?;
        exits.retain(Event::is_about_job);
        let started = self.last(Selection::of(Some(job), &[Class::Start]))?.map_or(Timestamp::MIN, |start| start.time);
        let skips = Selection::of(Some(job), &[Class::Skipped]).between(started, Timestamp::MAX);
        let mut series = None;
        for event in self.latest(skips, 1000)?.iter().filter(|event| event.is_about_job()) {
            Blocked::follow(&mut series, event);
        }
        Ok(Trend { exits, blocked: series.map(|series| *series) })
    }

    /// Counts a job's exits and skips in each of `parts` equal parts of a stretch of time.
    pub fn density(&self, job: &Name, from: Timestamp, until: Timestamp, parts: u32) -> Result<Vec<Density>> {
        let mut count = self
            .db
            .prepare_cached("SELECT count(*) FROM events WHERE job = ? AND class = ? AND time >= ? AND time < ?")?;
        let step = nanos(until).saturating_sub(nanos(from)) / i64::from(parts.max(1));
        let edge = |part: u32| nanos(from) + step * i64::from(part);
        let mut found = Vec::new();
        for class in [Class::Success, Class::Skipped, Class::Failed] {
            for part in 0..parts {
                let values = params![job.as_str(), class.as_str(), edge(part), edge(part + 1)];
                found.push(Density { part, class, count: count.query_row(values, |row| row.get(0))? });
            }
        }
        found.retain(|density| density.count > 0);
        Ok(found)
    }
}
