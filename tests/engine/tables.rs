//! Reading TOML tables: what people get wrong, and what must make no difference.

use std::time::Duration;

use solocron::model::{Background, IoClass, Job, Limits, Name, Overlap, Rlimit, Secret, Settings};

use crate::{read, table};

#[test]
fn every_mistake_is_reported_in_one_pass_with_its_line_and_remedy() {
    let text = "fleat = 'x'\n[jobs.a]\nschedule = '61 * * * *'\ncommand = 'a'\ntimeout = 30\noverlap = 'wait'\n\
                [jobs.b]\ntimezone = 'Berlin'\nretries = -1\n[jobs.'c d']\ncommand = 'c'\nnice = oops\n";
    let (_, problems) = read(text);
    let lines: std::collections::BTreeSet<u32> = problems.iter().filter_map(|problem| problem.line).collect();
    assert_eq!(Vec::from_iter(lines), [1, 3, 5, 6, 7, 8, 9, 10, 12], "{problems:#?}");
    assert!(problems.iter().all(|problem| problem.is_error() && problem.remedy.is_some()), "{problems:#?}");
}

#[test]
fn the_habits_of_other_tools_get_the_right_spelling() {
    for (text, advice) in [
        ("[jobs.a]\ncommand = 'a'\ncron = '* * * * *'", "did you mean `schedule`?"),
        ("[jobs.a]\ncmd = 'a'", "did you mean `command`?"),
        ("[jobs.a]\nCommand = 'a'", "did you mean `command`?"),
        ("[jobs.a]\ncommand = 'a'\nqueue-timeout = '1m'", "did you mean `queue_timeout`?"),
        ("[[jobs]]\nname = 'a'\ncommand = 'a'", "[jobs.backup]"),
        ("[job.a]\ncommand = 'a'", "[jobs.NAME]"),
        ("[backup]\ncommand = 'a'", "[jobs.backup]"),
        ("[jobs.a.b]\ncommand = 'a'", "[jobs.\"a.b\"]"),
        ("[jobs.a]\ncommand = 'a'\ntimeout = 30", "write \"30s\""),
        ("[jobs.a]\ncommand = 'a'\ntimeout = '30'", "write \"30s\""),
        ("[jobs.a]\ncommand = 'a'\nkeep_output = 30", "\"30MiB\""),
        ("[jobs.a]\ncommand = 'a'\numask = 22", "octal"),
        ("[jobs.a]\ncommand = 'a'\nlock = '/run/a.lock'", "`lock_file`"),
        ("[jobs.a]\ncommand = 'a'\ntimezone = 'Europe/Berln'", "`Europe/Berlin`"),
        ("[jobs.a]\ncommand = 'a'\nfleet = 'x'", "above the first section"),
        ("[defaults]\nlock = 'x'", "set it in each job"),
        ("[jobs.a]\ncommand = “a”", "typographic quotes"),
        ("[jobs.a]\ncommand\u{a0}= 'a'", "non-breaking"),
        ("[jobs.备份]\ncommand = 'a'", "in quotes"),
        ("*/5 * * * * /bin/true", "--crontab"),
    ] {
        let (_, problems) = read(text);
        assert!(
            problems.iter().any(|problem| problem.is_error() && problem.to_string().contains(advice)),
            "{text}: {problems:#?}"
        );
    }
}

#[test]
fn letter_case_and_stray_blanks_change_nothing() {
    let job = |values: [&str; 4]| {
        let [schedule, zone, policy, duration] = values;
        table(&format!("[jobs.a]\r\ncommand = 'a'\r\nschedule = '{schedule}'\r\ntimezone = '{zone}'\r\noverlap = '{policy}'\r\ntimeout = '{duration}'")).jobs[0].clone()
    };
    let clean = job(["0 9 * jan,feb mon-fri", "America/New_York", "queue", "1h30m"]);
    assert_eq!((clean.locking.overlap, clean.supervision.timeout), (Overlap::Queue, Some(Duration::from_secs(5400))));
    assert_eq!(job([" 0  9\t* JAN, Feb Mon - FRI ", " america / new york ", " Queue ", " 1H 30 M "]), clean);
    assert_eq!(job(["0\u{a0}9 * jan,feb mon-fri", "AMERICA/NEW_YORK\u{a0}", "QUEUE\u{a0}", "90\u{a0}minutes"]), clean);
}

#[test]
fn defaults_apply_and_env_merges_and_paths_start_at_the_table() {
    let table = table(
        "[defaults]\ntimeout = '1h'\nenv = { A = '1', B = '2' }\n[jobs.a]\ncommand = 'a'\nenv.B = 3\ndirectory = 'sub'\n[jobs.'备份']\ncommand = 'b'\ntimeout = false",
    );
    let [a, b] = &table.jobs[..] else { panic!() };
    assert_eq!((a.supervision.timeout, b.supervision.timeout), (Some(Duration::from_secs(3600)), None));
    assert_eq!(a.process.env.values().collect::<Vec<_>>(), [&Secret::Text("1".into()), &Secret::Text("3".into())]);
    assert_eq!(a.process.directory.as_deref(), Some("/etc/sub".as_ref()));
}

#[test]
fn a_command_may_be_just_under_the_limit_and_not_at_it() {
    let problems = |length| read(&format!("[jobs.a]\ncommand = '{}'", "x".repeat(length))).1;
    assert_eq!(problems(Job::MAX_COMMAND_BYTES), []);
    assert!(problems(Job::MAX_COMMAND_BYTES + 1)[0].message.contains("128 KiB"));
}

#[test]
fn an_error_never_shows_a_url_or_a_variables_value() {
    for line in [
        "lock_store = 'rediz://u:hunter2@h'",
        "ping = \"https://h/hunter2",
        "env = { A = 'hunter2', B = [] }",
        "env = { A = hunter2 }",
    ] {
        let (_, problems) = read(&format!("[jobs.a]\ncommand = 'a'\n{line}"));
        assert!(
            !problems.is_empty() && problems.iter().all(|problem| !problem.render().contains("hunter2")),
            "{}",
            problems[0].render()
        );
    }
}

#[test]
fn a_limit_has_the_unit_of_limits_conf_or_the_one_that_is_written() {
    for (entry, expected) in [
        ("nofile = 8192", Some(8192)),
        ("core = 0", Some(0)),
        ("stack = 8192", Some(8 << 20)),
        ("as = '2GiB'", Some(2 << 30)),
        ("msgqueue = 1000", Some(1000)),
        ("cpu = 2", Some(120)),
        ("cpu = '90s'", Some(90)),
        ("nice = -1", Some(21)),
        ("nice = 19", Some(1)),
        ("nice = 'unlimited'", None),
        ("memlock = 'Unlimited'", None),
        ("nproc = -1", None),
    ] {
        let table = table(&format!("[jobs.a]\ncommand = 'a'\nlimits = {{ {entry} }}"));
        assert_eq!(Vec::from_iter(table.jobs[0].limits.rlimits.values()), [&expected], "{entry}");
    }
}

#[test]
fn default_limits_apply_merge_and_can_be_turned_off() {
    let table = table(
        "[defaults]\nmemory_max = '2GiB'\ncpu_max = '150%'\nprocesses_max = 200\nio_class = 'idle'\n\
         limits = { nofile = 64, core = 0 }\n\
         [jobs.a]\ncommand = 'a'\nlimits = { nproc = 5, core = false }\n\
         [jobs.b]\ncommand = 'b'\nmemory_max = false\ncpu_max = 'none'\nprocesses_max = 'infinity'\n\
         io_class = false\nlimits = false",
    );
    let expected = Limits {
        memory_max: Some(2 << 30),
        cpu_max: Some(150),
        processes_max: Some(200),
        io_class: Some(IoClass::Idle),
        rlimits: [(Rlimit::OpenFiles, Some(64)), (Rlimit::Processes, Some(5))].into(),
        only_lower: false,
    };
    assert_eq!((&table.jobs[0].limits, &table.jobs[1].limits), (&expected, &Limits::default()));
}

#[test]
fn a_wrong_limit_is_an_error_that_says_what_to_write() {
    for (line, advice) in [
        ("MemoryMax = '1G'", "did you mean `memory_max`?"),
        ("CPUQuota = '20%'", "did you mean `cpu_max`?"),
        ("TasksMax = 5", "did you mean `processes_max`?"),
        ("IOSchedulingClass = 'idle'", "did you mean `io_class`?"),
        ("LimitNOFILE = 5", "did you mean `limits = { nofile = … }`?"),
        ("nofile = 5", "did you mean `limits = { nofile = … }`?"),
        ("Nice = 5", "did you mean `nice`?"),
        ("LimitRSS = 5", "`memory_max`"),
        ("limits = { LimitNOFILE = 5 }", "did you mean `nofile`?"),
        ("limits = { rss = 5 }", "`memory_max`"),
        ("limits = { locks = 5 }", "does not enforce"),
        ("limits = { priority = 5 }", "`nice`"),
        ("limits = { zzz = 5 }", "sigpending"),
        ("limits = { nofile = -2 }", "in range"),
        ("limits = { stack = 9223372036854775807 }", "in range"),
        ("limits = { stack = '8192' }", "no unit"),
        ("limits = { nice = 20 }", "-20 to 19"),
        ("limits = 5", "nofile = 8192"),
        ("memory_max = 512", "\"512MiB\""),
        ("memory_max = 0", "too small"),
        ("cpu_max = 1.5", "\"200%\""),
        ("cpu_max = '0%'", "above 0"),
        ("processes_max = 0", "use 1 to"),
        ("io_class = 'besteffort'", "did you mean \"best-effort\"?"),
    ] {
        let (_, problems) = read(&format!("[jobs.a]\ncommand = 'a'\n{line}"));
        let [problem] = &problems[..] else { panic!("{line}: {problems:#?}") };
        assert!(
            problem.is_error() && problem.line == Some(3) && problem.to_string().contains(advice),
            "{line}: {problem}"
        );
    }
}

#[test]
fn chains_pools_and_exit_statuses_are_read() {
    let table = table(
        "[defaults]\npool = 'heavy'\nwarn_after = '2h'\n[pools]\nheavy = 2\n\
         [jobs.a]\ncommand = 'a'\nafter = ['c', ' b', 'c']\nsuccess_codes = [24, 0, 24]\n\
         [jobs.b]\ncommand = 'b'\nafter = 'c'\nsuccess_codes = 1\npool = false\nwarn_after = false",
    );
    let [a, b] = &table.jobs[..] else { panic!() };
    let name = Name::from_lossy;
    assert_eq!(table.pools, [(name("heavy"), 2)].into());
    assert_eq!((&a.timing.after[..], &b.timing.after[..]), (&[name("b"), name("c")][..], &[name("c")][..]));
    assert_eq!((&a.supervision.success_codes[..], &b.supervision.success_codes[..]), (&[0, 24][..], &[1][..]));
    assert_eq!((&a.locking.pool, &b.locking.pool), (&Some(name("heavy")), &None));
    assert_eq!((a.alerts.warn_after, b.alerts.warn_after), (Some(Duration::from_hours(2)), None));
}

#[test]
fn a_key_that_does_not_fit_is_one_error_on_its_own_line() {
    let (job, worker, chained) = (
        "[jobs.a]\ncommand = 'a'",
        "[jobs.a]\ncommand = 'a'\nschedule = '@Always'",
        "[jobs.a]\ncommand = 'a'\nafter = 'b'",
    );
    for (section, line, advice) in [
        (job, "after = []", "names no job"),
        (job, "after = 'b, c'", "not a valid name"),
        (job, "after = 5", "text in quotes"),
        (job, "depends_on = 'b'", "did you mean `after`?"),
        (job, "pools = 'b'", "did you mean `pool`?"),
        (job, "pool = true", "text in quotes"),
        (job, "success_codes = []", "no run could succeed"),
        (job, "success_codes = [0, 256]", "0 to 255"),
        (job, "success_codes = [-1]", "0 to 255"),
        (job, "success_codes = ['0']", "without quotes"),
        (job, "warn_after = '0s'", "too short"),
        (job, "schedule = ['@daily', '@always']", "cannot be in a list"),
        (worker, "after = 'b'", "either `after` or `schedule`"),
        (worker, "overlap = 'allow'", "`overlap` does not apply to an `@always` job"),
        (worker, "overlap = 'queue'", "`overlap` does not apply"),
        (worker, "retries = 1", "`retries` does not apply"),
        (worker, "catch_up = '1h'", "`catch_up` does not apply"),
        (worker, "jitter = '1h'", "`jitter` does not apply"),
        (worker, "pool = 'heavy'", "`pool` does not apply"),
        (chained, "catch_up = '1h'", "`catch_up` does not apply to a job with `after`"),
        (chained, "jitter = '1h'", "`jitter` does not apply"),
        ("[defaults]", "after = 'b'", "cannot be a default"),
        ("[pools]\nheavy = 1\n[defaults]", "pool = 'haevy'", "did you mean `heavy`?"),
        ("[pools]", "heavy = 0", "has size 0"),
        ("[pools]", "heavy = -1", "use 1 to"),
        ("[pools]", "heavy = { size = 2 }", "use 1 to"),
        ("[pools]", "'a b' = 2", "not a valid name"),
        ("[pools]\nheavy = 1", "heavy = 2", "may appear once"),
        ("", "pools = ['heavy']", "heavy = 2"),
    ] {
        let text = format!("{section}\n{line}");
        let (_, problems) = read(&text);
        let [problem] = &problems[..] else { panic!("{text}: {problems:#?}") };
        assert!(problem.is_error() && problem.to_string().contains(advice), "{text}: {problem}");
        assert_eq!(problem.line, Some(text.lines().count() as u32), "{text}: {problem}");
    }
}

#[test]
fn defaults_that_do_not_fit_a_worker_or_a_chain_are_dropped_for_that_job_only() {
    let table = table(
        "[pools]\np = 1\n[defaults]\noverlap = 'queue'\nretries = 2\ncatch_up = '1h'\njitter = '1m'\npool = 'p'\n\
         timeout = '1h'\nwarn_after = '1m'\nbackground = 'detach'\n\
         [jobs.chained]\ncommand = 'a'\nafter = 'plain'\njitter = false\n\
         [jobs.limited]\ncommand = 'a'\ntimeout = '1d'\nbackground = 'kill'\nretries = 0\noverlap = 'skip'\nschedule = ['@always']\n\
         [jobs.plain]\ncommand = 'a'\nschedule = '@daily'\n\
         [jobs.worker]\ncommand = 'a'\nschedule = '@always'",
    );
    let [chained, limited, plain, worker] = &table.jobs[..] else { panic!() };
    assert_eq!((&plain.settings, &*worker.settings), (&table.defaults, &Settings::default()));
    assert_eq!((chained.timing.catch_up, chained.timing.jitter), (None, None));
    assert_eq!((&chained.locking, &chained.supervision), (&plain.locking, &plain.supervision));
    assert!(worker.is_worker() && limited.is_worker());
    let own = (limited.supervision.timeout, limited.supervision.background);
    assert_eq!(own, (Some(Duration::from_hours(24)), Background::Kill));
}
