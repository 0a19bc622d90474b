//! Redis. The records are the fields of one hash with no TTL, which the `volatile-*` policies never evict.

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, ClientTlsConfig, InfoDict, IntoConnectionInfo, TlsCertificates, cmd};

use super::address::Address;
use super::connection::{Change, NativeLock, Reading};

const RECORDS: &str = "solocron:{locks}";
/// The records' names, scored by how long they are kept.
const KEEP_UNTIL: &str = "solocron:{locks}:keep_until";

/// Takes the deadline, then a name, old value, new value and score for each change.
const SWAP: &str = "
local now = redis.call('TIME')
if now[1] * 1000000 + now[2] >= tonumber(ARGV[1]) then return 0 end
for i = 2, #ARGV, 4 do
  if (redis.call('HGET', KEYS[1], ARGV[i]) or '') ~= ARGV[i + 1] then return 0 end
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

/// Returns nothing, or the PTTL of someone else's key.
const HOLD: &str = "
local owner = redis.call('GET', KEYS[1])
if owner and owner ~= ARGV[1] then return redis.call('PTTL', KEYS[1]) end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])";

const LET_GO: &str = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end";

pub struct Redis(MultiplexedConnection);

impl Redis {
    pub async fn open(address: &Address) -> Result<Self> {
        let info = address.url.clone().into_connection_info()?;
        let settings = info.redis_settings().clone().set_skip_set_lib_name();
        let info = info.set_redis_settings(settings);
        let client = match address.url.scheme() {
            "rediss" => Client::build_with_tls(info, certificates(address)?)?,
            _ => Client::open(info)?,
        };
        let patient = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        client.get_multiplexed_async_connection_with_config(&patient).await.map(Self).map_err(|error| {
            // A server that does not know the command to log in quotes its arguments.
            match error.to_string() {
                text if text.contains("unknown command") => {
                    anyhow!("it does not know how to log in or select a database")
                }
                text => anyhow!(text),
            }
        })
    }

    pub async fn read(&mut self, names: &[String]) -> Result<Reading> {
        let mut batch = redis::pipe();
        batch.cmd("INFO").cmd("TIME").cmd("HMGET").arg(RECORDS).arg(names);
        let (info, (second, micros), values): (InfoDict, (i64, i32), Vec<Option<Vec<u8>>>) =
            batch.query_async(&mut self.0).await?;
        let field = |name: &str| info.get::<String>(name).unwrap_or_default();
        ensure!(field("role") != "slave", "it is a replica; give the address of the primary");
        let up: i64 =
            info.get("uptime_in_seconds").context("its INFO gives no uptime, so a restart would go unseen")?;
        let policy = field("maxmemory_policy");
        let hazard = (policy.starts_with("allkeys") && field("maxmemory") != "0").then(|| {
            format!(
                "may evict any key (maxmemory-policy {policy}), and a job whose lock is evicted can run twice; use noeviction or a volatile-* policy"
            )
        });
        Ok(Reading {
            now: Timestamp::new(second, micros * 1000)?,
            values: values.into_iter().map(Option::unwrap_or_default).collect(),
            // The uptime is a difference of whole seconds.
            remembers_from: Some(Timestamp::from_second(second - up + 1)?),
            forgetful: field("aof_enabled") == "0",
            hazard,
        })
    }

    pub async fn swap(&mut self, changes: &[Change], deadline: Timestamp) -> Result<bool> {
        let mut call = cmd("EVAL");
        call.arg(SWAP).arg(2).arg(RECORDS).arg(KEEP_UNTIL).arg(deadline.as_microsecond());
        for change in changes {
            call.arg(&change.name).arg(&change.old).arg(&change.new).arg(change.keep_until);
        }
        Ok(call.query_async(&mut self.0).await?)
    }

    pub async fn hold(&mut self, lock: NativeLock<'_>) -> Result<Option<String>> {
        let left: Option<i64> =
            on_native(HOLD, lock).arg(lock.lease.as_millis() as u64).query_async(&mut self.0).await?;
        let lasting = |left| if left < 0 { ", with no expiry" } else { "" };
        Ok(left.map(|left| format!("the client that set the Redis key `{}`{}", lock.key, lasting(left))))
    }

    pub async fn let_go(&mut self, lock: NativeLock<'_>) -> Result<()> {
        Ok(on_native(LET_GO, lock).exec_async(&mut self.0).await?)
    }

    pub async fn has_no_expiry(&mut self, key: &str) -> Result<bool> {
        Ok(cmd("PTTL").arg(key).query_async::<i64>(&mut self.0).await? == -1)
    }
}

fn on_native(script: &str, lock: NativeLock) -> redis::Cmd {
    let mut call = cmd("EVAL");
    call.arg(script).arg(1).arg(lock.key).arg(format!("solocron:{}", lock.run));
    call
}

/// The files that the URL names, by the parameters that the SQL drivers also take.
fn certificates(address: &Address) -> Result<TlsCertificates> {
    let file = |name| {
        let read = |path| std::fs::read(path).map_err(|error| anyhow!("cannot read the file in its {name}: {error}"));
        address.parameter(name).map(read).transpose()
    };
    let (certificate, key) = (file("ssl-cert")?, file("ssl-key")?);
    let client_tls = certificate.zip(key).map(|(client_cert, client_key)| ClientTlsConfig { client_cert, client_key });
    Ok(TlsCertificates { client_tls, root_cert: file("ssl-ca")? })
}
