//! Answers on the control sockets. The daemon's own user and root may do anything; others see and control their own jobs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use jiff::Timestamp;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::runners::Handle;
use super::{Daemon, crontab, fleet, offload};
use crate::control::{self, Frame, Reply, Request};
use crate::engine::Input;
use crate::model::{Halt, Health, Job, Level, Name, Pause, RunId, RunSpec, Trigger, unknown_job};
use crate::sys::clock::uptime;
use crate::sys::user;

/// With these, another user can use up neither the daemon's descriptors nor its memory.
const CONNECTIONS_PER_USER: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);

/// Who is asking, by the kernel's word.
pub struct Peer {
    pub uid: u32,
    /// None for root and the daemon's own user.
    pub restricted_to: Option<String>,
}

impl Peer {
    fn owns(&self, job: &Job) -> bool {
        self.restricted_to
            .as_ref()
            .is_none_or(|name| job.user.as_ref().is_some_and(|user| user == name || user.parse() == Ok(self.uid)))
    }
}

pub async fn serve(daemon: Rc<Daemon>, listener: UnixListener) {
    let open = Rc::new(RefCell::new(HashMap::<u32, usize>::new()));
    loop {
        let Ok((uid, mut socket)) =
            listener.accept().await.and_then(|(socket, _)| Ok((socket.peer_cred()?.uid(), socket)))
        else {
            // Out of descriptors, most likely. The caller stays in the kernel's queue meanwhile.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let restricted = uid != 0 && uid != user::uid();
        if restricted && open.borrow().get(&uid) >= Some(&CONNECTIONS_PER_USER) {
            let _ = socket.try_write(
                &control::encode(&Reply::Failed("you have too many connections to the daemon".into()))
                    .unwrap_or_default(),
            );
            continue;
        }
        *open.borrow_mut().entry(uid).or_default() += 1;
        let (daemon, open) = (daemon.clone(), open.clone());
        tokio::task::spawn_local(async move {
            match timeout(PATIENCE, control::read_async(&mut socket)).await {
                Ok(Ok(Frame::Message(Request::Attach(attach))))
                    if !restricted && attach.version == control::VERSION =>
                {
                    daemon.attach(socket, *attach).await
                }
                Ok(Ok(Frame::Message(request))) => {
                    let restricted_to = if restricted { Some(offload(move || user::name_of(uid)).await) } else { None };
                    let answer = answer(&daemon, &Peer { uid, restricted_to }, request, &mut socket).await;
                    let _ = send(
                        &mut socket,
                        [answer.map_or_else(|error| Reply::Failed(format!("{error:#}")), Reply::Done)],
                    )
                    .await;
                }
                Ok(Err(error)) => drop(send(&mut socket, [Reply::Failed(error.to_string())]).await),
                _ => {}
            }
            open.borrow_mut().entry(uid).and_modify(|count| *count -= 1);
        });
    }
}

pub async fn send(socket: &mut UnixStream, replies: impl IntoIterator<Item = Reply>) -> Result<()> {
    let mut socket = tokio::io::BufWriter::new(socket);
    for reply in replies {
        timeout(PATIENCE, socket.write_all(&control::encode(&reply)?)).await??;
    }
    Ok(timeout(PATIENCE, socket.flush()).await??)
}

/// The job named, or with no name all that the peer may see.
fn chosen(daemon: &Daemon, peer: &Peer, name: Option<&Name>) -> Result<Vec<Arc<Job>>> {
    let table = daemon.table();
    let visible = || table.jobs.iter().filter(|job| peer.owns(job));
    match name.map(|name| (name, table.job(name).filter(|job| peer.owns(job)))) {
        None => Ok(visible().cloned().collect()),
        Some((_, Some(job))) => Ok(vec![job.clone()]),
        Some((name, None)) => Err(unknown_job(name, visible().map(|job| &job.name))),
    }
}

async fn answer(daemon: &Rc<Daemon>, peer: &Peer, request: Request, socket: &mut UnixStream) -> Result<String> {
    let health = |health: Health| {
        Reply::Health(if peer.restricted_to.is_some() {
            Health { problems: Vec::new(), page: None, ..health }
        } else {
            health
        })
    };
    match request {
        Request::Health => send(socket, [health(daemon.health())]).await?,
        Request::Sources => send(socket, [Reply::Sources(daemon.options.sources.clone())]).await?,
        Request::Status { job } => {
            let jobs = chosen(daemon, peer, job.as_ref())?;
            let mut status =
                daemon.status(|other| peer.owns(other) && job.as_ref().is_none_or(|job| *job == other.name));
            if jobs.iter().any(|job| job.lock_store.is_some()) {
                status = offload(move || fleet::complete(&jobs, status)).await;
            }
            send(
                socket,
                [health(status.daemon)].into_iter().chain(status.jobs.into_iter().map(|job| Reply::Job(Box::new(job)))),
            )
            .await?;
        }
        Request::Reload => {
            ensure!(peer.restricted_to.is_none(), "only root can have the table reloaded");
            let summary = daemon.reload().await;
            send(socket, daemon.health().problems.into_iter().map(Reply::Problem)).await?;
            return Ok(summary);
        }
        Request::Run { job, wait } => {
            chosen(daemon, peer, Some(&job))?;
            run(daemon, job, wait, socket).await;
        }
        Request::Stop { job, graceful } => {
            let runs = stop(daemon, peer, job, graceful)?;
            send(socket, runs.iter().copied().map(Reply::Stopping)).await?;
            await_end(daemon, &runs).await?;
        }
        Request::Pause { job, duration } => {
            return pause(daemon, peer, job, Some(Pause::starting(Timestamp::now(), duration))).await;
        }
        Request::Resume { job } => return pause(daemon, peer, job, None).await,
        Request::Crontab(request) => return crontab::answer(daemon, peer, request, socket).await,
        Request::Attach(_) => bail!("this daemon cannot follow that run"),
    }
    Ok(String::new())
}

async fn run(daemon: &Rc<Daemon>, job: Name, wait: Option<Duration>, socket: &mut UnixStream) {
    let run = daemon.engine.borrow_mut().new_run();
    let (sender, mut frames) = mpsc::channel(2);
    daemon.callers.borrow_mut().insert(run, sender);
    let wait = wait.map(|wait| wait.min(crate::units::LONGEST));
    daemon.input(Input::Run(RunSpec::on_request(run, job, Trigger::Manual, uptime(), wait)));
    let (mut from_caller, mut to_caller) = socket.split();
    let relay = async {
        while let Some(frame) = frames.recv().await {
            let _ = to_caller.write_all(&frame).await;
        }
    };
    let hang_up = async {
        let _ = from_caller.read_u8().await;
        daemon.input(Input::Halt(run, Halt::Stop));
        std::future::pending().await
    };
    tokio::select! {
        () = relay => {}
        () = hang_up => {}
    }
}

/// Tells runs to end, including those of a job that has left the table, and those that no daemon started.
fn stop(daemon: &Rc<Daemon>, peer: &Peer, name: Option<Name>, graceful: bool) -> Result<Vec<RunId>> {
    daemon.read_log();
    let (table, halt) = (daemon.table(), if graceful { Halt::Shutdown } else { Halt::Stop });
    let meant = |job: &Name| {
        name.as_ref().is_none_or(|name| name == job)
            && table.job(job).map_or(peer.restricted_to.is_none(), |job| peer.owns(job))
    };
    let engine = daemon.engine.borrow();
    let mut runs: Vec<RunId> = engine.specs().filter(|spec| meant(&spec.job)).map(|spec| spec.run).collect();
    let outside = engine
        .ledger
        .open_runs()
        .iter()
        .filter(|(run, open)| !runs.contains(run) && open.start.trigger != Trigger::Lock && meant(&open.start.job));
    let outside: Vec<RunId> =
        outside.filter(|(_, open)| open.runner.signal(halt.signal())).map(|(run, _)| *run).collect();
    drop(engine);
    // The queued come last in the list, and go first, or the end of a run would start them.
    runs.iter().rev().for_each(|run| daemon.input(Input::Halt(*run, halt)));
    runs.extend(outside);
    if runs.is_empty() {
        chosen(daemon, peer, name.as_ref())?;
    }
    Ok(runs)
}

async fn await_end(daemon: &Rc<Daemon>, runs: &[RunId]) -> Result<()> {
    for run in runs {
        while daemon.runs.borrow().contains_key(run) || daemon.engine.borrow().ledger.open_runs().contains_key(run) {
            let stuck = matches!(daemon.runs.borrow().get(run), Some(Handle::Runner { stuck: true, .. }));
            ensure!(!stuck, "a process of run {run} cannot be ended, and keeps the lock; `solocron status` names it");
            tokio::time::sleep(Duration::from_millis(20)).await;
            daemon.read_log();
        }
    }
    Ok(())
}

async fn pause(daemon: &Rc<Daemon>, peer: &Peer, name: Option<Name>, pause: Option<Pause>) -> Result<String> {
    let (state, jobs) = (daemon.state.clone(), chosen(daemon, peer, name.as_ref())?);
    let summary = Pause::summary(pause, &jobs, daemon.console.zone());
    daemon.input(Input::Pauses(offload(move || fleet::set_pause(&state, &jobs, pause)).await?));
    daemon.notice(Level::Info, None, &summary);
    Ok(summary)
}
