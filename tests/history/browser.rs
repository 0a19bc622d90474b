//! Headless Chromium, driven through its DevTools protocol over a pair of pipes.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use serde_json::json;

use crate::support::*;

pub struct Browser {
    process: Child,
    answers: BufReader<ChildStdout>,
    session: Value,
    sent: u64,
    /// Uncaught exceptions, and what the browser logged, such as a breach of the content security policy.
    pub complaints: Vec<Value>,
    pub requests: Vec<String>,
}

impl Browser {
    pub fn open(sandbox: &Sandbox, url: &str) -> Self {
        // Chromium's own sandbox does not work for root. No name resolves, so it can reach nothing but the daemon.
        let command = "HOME={dir} TMPDIR={dir} exec chromium --headless --no-sandbox --disable-gpu --remote-debugging-pipe \
                       --user-data-dir={dir}/browser --no-first-run --no-proxy-server --disable-background-networking \
                       --disable-component-update --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' \
                       --hide-scrollbars --lang=en-US 3<&0 4>&1 </dev/null >/dev/null 2>&1";
        let mut process = sandbox.shell(command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut browser =
            Self { process, answers, session: Value::Null, sent: 0, complaints: vec![], requests: vec![] };
        let target = browser.call("Target.createTarget", json!({ "url": "about:blank" }))["targetId"].take();
        browser.session =
            browser.call("Target.attachToTarget", json!({ "targetId": target, "flatten": true }))["sessionId"].take();
        for domain in ["Runtime", "Log", "Network"] {
            browser.call(&format!("{domain}.enable"), json!({}));
        }
        browser.screen(1100, 600, "light");
        browser.call("Page.navigate", json!({ "url": url }));
        browser
    }

    pub fn call(&mut self, method: &str, params: Value) -> Value {
        self.sent += 1;
        let mut message = json!({ "id": self.sent, "method": method, "params": params });
        if !self.session.is_null() {
            message["sessionId"] = self.session.clone();
        }
        self.process.stdin.as_ref().unwrap().write_all(format!("{message}\0").as_bytes()).unwrap();
        loop {
            let mut bytes = Vec::new();
            self.answers.read_until(0, &mut bytes).unwrap();
            let mut answer: Value =
                serde_json::from_slice(bytes.strip_suffix(b"\0").expect("Chromium has exited")).unwrap();
            match answer["method"].as_str() {
                Some("Runtime.exceptionThrown" | "Log.entryAdded") => self.complaints.push(answer),
                Some("Network.requestWillBeSent") => self.requests.push(answer["params"]["request"]["url"].to_string()),
                None if answer["id"] == self.sent => return answer["result"].take(),
                _ => {}
            }
        }
    }

    pub fn screen(&mut self, width: u32, height: u32, scheme: &str) {
        let size = json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600 });
        self.call("Emulation.setDeviceMetricsOverride", size);
        self.call(
            "Emulation.setEmulatedMedia",
            json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] }),
        );
    }

    /// The value of a JavaScript expression, in which `one` and `all` look up a selector.
    pub fn value(&mut self, expression: &str) -> Value {
        let expression = format!(
            "{{ const one = s => document.querySelector(s), all = s => [...document.querySelectorAll(s)]; {expression} }}"
        );
        self.call("Runtime.evaluate", json!({ "expression": expression, "returnByValue": true }))["result"]["value"]
            .take()
    }

    #[track_caller]
    pub fn wait(&mut self, condition: &str) {
        eventually(condition, || self.value(&format!("Boolean({condition})")) == true);
    }

    /// Presses the mouse where an element is, so that it counts only if the element can be hit.
    #[track_caller]
    pub fn click(&mut self, selector: &str) {
        let centre = format!(
            "const box = one({}).getBoundingClientRect(); [box.x + box.width / 2, box.y + box.height / 2]",
            json!(selector)
        );
        let at = until(selector, || Some(self.value(&centre)).filter(Value::is_array));
        for kind in ["mousePressed", "mouseReleased"] {
            self.call(
                "Input.dispatchMouseEvent",
                json!({ "type": kind, "x": at[0], "y": at[1], "button": "left", "clickCount": 1 }),
            );
        }
    }

    /// Presses and releases a key, so that the page can cancel what it would do.
    pub fn press(&mut self, key: &str) {
        let event = match key {
            "Backspace" => json!({ "key": key, "windowsVirtualKeyCode": 8 }),
            "Tab" => json!({ "key": key, "windowsVirtualKeyCode": 9 }),
            "Enter" => json!({ "key": key, "windowsVirtualKeyCode": 13, "text": "\r" }),
            "Escape" => json!({ "key": key, "windowsVirtualKeyCode": 27 }),
            "Ctrl+C" => json!({ "key": "c", "windowsVirtualKeyCode": 67, "modifiers": 2 }),
            "Ctrl+V" => json!({ "key": "v", "windowsVirtualKeyCode": 86, "modifiers": 2 }),
            c => json!({ "key": c, "text": c }),
        };
        for kind in ["keyDown", "keyUp"] {
            let mut event = event.clone();
            event["type"] = kind.into();
            self.call("Input.dispatchKeyEvent", event);
        }
    }

    pub fn type_text(&mut self, text: &str) {
        text.chars().for_each(|c| self.press(&c.to_string()));
    }

    /// Saves a picture in the folder that `SOLOCRON_TEST_SCREENSHOTS` names, if it is set.
    pub fn screenshot(&mut self, sandbox: &Sandbox, name: &str) {
        if let Ok(folder) = std::env::var("SOLOCRON_TEST_SCREENSHOTS") {
            sandbox.write("picture", self.call("Page.captureScreenshot", json!({}))["data"].as_str().unwrap());
            Ran::of(&mut sandbox.shell(&format!("base64 -d picture >'{folder}/{name}.png'"))).expect(0);
        }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Chromium ends, with all its helpers, when the pipe is closed, which waiting does.
        let _ = self.process.wait();
    }
}
