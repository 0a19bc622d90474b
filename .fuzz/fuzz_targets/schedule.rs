//! Any text is refused, or gives slots that move forward and that counting agrees with.
#![no_main]

use jiff::Timestamp;
use solocron::schedule::{Schedule, Syntax, Timetable, Zone};

libfuzzer_sys::fuzz_target!(|input: (u8, i32, &str)| {
    let (choice, from, text) = input;
    let syntax = [Syntax::Solocron, Syntax::Supercronic, Syntax::Busybox][usize::from(choice % 3)];
    let zone =
        Zone::named(["UTC", "Europe/Berlin", "Pacific/Apia", "Australia/Lord_Howe"][usize::from(choice / 64)]).unwrap();
    let Ok((schedule, _)) = Schedule::parse(text, syntax) else { return };
    let (schedules, from) = ([schedule], Timestamp::from_second(i64::from(from) + (1 << 31)).unwrap());
    let timetable = Timetable::new(&schedules, &zone);
    let slots: Vec<Timestamp> = timetable.after(from).take(5).collect();
    assert!(slots.first().is_none_or(|first| from < *first) && slots.is_sorted_by(|a, b| a < b));
    if let Some(last) = slots.last() {
        let counted = timetable.between(from, *last).unwrap();
        assert_eq!((counted.count, counted.first, counted.last), (slots.len() as u64, slots[0], *last));
    }
});
