//! The jobs of the chaos run, and what they write down about themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;

use crate::*;

pub const LEASE: Duration = Duration::from_secs(6);

/// A job's name and one of its slots.
pub type Slot = (String, Timestamp);

struct Group {
    name: &'static str,
    jobs: u32,
    /// The seconds between slots.
    interval: i64,
    overlap: &'static str,
    work: &'static str,
}

/// Together they have about seven slots a second, in the long version.
const GROUPS: [Group; 5] = [
    Group { name: "quick", jobs: 4, interval: 2, overlap: "skip", work: "true" },
    Group { name: "queued", jobs: 4, interval: 2, overlap: "queue", work: "sleep 0.3" },
    Group { name: "flaky", jobs: 4, interval: 4, overlap: "skip", work: "[ $SOLOCRON_ATTEMPT -gt 1 ]" },
    Group { name: "busy", jobs: 6, interval: 4, overlap: "skip", work: "sleep 2.5" },
    // It outlasts its lease.
    Group { name: "long", jobs: 3, interval: 10, overlap: "skip", work: "sleep 7" },
];

/// Each job has a flock of its own, of which solocron knows nothing.
const SCRIPT: &str = r#"exec 9>>{dir}/witness.$SOLOCRON_JOB
flock -n 9 || echo $SOLOCRON_JOB $SOLOCRON_SLOT $SOLOCRON_RUN >>{dir}/overlaps
{start}
{work} && echo $SOLOCRON_JOB $SOLOCRON_SLOT $SOLOCRON_ATTEMPT >>{dir}/completed"#;

fn all() -> impl Iterator<Item = (String, &'static Group)> {
    // The short version shares its machine with other tests.
    let share = if std::env::var_os("SOLOCRON_TEST_SLOTS").is_some() { 1 } else { 3 };
    GROUPS.iter().flat_map(move |group| {
        (1..=group.jobs.div_ceil(share)).map(move |number| (format!("{}-{number}", group.name), group))
    })
}

pub fn names() -> impl Iterator<Item = String> {
    all().map(|(name, _)| name)
}

pub fn table(shared: &Sandbox) -> String {
    let defaults = format!(
        "[defaults]\nlease = '{}s'\nretries = 3\nretry_delay = '200ms'\nqueue_timeout = '20s'\nshutdown_wait = '1s'\n",
        LEASE.as_secs()
    );
    let job = |(name, Group { interval, overlap, work, .. }): (String, &Group)| {
        let command = shared.fill(&SCRIPT.replace("{start}", WITNESS).replace("{work}", work));
        format!(
            "[jobs.{name}]\nschedule = '*/{interval} * * * * *'\noverlap = '{overlap}'\ncommand = '''{command}'''\n"
        )
    };
    defaults + &all().map(job).collect::<String>()
}

/// The slots of all jobs that are later than `after`, up to `until`.
pub fn slots(after: Timestamp, until: Timestamp) -> Vec<Slot> {
    let of_job = |(name, group): (String, &'static Group)| {
        let seconds = (after.as_second() + 1..=until.as_second()).filter(|second| second % group.interval == 0);
        seconds.map(move |second| (name.clone(), Timestamp::from_second(second).unwrap()))
    };
    all().flat_map(of_job).collect()
}

pub struct Witness {
    /// Each slot's attempts, in the order in which they started.
    pub started: BTreeMap<Slot, Vec<Attempt>>,
    /// The attempts that got to the end of their work, by slot and number.
    pub completed: BTreeSet<(Slot, u32)>,
}

impl Witness {
    pub fn read(shared: &Sandbox) -> Self {
        let parse = |line: &String| {
            let words: Vec<&str> = line.split(' ').collect();
            ((words[0].to_owned(), words[1].parse().unwrap()), words[2].parse().unwrap())
        };
        let completed = shared.lines("completed").iter().map(parse).collect();
        let mut started = BTreeMap::<_, Vec<_>>::new();
        for attempt in shared.attempts() {
            started.entry((attempt.job.clone(), attempt.slot)).or_default().push(attempt);
        }
        Self { started, completed }
    }
}
