//! The Redis back end. The records are the fields of one hash with no TTL, which the `volatile-*` policies never evict.

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Client, ClientTlsConfig, InfoDict, IntoConnectionInfo, RedisResult, TlsCertificates, cmd,
};

use super::certificate::with_certificate_remedy;
use super::interface::{Change, NativeLock, ReadResult};
use crate::store::endpoint::Endpoint;
use crate::sys::tls;

const RECORDS: &str = "solocron:{locks}";
/// A sorted set of the records' names, each scored by the second after which it may be deleted.
const KEEP_UNTIL: &str = "solocron:{locks}:keep_until";

/// The compare-and-swap, which also deletes a few expired records. Its arguments are the deadline, and then a name, old
/// value, new value and score for each change. An old value of `*` matches any.
const COMPARE_AND_SWAP: &str = "
local now = redis.call('TIME')
if now[1] * 1000000 + now[2] >= tonumber(ARGV[1]) then return 0 end
for i = 2, #ARGV, 4 do
  if ARGV[i + 1] ~= '*' and (redis.call('HGET', KEYS[1], ARGV[i]) or '') ~= ARGV[i + 1] then return 0 end
end
for i = 2, #ARGV, 4 do
  redis.call('HSET', KEYS[1], ARGV[i], ARGV[i + 2])
  redis.call('ZADD', KEYS[2], ARGV[i + 3], ARGV[i])
end
for _, name in ipairs(redis.call('ZRANGEBYSCORE', KEYS[2], '-inf', now[1], 'LIMIT', 0, 16)) do
  redis.call('HDEL', KEYS[1], name)
  redis.call('ZREM', KEYS[2], name)
end
return 1";

/// Takes or renews a native lock. Returns nothing, or the PTTL of the key if someone else has it.
const HOLD_NATIVE: &str = "
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return redis.call('PTTL', KEYS[1]) end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])";

const RELEASE_NATIVE: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

pub struct Redis(MultiplexedConnection);

/// Connects to a server or a Sentinel, and logs in.
pub async fn connect(endpoint: &Endpoint) -> Result<MultiplexedConnection> {
    let info = endpoint.url.clone().into_connection_info()?;
    let settings = info.redis_settings().clone().set_skip_set_lib_name();
    let info = info.set_redis_settings(settings);
    let client = match endpoint.url.scheme() {
        "rediss" => Client::build_with_tls(info, certificates(endpoint)?)?,
        _ => Client::open(info)?,
    };
    // The caller sets the timeouts.
    let no_timeouts = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&no_timeouts).await.map_err(|error| {
        // A server that lacks AUTH or SELECT quotes the command's arguments, which may be the password. Redis has no
        // error code for this, so the text is matched.
        match error.to_string() {
            text if text.contains("unknown command") => anyhow!("it does not know how to log in or select a database"),
            text => with_certificate_remedy(anyhow!(text), endpoint),
        }
    })
}

impl Redis {
    pub async fn open(endpoint: &Endpoint) -> Result<Self> {
        connect(endpoint).await.map(Self)
    }

    pub async fn ensure_primary(&mut self) -> Result<()> {
        // No record has an empty name.
        self.read(&[String::new()]).await.map(drop)
    }

    async fn is_replica(&mut self, info: &InfoDict) -> Result<bool> {
        if let Some(role) = info.get::<String>("role") {
            return Ok(role == "slave");
        }
        // A replica refuses even a write that changes nothing. Unlike ROLE, this needs no further permission.
        match cmd("HDEL").arg(RECORDS).arg("").exec_async(&mut self.0).await {
            Err(error) if error.code().is_none() => Err(error.into()),
            answer => Ok(answer.is_err_and(|error| error.code() == Some("READONLY"))),
        }
    }

    pub async fn read(&mut self, names: &[String]) -> Result<ReadResult> {
        type Answers = (RedisResult<InfoDict>, RedisResult<(i64, i32)>, RedisResult<Vec<Option<Vec<u8>>>>);
        let mut batch = redis::pipe();
        batch.ignore_errors().cmd("INFO").cmd("TIME").cmd("HMGET").arg(RECORDS).arg(names);
        let (info, time, values): Answers = batch.query_async(&mut self.0).await?;
        // Some managed servers leave fields out of INFO, and some do not have it.
        let info = info.unwrap_or_else(|_| InfoDict::new(""));
        let field = |name: &str| info.get::<String>(name).unwrap_or_default();
        ensure!(
            field("redis_mode") != "sentinel" && field("server_mode") != "sentinel",
            "it is a Sentinel; write the URL as redis+sentinel://HOST:PORT/NAME, with the name of its primary"
        );
        let ((second, micros), values) = (time?, values?);
        ensure!(!self.is_replica(&info).await?, "it is a replica; give the address of the primary");
        // The uptime is a difference of whole seconds, so this is the latest that the start can have been.
        let started = info.get("uptime_in_seconds").map(|uptime: i64| Timestamp::from_second(second - uptime + 1));
        let policy = field("maxmemory_policy");
        let eviction_warning = (policy.starts_with("allkeys") && field("maxmemory") != "0").then(|| {
            format!(
                "may evict any key (maxmemory-policy {policy}), and a job whose lock is evicted can run twice; use noeviction or a volatile-* policy"
            )
        });
        Ok(ReadResult {
            now: Timestamp::new(second, micros * 1000)?,
            values: values.into_iter().map(Option::unwrap_or_default).collect(),
            restarted_at: started.transpose()?,
            server_id: info.get("run_id"),
            is_volatile: field("aof_enabled") == "0",
            eviction_warning,
        })
    }

    pub async fn compare_and_swap(&mut self, groups: &[Vec<Change>], deadline: Timestamp) -> Result<Vec<bool>> {
        let mut batch = redis::pipe();
        for changes in groups {
            batch.cmd("EVAL").arg(COMPARE_AND_SWAP).arg(2).arg(RECORDS).arg(KEEP_UNTIL).arg(deadline.as_microsecond());
            for Change { name, old, new, keep_until } in changes {
                batch.arg(name).arg(old.as_deref().unwrap_or(b"*")).arg(new).arg(keep_until);
            }
        }
        let results: Vec<RedisResult<bool>> = batch.ignore_errors().query_async(&mut self.0).await?;
        Ok(results.into_iter().collect::<RedisResult<_>>()?)
    }

    pub async fn kept_until(&mut self, from: i64, to: i64) -> Result<Vec<String>> {
        Ok(cmd("ZRANGEBYSCORE").arg(KEEP_UNTIL).arg(from).arg(to).query_async(&mut self.0).await?)
    }

    pub async fn hold_native(&mut self, lock: NativeLock<'_>) -> Result<Option<String>> {
        let ttl: Option<i64> =
            native_script(HOLD_NATIVE, lock).arg(lock.lease.as_millis() as u64).query_async(&mut self.0).await?;
        let expiry_note = |ttl| if ttl < 0 { ", with no expiry" } else { "" };
        Ok(ttl.map(|ttl| format!("the client that set the Redis key `{}`{}", lock.key, expiry_note(ttl))))
    }

    pub async fn release_native(&mut self, lock: NativeLock<'_>) -> Result<()> {
        Ok(native_script(RELEASE_NATIVE, lock).exec_async(&mut self.0).await?)
    }

    pub async fn has_no_expiry(&mut self, key: &str) -> Result<bool> {
        Ok(cmd("PTTL").arg(key).query_async::<i64>(&mut self.0).await? == -1)
    }
}

fn native_script(script: &str, lock: NativeLock) -> redis::Cmd {
    let mut call = cmd("EVAL");
    call.arg(script).arg(1).arg(lock.key).arg(lock.owner_tag());
    call
}

/// The files that the URL names, by the parameters that the SQL drivers also take.
fn certificates(endpoint: &Endpoint) -> Result<TlsCertificates> {
    let file = |name| {
        let read = |path| std::fs::read(path).map_err(|error| anyhow!("cannot read the file in its {name}: {error}"));
        endpoint.parameter(name).map(read).transpose()
    };
    let certificate = file("ssl-cert")?;
    let key = file("ssl-key")?;
    let client_tls = certificate.zip(key).map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
    let root_cert = if endpoint.trusts_host_authorities { host_and_bundled_authorities() } else { file("ssl-ca")? };
    Ok(TlsCertificates { client_tls, root_cert })
}

/// This driver uses the authorities that it is given instead of the bundled ones, so those are passed as well. None
/// leaves it with the bundled ones.
fn host_and_bundled_authorities() -> Option<Vec<u8>> {
    let mut authorities = tls::host_authorities();
    if authorities.is_empty() {
        return None;
    }
    authorities.extend_from_slice(webpki_root_certs::TLS_SERVER_ROOT_CERTS);
    Some(tls::to_pem(&authorities))
}
