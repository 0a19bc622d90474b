//! Adds the jobs of crontabs to the table.

use super::Loaded;
use crate::model::{Problem, Sources};

pub fn load(sources: &Sources, loaded: &mut Loaded) {
    let named =
        sources.crontabs.iter().map(|path| path.as_path()).chain(sources.system.then_some("/etc/crontab".as_ref()));
    loaded.problems.extend(named.map(|path| Problem::error(path, "this build does not read crontabs")));
}
