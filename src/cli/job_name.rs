//! Turns what was typed for a job into its name.

use anyhow::{Result, bail, ensure};

use super::context::Context;
use super::print;
use crate::control::{Frame, Reply, Request, Terminal, UsersCommand};
use crate::history::{self, History, visibility};
use crate::model::lookup::{self, MAX_MATCHES, Match};
use crate::model::{Name, unknown_job};

/// A name that no job has is returned as it is, for the command to look up or refuse. Another user's job is refused here.
pub fn resolve(context: &Context, text: &str) -> Result<Name> {
    require_viewers(context, find(context, text)?)
}

pub fn resolve_if_given(context: &Context, text: Option<&str>) -> Result<Option<Name>> {
    text.map(|text| resolve(context, text)).transpose()
}

/// For a question about the past, in which the name that a line had before an edit stands for its present one.
pub fn resolve_in_history(context: &Context, text: &str) -> Result<Name> {
    let name = find(context, text)?;
    let later = |history: &History| if history.has_name(&name)? { Ok(None) } else { history.later_name(&name) };
    let later = history::query_read_only(&context.state, later).unwrap_or_default();
    match later.filter(|_| !is_in(&matches(context, name.as_str()), &name)) {
        Some(later) if is_viewers(context, &later)? => {
            print::to_stderr(format_args!("{name} has been edited, and is now {later}"));
            Ok(later)
        }
        _ => require_viewers(context, name),
    }
}

fn require_viewers(context: &Context, name: Name) -> Result<Name> {
    ensure!(is_viewers(context, &name)?, unknown_job(&name, context.load().table.jobs.iter().map(|job| &job.name)));
    Ok(name)
}

fn is_in(matches: &[Match], name: &Name) -> bool {
    matches.first().is_some_and(|found| found.job == *name)
}

/// Whether the job is, or last was, that of the user for whom this process acts. True if it acts for nobody else.
fn is_viewers(context: &Context, name: &Name) -> Result<bool> {
    let Some(viewer) = &context.viewer else { return Ok(true) };
    context.with_whole_table(|table| {
        history::query(&context.state, |history| visibility::is_own_job(history, table, viewer, name))
    })
}

/// Whether history knows the name. A job that has been removed, or a name of `solocron lock`, must not stand for another
/// job that contains it. So this is true if it cannot be found out.
pub fn was_in_use(context: &Context, name: &Name) -> bool {
    let is_known = |history: &History| Ok(history.has_name(name)? || history.later_name(name)?.is_some());
    let is_known_here = history::query_read_only(&context.state, is_known).unwrap_or(true);
    is_known_here && is_viewers(context, name).unwrap_or(true)
        || context.uses_roots_daemon() && was_in_use_under_roots_daemon(context, name).unwrap_or(true)
}

fn was_in_use_under_roots_daemon(context: &Context, name: &Name) -> Option<bool> {
    let terminal = Terminal { width: None, colour: false, zone: "UTC".into() };
    let command = UsersCommand { arguments: vec!["is-unused".into(), name.to_string()], terminal };
    let mut is_unused = false;
    let note = |frame| is_unused |= matches!(frame, Frame::Message(Reply::Exited(0)));
    context.daemon().ok()??.ask(&Request::OnBehalf(command), note).ok()?;
    Some(!is_unused)
}

fn find(context: &Context, text: &str) -> Result<Name> {
    ensure!(!text.trim().is_empty(), "the job's name is empty");
    let matches = matches(context, text);
    let is_meant = |name: &Name| matches.is_empty() || is_in(&matches, name) || was_in_use(context, name);
    if let Some(name) = text.parse().ok().filter(is_meant) {
        return Ok(name);
    }
    match &matches[..] {
        [] => bail!("no job has `{text}` in its name or description; `solocron status` lists the jobs"),
        [only] => {
            print::to_stderr(format_args!("this is {}: {}", only.job, only.about));
            Ok(only.job.clone())
        }
        several => {
            several.iter().for_each(|Match { job, about }| print::to_stderr(format_args!("{job}: {about}")));
            let which = if several.len() == MAX_MATCHES { "the jobs above, among others" } else { "the jobs above" };
            bail!("`{text}` fits {which}; give a name, or more of the description")
        }
    }
}

/// The daemon is asked, since it may run jobs that the files have lost. If it hangs, the files decide.
pub fn matches(context: &Context, text: &str) -> Vec<Match> {
    ask_daemon(context, &Request::Find(text.to_owned())).unwrap_or_else(|| {
        context.with_whole_table(|table| {
            let is_visible = |job: &&_| context.viewer.as_ref().is_none_or(|viewer| viewer.owns(job));
            lookup::matches(table.jobs.iter().map(|job| &**job).filter(is_visible), text)
        })
    })
}

/// The jobs that the daemon finds for a request. None if it does not answer, or would not know for whom this process acts.
pub fn ask_daemon(context: &Context, request: &Request) -> Option<Vec<Match>> {
    let daemon = context.daemon().ok()?.filter(|_| context.viewer.is_none())?;
    let mut found = None;
    let _ = daemon.ask(request, |frame| {
        if let Frame::Message(Reply::Found(matches)) = frame {
            found = Some(matches);
        }
    });
    found
}
