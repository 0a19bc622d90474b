//! One URL leads to whichever server is the primary.

use crate::*;

on_each_store!(a_promoted_replica_has_the_records: redis Redis, mariadb MariaDb, postgres Postgres);

fn a_promoted_replica_has_the_records(kind: Kind) {
    let mut pair = Replicated::synchronous(kind);
    for lock in ["a", "b", "c"] {
        Host::new("web-1", pair.primary.url(), &Sandbox::new(), "")
            .run(&["lock", "--lease", "2s", lock, "true"])
            .expect(0);
        if kind == Kind::Redis {
            pair.await_caught_up();
        }
        pair.fail_over();
        assert!(pair.primary.record(&format!("shop/lock/{lock}")).is_some());
    }
}
