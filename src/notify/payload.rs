//! Makes a letter into the request or the program call that delivers it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use url::Url;

use super::alert::{Alert, AlertState};
use super::mail::{Mail, sendmail};
use super::{Address, Failure, Message};
use crate::model::text::printable;
use crate::model::{self, Command, Event, EventKind, Job, Notify, Outcome, Secret};
use crate::state::StateDir;
use crate::sys::{hostname, stable_hash, user};
use crate::table::secrets;

/// How much of the end of a run's output an alert carries. Chat services cut messages at about 4,000 characters.
const END_IN_WEBHOOK: usize = 2500;
const END_IN_MAIL: usize = 16 << 10;
const END_LINES: usize = 50;
/// The most output in a crontab's mail, which is about what mail servers take.
const MOST_MAILED: usize = 8 << 20;
/// The variables that a mail shows. Cron shows all, but the others may be secrets.
const SHOWN_VARIABLES: [&str; 5] = ["SHELL", "PATH", "HOME", "LOGNAME", "MAILTO"];

/// What the daemon asks of `solocron deliver`.
#[derive(Serialize, Deserialize)]
pub struct DeliveryRequest {
    pub state: StateDir,
    /// Programs run with this job's user and variables.
    pub job: Arc<Job>,
    pub address: Address,
    pub message: Message,
}

pub enum Payload {
    Post { url: Url, content_type: &'static str, body: Vec<u8> },
    Sendmail { argv: Vec<String>, input: Vec<u8> },
    Command { argv: Vec<String>, input: Vec<u8>, variables: Vec<(&'static str, String)> },
}

impl DeliveryRequest {
    /// `output` gives the last so many bytes that an event's run printed, and `variable` one of the job's variables.
    /// None if there turns out to be nothing to say.
    pub fn pack(
        &self,
        output: impl Fn(&Event, usize) -> Vec<u8>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Payload>, Failure> {
        let end = |alert: &Alert, most| {
            let event = alert.event.as_ref().filter(|event| matches!(event.kind, EventKind::Exit(_)));
            event.filter(|_| alert.state != AlertState::Recovered).and_then(|event| last_lines(&output(event, most)))
        };
        Ok(Some(match (&self.address, &self.message) {
            (Address::Ping(url), Message::Ping(event)) => ping(reveal(url)?, event, &self.job),
            (Address::Notify(Notify::Webhook { url, output }), Message::Alert(alert)) => {
                let end = output.then(|| end(alert, END_IN_WEBHOOK)).flatten();
                let body = json(alert, for_chat(alert, end.as_deref()), end);
                Payload::Post { url: reveal(url)?, content_type: "application/json", body }
            }
            (Address::Notify(Notify::Command(argv)), Message::Alert(alert)) => Payload::Command {
                argv: argv.clone(),
                input: json(alert, alert.text(), end(alert, END_IN_MAIL)),
                variables: variables(alert),
            },
            (Address::Notify(Notify::Mail(to)) | Address::Mailto(model::Mail { to, .. }), Message::Alert(alert)) => {
                let end = end(alert, END_IN_MAIL).map(|end| format!("\nThe end of its output:\n\n{end}\n"));
                let origin = alert.job.as_ref().map(|_| format!("The job is at {}.\n", self.job.origin));
                let body = format!("{}\n{}{}", alert.text(), origin.unwrap_or_default(), end.unwrap_or_default());
                let mail = Mail {
                    to,
                    from: self.job.alerts.mail.as_ref().and_then(|mail| mail.from.as_deref()),
                    signature: format!("{} (solocron)", self.user()),
                    subject: format!("[solocron] {}", alert.headline()),
                    ..Mail::default()
                };
                by_sendmail(&mail, body.as_bytes())?
            }
            (Address::Mailto(wish), Message::Output(event)) => {
                let body = output(event, MOST_MAILED);
                if body.is_empty() {
                    return Ok(None);
                }
                by_sendmail(&self.as_cron(wish, variable), &body)?
            }
            _ => return Ok(None),
        }))
    }

    fn user(&self) -> String {
        self.job.process.user.clone().unwrap_or_else(|| user::name_of(user::uid()))
    }

    fn as_cron<'a>(&self, wish: &'a model::Mail, variable: impl Fn(&str) -> Option<String>) -> Mail<'a> {
        let command = match &self.job.command {
            Command::Shell(text) => text.to_string(),
            Command::Argv(argv) => argv.join(" "),
        };
        let host = hostname().split('.').next().unwrap_or_default();
        let shown = |name| Some(("X-Cron-Env", format!("<{name}={}>", variable(name)?)));
        Mail {
            to: &wish.to,
            from: wish.from.as_deref(),
            signature: format!("{} (Cron Daemon)", user::name_of(user::uid())),
            subject: format!("Cron <{}@{host}> {command}", self.user()),
            content_type: wish.content_type.as_deref(),
            headers: SHOWN_VARIABLES.into_iter().filter_map(shown).collect(),
        }
    }
}

fn reveal(url: &Secret) -> Result<Url, Failure> {
    let text = secrets::reveal(url).map_err(|error| Failure::temporary(format!("{error:#}")))?;
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Failure::temporary("its value is not an http:// or https:// URL"))
}

fn by_sendmail(mail: &Mail, body: &[u8]) -> Result<Payload, Failure> {
    let program =
        sendmail().ok_or_else(|| Failure::temporary("there is no sendmail; install a mail transfer agent"))?;
    let mut argv = mail.arguments().ok_or_else(|| Failure::permanent("that is not a mail address"))?;
    argv.insert(0, program.to_string_lossy().into_owned());
    Ok(Payload::Sendmail { argv, input: mail.with_body(body) })
}

/// healthchecks.io's protocol: `/start`, then the exit status or `/fail`, tied together by `rid`.
fn ping(mut url: Url, event: &Event, job: &Job) -> Payload {
    let signal = match (&event.kind, event.kind.exit_status(0)) {
        (EventKind::Start { .. }, _) => "start".to_owned(),
        (EventKind::Exit(exit), status) if status != 0 || exit.outcome == Outcome::Success => status.to_string(),
        _ => "fail".to_owned(),
    };
    url.set_path(&format!("{}/{signal}", url.path().trim_end_matches('/')));
    url.query_pairs_mut().append_pair("rid", &uuid(event.run));
    let body =
        format!("{} on {}: {} {}\n", event.job, event.host, event.kind.name(), event.detail(&job.timing.timezone));
    Payload::Post { url, content_type: "text/plain; charset=utf-8", body: body.into_bytes() }
}

/// A UUID of version 8, the free form, that spells out the run id.
fn uuid(run: model::RunId) -> String {
    let hex: String = run.as_str().bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("{}-0000-8000-8000-{}", &hex[..8], &hex[8..])
}

fn last_lines(output: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(output);
    let mut lines: Vec<_> = text.trim_end().lines().rev().take(END_LINES).map(printable).collect();
    lines.reverse();
    Some(lines.join("\n")).filter(|text| !text.is_empty())
}

/// The text with Slack's three escapes, so that nothing a job prints can link or mention anybody.
fn for_chat(alert: &Alert, output: Option<&str>) -> String {
    let block = output.map(|output| format!("\n```\n{}\n```", output.replace('`', "'"))).unwrap_or_default();
    (alert.text() + &block).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

fn json(alert: &Alert, text: String, output: Option<String>) -> Vec<u8> {
    #[derive(Serialize)]
    struct Payload<'a> {
        text: String,
        /// The same in every try, so that a receiver can drop a repeat.
        id: String,
        #[serde(flatten)]
        alert: &'a Alert,
        #[serde(skip_serializing_if = "Option::is_none")]
        output: Option<String>,
    }
    let id = format!("{:016x}", stable_hash(serde_json::to_vec(alert)));
    let mut line = serde_json::to_vec(&Payload { text, id, alert, output }).unwrap_or_default();
    line.push(b'\n');
    line
}

fn variables(alert: &Alert) -> Vec<(&'static str, String)> {
    let word = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    vec![
        ("SOLOCRON_ALERT", alert.text()),
        ("SOLOCRON_ALERT_STATE", word(serde_json::json!(alert.state))),
        ("SOLOCRON_ALERT_TROUBLE", word(serde_json::json!(alert.trouble))),
        ("SOLOCRON_JOB", word(serde_json::json!(alert.job))),
        ("SOLOCRON_RUN", word(serde_json::json!(alert.event.as_ref().map(|event| event.run)))),
    ]
}
