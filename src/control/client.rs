//! One request to the daemon, and its answer.

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};

use super::frame::{self, Frame};
use super::protocol::{Reply, Request};
use super::socket;

pub struct Client(pub UnixStream);

impl Client {
    pub fn connect(path: &Path) -> Result<Option<Self>> {
        let socket = socket::connect(path).with_context(|| format!("cannot reach the daemon at {}", path.display()))?;
        Ok(socket.map(Self))
    }

    /// Whether the daemon answers within a moment. This uses up the connection.
    pub fn is_responsive(self) -> bool {
        self.ask_within(&Request::Health, Some(Duration::from_secs(2)), drop).is_ok()
    }

    /// Passes each part of the answer to `each`, and returns the summary that ends it.
    pub fn ask(&self, request: &Request, each: impl FnMut(Frame<Reply>)) -> Result<String> {
        let timeout = match request {
            Request::Run { .. } | Request::RunWith(_) | Request::Missed { .. } | Request::Stop { .. } => None,
            Request::OnBehalf(_) => None,
            Request::Find(_) | Request::Describe(_) => Some(Duration::from_secs(1)),
            Request::TestAlerts { .. } => Some(Duration::from_mins(3)),
            Request::Health | Request::Readiness | Request::Sources => Some(Duration::from_secs(5)),
            _ => Some(Duration::from_secs(60)),
        };
        self.ask_within(request, timeout, each)
    }

    fn ask_within(
        &self,
        request: &Request,
        timeout: Option<Duration>,
        mut each: impl FnMut(Frame<Reply>),
    ) -> Result<String> {
        self.0.set_read_timeout(timeout)?;
        // A daemon that refuses the connection closes it at once, and its answer says why.
        let _ = (&self.0).write_all(&frame::encode(request)?);
        let mut answer = BufReader::new(&self.0);
        loop {
            let frame = frame::read(&mut answer).map_err(|error| match error.kind() {
                io::ErrorKind::WouldBlock => anyhow!("the daemon does not answer"),
                io::ErrorKind::InvalidData => {
                    anyhow!("cannot understand the daemon: {error}; restart it if solocron has been upgraded")
                }
                _ => anyhow!("the daemon went away before it had answered"),
            });
            match frame? {
                Frame::Message(Reply::Done(text)) => return Ok(text),
                Frame::Message(Reply::Failed(text)) => bail!(text),
                Frame::Message(Reply::Refused(refusal)) => bail!(refusal),
                frame => each(frame),
            }
        }
    }
}
