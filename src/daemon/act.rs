//! Passes inputs to the engine and carries out its actions.

use std::rc::Rc;

use jiff::Timestamp;
use tokio::io::Interest;

use super::Daemon;
use crate::control::{self, Reply, Report};
use crate::engine::{Action, Input, Now};
use crate::journal;
use crate::model::{Event, RunSpec, What};
use crate::sys::clock::{Alarm, uptime};
use crate::sys::hostname;

pub async fn tick(daemon: Rc<Daemon>) {
    loop {
        let rang = tokio::select! {
            rang = daemon.wall_alarm.async_io(Interest::READABLE, Alarm::take) => rang,
            rang = daemon.uptime_alarm.async_io(Interest::READABLE, Alarm::take) => rang,
        };
        match rang {
            Ok(()) => daemon.input(Input::Tick),
            Err(error) => return daemon.abort(anyhow::Error::new(error).context("cannot read the timer")),
        }
    }
}

impl Daemon {
    pub(super) fn input(self: &Rc<Self>, input: Input) {
        let actions = self.engine.borrow_mut().step(Now { wall: Timestamp::now(), uptime: uptime() }, input);
        let crowd = actions.iter().filter(|action| matches!(action, Action::Launch(..))).count() as u32;
        let mut failed = Vec::new();
        for action in actions {
            match action {
                Action::Launch(job, spec) => failed.extend(self.launch(&job, &spec, crowd).err()),
                Action::Halt(run, halt) => self.halt(run, halt),
                Action::Log(event) => self.log(event),
                Action::Checkpoint => self.checkpoint(),
            }
        }
        failed.into_iter().for_each(|run| self.input(Input::Ended(run)));
        if let Err(error) = self.set_alarms() {
            self.abort(anyhow::Error::new(error).context("cannot set the timer, so no job could start"));
        }
        self.stepped.send_replace(());
    }

    fn set_alarms(&self) -> std::io::Result<()> {
        let wake = self.engine.borrow_mut().wake();
        // Setting an alarm clears its ring. A step of the clock that rang it unseen must not be lost with that.
        let stepped = self.wall_alarm.get_ref().take().is_ok();
        let past = || Timestamp::now() - jiff::SignedDuration::from_hours(1);
        self.wall_alarm.get_ref().set_wall(if stepped { Some(past()) } else { wake.wall })?;
        self.uptime_alarm.get_ref().set_uptime(wake.uptime)
    }

    pub(super) fn log_for(self: &Rc<Self>, spec: &RunSpec, what: What) {
        self.log(spec.event(Timestamp::now(), hostname(), what));
    }

    fn log(self: &Rc<Self>, event: Event) {
        let unlogged = journal::append(&self.state, &event).err().map(|error| format!("{error:#}"));
        self.witness(&event, unlogged.as_deref());
        let mut callers = self.callers.borrow_mut();
        let caller = if event.what.is_final() { callers.remove(&event.run) } else { callers.get(&event.run).cloned() };
        if let (Some(caller), Ok(frame)) = (caller, control::encode(&Reply::Report(Report::Event { event, unlogged })))
        {
            tokio::task::spawn_local(async move { caller.send(frame).await });
        }
    }

    /// Shows an event that this daemon or one of its runners has logged, or tried to.
    pub(super) fn witness(&self, event: &Event, unlogged: Option<&str>) {
        self.console.event(event);
        self.fault("the event log", unlogged.map(str::to_owned));
        self.books.borrow_mut().witness(event, unlogged.is_some());
        self.log_is_ahead.notify_one();
    }
}
