//! Whatever a torn write leaves before an event, that event is still read; and any line that is read can be used.
#![no_main]

use solocron::engine::Ledger;
use solocron::model::Event;
use solocron::schedule::Zone;
use solocron::state::Cursor;

const WHOLE: &[u8] =
    br#"{"time":"2027-01-02T03:15:00Z","event":"skip","reason":"busy","job":"a","host":"h","run":"0123456789","trigger":"manual"}"#;

libfuzzer_sys::fuzz_target!(|torn: &[u8]| {
    assert_eq!(Cursor::parse::<Event>(&[torn, WHOLE].concat()), Some(serde_json::from_slice(WHOLE).unwrap()));
    if let Some(event) = Cursor::parse::<Event>(torn) {
        assert!(!event.line(&Zone::default()).contains('\n'));
        event.kind.exit_status(75);
        Ledger::default().apply(&event);
    }
});
