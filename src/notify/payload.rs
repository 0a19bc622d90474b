//! Turns a notification into the HTTP request or the program call that delivers it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::address::Address;
use super::alert::{Alert, AlertState};
use super::mail::{Mail, sendmail};
use super::notification::{Failure, Message};
use super::webhook::{self, resolve_url};
use super::{http, ping};
use crate::model::text::printable;
use crate::model::{self, Command, Event, EventKind, Job, Target};
use crate::state::StateDir;
use crate::sys::{hostname, user};

/// How much of the end of a run's output an alert carries. A service with a lower limit gets less.
const WEBHOOK_TAIL_BYTES: usize = 2500;
const MAIL_TAIL_BYTES: usize = 16 << 10;
const TAIL_LINES: usize = 50;
/// How many further alerts one mail spells out.
const MAX_OTHER_ALERTS: usize = 200;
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
    Http(http::Request),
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
            (Address::Notify(entry), Message::Alert(alert)) => self.alert_to(&entry.target, alert, output).map(Some),
            (Address::Mailto(mailto), Message::Alert(alert)) => self.alert_mail(&mailto.to, alert, output).map(Some),
            (Address::Mailto(mailto), Message::Output(event)) => {
                let body = output(event, MAX_MAILED_OUTPUT_BYTES);
                if body.is_empty() {
                    return Ok(None);
                }
                sendmail_payload(&self.cron_mail(mailto, variable), &body).map(Some)
            }
            (Address::Ping(url), Message::Ping(event)) => {
                Ok(ping::request(resolve_url(url)?, event, &self.job).map(Payload::Http))
            }
            (Address::Ping(url), Message::Alert(alert)) if alert.state == AlertState::Test => {
                Ok(Some(Payload::Http(ping::test_request(resolve_url(url)?, alert))))
            }
            _ => Ok(None),
        }
    }

    /// An alert for one entry of `notify`.
    fn alert_to(
        &self,
        target: &Target,
        alert: &Alert,
        output: impl Fn(&Event, usize) -> Vec<u8>,
    ) -> Result<Payload, Failure> {
        match target {
            Target::Webhook(webhook) => {
                let tail = if webhook.output { output_tail(alert, WEBHOOK_TAIL_BYTES, output) } else { None };
                webhook::request(webhook, alert, &self.job, tail.as_deref()).map(Payload::Http)
            }
            Target::Command(argv) => {
                let (text, tail) = (alert.text(&self.job), output_tail(alert, MAIL_TAIL_BYTES, output));
                let input = webhook::own_json(alert, text.clone(), tail.as_deref());
                Ok(Payload::Command { argv: argv.clone(), input, variables: variables(alert, text) })
            }
            Target::Mail(to) => self.alert_mail(to, alert, output),
        }
    }

    fn alert_mail(
        &self,
        to: &str,
        alert: &Alert,
        output: impl Fn(&Event, usize) -> Vec<u8>,
    ) -> Result<Payload, Failure> {
        let mut body = format!("{}\n", alert.text(&self.job));
        // For a crontab's job, the text has that already.
        if alert.job.is_some() && !self.job.origin.crontab {
            body += &format!("The job is at {}.\n", self.job.origin);
        }
        if let Some(tail) = output_tail(alert, MAIL_TAIL_BYTES, output) {
            body += &format!("\nThe end of its output:\n\n{tail}\n");
        }
        for other in alert.others.iter().take(MAX_OTHER_ALERTS) {
            body += &format!("\n{other}\n");
        }
        if let more @ 1.. = alert.others.len().saturating_sub(MAX_OTHER_ALERTS) {
            body += &format!("\nAnd {more} more. See `solocron status`.\n");
        }
        let headline = match alert.others.len() {
            0 => alert.headline(),
            others => format!("{} crontab jobs were missed or cut short on {}", others + 1, printable(&alert.host)),
        };
        let mail = Mail {
            to,
            from: self.job.alerts.mail.as_ref().and_then(|mail| mail.from.as_deref()),
            default_from: format!("{} (solocron)", self.user()),
            subject: format!("[solocron] {headline}"),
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

fn sendmail_payload(mail: &Mail, body: &[u8]) -> Result<Payload, Failure> {
    let program =
        sendmail().ok_or_else(|| Failure::temporary("there is no sendmail; install a mail transfer agent"))?;
    let mut argv = mail.arguments().ok_or_else(|| Failure::permanent("that is not a mail address"))?;
    argv.insert(0, program.to_string_lossy().into_owned());
    Ok(Payload::Sendmail { argv, input: mail.with_body(body) })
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

/// The variables that a notify command gets.
fn variables(alert: &Alert, text: String) -> Vec<(&'static str, String)> {
    let string = |value: serde_json::Value| value.as_str().unwrap_or_default().to_owned();
    vec![
        ("SOLOCRON_ALERT", text),
        ("SOLOCRON_ALERT_STATE", string(serde_json::json!(alert.state))),
        ("SOLOCRON_ALERT_TROUBLE", string(serde_json::json!(alert.trouble))),
        ("SOLOCRON_JOB", string(serde_json::json!(alert.job))),
        ("SOLOCRON_RUN", string(serde_json::json!(alert.event.as_ref().map(|event| event.run)))),
    ]
}
