//! The status page, in a real browser.

use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use crate::browser::Browser;
use crate::http::{LISTEN, Site};
use crate::past::*;
use crate::support::*;

const HTML: &str = "<img src=x onerror='window.hit=1'></pre><script>window.hit=1</script>";

fn open(sandbox: &Sandbox, view: &str) -> Browser {
    let Site { address, token } = Site::of(sandbox);
    Browser::open(sandbox, &format!("http://{address}/?token={token}#{view}"))
}

#[test]
fn the_page_is_live_draws_skips_and_waits_against_their_holder_and_shows_output_as_text() {
    if !has("chromium") {
        return;
    }
    let sandbox = Sandbox::with_table(&format!(
        "{LISTEN}[jobs.backup]\nschedule = \"* * * * * *\"\ndescription = \"{HTML}\"\n\
         command = \"cat {{dir}}/html; {{dir}}/work; echo finished\"\n\
         [jobs.report]\nschedule = \"* * * * * *\"\ncommand = \"false\"\nlock = \"backup\"\noverlap = \"queue\"\n"
    ));
    sandbox.write("html", HTML);
    sandbox.run(&["pause", "report"]).expect(0);
    let mut daemon = sandbox.daemon();
    let run = sandbox.first("start", "backup")["run"].clone();
    sandbox.run(&["resume", "report"]).expect(0);
    let mut browser = open(&sandbox, "span=300");

    browser
        .wait("one('[data-key=backup] .running') && one('[data-key=backup] .skip') && one('[data-key=report] .wait')");
    browser.wait("one('#links .far') && one('[data-key=backup] .note').textContent.includes('skips in a row')");
    browser.click("[data-key=backup] .skip:last-child");
    browser.wait(&format!(
        "one('#story').textContent.includes('held by its own run ' + {run}) && one('.running.culprit')"
    ));
    browser.click("#holder");
    browser.wait(&format!("one('#output').textContent === {}", json!(HTML)));

    sandbox.release();
    browser.wait("one('#output').textContent.endsWith('finished\\n') && one('.success.chosen') && one('[data-key=report] .failed')");
    sandbox.table(&format!("\"{HTML}\" = 1"));
    browser.wait("one('#errors').textContent.includes('<img src=x')");
    assert_eq!(browser.value("[window.hit, all('img').length, all('script').length]"), json!([null, 0, 1]));
    assert_eq!(browser.complaints, [] as [Value; 0]);
    let own = format!("\"http://{}/", Site::of(&sandbox).address);
    assert!(
        browser.requests.iter().all(|url| url.starts_with(&own) || url.starts_with("\"data:")),
        "{:?}",
        browser.requests
    );

    daemon.stop();
    browser.wait("one('#errors').textContent.includes('does not answer') && one('.stale')");
}

/// An hour in the life of a small shop, in the log's own format.
fn log_an_hour(sandbox: &Sandbox) {
    let start = Timestamp::from_second(Timestamp::now().as_second() / 60 * 60 - 3600).unwrap();
    let at = |minute: f64| start + SignedDuration::from_secs_f64(minute * 60.0);
    let id = |job: &str, slot: f64| format!("{:010x}", solocron::sys::stable_hash([job, &slot.to_string()]) >> 24);
    let mut lines = Vec::new();
    let mut log = |job: &str, slot: f64, minute: f64, mut event: Value| {
        let common = json!({ "time": at(minute), "job": job, "host": solocron::sys::hostname(), "run": id(job, slot), "trigger": "schedule", "slot": at(slot) });
        event.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
        lines.push((at(minute), event));
    };
    let holder = |job: &str, slot: f64| json!({ "pid": 4711, "since": at(slot), "program": format!("{job}.sh"), "job": job, "run": id(job, slot) });
    let mut runs = vec![
        ("backup", 2.0, 2.0, 7.0, 0),
        ("backup", 12.0, 12.0, 27.0, 0),
        ("backup", 42.0, 42.0, 8.0, 0),
        ("backup", 52.0, 52.0, 6.5, 0),
    ];
    runs.extend([
        ("rebuild-cache", 10.0, 10.0, 1.5, 0),
        ("rebuild-cache", 30.0, 39.0, 2.0, 0),
        ("rebuild-cache", 50.0, 50.1, 1.5, 0),
    ]);
    runs.extend([11.0, 26.0, 41.0, 56.0].map(|slot| ("send-invoices", slot, slot, 1.2, i32::from(slot == 56.0))));
    runs.extend((0..30).map(|index| f64::from(index) * 2.0 + 1.0).map(|slot| ("sync-orders", slot, slot, 0.5, 0)));
    for (job, slot, from, length, code) in runs {
        log(
            job,
            slot,
            from,
            json!({ "event": "start", "pid": 4711, "attempt": 1, "waited_ms": 0, "runner": { "pid": 2, "stamp": 1 } }),
        );
        let outcome = ["success", "failure"][code as usize];
        log(
            job,
            slot,
            from + length,
            json!({ "event": "exit", "outcome": outcome, "code": code, "attempt": 1, "duration_ms": (length * 60_000.0) as u64 }),
        );
    }
    for slot in [22.0, 32.0] {
        log("backup", slot, slot, json!({ "event": "skip", "reason": "busy", "holder": holder("backup", 12.0) }));
    }
    log("rebuild-cache", 30.0, 30.0, json!({ "event": "queue", "position": 1, "holder": holder("backup", 12.0) }));
    lines.sort_by_key(|(time, _)| *time);
    let text: String = lines.iter().map(|(_, event)| format!("{event}\n")).collect();
    sandbox.write(&format!("state/log/events.{}.jsonl", start.strftime("%F")), &text);
    let output =
        b"connecting to smtp.internal:587\nsent 41 of 58 invoices\nerror: 421 too many connections, try again later\n";
    let file = sandbox.write(&format!("state/output/{}", id("send-invoices", 56.0)), "");
    std::fs::write(file, [&b"soloout1"[..], &4096_u64.to_le_bytes(), &[0; 8], output].concat()).unwrap();
}

#[test]
fn the_page_fits_a_phone_follows_the_colour_scheme_and_finds_its_way_through_many_jobs_and_runs() {
    if !has("chromium") {
        return;
    }
    let job = |name: &str, schedule: &str| format!("[jobs.{name}]\nschedule = \"{schedule}\"\ncommand = \"true\"\n");
    let minute = Timestamp::now().as_second() / 60;
    let every = |step: i64, first: i64| format!("{}-59/{step} * * * *", (minute + first) % step);
    let shop = [("backup", 10, 2), ("rebuild-cache", 20, 10), ("send-invoices", 15, 11), ("sync-orders", 2, 1)];
    let table = LISTEN.to_owned() + &shop.map(|(name, step, first)| job(name, &every(step, first))).concat();
    let sandbox = Sandbox::with_table(&table);
    log_an_hour(&sandbox);
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, "");

    browser.wait("all('#rows .row').length === 4 && all('.skip.mark').length === 2");
    let width = browser.value("all('[data-key=backup] .success').map(bar => Math.round(parseFloat(bar.style.width)))");
    assert!(width.as_array().unwrap().contains(&json!(45)), "27 minutes of 60: {width}");
    browser.screen(1000, 540, "light");
    browser.click("[data-key=send-invoices] .failed");
    browser.wait("one('#output').textContent.includes('too many connections')");
    let background = "getComputedStyle(document.body).backgroundColor";
    let light = browser.value(background);
    browser.screenshot(&sandbox, "light");
    browser.screen(1000, 540, "dark");
    assert_ne!(browser.value(background), light);
    browser.screenshot(&sandbox, "dark");
    browser.screen(360, 780, "dark");
    browser.wait(
        "innerWidth === 360 && document.documentElement.scrollWidth === 360 && one('#rows .track').clientWidth > 300",
    );
    browser.screenshot(&sandbox, "phone-run");
    browser.click("#close");
    browser.wait("one('#panel').hidden");
    browser.screenshot(&sandbox, "phone");

    browser.screen(1000, 540, "light");
    log_runs(&sandbox, "tick", Timestamp::now() - SignedDuration::from_mins(40), (1500, 1), 0);
    let more: String = (0..60).map(|number| job(&format!("z{number:02}"), "0 0 29 2 *")).collect();
    sandbox.table(&format!("{table}{}{more}", job("tick", "0 0 29 2 *")));
    browser.wait("all('#rows .row').length === 50 && one('#summary').textContent.includes('of 65 jobs')");
    browser.screenshot(&sandbox, "many");
    browser.click("[data-key=tick] .many:nth-child(20)");
    browser.wait("all('[data-key=tick] .success:not(.many)').length > 150 && one('#live').ariaPressed === 'false'");
    browser.value("one('#next').click()");
    browser.wait("all('#rows .row').length === 15");
    browser.click("#filter");
    browser.type_text("INVOICE");
    browser.wait("all('.name').map(name => name.textContent).join() === 'send-invoices'");
    assert_eq!(browser.complaints, [] as [Value; 0]);
}

#[test]
fn the_keyboard_searches_moves_the_focus_copies_growing_output_and_closes_a_run() {
    if !has("chromium") {
        return;
    }
    let sandbox = Sandbox::with_table(&format!(
        "{LISTEN}[jobs.backup]\nschedule = '@reboot'\ncommand = 'echo report; {{dir}}/work; echo finished'\n\
         [jobs.report]\ncommand = 'true'\n"
    ));
    let _daemon = sandbox.daemon();
    let mut browser = open(&sandbox, "span=120");
    let shows = |names: &str| format!("all('.name').map(name => name.textContent).join() === '{names}'");
    browser.wait(&shows("backup,report"));

    browser.click("#filter");
    browser.type_text("bax");
    browser.press("Backspace");
    assert_eq!(browser.value("one('#filter').value"), "ba");
    browser.wait(&shows("backup"));
    browser.press("Tab");
    browser.press("Tab");
    browser.press("Enter");
    browser.wait("location.hash.includes('span=900')");

    browser.wait("one('[data-key=backup] .running')");
    browser.value("one('[data-key=backup] .running').focus()");
    browser.press("Enter");
    browser.wait("one('#output').textContent === 'report\\n' && document.activeElement === one('#panel')");
    browser.value("const text = one('#output').firstChild; getSelection().setBaseAndExtent(text, 0, text, 6)");
    sandbox.release();
    browser.wait("one('#output').textContent === 'report\\nfinished\\n'");
    assert_eq!(browser.value("getSelection().toString()"), "report");
    browser.press("Ctrl+C");
    browser.press("Escape");
    browser.wait("one('#panel').hidden");

    browser.click("#filter");
    browser.value("one('#filter').select()");
    browser.press("Ctrl+V");
    browser.wait(&shows("report"));
    assert_eq!(browser.complaints, [] as [Value; 0]);
}

#[test]
fn jobs_in_trouble_are_counted_beyond_those_shown() {
    if !has("chromium") {
        return;
    }
    let jobs: String = (0..60).map(|number| format!("[jobs.j{number:02}]\ncommand = 'false'\n")).collect();
    let sandbox = Sandbox::with_table(&format!("{LISTEN}{jobs}"));
    let _daemon = sandbox.daemon();
    for job in ["j03", "j55", "j59"] {
        sandbox.run(&["run", job]).expect(1);
    }
    let mut browser = open(&sandbox, "");
    for (rows, marked) in [(50, 1), (10, 2)] {
        browser.wait(&format!("all('#rows .row').length === {rows} && all('.note.bad').length === {marked}"));
        let summary = browser.value("one('#summary').textContent").to_string();
        assert!(summary.contains("of 60 jobs · 3 in trouble"), "{summary}");
        assert_eq!(browser.value("document.title.slice(0, 3)"), "(3)");
        browser.value("one('#next').click()");
    }
}
