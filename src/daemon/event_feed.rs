//! Reads each new event from the log once, and passes it to every task that has subscribed.

use std::cell::{Ref, RefCell};
use std::io;

use tokio::sync::{Notify, watch};

use super::disk::Disk;
use crate::model::Event;
use crate::state::Follower;

type Subscriber = Box<dyn Fn(&Event)>;

pub struct EventFeed {
    follower: RefCell<Follower>,
    /// Events that could not be written to the log, as on a full disk. They are passed on like the others.
    unlogged: RefCell<Vec<Event>>,
    /// The last events of runs, as they were reported. See [`crate::engine::Ledger::close`].
    reported_ends: RefCell<Vec<Event>>,
    subscribers: RefCell<Vec<Subscriber>>,
    /// How much of the log has been read since the daemon started.
    bytes_read: watch::Sender<u64>,
    pub needs_read: Notify,
    pub needs_sync: Notify,
}

/// What one read has found.
pub struct Batch {
    pub events: Vec<Event>,
    /// Those that were reported before the read began.
    pub reported_ends: Vec<Event>,
    bytes: u64,
    follower: Follower,
}

impl EventFeed {
    pub fn new(follower: Follower) -> Self {
        Self {
            follower: RefCell::new(follower),
            unlogged: RefCell::default(),
            reported_ends: RefCell::default(),
            subscribers: RefCell::default(),
            bytes_read: watch::Sender::new(0),
            needs_read: Notify::new(),
            needs_sync: Notify::new(),
        }
    }

    /// Calls `subscriber` with each event from now on. It must not subscribe another. The receiver is notified after
    /// each batch of events, and has the total of their bytes.
    pub fn subscribe(&self, subscriber: impl Fn(&Event) + 'static) -> watch::Receiver<u64> {
        self.subscribers.borrow_mut().push(Box::new(subscriber));
        self.bytes_read.subscribe()
    }

    /// The position in the log, and a way for a new subscriber to catch up with it.
    pub fn follower(&self) -> Ref<'_, Follower> {
        self.follower.borrow()
    }

    /// Notes an event that the daemon or a runner has just logged, or has failed to.
    pub fn note(&self, event: &Event, was_logged: bool) {
        if !was_logged {
            self.unlogged.borrow_mut().push(event.clone());
        } else if event.kind.is_final() {
            self.reported_ends.borrow_mut().push(event.clone());
        }
        self.needs_read.notify_one();
        self.needs_sync.notify_one();
    }

    /// Reads on from the feed's position. The batch must be passed to [`Self::publish`] before the next read.
    pub async fn read(&self, disk: &Disk) -> io::Result<Batch> {
        let (mut follower, ends) = (self.follower().clone(), self.reported_ends.borrow().len());
        let read = move || {
            let mut events = Vec::new();
            follower.read(|event| events.push(event)).map(|bytes| (events, bytes, follower))
        };
        let (mut events, bytes, follower) = disk.submit(read).await?;
        events.append(&mut self.unlogged.borrow_mut());
        Ok(Batch { events, reported_ends: self.reported_ends.borrow_mut().drain(..ends).collect(), bytes, follower })
    }

    /// Moves the feed's position past a batch, and passes its events to the subscribers.
    pub fn publish(&self, batch: Batch) {
        self.follower.replace(batch.follower);
        for event in &batch.events {
            self.subscribers.borrow().iter().for_each(|subscriber| subscriber(event));
        }
        if !batch.events.is_empty() {
            self.bytes_read.send_modify(|total| *total += batch.bytes);
        }
    }
}
