//! Listens at the `listen` address, and follows a reload that changes it. With none, this only waits for a new table.

use std::net::SocketAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::TcpListener;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use super::event_feed::EventFeed;
use super::ledger_sync::LedgerSync;
use super::reporter::Reporter;
use super::scheduler::Scheduler;
use crate::model::{Health, Job, Level, Status, Table, Unready};
use crate::state::StateDir;
use crate::status;
use crate::sys::thread::run_blocking;
use crate::web::{self, DaemonView, Site, Token};

/// How often an address that a reload named, and that was in use, is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// Fails if the address cannot be had at start-up, when somebody is there to see it. `listen` overrides the table's.
pub async fn start(
    state: &StateDir,
    listen: Option<SocketAddr>,
    scheduler: Rc<Scheduler>,
    ledger: Rc<LedgerSync>,
    events: Rc<EventFeed>,
    reporter: Rc<Reporter>,
) -> Result<()> {
    let handles = Handles { scheduler, ledger, reporter };
    let mut listener = Listener { state: state.clone(), listen, handles, events, site: None, serving: None };
    listener.bind().await?;
    spawn_local(listener.follow_table());
    Ok(())
}

#[derive(Clone)]
struct Handles {
    scheduler: Rc<Scheduler>,
    ledger: Rc<LedgerSync>,
    reporter: Rc<Reporter>,
}

impl DaemonView for Handles {
    fn table(&self) -> Arc<Table> {
        self.scheduler.table()
    }

    fn is_healthy(&self) -> bool {
        self.reporter.is_healthy()
    }

    fn unready(&self) -> Pin<Box<dyn Future<Output = Vec<Unready>> + '_>> {
        Box::pin(async {
            self.reporter.look_for_secrets().await;
            self.reporter.unready()
        })
    }

    fn health(&self) -> Health {
        self.reporter.health()
    }

    fn refresh(&self) -> Pin<Box<dyn Future<Output = bool> + '_>> {
        Box::pin(self.ledger.read_log())
    }

    fn status(&self, wanted: &dyn Fn(&Job) -> bool) -> Status {
        self.scheduler.status(wanted)
    }

    fn may_be_in_trouble(&self, job: &Job) -> bool {
        status::may_be_in_trouble(&self.scheduler.engine(), job)
    }
}

struct Listener {
    state: StateDir,
    listen: Option<SocketAddr>,
    handles: Handles,
    events: Rc<EventFeed>,
    /// Made when it is first needed and then kept, so that the metrics survive a change of address.
    site: Option<(Rc<Site>, Rc<Token>)>,
    serving: Option<(SocketAddr, JoinHandle<()>)>,
}

impl Listener {
    fn wanted_address(&self) -> Option<SocketAddr> {
        self.listen.or(self.handles.table().listen)
    }

    /// Starts serving, unless no address is wanted or it is already served.
    async fn bind(&mut self) -> Result<()> {
        let (Some(address), None) = (self.wanted_address(), &self.serving) else { return Ok(()) };
        let bind = || {
            let socket = std::net::TcpListener::bind(address)?;
            socket.set_nonblocking(true)?;
            TcpListener::from_std(socket)
        };
        let socket = bind().with_context(|| format!("cannot listen on {address}"))?;
        let (site, token) = match &self.site {
            Some(site) => site.clone(),
            None => {
                let site = self.new_site().await?;
                self.site.insert(site).clone()
            }
        };
        let (bound, reporter) = (socket.local_addr()?, &self.handles.reporter);
        reporter.set_page_link(Some(token.link(bound)));
        reporter.notice(Level::Info, None, format!("listening on {bound}; `solocron status` prints the page's link"));
        self.serving = Some((address, spawn_local(web::serve(socket, site, token))));
        Ok(())
    }

    async fn new_site(&self) -> Result<(Rc<Site>, Rc<Token>)> {
        let state = self.state.clone();
        let token = run_blocking(move || Token::of(&state)).await.context("cannot make the page's token")?;
        let site = Rc::new(Site::new(&self.state, Box::new(self.handles.clone())));
        let subscriber = site.clone();
        self.events.subscribe(move |event| subscriber.count(event));
        Ok((site, Rc::new(token)))
    }

    async fn follow_table(mut self) {
        let mut tables = self.handles.scheduler.tables();
        loop {
            let wanted = self.wanted_address();
            if let Some((_, server)) = self.serving.take_if(|(address, _)| Some(*address) != wanted) {
                // The old socket is closed first: the new address may be the same port on more interfaces.
                server.abort();
                let _ = server.await;
                self.handles.reporter.set_page_link(None);
            }
            let error = self.bind().await.err().map(|error| format!("{error:#}"));
            let has_failed = error.is_some();
            self.handles.reporter.set_fault("`listen`", error);
            tokio::select! {
                _ = tables.changed() => {}
                () = sleep(RETRY_INTERVAL), if has_failed => {}
            }
        }
    }
}
