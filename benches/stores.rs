//! Times taking a lock and claiming a slot in each store that is installed, on loopback and with the servers' default
//! durability, and `appendonly` for Redis. The job's record is first filled with the thousand claims that it keeps.

#[path = "../tests/stores/servers.rs"]
mod servers;
#[path = "../tests/support/mod.rs"]
mod support;

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use servers::{Kind, Server};
use solocron::model::{Command, Holder, Job, Origin, RunId, RunSpec, Secret, Settings, Trigger};
use solocron::store::{Decision, Request, Session, Store};
use solocron::sys::random_generator;

const ROUNDS: u32 = 1000;
const TARGET: Duration = Duration::from_millis(10);

fn main() -> Result<()> {
    println!("{:<10} {:<11} {:>9} {:>9} {:>9}", "store", "connection", "median", "99%", "most");
    let mut slow = Vec::new();
    for kind in [Kind::Redis, Kind::MariaDb, Kind::MySql, Kind::Postgres, Kind::PgBouncer] {
        if !kind.is_available() {
            continue;
        }
        let server = Server::with(kind, if kind == Kind::Redis { &["--appendonly", "yes"] } else { &[] });
        for (connection, mut times) in ["open", "new"].into_iter().zip(measure(&server)?) {
            times.sort();
            let at = |percent: usize| times[(times.len() - 1) * percent / 100];
            println!(
                "{:<10} {connection:<11} {:>9.2?} {:>9.2?} {:>9.2?}",
                format!("{kind:?}"),
                at(50),
                at(99),
                at(100)
            );
            slow.extend((connection == "open" && at(50) >= TARGET).then_some(kind));
        }
    }
    ensure!(slow.is_empty(), "the median on an open connection is over {TARGET:?} for {slow:?}");
    Ok(())
}

/// The times on an open connection, and those that include connecting.
fn measure(server: &Server) -> Result<[Vec<Duration>; 2]> {
    let lease = Duration::from_secs(5);
    let mut settings = Settings::default();
    settings.store.lock_store = Some(Secret::Text(server.url()));
    settings.store.fleet = Some("bench".into());
    settings.store.lease = lease;
    let origin = Origin { file: Path::new("").into(), line: 0, crontab: false };
    let name = "backup".parse().map_err(anyhow::Error::msg)?;
    let job = Job::new(name, Command::Shell("true".into()), origin, Arc::new(settings));
    let store = Store::of(&job)?.context("the job has a store")?;
    let holder =
        Holder { host: Some("web-1".into()), pid: Some(4711), since: Some(Timestamp::now()), ..Holder::default() };
    // A new store grants nothing for a lease.
    let mut session = Session::new(store.clone())?;
    session.update(Default::default(), |_| ())?;
    std::thread::sleep(lease + Duration::from_secs(1));

    let mut random = random_generator();
    let mut times = [Vec::new(), Vec::new()];
    for round in 0..3 * ROUNDS {
        let slot = Timestamp::from_second(1_700_000_000 + i64::from(round) * 60)?;
        let spec =
            RunSpec::on_request(RunId::random(&mut random), job.name.clone(), Trigger::Schedule, Duration::ZERO, None);
        let spec = RunSpec { slot: Some(slot), ..spec };
        let (request, phase) = (Request::new(&job, &spec, holder.clone()), round / ROUNDS);
        let began = Instant::now();
        if phase == 2 {
            session = Session::new(store.clone())?;
        }
        let decision = session.update(request.keys(), |records| records.acquire(&request))?;
        if phase > 0 {
            times[phase as usize - 1].push(began.elapsed());
        }
        ensure!(matches!(decision, Decision::Granted { .. }), "the store answered {decision:?}");
        let exit = spec.event(Timestamp::now(), "web-1", solocron::model::EventKind::Exit(Default::default()));
        session.update(request.keys(), |records| records.report(&request, &exit))?;
    }
    Ok(times)
}
