//! How the daemon's other tasks ask for a reload of the table.

use tokio::sync::{mpsc, oneshot};

/// A request for a reload, which is answered with a summary of it.
pub type ReloadRequest = oneshot::Sender<String>;

#[derive(Clone)]
pub struct ReloadHandle(mpsc::UnboundedSender<ReloadRequest>);

impl ReloadHandle {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<ReloadRequest>) {
        let (sender, requests) = mpsc::unbounded_channel();
        (Self(sender), requests)
    }

    /// Asks for a reload. The result need not be awaited.
    pub fn request(&self) -> oneshot::Receiver<String> {
        let (request, summary) = oneshot::channel();
        // The reloader's task lasts as long as the daemon.
        let _ = self.0.send(request);
        summary
    }
}
