//! Jobs that are due just once in a test, and that note what they were started with.

use std::fs;

use jiff::Timestamp;

use super::{Sandbox, Value, until};

/// A schedule with slots in the past, such as 2020-02-29 and 2024-02-29 at 03:00, and hardly ever one during a test.
pub const RARELY: &str = "0 3 29 2 *";
/// A command that adds a line to `ran`, for [`Sandbox::attempts`].
pub const WITNESS: &str = "echo $SOLOCRON_JOB $SOLOCRON_SLOT $SOLOCRON_ATTEMPT $SOLOCRON_RUN $SOLOCRON_IDEMPOTENCY_KEY $SOLOCRON_FENCE >>{dir}/ran";

/// What one attempt found in its environment.
#[derive(Debug)]
pub struct Attempt {
    pub job: String,
    pub slot: Timestamp,
    pub number: u32,
    pub run: String,
    pub key: String,
    pub fence: Option<u64>,
}

impl Sandbox {
    /// The attempts of slots that [`WITNESS`] has noted.
    pub fn attempts(&self) -> Vec<Attempt> {
        let parse = |line: &String| {
            let words: Vec<&str> = line.split(' ').collect();
            Attempt {
                job: words[0].into(),
                slot: words[1].parse().expect("a slot"),
                number: words[2].parse().unwrap(),
                run: words[3].into(),
                key: words[4].into(),
                fence: words.get(5).map(|fence| fence.parse().unwrap()),
            }
        };
        self.lines("ran").iter().map(parse).collect()
    }

    /// Gives the running daemon a table in which `{once}` is a schedule with one slot, a moment from now. Returns it.
    #[track_caller]
    pub fn due_once(&self, table: &str) -> Timestamp {
        let loads = || self.notices("table_loaded");
        let mut lead = 2;
        loop {
            let (slot, before) = (Timestamp::from_second(Timestamp::now().as_second() + lead).unwrap(), loads().len());
            self.table(&table.replace("{once}", &slot.strftime("%-S %-M %-H %-d %-m *").to_string()));
            self.run(&["reload"]).expect(0);
            let load = until("the table to be loaded", || loads().into_iter().nth(before));
            if load["time"].as_str().unwrap().parse::<Timestamp>().unwrap() < slot {
                return slot;
            }
            // On a loaded machine the slot has passed before the daemon knew of it.
            lead *= 2;
        }
    }

    /// The lines of the daemon's own log that have this milestone.
    pub fn notices(&self, milestone: &str) -> Vec<Value> {
        let files = glob::glob(self.path("state/log/daemon.*").to_str().unwrap()).unwrap();
        let text: String = files.map(|file| fs::read_to_string(file.unwrap()).unwrap()).collect();
        let notices = text.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        notices.filter(|notice| notice["milestone"] == milestone).collect()
    }
}
