//! No bytes on a control socket make the reader panic, and a request that it accepts survives being sent again.
#![no_main]

use solocron::control::{Frame, Report, Request, encode, read};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let framed = [&[0], &(bytes.len() as u32).to_le_bytes()[..], bytes].concat();
    for mut input in [bytes, &framed] {
        let _ = read::<Report>(&mut { input });
        if let Ok(Frame::Message(request)) = read::<Request>(&mut input) {
            let again = read::<Request>(&mut &encode(&request).unwrap()[..]).unwrap();
            assert_eq!(format!("{again:?}"), format!("{:?}", Frame::Message(request)));
        }
    }
});
