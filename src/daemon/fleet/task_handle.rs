//! How a store's task is told things.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use crate::daemon::fleet_message::ToFleet;
use crate::model::{Job, Table};

pub enum ToTask {
    Message(ToFleet),
    /// With its jobs that have this store.
    Table(Arc<Table>, Vec<Arc<Job>>),
    Started,
    Stopping,
    /// Answered once the store has all that is pending, or has failed.
    TellWhenIdle(oneshot::Sender<()>),
    /// Answered once the store has the end of each run, however long that takes.
    TellWhenRecorded(oneshot::Sender<()>),
    /// Answered once any ends that it does not have are logged, and their alert is queued.
    ReportUnrecorded(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct TaskHandle(pub mpsc::UnboundedSender<ToTask>);

impl TaskHandle {
    pub fn send(&self, message: ToTask) {
        // The task lasts as long as the daemon.
        let _ = self.0.send(message);
    }
}
