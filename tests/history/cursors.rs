//! A saved position in the log, through copies of the state folder, power cuts and read errors.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use jiff::Timestamp;
use serde_json::json;
use solocron::model::{Event, EventKind, Reason, RunId, Trigger};
use solocron::state::{Cursor, Follower, StateDir};

use crate::past::*;
use crate::support::*;

const FILE: &str = "events.2026-03-02.jsonl";

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(1_772_409_600 + second).unwrap()
}

/// Every line has the same length, so that a position in a file that has grown again is at the end of one.
fn line(second: i64) -> String {
    let event = Event {
        time: at(second),
        kind: EventKind::skip(Reason::Busy, None),
        job: "job".parse().unwrap(),
        host: "host".into(),
        run: RunId::random(&mut fastrand::Rng::with_seed(second as u64)),
        trigger: Trigger::Manual,
        slot: None,
    };
    serde_json::to_string(&event).unwrap() + "\n"
}

struct Log {
    sandbox: Sandbox,
    state: StateDir,
}

impl Log {
    fn with(seconds: &[i64]) -> Self {
        let sandbox = Sandbox::new();
        sandbox.write(&format!("state/log/{FILE}"), "");
        let log = Self { state: StateDir::locate(Some(&sandbox.path("state"))).unwrap(), sandbox };
        log.add(seconds);
        log
    }

    fn path(&self) -> PathBuf {
        self.state.log_dir().join(FILE)
    }

    fn add_bytes(&self, bytes: &[u8]) {
        File::options().create(true).append(true).open(self.path()).unwrap().write_all(bytes).unwrap();
    }

    fn add(&self, seconds: &[i64]) {
        seconds.iter().for_each(|second| self.add_bytes(line(*second).as_bytes()));
    }

    fn cut_to(&self, lines: usize) {
        File::options().write(true).open(self.path()).unwrap().set_len((lines * line(0).len()) as u64).unwrap();
    }

    /// The old folder stays, so that none of its inodes is reused.
    fn replace_with_copy(&self) {
        Ran::of(&mut self.sandbox.shell("mv state old && cp -a old state")).expect(0);
    }

    fn read(&self, cursor: &mut Cursor) -> Vec<i64> {
        let mut seconds = Vec::new();
        cursor.read(&self.state, |event: Event| seconds.push(event.time.duration_since(at(0)).as_secs())).unwrap();
        seconds
    }

    /// A cursor at the end as it is stored now and as 0.1.0 stored it, each loaded as if saved at second 10.
    fn saved_cursors(&self) -> [Cursor; 2] {
        let mut cursor = Cursor::default();
        self.read(&mut cursor);
        let stored = serde_json::to_value(&cursor).unwrap();
        let older = json!({ FILE: { "file": stored[FILE]["file"], "offset": stored[FILE]["offset"] } });
        [stored, older].map(|stored| serde_json::from_value::<Cursor>(stored).unwrap().saved_at(at(10)))
    }
}

#[test]
fn a_cursor_goes_on_in_a_copy_of_the_folder_even_if_its_file_was_rotated() {
    for (is_copied, is_rotated) in [(true, false), (false, true), (true, true)] {
        let log = Log::with(&[1, 2]);
        let cursors = log.saved_cursors();
        log.add(&[3]);
        if is_rotated {
            fs::rename(log.path(), log.path().with_extension("120000000000.jsonl")).unwrap();
        }
        log.add(&[11, 12, 13]);
        if is_copied {
            log.replace_with_copy();
        }
        for mut cursor in cursors {
            assert_eq!(log.read(&mut cursor), [3, 11, 12, 13], "copied: {is_copied}, rotated: {is_rotated}");
            assert_eq!(log.read(&mut cursor), [0; 0]);
        }
    }
}

#[test]
fn a_file_that_lost_its_end_gives_only_the_events_after_the_save() {
    for later in [&[][..], &[11], &[11, 12, 13]] {
        let log = Log::with(&[1, 2, 3, 4]);
        let cursors = log.saved_cursors();
        log.cut_to(2);
        log.add(later);
        // 0.1.0 stored nothing that would show a file to have grown past its position again.
        for mut cursor in cursors.into_iter().take(if later.len() > 2 { 1 } else { 2 }) {
            assert_eq!(log.read(&mut cursor), later);
        }
    }
}

#[test]
fn a_new_file_in_the_same_inode_is_read_from_its_start() {
    let log = Log::with(&[1, 2]);
    let (mut cursor, inode) = (Cursor::default(), log.path().metadata().unwrap().ino());
    log.read(&mut cursor);
    log.cut_to(0);
    log.add(&[3, 4, 5]);
    assert_eq!((log.read(&mut cursor), log.path().metadata().unwrap().ino()), (vec![3, 4, 5], inode));
}

#[test]
fn a_copy_of_a_file_beside_it_repeats_nothing() {
    let log = Log::with(&[1]);
    let mut cursor = Cursor::default();
    log.read(&mut cursor);
    fs::copy(log.path(), log.path().with_extension("bak.jsonl")).unwrap();
    for second in 2..5 {
        log.add(&[second]);
        assert_eq!(log.read(&mut cursor), [second]);
    }
}

#[test]
fn a_torn_line_or_nuls_do_not_swallow_the_next_event() {
    let torn = line(2).as_bytes()[..40].to_vec();
    let nuls = [1, 4096, (1 << 20) - 30, (2 << 20) - 30, 5 << 20].map(|length| vec![0; length]);
    for (damage, before) in nuls.iter().chain([&torn]).flat_map(|damage| [(damage, &[1][..]), (damage, &[])]) {
        let (log, mut cursor) = (Log::with(before), Cursor::default());
        log.add_bytes(damage);
        assert_eq!(log.read(&mut cursor), before);
        log.add(&[3, 4]);
        assert_eq!(log.read(&mut cursor), [3, 4], "after {} bytes", damage.len());
    }
}

#[test]
fn a_follower_that_cannot_read_passes_on_nothing_and_then_goes_on_where_it_was() {
    fn sendable<T: Clone + Send>(value: T) -> T {
        value
    }
    let log = Log::with(&[1]);
    let mut follower = sendable(Follower::from_now(&log.state).unwrap());
    log.add(&[2]);
    // A link to itself cannot be listed, even by root.
    Ran::of(&mut log.sandbox.shell("mv state/log away && ln -s log state/log")).expect(0);
    let mut times = Vec::new();
    let error = follower.read(|event| times.push(event.time)).unwrap_err();
    assert!(error.to_string().contains("state/log") && times.is_empty(), "{error}");
    assert!(log.sandbox.run(&["history"]).expect(1).stderr.contains("state/log"));

    Ran::of(&mut log.sandbox.shell("rm state/log && mv away state/log")).expect(0);
    follower.read(|event| times.push(event.time)).unwrap();
    assert_eq!(times, [at(2)]);
}

#[test]
fn history_has_each_event_once_after_a_copy_and_after_the_log_lost_its_end() {
    let log = Log::with(&[1, 2, 3]);
    let count = || log.sandbox.run(&["history", "--json"]).expect(0).json().len();
    assert_eq!(count(), 3);
    assert!(log.sandbox.path("state/history.db").exists());
    log.replace_with_copy();
    assert_eq!(count(), 3);
    log.cut_to(1);
    log.add(&[11, 12, 13]);
    assert_eq!(count(), 6);
}

#[test]
fn the_ledger_of_0_1_0_opens_without_a_warning() {
    let log = Log::with(&[]);
    fs::copy(format!("{FIXTURES}/ledger-1.json"), log.state.join("ledger.json")).unwrap();
    assert_eq!(solocron::state::checkpoint::restore(&log.state).unwrap().warning, None);
}

#[test]
fn a_writer_that_is_kept_follows_a_rotation_and_a_deletion() {
    let log = Log::with(&[]);
    let (mut writer, mut cursor) = (solocron::state::log::Writer::new(&log.state), Cursor::default());
    for (first, change) in [(1, "true"), (4, "mv state/log old"), (7, "rm state/log/*"), (10, "rm -r state")] {
        Ran::of(&mut log.sandbox.shell(change)).expect(0);
        let seconds = [first, first + 1, first + 2];
        for second in seconds {
            writer.append(&serde_json::from_str::<Event>(&line(second)).unwrap()).unwrap();
        }
        assert_eq!(log.read(&mut cursor), seconds, "{change}");
    }
}
