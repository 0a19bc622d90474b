//! Chains and pools in a table of several files, at a first load and at a reload.

use solocron::loader;
use solocron::model::{Name, Sources, Table};
use solocron::table::Loaded;

struct Files(tempfile::TempDir);

impl Files {
    /// A main file that includes every `*.inc`. Its text starts on line 2.
    fn new(main: &str) -> Self {
        let files = Self(tempfile::tempdir().unwrap());
        files.main(main).write("crontab", "");
        files
    }

    fn main(&self, text: &str) -> &Self {
        self.write("main", &format!("include = '*.inc'\n{text}"))
    }

    fn write(&self, name: &str, text: &str) -> &Self {
        std::fs::write(self.0.path().join(name), text).unwrap();
        self
    }

    fn sources(&self) -> Sources {
        let [config, crontab] = ["main", "crontab"].map(|name| self.0.path().join(name));
        Sources { config: Some(config), crontabs: vec![crontab], ..Sources::default() }
    }

    fn load(&self) -> Loaded {
        loader::load(&self.sources())
    }

    fn reload(&self, last_good: &Table) -> Loaded {
        loader::reload(&self.sources(), last_good)
    }
}

/// A job of three lines.
fn job(name: &str, key: &str) -> String {
    format!("[jobs.{name}]\ncommand = 'true'\n{key}\n")
}

fn daily(name: &str) -> String {
    job(name, "schedule = '@daily'")
}

fn after(name: &str, upstream: &str) -> String {
    job(name, &format!("after = '{upstream}'"))
}

fn names(loaded: &Loaded) -> Vec<&str> {
    loaded.table.jobs.iter().map(|job| job.name.as_str()).collect()
}

/// Each problem has the text that is at its position.
#[track_caller]
fn assert_problems(loaded: &Loaded, expected: &[&str]) {
    let found: Vec<String> = loaded.problems.iter().map(ToString::to_string).collect();
    let all_match = found.iter().zip(expected).all(|(found, expected)| found.contains(expected));
    assert!(all_match && found.len() == expected.len(), "{found:#?}");
}

#[test]
fn a_mistake_in_a_chain_or_a_pool_rejects_the_main_file() {
    for (text, error) in [
        (after("a", "a"), "main:2: `after` makes a cycle: a after a;"),
        (
            after("a", "b") + &after("b", "c") + &after("c", "a"),
            "main:8: `after` makes a cycle: c after a after b after c;",
        ),
        (
            daily("export") + &after("a", "exprot"),
            "main:5: job `a` runs after `exprot`, but there is no such job; did you mean `export`?",
        ),
        (
            job("b", "schedule = '@always'") + &after("a", "b"),
            "main:5: job `a` runs after `b`, which is an `@always` job",
        ),
        (job("b", "") + &after("a", "b"), "only runs by hand"),
        (
            job("a", "pool = 'haevy'") + "[pools]\nheavy = 1",
            "main:2: job `a`: there is no pool `haevy`; did you mean `heavy`?",
        ),
        (job("a", "pool = 'heavy'"), "give its size under [pools]"),
        // None of these errors causes a second one.
        (job("a", "pool = 'heavy'") + "[pools]\nheavy = 0", "has size 0"),
        (daily("a") + "[defaults]\npool = 'heavy'", "main:6: there is no pool"),
        (job("b", "schedule = '61 * * * *'") + &after("a", "b"), "`61`"),
        (daily("b") + "store_key = 'k'\n" + &after("a", "b"), "no store"),
    ] {
        let loaded = Files::new(&text).load();
        assert_problems(&loaded, &[error]);
        assert!(loaded.rejected, "{text}");
    }
    let loaded = Files::new(&(job("b", "schedule = '0 0 31 2 *'") + &after("a", "b"))).load();
    assert!(loaded.rejected && loaded.errors().any(|error| error.message.contains("no date that exists")));
}

#[test]
fn a_job_that_would_never_be_due_gets_a_warning() {
    let join = |one: &str, other: &str| {
        let sources = job("a", &format!("schedule = '{one}'")) + &job("b", &format!("schedule = '{other}'"));
        Files::new(&(sources + &after("c", "b") + &job("d", "after = ['a', 'c']"))).load()
    };
    for (one, other) in [("@daily", "0 0 * * *"), ("0 0 13 * *", "0 0 * * fri"), ("@reboot", "@reboot")] {
        assert_problems(&join(one, other), &[]);
    }
    for (one, other) in [("0 10 * * *", "0 11 * * *"), ("@reboot", "@daily")] {
        let loaded = join(one, other);
        assert_problems(&loaded, &["main:11: job `d` needs `a` and `b` to succeed for the same slot"]);
        assert_eq!(loaded.errors().count(), 0);
    }
    let loaded = Files::new(&(daily("a") + "enabled = false\n" + &after("b", "a"))).load();
    assert_problems(&loaded, &["which is disabled"]);
    assert_eq!(loaded.errors().count(), 0);
}

#[test]
fn a_chain_of_ten_thousand_loads_and_as_a_cycle_is_one_short_error() {
    let chain: String = (0..9_999).map(|at| after(&format!("j{at}"), &format!("j{}", at + 1))).collect();
    let loaded = Files::new(&(chain.clone() + &daily("j9999"))).load();
    assert_problems(&loaded, &[]);
    assert_eq!(loaded.table.jobs.len(), 10_000);
    let loaded = Files::new(&(chain + &after("j9999", "j0"))).load();
    assert_problems(&loaded, &["after j9 after … after j9999 (10000 jobs)"]);
}

#[test]
fn a_mistake_in_an_included_file_leaves_out_that_file_and_reports_the_jobs_after_it() {
    for (text, error) in [
        (daily("a") + "timeout = 5", "no unit"),
        (daily("a") + "pool = 'heavy'", "no pool"),
        (daily("a") + "[pools]\nheavy = 1", "move this to the main table"),
        (after("a", "nothing"), "no such job"),
        (after("a", "z"), "a after z after a"),
    ] {
        let loaded = Files::new(&after("z", "a")).write("a.inc", &text).load();
        assert_problems(&loaded, &[error, "main:2: job `z` runs after `a`, which is not loaded"]);
        assert_eq!((loaded.rejected, loaded.errors().count(), names(&loaded)), (false, 2, vec!["z"]));
    }
}

#[test]
fn the_last_good_jobs_of_a_file_keep_their_pool_and_their_place_in_a_chain() {
    let files = Files::new(&(after("z", "a") + "[pools]\nheavy = 2"));
    let good = files.write("a.inc", &(daily("a") + "pool = 'heavy'")).load().table;
    let loaded = files.main(&after("z", "a")).reload(&good);
    assert_problems(&loaded, &["no pool `heavy`", "still runs 1 job"]);
    assert_eq!((names(&loaded), &loaded.table.pools), (vec!["a", "z"], &good.pools));
    let fixed = files.write("a.inc", &daily("a")).reload(&loaded.table);
    assert_problems(&fixed, &[]);
    assert!(fixed.table.pools.is_empty());
}

#[test]
fn an_edit_that_makes_a_cycle_with_last_good_jobs_is_rejected() {
    let files = Files::new(&daily("a"));
    let good = files.write("b.inc", &after("b", "a")).load().table;
    let loaded = files.write("b.inc", "nonsense").main(&after("a", "b")).reload(&good);
    assert!(loaded.rejected && loaded.errors().any(|error| error.message.contains("b after a after b")));
    assert_eq!(loaded.table.jobs, good.jobs);
}

#[test]
fn removing_a_crontabs_line_takes_effect_although_a_job_runs_after_it() {
    let files = Files::new(&after("z", "a"));
    let good = files.write("crontab", "# solocron: name = 'a'\n@daily true\n").load();
    assert_problems(&good, &[]);
    let loaded = files.write("crontab", "").reload(&good.table);
    assert_problems(&loaded, &["no such job", "which is not loaded"]);
    assert_eq!(names(&loaded), ["z"]);
    // A line that is only broken does not keep the daemon from starting.
    let loaded = files.write("crontab", "# solocron: name = 'a'\n61 * * * * true\n").load();
    assert!(!loaded.rejected && loaded.errors().any(|error| error.message.contains("which is not loaded")));
}

#[test]
fn a_crontabs_job_runs_without_a_pool_that_is_unknown() {
    let lines = "# solocron: name = 'a', pool = 'heavy'\n@daily a\n# solocron: name = 'b', pool = 'light'\n@daily b\n";
    let loaded = Files::new("[pools]\nheavy = 2").write("crontab", lines).load();
    assert_problems(&loaded, &["crontab:4: job `b`: there is no pool `light`"]);
    let pools: Vec<_> = loaded.table.jobs.iter().map(|job| job.locking.pool.as_ref().map(Name::as_str)).collect();
    assert_eq!((loaded.rejected, pools), (false, vec![Some("heavy"), None]));
}
