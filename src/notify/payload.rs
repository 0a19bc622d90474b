//! Turns a notification into the HTTP request or the program call that delivers it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use url::Url;

use super::address::Address;
use super::alert::{Alert, AlertState};
use super::mail::{Mail, sendmail};
use super::notification::{Failure, Message};
use crate::model::text::printable;
use crate::model::{self, Command, Event, EventKind, Job, Notify, Outcome, Secret};
use crate::state::StateDir;
use crate::sys::{hostname, stable_hash, user};
use crate::table::secrets;

/// How much of the end of a run's output an alert carries. Chat services cut messages at about 4,000 characters.
const WEBHOOK_TAIL_BYTES: usize = 2500;
const MAIL_TAIL_BYTES: usize = 16 << 10;
const TAIL_LINES: usize = 50;
/// The most output in a crontab's mail, which is about what mail servers take.
const MAX_MAILED_OUTPUT_BYTES: usize = 8 << 20;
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

/// A notification that is ready to send.
pub enum Payload {
    Post { url: Url, content_type: &'static str, body: Vec<u8> },
    Sendmail { argv: Vec<String>, input: Vec<u8> },
    Command { argv: Vec<String>, input: Vec<u8>, variables: Vec<(&'static str, String)> },
}

impl DeliveryRequest {
    /// Builds the payload, or None if there turns out to be nothing to send. `output` returns up to the given number of
    /// bytes from the end of the output of an event's run. `variable` returns one of the job's variables.
    pub fn payload(
        &self,
        output: impl Fn(&Event, usize) -> Vec<u8>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Payload>, Failure> {
        match (&self.address, &self.message) {
            (Address::Notify(target), Message::Alert(alert)) => self.alert_to(target, alert, output).map(Some),
            (Address::Mailto(mailto), Message::Alert(alert)) => self.alert_mail(&mailto.to, alert, output).map(Some),
            (Address::Mailto(mailto), Message::Output(event)) => {
                let body = output(event, MAX_MAILED_OUTPUT_BYTES);
                if body.is_empty() {
                    return Ok(None);
                }
                sendmail_payload(&self.cron_mail(mailto, variable), &body).map(Some)
            }
            (Address::Ping(url), Message::Ping(event)) => Ok(Some(ping(resolve_url(url)?, event, &self.job))),
            _ => Ok(None),
        }
    }

    /// An alert for one entry of `notify`.
    fn alert_to(
        &self,
        target: &Notify,
        alert: &Alert,
        output: impl Fn(&Event, usize) -> Vec<u8>,
    ) -> Result<Payload, Failure> {
        match target {
            Notify::Webhook { url, output: wants_output } => {
                let tail = if *wants_output { output_tail(alert, WEBHOOK_TAIL_BYTES, output) } else { None };
                let body = json(alert, for_chat(alert, tail.as_deref()), tail);
                Ok(Payload::Post { url: resolve_url(url)?, content_type: "application/json", body })
            }
            Notify::Command(argv) => Ok(Payload::Command {
                argv: argv.clone(),
                input: json(alert, alert.text(), output_tail(alert, MAIL_TAIL_BYTES, output)),
                variables: variables(alert),
            }),
            Notify::Mail(to) => self.alert_mail(to, alert, output),
        }
    }

    fn alert_mail(
        &self,
        to: &str,
        alert: &Alert,
        output: impl Fn(&Event, usize) -> Vec<u8>,
    ) -> Result<Payload, Failure> {
        let mut body = format!("{}\n", alert.text());
        if alert.job.is_some() {
            body += &format!("The job is at {}.\n", self.job.origin);
        }
        if let Some(tail) = output_tail(alert, MAIL_TAIL_BYTES, output) {
            body += &format!("\nThe end of its output:\n\n{tail}\n");
        }
        let mail = Mail {
            to,
            from: self.job.alerts.mail.as_ref().and_then(|mail| mail.from.as_deref()),
            default_from: format!("{} (solocron)", self.user()),
            subject: format!("[solocron] {}", alert.headline()),
            ..Mail::default()
        };
        sendmail_payload(&mail, body.as_bytes())
    }

    fn user(&self) -> String {
        self.job.process.user.clone().unwrap_or_else(|| user::name_of(user::uid()))
    }

    /// The mail for a run's output, with the headers that cron gives it.
    fn cron_mail<'a>(&self, mailto: &'a model::Mail, variable: impl Fn(&str) -> Option<String>) -> Mail<'a> {
        let command = match &self.job.command {
            Command::Shell(text) => text.to_string(),
            Command::Argv(argv) => argv.join(" "),
        };
        let host = hostname().split('.').next().unwrap_or_default();
        let shown = |name| Some(("X-Cron-Env", format!("<{name}={}>", variable(name)?)));
        Mail {
            to: &mailto.to,
            from: mailto.from.as_deref(),
            default_from: format!("{} (Cron Daemon)", user::name_of(user::uid())),
            subject: format!("Cron <{}@{host}> {command}", self.user()),
            content_type: mailto.content_type.as_deref(),
            headers: SHOWN_VARIABLES.into_iter().filter_map(shown).collect(),
        }
    }
}

/// Reads a URL from wherever the table keeps it.
fn resolve_url(url: &Secret) -> Result<Url, Failure> {
    let text = secrets::reveal(url).map_err(|error| Failure::temporary(format!("{error:#}")))?;
    let url = Url::parse(text.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| Failure::temporary("its value is not an http:// or https:// URL"))
}

fn sendmail_payload(mail: &Mail, body: &[u8]) -> Result<Payload, Failure> {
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

/// A UUID of version 8, the free form, whose bytes are the run's id.
fn uuid(run: model::RunId) -> String {
    let hex: String = run.as_str().bytes().map(|byte| format!("{byte:02x}")).collect();
    format!("{}-0000-8000-8000-{}", &hex[..8], &hex[8..])
}

/// The last lines that a failed run printed. None for an alert that is about no exit, and for a recovery.
fn output_tail(alert: &Alert, max_bytes: usize, output: impl Fn(&Event, usize) -> Vec<u8>) -> Option<String> {
    let event = alert.event.as_ref()?;
    if !matches!(event.kind, EventKind::Exit(_)) || alert.state == AlertState::Recovered {
        return None;
    }
    let bytes = output(event, max_bytes);
    let text = String::from_utf8_lossy(&bytes);
    let mut lines: Vec<_> = text.trim_end().lines().rev().take(TAIL_LINES).map(printable).collect();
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
    struct Body<'a> {
        text: String,
        /// The same in every try, so that a receiver can drop a repeat.
        id: String,
        #[serde(flatten)]
        alert: &'a Alert,
        #[serde(skip_serializing_if = "Option::is_none")]
        output: Option<String>,
    }
    let id = format!("{:016x}", stable_hash(serde_json::to_vec(alert)));
    let mut line = serde_json::to_vec(&Body { text, id, alert, output }).unwrap_or_default();
    line.push(b'\n');
    line
}

/// The variables that a notify command gets.
fn variables(alert: &Alert) -> Vec<(&'static str, String)> {
    let string = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    vec![
        ("SOLOCRON_ALERT", alert.text()),
        ("SOLOCRON_ALERT_STATE", string(serde_json::json!(alert.state))),
        ("SOLOCRON_ALERT_TROUBLE", string(serde_json::json!(alert.trouble))),
        ("SOLOCRON_JOB", string(serde_json::json!(alert.job))),
        ("SOLOCRON_RUN", string(serde_json::json!(alert.event.as_ref().map(|event| event.run)))),
    ]
}
