//! The section `[pools]`, and the check that each job's `pool` is in it.

use std::collections::{BTreeMap, HashMap};

use super::value::{Parsed, Value, ValueError};
use crate::model::text::nearest;
use crate::model::{Name, Table};

/// Each guess compares a name with every known one, so only so many errors get one.
pub const MAX_GUESSES: usize = 20;

pub type Pools = BTreeMap<Name, u32>;

/// Adds the section's pools, and returns its errors.
pub fn read(section: Value, pools: &mut Pools) -> Parsed<Vec<ValueError>> {
    let mut errors = Vec::new();
    for (key, size) in section.table("[pools], with heavy = 2 below it")? {
        match key.get_ref().parse::<Name>() {
            Ok(name) => {
                let size = read_size(section.inner(size), &name);
                // A pool with a wrong size is still known, or each of its jobs would have an error too.
                pools.insert(name, *size.as_ref().unwrap_or(&1));
                errors.extend(size.err());
            }
            Err(error) => errors.push((key.span(), error)),
        }
    }
    Ok(errors)
}

fn read_size(value: Value, pool: &Name) -> Parsed<u32> {
    if value.number::<u32>(0..=0).is_ok() {
        return value.error(format!(
            "pool `{pool}` has size 0, so its jobs would never run; use at least 1, and `solocron pause` to hold jobs"
        ));
    }
    value.number(1..=Table::MAX_JOBS as i64)
}

/// Finds the names that are not among a table's pools.
pub struct PoolCheck<'a> {
    pools: &'a Pools,
    errors: HashMap<Name, String>,
}

impl<'a> PoolCheck<'a> {
    pub fn new(pools: &'a Pools) -> Self {
        Self { pools, errors: HashMap::new() }
    }

    pub fn check(&mut self, pool: Option<&Name>) -> Result<(), String> {
        let Some(pool) = pool.filter(|pool| !self.pools.contains_key(*pool)) else { return Ok(()) };
        let may_guess = self.errors.len() < MAX_GUESSES;
        let error = self.errors.entry(pool.clone()).or_insert_with(|| {
            match may_guess.then(|| nearest(pool.as_str(), self.pools.keys().map(Name::as_str))).flatten() {
                Some(guess) => format!("there is no pool `{pool}`; did you mean `{guess}`?"),
                None => format!("there is no pool `{pool}`; give its size under [pools] in the main table"),
            }
        });
        Err(error.clone())
    }
}
