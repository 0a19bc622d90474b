//! One run across hosts, against real servers. A host is a state folder with a name and a clock of its own.

#[path = "../support/mod.rs"]
mod support;

/// Makes a test of each function for each server, or for those listed. Only the tests marked `pooled`, in which
/// sessions matter, go through PgBouncer unless `--include-ignored` is given.
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {
        $(on_each_store!($test: redis Redis, mariadb MariaDb, mysql MySql, postgres Postgres,
            #[ignore = "the pool makes no difference here"] pgbouncer PgBouncer);)*
    };
    (pooled => $($test:ident),* $(,)?) => {
        $(on_each_store!($test: redis Redis, mariadb MariaDb, mysql MySql, postgres Postgres, pgbouncer PgBouncer);)*
    };
    ($test:ident: $($(#[$attribute:meta])* $name:ident $kind:ident),*) => {
        mod $test {
            $(#[test]
            $(#[$attribute])*
            fn $name() {
                if crate::Kind::$kind.is_available() && crate::hosts_are_available() {
                    super::$test(crate::Kind::$kind);
                }
            })*
        }
    };
}

mod access;
mod addresses;
mod advice;
mod answers;
mod burst;
mod by_hand;
mod chaos;
mod connections;
mod contract;
mod failover;
mod faults;
mod fleet;
mod fleet_alerts;
mod hosts;
mod mixed;
mod owed;
mod relay;
mod replicas;
mod retries;
mod scripts;
mod security;
mod servers;
mod slots;
mod stalls;
mod upgrade;

use hosts::*;
use relay::Relay;
use replicas::*;
use servers::*;
use support::*;
