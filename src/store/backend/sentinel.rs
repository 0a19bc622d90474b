//! Finds a Redis primary through its Sentinels, and notices when they have chosen another.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use redis::{RedisError, cmd};
use tokio::time::timeout;

use super::candidates::{first_success, within};
use super::redis::{Redis, connect};
use crate::store::address::Address;
use crate::store::endpoint::Endpoint;
use crate::store::redis_url::Service;
use crate::store::url_parts::HostAndPort;
use crate::sys::clock::uptime;

/// For how long the Sentinels' answer is taken to hold.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_millis(250);

/// The server that the Sentinels named for a connection.
pub struct NamedPrimary {
    address: Address,
    service: Service,
    place: HostAndPort,
    /// The uptime at which the Sentinels were last asked.
    asked_at: Duration,
}

pub async fn open(address: &Address, service: &Service) -> Result<(Redis, NamedPrimary)> {
    let tried = &Mutex::new(Vec::new());
    let through = |sentinel| async move {
        let place = within(address, ask(sentinel, service)).await?;
        {
            // A slow primary gets one connection, and not one for each Sentinel.
            let mut tried = tried.lock().unwrap();
            ensure!(!tried.contains(&place), "it too names {place}");
            tried.push(place.clone());
        }
        let open = async {
            let mut redis = Redis::open(&service.primary_at(&place)?).await?;
            redis.ensure_primary().await?;
            Ok(redis)
        };
        let redis = within(address, open).await.map_err(|error| anyhow!("it names {place}: {error}"))?;
        Ok((redis, NamedPrimary { address: address.clone(), service: service.clone(), place, asked_at: uptime() }))
    };
    first_success(address, through).await
}

impl NamedPrimary {
    /// Fails if the Sentinels now name another server. An old primary that is still up takes writes, which are then
    /// lost, until the Sentinels reconfigure it. If they do not answer, it is taken to be the primary still.
    pub async fn confirm(&mut self) -> Result<()> {
        if uptime() - self.asked_at < CHECK_INTERVAL {
            return Ok(());
        }
        let named = timeout(CHECK_TIMEOUT, first_success(&self.address, |sentinel| ask(sentinel, &self.service))).await;
        if let Ok(Ok(place)) = named {
            ensure!(place == self.place, "its primary has moved from {} to {place}", self.place);
        }
        self.asked_at = uptime();
        Ok(())
    }
}

/// Where one Sentinel says that the primary is.
async fn ask(sentinel: &Endpoint, service: &Service) -> Result<HostAndPort> {
    let needs_login = |error: &anyhow::Error| error.downcast_ref().and_then(RedisError::code) == Some("NOAUTH");
    let answer = match ask_once(sentinel, &service.name).await {
        Err(error) if needs_login(&error) => {
            const REMEDY: &str = "give the Sentinels' password with sentinel_password=PASSWORD";
            let Some(sentinel) = service.with_primarys_login(sentinel) else { bail!("{error}; {REMEDY}") };
            ask_once(&sentinel, &service.name).await.map_err(|error| anyhow!("{error}; {REMEDY}"))?
        }
        answer => answer?,
    };
    let unknown = || format!("it knows no primary named `{}`; give the name in its `sentinel monitor`", service.name);
    let (host, port) = answer.with_context(unknown)?;
    Ok(HostAndPort { host, port: Some(port) })
}

async fn ask_once(sentinel: &Endpoint, name: &str) -> Result<Option<(String, u16)>> {
    let mut connection = connect(sentinel).await?;
    match cmd("SENTINEL").arg("GET-MASTER-ADDR-BY-NAME").arg(name).query_async(&mut connection).await {
        Err(error) if error.to_string().contains("unknown command") => {
            bail!("it is not a Sentinel; give a Sentinel's port, or start the URL with redis://")
        }
        answer => Ok(answer?),
    }
}
