//! Tries the hosts of a URL that lists several, so that one which is down or silent costs little time.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::timeout;

use super::sql::is_out_of_connections;
use crate::store::address::Address;
use crate::store::endpoint::Endpoint;
use crate::units::format_duration;

/// For how long a host is tried alone, before the next is tried beside it. A healthy host must finish within it, since
/// MySQL blocks a client that abandons too many handshakes in a row.
const HEAD_START: Duration = Duration::from_millis(250);

/// For each store, by its label, the index of the host that this process tries first.
static FIRST_HOST: Mutex<BTreeMap<String, usize>> = Mutex::new(BTreeMap::new());

/// The result of the first attempt that succeeds. The others are cancelled, which closes their connections. If all
/// fail, the error has each host's cause. An attempt must limit its own time, with [`within`].
pub async fn first_success<'a, T, F>(address: &'a Address, attempt: impl Fn(&'a Endpoint) -> F) -> Result<T>
where
    F: Future<Output = Result<T>>,
{
    let (hosts, label) = (&address.endpoints, address.to_string());
    let remember = |index: usize| FIRST_HOST.lock().unwrap().insert(label.clone(), index);
    let first = FIRST_HOST.lock().unwrap().get(&label).copied().unwrap_or(0);
    // If the caller gives up within the head start, its next try must not wait for the same host.
    remember((first + 1) % hosts.len());

    let mut untried = (0..hosts.len()).map(|offset| (first + offset) % hosts.len());
    let mut running = FuturesUnordered::new();
    let mut failures = BTreeMap::new();
    loop {
        if let Some(index) = untried.next() {
            let outcome = attempt(&hosts[index]);
            running.push(async move { (index, outcome.await) });
        }
        let wait = if untried.len() > 0 { HEAD_START } else { Duration::MAX };
        match timeout(wait, running.next()).await {
            Ok(Some((index, Ok(value)))) => {
                remember(index);
                return Ok(value);
            }
            Ok(Some((index, Err(error)))) => drop(failures.insert(index, error)),
            Ok(None) => return Err(combined(hosts, failures)),
            Err(_head_start_is_over) => {}
        }
    }
}

fn combined(hosts: &[Endpoint], failures: BTreeMap<usize, anyhow::Error>) -> anyhow::Error {
    let causes: Vec<_> = failures.iter().map(|(index, error)| format!("{} ({error})", hosts[*index].place)).collect();
    let message = format!("no primary was reached through {}", causes.join(" or "));
    // The caller looks for this cause, for which it waits longer.
    match failures.into_values().find(is_out_of_connections) {
        Some(error) => error.context(message),
        None => anyhow!(message),
    }
}

/// Gives one host the address's `connect_timeout`.
pub async fn within<T>(address: &Address, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = address.connect_timeout;
    timeout(limit, work).await.unwrap_or_else(|_| Err(anyhow!("no answer in {}", format_duration(limit))))
}
