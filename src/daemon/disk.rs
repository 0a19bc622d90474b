//! The thread on which the daemon uses the state folder, so that a disk that stalls holds up no slot and no deadline.

use std::io;

use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::sys::worker::{STALL_CHECK_INTERVAL, Worker};

pub struct Disk(Worker);

impl Disk {
    pub fn start() -> io::Result<Self> {
        Worker::start().map(Self)
    }

    /// Tasks are done in the order given, whether or not their result is awaited.
    pub fn submit<T, F>(&self, task: F) -> impl Future<Output = T> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce() -> T + Send + 'static,
    {
        let (sender, result) = oneshot::channel();
        self.0.submit(move || drop(sender.send(task())));
        async { result.await.expect("tasks on the disk's thread do not panic") }
    }

    /// Waits for something that waits for this thread. None means that the disk has stalled.
    pub async fn unless_stalled<T>(&self, result: impl Future<Output = T>) -> Option<T> {
        let mut result = std::pin::pin!(result);
        // In a long stall, everything that waits here is let go at once.
        let mut interval =
            if self.0.is_known_to_be_stalled() { STALL_CHECK_INTERVAL / 50 } else { STALL_CHECK_INTERVAL };
        loop {
            match timeout(interval, &mut result).await {
                Ok(value) => return Some(value),
                Err(_) if self.0.is_stalled() => return None,
                Err(_) => interval = STALL_CHECK_INTERVAL,
            }
        }
    }
}
