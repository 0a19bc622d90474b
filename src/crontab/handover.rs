//! Allows for what a cron that has been stopped did earlier in this boot.

use super::host::cron;
use crate::model::{Command, Job};
use crate::shell::words;
use crate::sys::user;

/// Keeps `@reboot` from running again, and counts cron's runs that are still going as holders.
pub fn allow_for_cron(jobs: &mut [Job]) {
    let is_at_boot =
        |job: &&mut Job| job.process.fresh_env && job.schedules.iter().any(|schedule| schedule.is_reboot());
    if cron::has_booted() {
        jobs.iter_mut().filter(is_at_boot).for_each(|job| job.handover.get_or_insert_default().ran_at_boot = true);
    }
    for run in cron::jobs() {
        let (arguments, user) = (run.arguments(), run.uid().map(user::name_of));
        let is_same = |job: &Job| match (&job.command, &arguments[..]) {
            (Command::Shell(command), [_, _, text]) => command.trim_end() == text.trim_end(),
            _ => false,
        };
        // A shell may have replaced itself with the command, or the line may have been edited since.
        let program =
            (!jobs.iter().any(|job| job.process.user == user && is_same(job))).then(|| words::program(&arguments));
        for job in jobs.iter_mut().filter(|job| job.process.user == user) {
            if program.as_ref().map_or_else(|| is_same(job), |program| job.program() == *program) {
                job.handover.get_or_insert_default().running.push(run.id);
            }
        }
    }
}
