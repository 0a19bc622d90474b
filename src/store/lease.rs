//! Keeps a run's hold on the store alive, on a thread of its own, and tells the runner by when the run must end.
//!
//! The runner enforces that deadline itself, so a thread that hangs can only end a run, never prolong it. The hold
//! counts from when the last good renewal was sent, which is before the store began to count.

use std::cell::RefCell;
use std::future::pending;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::sys::eventfd::{EfdFlags, EventFd};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

use super::acquire::Progress;
use super::connection::{Connection, NativeLock};
use super::rules::Request;
use super::{Driver, Store};
use crate::model::{Event, EventKind, Holder, OnStoreDown, Outcome, Settings};
use crate::sys::clock::uptime;

/// How often the native lock is looked at, and so how long its loss can go unnoticed.
const HEARTBEAT: Duration = Duration::from_millis(250);
/// A run that lasts this long has the store name its command, where so far it names the runner.
const DESCRIBE_AFTER: Duration = Duration::from_millis(100);

/// The uptimes at which a run must be told to end and be killed, unless its hold on the store is renewed first.
#[derive(Clone, Copy)]
pub struct Expiry {
    pub term: Duration,
    pub kill: Duration,
}

/// A run's hold on the store: its lease, its claim and its native lock.
pub struct Lease {
    pub fence: u64,
    shared: Arc<Shared>,
    holder: watch::Sender<Holder>,
    exit: oneshot::Sender<Event>,
    thread: JoinHandle<()>,
}

/// A lease's thread before there is anything to keep. It is made first, so that nothing can fail once a slot is claimed.
pub(super) struct Standby {
    shared: Arc<Shared>,
    hand_over: oneshot::Sender<(Driver, Keeper, Option<Connection>, oneshot::Receiver<Event>)>,
    thread: JoinHandle<()>,
}

pub(super) struct Grant {
    pub store: Store,
    pub request: Request,
    pub fence: u64,
    pub open: Option<Connection>,
    pub progress: Progress,
}

struct Shared {
    length: Duration,
    /// The time between TERM and KILL.
    grace: Duration,
    /// Under `on_store_down = "run"` a lease that lapses does not end the run.
    may_lapse: bool,
    news: EventFd,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The uptimes from which the lease and the native lock count, where the run has them.
    renewed: Option<Duration>,
    native_held: Option<Duration>,
    /// Someone else has the lock.
    lost: Option<(Expiry, String)>,
    last_error: Option<String>,
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn expiry_from(&self, since: Duration) -> Expiry {
        let kill = since + self.length * 9 / 10;
        Expiry { term: kill - self.grace, kill }
    }

    fn lose(&self, grace: Duration, why: String) {
        let now = uptime();
        self.state().lost.get_or_insert((Expiry { term: now, kill: now + grace }, why));
        let _ = self.news.write(1);
    }
}

impl Lease {
    pub(super) fn prepare(job: &Settings) -> Result<Standby> {
        const FAILED: &str = "cannot prepare to renew the lease";
        let shared = Arc::new(Shared {
            length: job.store.lease,
            grace: job.supervision.kill_delay(false).min(job.store.lease / 3),
            may_lapse: job.store.on_store_down == OnStoreDown::Run,
            news: EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK).context(FAILED)?,
            state: Mutex::default(),
        });
        let (hand_over, work) = oneshot::channel::<(Driver, Keeper, _, _)>();
        let thread = std::thread::Builder::new().spawn(move || {
            if let Ok((driver, keeper, session, exit)) = work.blocking_recv() {
                driver.run(keeper.serve(session, exit));
            }
        });
        Ok(Standby { shared, hand_over, thread: thread.context(FAILED)? })
    }

    /// Readable when [`Self::expiry`] has come nearer. Calling that clears it.
    pub fn news(&self) -> BorrowedFd<'_> {
        self.shared.news.as_fd()
    }

    pub fn expiry(&self) -> Option<Expiry> {
        let _ = self.shared.news.read();
        let state = self.shared.state();
        let since = state.renewed.into_iter().chain(state.native_held).min().filter(|_| !self.shared.may_lapse);
        let ends = since.map(|since| self.shared.expiry_from(since)).into_iter();
        ends.chain(state.lost.as_ref().map(|(expiry, _)| *expiry))
            .reduce(|a, b| Expiry { term: a.term.min(b.term), kill: a.kill.min(b.kill) })
    }

    /// Why the run had to end, given that it had to.
    pub fn why_lost(&self) -> String {
        let state = self.shared.state();
        match (&state.lost, &state.last_error) {
            (Some((_, why)), _) => why.clone(),
            (None, Some(error)) => format!("the lease was not renewed in time: {error}"),
            (None, None) => "the lease was not renewed in time".to_owned(),
        }
    }

    pub fn describe(&self, holder: &Holder) {
        self.holder.send_replace(holder.clone());
    }

    /// Blocks until the store has the run's outcome and the lock is free, or for a few seconds.
    pub fn release(self, exit: &Event) {
        let _ = self.exit.send(exit.clone());
        let _ = self.thread.join();
    }
}

impl Standby {
    pub fn keep(self, driver: Driver, Grant { store, request, fence, open, progress }: Grant) -> Lease {
        let Self { shared, hand_over, thread } = self;
        *shared.state() = State {
            renewed: request.is_exclusive().then_some(progress.since),
            native_held: request.native().map(|_| progress.since),
            ..State::default()
        };
        let ((holder, described), (exit, ended)) = (watch::channel(request.holder.clone()), oneshot::channel());
        let keeper = Keeper { store, request, fence, shared: shared.clone(), open: RefCell::new(open), described };
        let _ = hand_over.send((driver, keeper, progress.session, ended));
        Lease { fence, shared, holder, exit, thread }
    }
}

impl Store {
    /// Ends a run's lease and notes its exit. That does no harm however late it lands.
    pub async fn give_back(&self, connection: &mut Connection, request: &Request, exit: &Event) -> Result<()> {
        let until = uptime() + request.lease;
        self.change(connection, request.subject(), until, |facts| facts.release(request, exit)).await.map(drop)
    }
}

struct Keeper {
    store: Store,
    request: Request,
    fence: u64,
    shared: Arc<Shared>,
    /// The connection that acquired, which also serves the first renewal or a short run's release. After that each
    /// has a new one, since a server has fewer connections than there may be running jobs.
    open: RefCell<Option<Connection>>,
    described: watch::Receiver<Holder>,
}

impl Keeper {
    async fn serve(self, mut session: Option<Connection>, exit: oneshot::Receiver<Event>) {
        let keep = async {
            tokio::join!(self.renew(), self.hold_native(&mut session));
            pending().await
        };
        let ended = tokio::select! { exit = exit => exit, never = keep => never };
        let Ok(exit) = ended else { return };
        // A stopping daemon has only seconds, and a lease that could not be renewed is about to run out by itself.
        let in_haste =
            matches!(&exit.kind, EventKind::Exit(exit) if exit.shutdown || exit.outcome == Outcome::LockLost);
        let limit = self.shared.length.min(Duration::from_millis(if in_haste { 1500 } else { 10_000 }));
        let mut open = self.open.take();
        let release = async |connection: &mut _, _| self.store.give_back(connection, &self.request, &exit).await;
        let _ = timeout(limit, async {
            // The native lock goes first, or the next run would take it for a script's.
            self.store.let_go(&mut session, &self.request).await;
            self.store.retry(&mut open, limit, release).await
        })
        .await;
        Connection::close(&mut open).await;
    }

    /// Goes on renewing while a run is being ended, so that a process which cannot be killed keeps the lock.
    async fn renew(&self) {
        let (mut described, mut request) = (self.described.clone(), self.request.clone());
        loop {
            let Some(since) = self.shared.state().renewed else {
                sleep(DESCRIBE_AFTER).await;
                return Connection::close(&mut self.open.take()).await;
            };
            let changed = async {
                let _ = described.changed().await;
                sleep(DESCRIBE_AFTER).await;
            };
            let _ = timeout((since + self.shared.length / 6).saturating_sub(uptime()), changed).await;
            request.holder = described.borrow_and_update().clone();
            let renew = async |connection: &mut _, until| {
                let subject = (request.subject().0, None);
                self.store.change(connection, subject, until, |facts| facts.renew(&request, self.fence)).await
            };
            let ((renewed, asked), mut open) = self.insist(since, self.open.take(), renew).await;
            match renewed {
                Ok(()) => self.shared.state().renewed = Some(asked),
                Err(_) if self.shared.may_lapse => self.shared.state().renewed = None,
                Err(rival) => {
                    let name = request.holder.job.as_ref();
                    let rival = rival.zip(name).map(|(rival, name)| rival.describe(name, Timestamp::now()));
                    // The other run has begun, so there is no time for grace.
                    let why = format!("the lock was taken by {}", rival.as_deref().unwrap_or("another run"));
                    self.shared.lose(Duration::ZERO, why);
                    self.shared.state().renewed = None;
                }
            }
            Connection::close(&mut open).await;
        }
    }

    async fn hold_native(&self, session: &mut Option<Connection>) {
        let Some(lock): Option<NativeLock> = self.request.native() else { return };
        loop {
            sleep(HEARTBEAT.min(self.shared.length / 6)).await;
            let hold = async |session: &mut Connection, _| Ok((uptime(), session.hold(lock).await?));
            let since = self.shared.state().native_held.unwrap_or_default();
            let ((asked, stranger), held) = self.insist(since, session.take(), hold).await;
            *session = held;
            if let Some(stranger) = stranger {
                return self.shared.lose(self.shared.grace, format!("the lock was taken by {stranger}"));
            }
            self.shared.state().native_held = Some(asked);
        }
    }

    /// Repeats some work until it succeeds, for a hold that counts from `since`, and returns the connection used.
    ///
    /// A slow store needs a long try. But a connection that died in silence looks the same, and after an outage of
    /// a third of the lease only a fifteenth is left. So shortly before the run would have to end, short tries on
    /// new connections go alongside.
    async fn insist<T>(
        &self,
        since: Duration,
        open: Option<Connection>,
        work: impl AsyncFn(&mut Connection, Duration) -> Result<T>,
    ) -> (T, Option<Connection>) {
        let length = self.shared.length;
        let tries = async |mut open, limit, until| {
            while uptime() < until {
                match self.store.attempt(&mut open, limit, &work).await {
                    Ok(result) => return (result, open),
                    Err(error) => self.shared.state().last_error = Some(self.store.failure(&error).to_string()),
                }
                sleep((length / 100).min(HEARTBEAT).mul_f64(0.5 + fastrand::f64())).await;
            }
            pending().await
        };
        let short_tries = async {
            sleep((since + length * 2 / 5).saturating_sub(uptime())).await;
            tries(None, length / 30, self.shared.expiry_from(since).term).await
        };
        tokio::select! {
            done = tries(open, length / 2, Duration::MAX) => done,
            done = short_tries => done,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kill_comes_at_nine_tenths_of_the_lease_and_term_earlier_by_the_lesser_grace() {
        for (kill_after, term) in [(None, 117), (Some(2), 125), (Some(60), 117)] {
            let mut settings = Settings::default();
            settings.supervision.kill_after = kill_after.map(Duration::from_secs);
            let expiry = Lease::prepare(&settings).unwrap().shared.expiry_from(Duration::from_secs(100));
            assert_eq!((expiry.term, expiry.kill), (Duration::from_secs(term), Duration::from_secs(127)));
        }
    }
}
