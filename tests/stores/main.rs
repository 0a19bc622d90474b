//! One run across hosts, against real servers. A host is a state folder with a name and a clock of its own.

#[path = "../support/mod.rs"]
mod support;

/// Makes a test of each function for each server, or for those listed.
macro_rules! on_each_store {
    ($($test:ident),* $(,)?) => {
        $(on_each_store!($test: redis Redis, mariadb MariaDb, mysql MySql, postgres Postgres, pgbouncer PgBouncer);)*
    };
    ($test:ident: $($name:ident $kind:ident),*) => {
        mod $test {
            $(#[test]
            fn $name() {
                if crate::Kind::$kind.is_available() && crate::hosts_are_available() {
                    super::$test(crate::Kind::$kind);
                }
            })*
        }
    };
}

mod access;
mod contract;
mod faults;
mod hosts;
mod relay;
mod scripts;
mod servers;
mod slots;

use hosts::*;
use relay::Relay;
use servers::*;
use support::*;
