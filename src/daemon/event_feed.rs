//! Reads each new event from the log once, and passes it to every task that has subscribed.

use std::cell::{Ref, RefCell};
use std::io;

use tokio::sync::watch;

use crate::model::Event;
use crate::state::Follower;

type Subscriber = Box<dyn Fn(&Event)>;

pub struct EventFeed {
    follower: RefCell<Follower>,
    /// Events that could not be written to the log, as on a full disk. They are passed on like the others.
    unlogged: RefCell<Vec<Event>>,
    subscribers: RefCell<Vec<Subscriber>>,
    /// How much of the log has been read since the daemon started.
    bytes_read: watch::Sender<u64>,
}

impl EventFeed {
    pub fn new(follower: Follower) -> Self {
        Self {
            follower: RefCell::new(follower),
            unlogged: RefCell::default(),
            subscribers: RefCell::default(),
            bytes_read: watch::Sender::new(0),
        }
    }

    /// Calls `subscriber` with each event from now on. It must not use this feed or the scheduler, which are both
    /// borrowed during the call. The receiver is notified after each batch of events, and has the total of their bytes.
    pub fn subscribe(&self, subscriber: impl Fn(&Event) + 'static) -> watch::Receiver<u64> {
        self.subscribers.borrow_mut().push(Box::new(subscriber));
        self.bytes_read.subscribe()
    }

    /// The position in the log, and a way for a new subscriber to catch up with it.
    pub fn follower(&self) -> Ref<'_, Follower> {
        self.follower.borrow()
    }

    pub fn add_unlogged(&self, event: Event) {
        self.unlogged.borrow_mut().push(event);
    }

    /// Passes each new event to `first` and then to the subscribers. Returns how many events there were.
    pub fn read(&self, mut first: impl FnMut(&Event)) -> io::Result<usize> {
        let mut events = 0;
        let mut pass_on = |event: Event| {
            events += 1;
            first(&event);
            for subscriber in self.subscribers.borrow().iter() {
                subscriber(&event);
            }
        };
        let bytes = self.follower.borrow_mut().read(&mut pass_on);
        self.unlogged.take().into_iter().for_each(pass_on);
        if events > 0 {
            self.bytes_read.send_modify(|total| *total += bytes.as_ref().unwrap_or(&0));
        }
        bytes.map(|_| events)
    }
}
