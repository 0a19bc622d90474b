//! `solocron notify --test`: sends a test to each target, and reports each answer.

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context as _, Result, bail};

use super::context::{Context, TableArgs};
use super::screen::{ERROR, SUCCESS, Screen, WARNING};
use super::{job_name, print};
use crate::control::{Frame, Reply, Request};
use crate::model::text::printable;
use crate::model::{Name, TestReport, TestResult};
use crate::notify::{DeliveryOutput, TestScope, test_alerts};
use crate::state::StateDir;
use crate::sys::spawn;

#[derive(clap::Args)]
pub struct Args {
    /// Send a test to each webhook, mail address, command and ping URL
    #[arg(long, required = true)]
    test: bool,
    /// Only this job's [default: each one in the table, once]
    job: Option<String>,
    /// Print each answer as a JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(state: StateDir, Args { job, json, table, .. }: Args) -> Result<ExitCode> {
    let context = Context::new(state, &table)?;
    let job = job_name::resolve_if_given(&context, job.as_deref())?;
    let (mut screen, mut results, mut printed) = (Screen::new(), Vec::new(), Ok(()));
    let mut show = |report: TestReport| {
        results.push(report.result);
        printed = print_report(&mut screen, &report, json);
    };
    // Only the daemon has its own variables, proxy and certificates, on which real alerts depend.
    if let Some(daemon) = context.daemon()? {
        daemon.ask(&Request::TestAlerts { job: job.clone() }, |frame| {
            if let Frame::Message(Reply::Tested(report)) = frame {
                show(report);
            }
        })?;
    } else {
        let (table, jobs) = (context.load_and_keep().table, context.jobs(job.as_ref())?);
        let scope = TestScope { jobs: &jobs, is_named: job.is_some(), is_restricted: false };
        let tests = test_alerts(&context.state, &table, scope);
        if !tests.is_empty() {
            print::to_stderr("no daemon runs this table, so the tests are sent with this shell's variables");
        }
        for test in tests {
            show(match test.skipped() {
                Some(report) => report,
                None => {
                    let mut command = spawn::own_program();
                    let output = DeliveryOutput::attach(&mut command, &test.request)?;
                    command.status().context("cannot create a process")?;
                    test.report(output.read())
                }
            });
        }
    }
    printed?;
    if results.is_empty() {
        let owner = job.map_or_else(|| "the table".into(), |job| format!("job `{job}`"));
        bail!("{owner} has no target for you to test; add one such as `notify = [{{ webhook = \"https://…\" }}]`");
    }
    Ok(if results.contains(&TestResult::Failed) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn print_report(screen: &mut Screen, report: &TestReport, json: bool) -> io::Result<()> {
    if json {
        print::json(&mut screen.out, report)?;
    } else {
        let verdict @ (word, _) = match report.result {
            TestResult::Ok => ("ok", SUCCESS),
            TestResult::Failed => ("FAILED", ERROR),
            TestResult::Skipped => ("skipped", WARNING),
        };
        let owner = report.job.as_ref().map_or("[defaults]", Name::as_str);
        screen.line(&printable(&format!("{word:<9}{owner}, {}: {}", report.target, report.answer)), verdict, 9)?;
    }
    screen.out.flush()
}
