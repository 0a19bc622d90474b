//! Checks that solocron runs every job that cron did: from the files before a takeover, and from the daemon after it.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::context::Takeover;
use crate::control::Request;
use crate::crontab::host::{CrontabFile, cron, is_leftover};
use crate::crontab::{self, layout};
use crate::model::{Problem, Sources};
use crate::run::{account_for, check_startable};
use crate::state::LastTable;
use crate::table::Loaded;
use crate::{loader, status};

/// The table as it will be once cron is gone.
pub fn preview(sources: &Sources) -> Loaded {
    let mut loaded = loader::load(&Sources { preview: true, ..sources.clone() });
    if let Some(warning) = loaded.left_to_cron.take() {
        loaded.problems.retain(|problem| *problem != warning);
    }
    loaded
}

/// Returns how many crontabs with errors neither cron nor solocron runs. Fails if solocron might run less than cron.
pub fn compare_with_cron(sources: &Sources, preview: &Loaded, has_cron: bool) -> Result<usize> {
    let host = Sources { crontabs: Vec::new(), ..sources.clone() };
    let ignored_by_cron = crontab::read(&host, &mut Loaded::default()).ignored_by_cron;
    let layout = layout(&host);
    let places: Vec<_> = layout.places().collect();
    let is_hosts = |file: &Path| places.iter().any(|place| file.starts_with(place));

    let loses_jobs = |problem: &Problem| is_hosts(&problem.file) && !ignored_by_cron.contains(&problem.file);
    ensure!(
        !preview.rejected && !preview.errors().any(loses_jobs),
        "jobs that cron runs would stop; fix the errors above first"
    );
    for job in preview.table.jobs.iter().filter(|job| job.timing.enabled && is_hosts(&job.origin.file)) {
        // Cron does not run the jobs of an account that is missing or has expired either.
        if let Ok(account) = account_for(job)
            && let Err(error) = check_startable(job, account.as_ref())
        {
            bail!("cron runs the job at {}, which solocron could not start: {error:#}; fix that first", job.origin);
        }
    }
    if has_cron && let Some(reason) = cron::unknown_rules(layout.flavour) {
        let (files, _) = layout.files();
        let is_left_out = |file: &&CrontabFile| file.ignored.is_some() || ignored_by_cron.contains(&*file.path);
        let left_out = files.iter().filter(is_left_out).filter(|file| !is_leftover(&file.path));
        let paths: Vec<String> = left_out.map(|file| file.path.display().to_string()).collect();
        ensure!(
            paths.is_empty(),
            "cron may run files that solocron leaves out ({reason}); fix them as shown above, or remove them: {}",
            paths.join(", ")
        );
    }
    Ok(ignored_by_cron.len())
}

/// The daemon may read the crontabs differently from this command, as when an upgrade has left an older one running.
pub fn verify_daemon(takeover: &Takeover) -> Result<()> {
    let daemon = takeover.daemon()?.context("the daemon has stopped")?;
    let status = status::from_daemon(&daemon, &Request::Status { job: None })?;
    let in_force: BTreeSet<_> =
        status.jobs.into_iter().filter(|status| !status.removed).map(|status| status.job).collect();
    let sources = LastTable::load(takeover.state).context("the daemon has not recorded which table it runs")?.sources;
    let expected = preview(&sources).table.jobs;
    if let Some(job) = expected.iter().find(|job| job.origin.crontab && !in_force.contains(&job.name)) {
        bail!(
            "the daemon has not loaded the job at {}; see `solocron status`, and restart the daemon if solocron has been upgraded",
            job.origin
        );
    }
    Ok(())
}
