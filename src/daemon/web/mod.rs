//! Serves `listen`, and follows a reload that changes it. With it off, this is one task that waits for a new table.

mod page;

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_local};

use super::{Daemon, fleet, offload, upkeep};
use crate::history::{Class, History, Selection};
use crate::journal::Cursor;
use crate::model::{Event, Job, Level, Name, RunId};
use crate::sys::{self, hostname};
use crate::web::metrics::{self, Counters};
use crate::web::{self, Token, View};

/// How often an address that a reload named, and that was taken, is tried again.
const RETRY: Duration = Duration::from_secs(5);

struct Site {
    daemon: Rc<Daemon>,
    token: Rc<Token>,
    cursor: RefCell<Cursor>,
    /// Only the table's jobs are counted, so that names given to `solocron lock` cannot add series without end.
    counters: RefCell<HashMap<Name, Counters>>,
    /// Each lets one request at a time have a thread. They are two, since anyone may ask for metrics.
    metrics_turn: Arc<Semaphore>,
    page_turn: Arc<Semaphore>,
}

/// Fails if the address cannot be had at start-up, when somebody is there to see it.
pub fn start(daemon: &Rc<Daemon>) -> Result<()> {
    let mut server = Server { daemon: daemon.clone(), site: None, serving: None };
    server.listen()?;
    spawn_local(server.follow_table());
    Ok(())
}

struct Server {
    daemon: Rc<Daemon>,
    /// Made when it is first needed and then kept, and the counters with it.
    site: Option<Rc<Site>>,
    serving: Option<(SocketAddr, JoinHandle<()>)>,
}

impl Server {
    fn wanted(&self) -> Option<SocketAddr> {
        self.daemon.options.listen.or(self.daemon.table().listen)
    }

    fn listen(&mut self) -> Result<()> {
        let (Some(address), None) = (self.wanted(), &self.serving) else { return Ok(()) };
        let bind = || {
            let listener = std::net::TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            TcpListener::from_std(listener)
        };
        let listener = bind().with_context(|| format!("cannot listen on {address}"))?;
        let site = match &self.site {
            Some(site) => site.clone(),
            None => self.site.insert(Site::start(&self.daemon)?).clone(),
        };
        let bound = listener.local_addr()?;
        self.daemon.page.replace(Some(site.token.link(bound)));
        self.daemon.notice(
            Level::Info,
            None,
            format!("listening on {bound}; `solocron status` prints the page's link"),
        );
        self.serving = Some((address, spawn_local(web::serve(listener, site.clone(), site.token.clone()))));
        Ok(())
    }

    async fn follow_table(mut self) {
        let (mut tables, mut failed) = (self.daemon.table.subscribe(), false);
        loop {
            let wanted = self.wanted();
            if let Some((_, server)) = self.serving.take_if(|(address, _)| Some(*address) != wanted) {
                // The old socket goes first: the new address may be the same port on more interfaces.
                server.abort();
                let _ = server.await;
                self.daemon.page.take();
            }
            let error = self.listen().err().map(|error| format!("{error:#}"));
            if error.is_some() || failed {
                failed = error.is_some();
                self.daemon.fault("`listen`", error);
            }
            tokio::select! {
                _ = tables.changed() => {}
                () = tokio::time::sleep(RETRY), if failed => {}
            }
        }
    }
}

impl Site {
    fn start(daemon: &Rc<Daemon>) -> Result<Rc<Self>> {
        let site = Rc::new(Self {
            daemon: daemon.clone(),
            token: Rc::new(Token::of(&daemon.state).context("cannot make the page's token")?),
            // Far enough back for the slots that this daemon has just found missed.
            cursor: RefCell::new(Cursor::near_end::<Event>(&daemon.state, 1 << 20)),
            counters: RefCell::default(),
            metrics_turn: Arc::new(Semaphore::new(1)),
            page_turn: Arc::new(Semaphore::new(1)),
        });
        site.count_log(|event| event.time >= daemon.since);
        spawn_local(site.clone().follow_log());
        Ok(site)
    }

    async fn follow_log(self: Rc<Self>) {
        let (mut grew, mut unlogged) = (self.daemon.log_grew.subscribe(), self.daemon.unlogged.subscribe());
        loop {
            tokio::select! {
                _ = grew.changed() => self.count_log(|_| true),
                Ok(event) = unlogged.recv() => self.count(&event),
            }
        }
    }

    fn count_log(&self, wanted: impl Fn(&Event) -> bool) {
        self.cursor
            .borrow_mut()
            .read(&self.daemon.state, |event: Event| _ = wanted(&event).then(|| self.count(&event)));
    }

    fn count(&self, event: &Event) {
        if let Some(job) = self.daemon.table().job(&event.job).filter(|_| event.is_about_job()) {
            self.counters.borrow_mut().entry(job.name.clone()).or_default().add(event, job.delay_on(hostname()));
        }
    }
}

/// Waits for the turn, calls `prepare` on the daemon's thread, and does the work that it returns on another.
///
/// The turn goes with that thread, which a client that hangs up does not end.
async fn in_turn<T: Send + 'static, W: FnOnce() -> Result<T> + Send + 'static>(
    turn: &Arc<Semaphore>,
    prepare: impl FnOnce() -> W,
) -> Result<T> {
    let turn = turn.clone().acquire_owned().await?;
    let work = prepare();
    offload(move || {
        let result = work();
        sys::trim_heap();
        drop(turn);
        result
    })
    .await
}

fn last_success(history: &History, job: &Name) -> Result<Option<jiff::Timestamp>> {
    let successes = Selection::of(Some(job), &[Class::Success]);
    let last = match history.last(successes)? {
        Some(event) if !event.is_about_job() => history.latest(successes, 1000)?.into_iter().rfind(Event::is_about_job),
        last => last,
    };
    Ok(last.map(|event| event.time))
}

impl web::Site for Site {
    fn is_healthy(&self) -> bool {
        self.daemon.faults.borrow().is_empty()
    }

    async fn metrics(&self) -> Result<String> {
        let (text, recalled) = in_turn(&self.metrics_turn, || {
            let (mut status, state, table) =
                (self.daemon.status(|_| true), self.daemon.state.clone(), self.daemon.table());
            self.count_log(|_| true);
            self.counters.borrow_mut().retain(|name, _| table.job(name).is_some());
            let mut counters = self.counters.borrow().clone();
            move || {
                let is_new = |name: &&Name| !counters.get(name).is_some_and(|counters| counters.has_asked_history);
                let new: Vec<&Name> = status.jobs.iter().map(|job| &job.job).filter(is_new).collect();
                let mut recalled = Vec::new();
                for names in new.chunks(2000) {
                    let recall = |history: &History, name: &Name| Ok((name.clone(), last_success(history, name)?));
                    let found: Result<Vec<_>> =
                        upkeep::ask(&state, |history| names.iter().map(|name| recall(history, name)).collect());
                    recalled.extend(found.unwrap_or_default());
                }
                metrics::recall(&mut counters, &recalled);
                // A pause of the whole fleet is known only to the store. All else is counted for this host alone.
                let with_stores = fleet::complete(&table.jobs, status.clone());
                status.jobs.iter_mut().zip(with_stores.jobs).for_each(|(job, known)| job.pause = known.pause);
                Ok((metrics::render(&status, &counters)?, recalled))
            }
        })
        .await?;
        metrics::recall(&mut self.counters.borrow_mut(), &recalled);
        Ok(text)
    }

    async fn timeline(&self, view: View) -> Result<String> {
        in_turn(&self.page_turn, || {
            let (table, state) = (self.daemon.table(), self.daemon.state.clone());
            let matches = |job: &Job| view.filter.is_empty() || job.name.as_str().to_lowercase().contains(&view.filter);
            let jobs: Vec<Arc<Job>> = table.jobs.iter().filter(|job| matches(job)).cloned().collect();
            let status = self.daemon.status(matches);
            move || page::timeline(&state, fleet::complete(&jobs, status), &view)
        })
        .await
    }

    async fn run(&self, run: RunId) -> Result<Option<String>> {
        in_turn(&self.page_turn, || {
            let (state, table, health) = (self.daemon.state.clone(), self.daemon.table(), self.daemon.health());
            move || page::run(&state, &table, health, run)
        })
        .await
    }
}
