//! No text makes the readers of times, durations, sizes, store URLs, markers or a store's runs panic.
#![no_main]

use jiff::Timestamp;
use solocron::history::TimeSpan;
use solocron::model::{Marker, Secret, Settings};
use solocron::schedule::Zone;
use solocron::store::{RunsRecord, SettledRun, Store};
use solocron::units::{format_duration, parse_address, parse_duration, parse_size};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (zone, now) = (Zone::named("Europe/Berlin").unwrap(), Timestamp::from_second(1_800_000_000).unwrap());
    if let Ok(span) = TimeSpan::parse(text, &zone, now) {
        assert!(span.from <= span.until);
    }
    if let Ok(duration) = parse_duration(text) {
        format_duration(duration);
    }
    let _ = (parse_size(text), parse_address(text), Marker::parse_list(text).count());
    let _ = (serde_json::from_str::<RunsRecord>(text), serde_json::from_str::<SettledRun>(text));
    let mut settings = Settings::default();
    (settings.store.lock_store, settings.store.fleet) = (Some(Secret::Text(text.into())), "shop".parse().ok());
    let _ = Store::of(&settings);
});
