//! The host's crontabs under root's daemon: a run through PAM, and what root and a user ask about a job.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use crate::commands::{await_daemon, jobs, once, timed};
use crate::schedulers::{Running, Scheduler, crontab, solocron, with_own_crontabs};
use crate::{Folder, target};

/// The user nobody has one job, and root has the others.
const COMMANDS: [(&str, &str); 6] = [
    ("root", "run nobody.job"),
    ("root", "history nobody.job"),
    ("nobody", "status"),
    ("nobody", "history"),
    ("nobody", "why nobody.job"),
    ("nobody", "logs nobody.job"),
];

pub fn all() {
    if !Scheduler::present().any(|scheduler| scheduler == Scheduler::Cron) {
        return println!("The host's crontabs are not measured without root and Debian's cron");
    }
    let sizes = [10, 1000, 10_000];
    println!("The host's crontabs, ms, for these numbers of lines: {sizes:?}");
    let columns = sizes.map(measure);
    let names = COMMANDS.map(|(user, command)| format!("{user}: {command}"));
    for (row, name) in names.iter().map(String::as_str).chain(["root: the same run without PAM"]).enumerate() {
        println!("  {name:32}{}", columns.iter().map(|column| format!("{:10.1}", column[row])).collect::<String>());
    }
    let growth = columns[2].iter().zip(&columns[1]).map(|(large, small)| large / small).reduce(f64::max);
    target("10,000 lines against 1,000", growth, 15.0);
}

fn measure(lines: usize) -> Vec<f64> {
    let folder = Folder::new();
    std::fs::set_permissions(&folder.0, Permissions::from_mode(0o755)).unwrap();
    // A user may not be able to reach the build folder.
    std::fs::copy(solocron(&folder).get_program(), folder.join("solocron")).unwrap();
    folder.write("nobody", "HOME=/\n# solocron: name = 'job'\n@yearly echo done\n");
    // Only a daemon with the default state folder answers other users.
    let start = "mkdir lib && mount --bind lib /var/lib && ln -s lib/solocron state &&
        install -m 600 -o nobody nobody /var/spool/cron/crontabs/ && exec ./solocron daemon --system";
    let mut daemon = with_own_crontabs(&folder, &crontab(&jobs(lines - 1), false));
    daemon.args(["sh", "-c", start]).env_remove("SOLOCRON_STATE_DIR");
    let running = Scheduler::Solocron.start_command(daemon, folder);
    await_daemon(&running.folder);
    let time = |(user, command): (&str, &str)| {
        let mut solocron = inside(&running, user, "./solocron");
        solocron.args(command.split(' '));
        timed(|| once(&mut solocron)) - timed(|| once(&mut inside(&running, user, "true")))
    };
    let mut times = COMMANDS.map(time).to_vec();
    once(inside(&running, "root", "rm").arg("/etc/pam.d/cron"));
    once(solocron(&running.folder).arg("reload"));
    times.push(time(COMMANDS[0]));
    times
}

/// A program in the daemon's mount namespace.
fn inside(running: &Running, user: &str, program: &str) -> Command {
    let mut command = Command::new("nsenter");
    command.args(["--mount", "--wd", "--target", &running.child.id().to_string()]);
    command.args(["setpriv", "--reuid", user, "--reset-env", program]);
    command
}
