//! Removes the output of runs that has expired or does not fit.

use std::collections::HashMap;

use anyhow::Result;

use super::pass::Pass;
use super::space::{self, FileInfo};
use crate::model::{Name, RunId};
use crate::state::StateDir;

/// Removes the oldest output first, and that of the jobs' last runs only if it must. Returns the size of what is left.
///
/// Call it before anything else looks up the protected runs. A run that began between that look-up and the listing here
/// would have its output listed, and not be known to be live.
pub fn trim(pass: &mut Pass, room: u64) -> Result<u64> {
    let outputs = list_oldest_first(pass.state);
    let mut size: u64 = outputs.iter().map(|(_, file)| file.size).sum();
    let mut retained = Vec::new();
    for (run, file) in outputs {
        if size <= room && file.modified >= pass.cutoff {
            break;
        }
        let protected = pass.protected()?;
        if protected.live.contains(&run) {
            continue;
        }
        match protected.retained.get(&run) {
            Some(job) => retained.push((job.clone(), file)),
            None => size -= file.remove(),
        }
    }
    for file in in_order_of_removal(retained) {
        if size <= room {
            break;
        }
        size -= file.remove();
    }
    Ok(size)
}

fn list_oldest_first(state: &StateDir) -> Vec<(RunId, FileInfo)> {
    let with_run = |file: FileInfo| Some((file.path.file_name()?.to_str()?.parse().ok()?, file));
    let mut outputs: Vec<_> = space::list(&state.output_dir()).filter_map(with_run).collect();
    outputs.sort_by_key(|(_, file)| file.modified);
    outputs
}

/// Orders files so that each is the oldest of the job that then has the most output. That way a job that prints much
/// does not cost one that prints little its output.
fn in_order_of_removal(oldest_first: Vec<(Name, FileInfo)>) -> impl Iterator<Item = FileInfo> {
    let mut left_by_job: HashMap<Name, u64> = HashMap::new();
    for (job, file) in &oldest_first {
        *left_by_job.entry(job.clone()).or_default() += file.size;
    }
    // Each file with the size of itself and its job's newer files.
    let mut ranked = Vec::new();
    for (job, file) in oldest_first {
        let left = left_by_job.entry(job).or_default();
        let rank = *left;
        *left -= file.size;
        ranked.push((rank, file));
    }
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().rev().map(|(_, file)| file)
}
