//! Loads a whole table: its TOML files, and then its crontabs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::crontab;
use crate::model::{Overlap, Problem, Sources, Table};
use crate::schedule::{TZDATA_VERSION_FILE, Zone, clear_zone_cache};
use crate::table::{self, Loaded, chains, consistency};
use crate::units::count;

/// Loads a table for the first time.
pub fn load(sources: &Sources) -> Loaded {
    let mut loaded = load_after(sources, &Table::default());
    if !loaded.rejected {
        chains::report_blocked(&mut loaded);
    }
    sort_problems(&mut loaded);
    loaded
}

/// Variables that were secrets in `last_good` stay secrets, even if no file names them any more.
fn load_after(sources: &Sources, last_good: &Table) -> Loaded {
    let mut loaded = Loaded::default();
    let mut base = table::base_settings();
    if sources.overlapping {
        base.locking.overlap = Overlap::Allow;
    }
    if sources.wait_forever {
        base.supervision.shutdown_wait = None;
    }
    clear_zone_cache();
    match Zone::host() {
        Ok(zone) => base.timing.timezone = zone,
        Err(error) => loaded.problems.push(Problem::error(Path::new("the environment"), error)),
    }
    loaded.watch.extend(["/etc/localtime", TZDATA_VERSION_FILE].map(PathBuf::from));
    table::load_toml(sources, base, &mut loaded);
    loaded.table.secret_variables.clone_from(&last_good.secret_variables);
    crontab::load(sources, &mut loaded);
    consistency::check(sources, &mut loaded);
    consistency::check_chains(sources, &mut loaded);
    loaded.table.incomplete = !loaded.failed.is_empty();
    loaded
}

fn sort_problems(loaded: &mut Loaded) {
    loaded.problems.sort_by(|a, b| (&a.file, a.line).cmp(&(&b.file, b.line)));
}

/// Loads the table again for a daemon. What cannot be used now is carried over from the last good table.
pub fn reload(sources: &Sources, last_good: &Table) -> Loaded {
    let mut loaded = load_after(sources, last_good);
    loaded.keep_failed_from(last_good);
    chains::reject_cycles(&mut loaded);
    loaded.require_store();
    if loaded.rejected {
        let secret_variables = std::mem::take(&mut loaded.table.secret_variables);
        loaded.table = crontab::reload_into(sources, &Table { secret_variables, ..last_good.clone() });
    }
    chains::report_blocked(&mut loaded);
    sort_problems(&mut loaded);
    warn_of_kept_jobs(&mut loaded);
    loaded
}

/// Adds a warning for each file that cannot be loaded now, and whose last good jobs are still in the table.
fn warn_of_kept_jobs(loaded: &mut Loaded) {
    let mut kept: BTreeMap<&Path, u64> = BTreeMap::new();
    for job in loaded.table.jobs.iter().filter(|job| loaded.has_failed(&job.origin.file)) {
        *kept.entry(&job.origin.file).or_default() += 1;
    }
    for (file, jobs) in kept {
        let text = format!(
            "the daemon still runs {} from the last good version of this file; fix the file before a restart or reboot, which would stop that",
            count(jobs, "job")
        );
        loaded.problems.push(Problem::warning(file, text));
    }
}
