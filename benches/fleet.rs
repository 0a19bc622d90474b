//! Times five hosts starting 1,000 new jobs that are due at once, on each store with its default durability, and then
//! what on-call asks about them.
//!
//! All the jobs run until the last has started. Each host reaches the store through a relay, which counts its
//! connections. `SOLOCRON_BENCH_JOBS` sets another number of jobs. It needs root, to give each host a name.
#![allow(dead_code, reason = "the tests use the rest of their helpers")]

#[path = "../tests/stores/burst.rs"]
mod burst;
#[path = "../tests/stores/hosts.rs"]
mod hosts;
#[path = "../tests/stores/relay.rs"]
mod relay;
#[path = "../tests/stores/servers.rs"]
mod servers;
#[path = "../tests/support/mod.rs"]
mod support;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use burst::{Burst, MAX_CONNECTIONS};
use hosts::*;
use relay::Relay;
use servers::*;
use support::*;

const HOSTS: usize = 5;
const TARGET: Duration = Duration::from_secs(5);
/// How long before the slot the daemons get their table.
const LEAD: Duration = Duration::from_secs(10);
const DEFAULT_LEASE: &str = "30s";
const QUESTIONS: [&str; 4] = ["history", "history job-0", "why job-0", "status"];

fn main() -> Result<()> {
    ensure!(hosts_are_available(), "this benchmark needs root, libfaketime and UTS namespaces");
    let jobs = std::env::var("SOLOCRON_BENCH_JOBS").map_or(Ok(1000), |count| count.parse())?;
    println!("{jobs} jobs on {HOSTS} hosts. Connections are the most at once: on any one host, and those added up.");
    println!("store      last start  runners  connections  in all  bytes a run  bytes a job");
    let mut misses = Vec::new();
    for kind in [Kind::Redis, Kind::MariaDb, Kind::MySql, Kind::Postgres] {
        if kind.is_available() {
            misses.extend(measure(kind, jobs).into_iter().map(|miss| format!("{kind:?} {miss}")));
        }
    }
    ensure!(misses.is_empty(), "targets were missed: {}", misses.join("; "));
    Ok(())
}

/// Prints a store's line, and returns the targets that it has missed.
fn measure(kind: Kind, jobs: usize) -> Vec<String> {
    // The tests' servers are given less memory than they have by default.
    let options = kind.pick(
        &["--appendonly", "yes"][..],
        &[
            "--innodb-buffer-pool-size=128M",
            "--loose-innodb-log-file-size=96M",
            "--loose-innodb-redo-log-capacity=100M",
        ],
        &["--shared_buffers=128MB", "--max_wal_size=1GB", "--min_wal_size=80MB"],
    );
    let server = Server::with(kind, options);
    let mut burst = Burst::prepare(&server, HOSTS, jobs, DEFAULT_LEASE, LEAD);
    let last_start = burst.await_starts().duration_since(burst.slot).unsigned_abs();
    burst.await_decisions();
    let runners = burst.runners();
    burst.finish();
    let (run_bytes, job_bytes) = stored_bytes(&server, jobs);
    let (starts, connections) = (burst.starts(), burst.most_connections());
    let (most, in_all) = (*connections.iter().max().unwrap(), connections.iter().sum::<usize>());
    let store = format!("{kind:?}");
    println!("{store:<10} {last_start:>10.2?} {runners:>8} {most:>12} {in_all:>7} {run_bytes:>12} {job_bytes:>12}");
    let new_host = Host::new("on-call", server.url(), &Sandbox::new(), &burst.members[0].host.read("table.toml"));
    let times = QUESTIONS.map(|question| format!("`{question}` {:.1?}", time_to_answer(&new_host, question)));
    println!("           on a new host with no daemon: {}", times.join(", "));

    let targets = [
        (last_start <= TARGET, format!("took over {TARGET:?}")),
        (runners == jobs && starts == jobs, format!("had {runners} runners and {starts} starts")),
        (most <= MAX_CONNECTIONS, format!("had over {MAX_CONNECTIONS} connections from one host")),
    ];
    targets.into_iter().filter(|(is_met, _)| !is_met).map(|(_, miss)| miss).collect()
}

/// The median of five.
fn time_to_answer(host: &Host, question: &str) -> Duration {
    let mut times = [(); 5].map(|()| {
        let start = Instant::now();
        let answer = host.solocron(&question.split(' ').collect::<Vec<_>>()).output().unwrap();
        let time = start.elapsed();
        assert_has(&String::from_utf8_lossy(&answer.stdout), "succe");
        time
    });
    times.sort();
    times[2]
}

/// The mean size of a settled run's record, and of all other records of a job. Names count, and the server's own
/// overhead does not.
fn stored_bytes(server: &Server, jobs: usize) -> (usize, usize) {
    // In SQL, a record is an empty row just before it is first written.
    let is_written = |(_, size): &(String, usize)| *size > 0;
    until("each run to be settled in the store", || {
        let (runs, others): (Vec<_>, Vec<_>) =
            record_sizes(server).into_iter().filter(is_written).partition(|(name, _)| name.starts_with("shop/run/"));
        let mean =
            |records: &[(String, usize)]| records.iter().map(|(name, size)| name.len() + size).sum::<usize>() / jobs;
        (runs.len() >= jobs).then(|| (mean(&runs), mean(&others)))
    })
}

/// Each record's name, and the length of its value.
fn record_sizes(server: &Server) -> Vec<(String, usize)> {
    let query = match server.kind {
        Kind::Redis => {
            let mut redis = redis::Client::open(server.socket_url()).unwrap();
            let all: Vec<(String, Vec<u8>)> = redis::cmd("HGETALL").arg("solocron:{locks}").query(&mut redis).unwrap();
            return all.into_iter().map(|(name, value)| (name, value.len())).collect();
        }
        Kind::MariaDb | Kind::MySql => "SELECT CONCAT(LENGTH(value), ' ', name) FROM app.solocron_locks",
        Kind::Postgres | Kind::PgBouncer => {
            "SELECT length(value) || ' ' || convert_from(name, 'UTF8') FROM solocron_locks"
        }
    };
    let parse = |row: &String| row.split_once(' ').map(|(size, name)| (name.to_owned(), size.parse().unwrap()));
    server.admin().ask(query).iter().filter_map(parse).collect()
}
