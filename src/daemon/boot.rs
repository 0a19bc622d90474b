//! Tells the engine whether the machine is still booting. Only systemd can say, so elsewhere it never is.

use std::path::Path;
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use super::children::Children;
use super::scheduler::Scheduler;
use crate::engine::Input;
use crate::sys::clock::uptime;
use crate::sys::fd;
use crate::sys::spawn::{self, ProcessGroup};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);
/// No run waits for the boot for longer, so it is not followed for longer either.
const FOLLOW_TIME: Duration = Duration::from_secs(300);

/// Call it before [`Input::Start`]. Only a job with `catch_up` cares.
pub async fn follow(scheduler: Rc<Scheduler>, children: Rc<Children>) {
    let has_catch_up = scheduler.table().jobs.iter().any(|job| job.timing.catch_up.is_some());
    if !has_catch_up || !Path::new("/run/systemd/system").exists() || !is_booting(&children).await {
        return;
    }
    scheduler.input(Input::Booting(true));
    spawn_local(async move {
        let until = uptime() + FOLLOW_TIME;
        while uptime() < until && is_booting(&children).await {
            sleep(POLL_INTERVAL).await;
        }
        scheduler.input(Input::Booting(false));
    });
}

/// Without an answer, nothing is held back.
async fn is_booting(children: &Children) -> bool {
    let ask = async {
        let mut answer = fd::memory_file(b"").ok()?;
        let mut command = Command::new("systemctl");
        command.arg("is-system-running").env_remove("NOTIFY_SOCKET").stdin(Stdio::null()).stderr(Stdio::null());
        let pid = spawn::start(command.stdout(answer.try_clone().ok()?), ProcessGroup::New).ok()?;
        children.wait_for(pid).await;
        std::io::Seek::rewind(&mut answer).ok()?;
        std::io::read_to_string(answer).ok()
    };
    matches!(
        timeout(ANSWER_TIMEOUT, ask).await.ok().flatten().as_deref().map(str::trim),
        Some("initializing" | "starting")
    )
}
