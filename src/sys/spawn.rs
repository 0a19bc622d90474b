//! Starts a program as posix_spawn does, without copying the parent, but able to change user too.
//!
//! The child borrows the parent's memory until it execs, and the calling thread sleeps until then.
//! So the child allocates nothing, and changes ids by raw system calls: libc's would signal the parent's threads.

use std::ffi::{CString, OsStr, OsString, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fmt, io, ptr};

use nix::errno::Errno;

use super::credentials;
use super::user::Account;

/// The child's process group, which decides whether it shares its parent's terminal and signals.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum ProcessGroup {
    /// In the parent's process group, ignoring the signals that the parent was told to ignore.
    #[default]
    Inherit,
    /// Leading a process group, with default signal handling and no terminal.
    New,
    /// Leading a session, with the parent's blocked signals still blocked, so that none is lost before it listens.
    NewSession,
}

#[derive(Default)]
pub struct Spawn<'a> {
    pub argv: &'a [OsString],
    pub env: &'a [OsString],
    /// Each of the three is inherited when not given.
    pub stdio: [Option<BorrowedFd<'a>>; 3],
    /// One more descriptor for the child, under its present number.
    pub pass: Option<BorrowedFd<'a>>,
    pub account: Option<&'a Account>,
    pub directory: Option<&'a Path>,
    pub nice: Option<i32>,
    /// By default the one that this process was started with.
    pub umask: Option<u32>,
    pub open_files: Option<(u64, u64)>,
    pub process_group: ProcessGroup,
    /// The variable whose value ends in [`PID_PLACEHOLDER`], which the child overwrites with its own PID.
    pub pid_in: Option<&'a str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Fork,
    Prepare,
    Nice,
    User,
    Directory,
    Exec,
}

#[derive(Debug)]
pub struct SpawnError {
    pub step: Step,
    pub cause: io::Error,
}

impl fmt::Display for SpawnError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let step = match self.step {
            Step::Fork => "cannot create a process: ",
            Step::Prepare => "cannot set up the process: ",
            Step::Nice => "cannot set its niceness: ",
            Step::User => "cannot switch to its user: ",
            Step::Directory => "cannot enter its directory: ",
            Step::Exec => "",
        };
        write!(f, "{step}{}", self.cause)
    }
}

impl std::error::Error for SpawnError {}

struct Child<'a> {
    spawn: &'a Spawn<'a>,
    program: CString,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    directory: Option<CString>,
    pid_digits: Option<*mut [u8; PID_PLACEHOLDER.len()]>,
    umask: u32,
    failure: Option<(Step, c_int)>,
}

/// Room for the largest PID that Linux gives. See [`Spawn::pid_in`].
pub const PID_PLACEHOLDER: &str = "0000000";

/// This very program, even after an upgrade has replaced its file.
pub const SELF: &str = "/proc/self/exe";

/// Variables as `NAME=value` entries.
pub fn entries(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Vec<OsString> {
    variables.into_iter().map(|(name, value)| [name, value].join(OsStr::new("="))).collect()
}

impl Spawn<'_> {
    /// Starts the file `program`, which is not searched for. The caller must reap the PID returned.
    pub fn start(&self, program: &Path) -> Result<i32, SpawnError> {
        let c_string = |text: &OsStr| {
            CString::new(text.as_bytes()).map_err(|nul| SpawnError { step: Step::Prepare, cause: nul.into() })
        };
        let c_strings = |texts: &[OsString]| texts.iter().map(|text| c_string(text)).collect::<Result<Vec<_>, _>>();
        let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect();
        let (argv, mut env) = (c_strings(self.argv)?, c_strings(self.env)?);
        let has_placeholder = |entry: &CString| {
            let value = self.pid_in.and_then(|name| entry.as_bytes().strip_prefix(name.as_bytes())?.strip_prefix(b"="));
            value.is_some_and(|value| value.ends_with(PID_PLACEHOLDER.as_bytes()))
        };
        let mut with_pid = env.iter().position(has_placeholder).map(|index| env.remove(index).into_bytes_with_nul());
        let mut entries: Vec<*const c_char> = pointers(&env);
        let pid_digits = with_pid.as_mut().map(|entry| {
            let (start, length) = (entry.as_mut_ptr(), entry.len());
            entries.insert(0, start.cast_const().cast());
            // The entry ends in the placeholder and a NUL.
            start.wrapping_add(length - PID_PLACEHOLDER.len() - 1).cast()
        });
        let mut child = Child {
            spawn: self,
            program: c_string(program.as_os_str())?,
            argv: pointers(&argv),
            env: entries,
            pid_digits,
            directory: self.directory.map(|path| c_string(path.as_os_str())).transpose()?,
            umask: self.umask.unwrap_or_else(super::original_umask),
            failure: None,
        };
        let mut stack = [MaybeUninit::<u128>::uninit(); 2048];
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the stack and `child` outlive the child's use of them, as CLONE_VFORK suspends this thread until
        // the child has execed or exited. solocron installs no signal handler that could run on the shared memory.
        let pid = unsafe { libc::clone(enter, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut child).cast()) };
        if pid < 0 {
            return Err(SpawnError { step: Step::Fork, cause: io::Error::last_os_error() });
        }
        let Some((step, errno)) = child.failure else { return Ok(pid) };
        let _ = nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(pid), None);
        Err(SpawnError { step, cause: io::Error::from_raw_os_error(errno) })
    }
}

extern "C" fn enter(child: *mut c_void) -> c_int {
    // SAFETY: `start` passes its own `Child`, and sleeps while this runs.
    let child = unsafe { &mut *child.cast::<Child>() };
    let Err(step) = child.exec();
    child.failure = Some((step, Errno::last_raw()));
    127
}

impl Child<'_> {
    fn exec(&self) -> Result<std::convert::Infallible, Step> {
        let spawn = self.spawn;
        let check = |step, result: i64| if result < 0 { Err(step) } else { Ok(()) };
        let prepare = |result: c_int| check(Step::Prepare, result.into());
        // SAFETY: each call is a plain system call, on integers or on memory that the sleeping parent keeps alive.
        unsafe {
            match spawn.process_group {
                ProcessGroup::Inherit => {}
                ProcessGroup::NewSession => prepare(libc::setsid())?,
                ProcessGroup::New => {
                    prepare(libc::setpgid(0, 0))?;
                    for signal in 1..32 {
                        libc::signal(signal, libc::SIG_DFL);
                    }
                    // A job has no terminal under the daemon, and another user's must not type into the caller's.
                    let flags = libc::O_RDONLY | libc::O_NONBLOCK | libc::O_CLOEXEC;
                    let terminal = libc::syscall(libc::SYS_openat, libc::AT_FDCWD, c"/dev/tty".as_ptr(), flags);
                    if terminal >= 0 {
                        prepare(libc::ioctl(terminal as c_int, libc::TIOCNOTTY))?;
                    }
                }
            }
            for (number, fd) in (0..).zip(spawn.stdio) {
                if let Some(fd) = fd {
                    prepare(libc::dup2(fd.as_raw_fd(), number))?;
                }
            }
            if let Some(fd) = spawn.pass {
                prepare(libc::fcntl(fd.as_raw_fd(), libc::F_SETFD, 0))?;
            }
            if let Some((soft, hard)) = spawn.open_files {
                prepare(libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: soft, rlim_max: hard }))?;
            }
            libc::umask(self.umask);
            if let Some(nice) = spawn.nice {
                check(Step::Nice, libc::setpriority(libc::PRIO_PROCESS, 0, nice).into())?;
            }
            if let Some(Account { uid, gid, groups, .. }) = spawn.account {
                if *uid != libc::geteuid() {
                    // Another user must not reach this process's folder, through a relative path or `/proc/self/cwd`.
                    check(Step::Directory, libc::chdir(c"/".as_ptr()).into())?;
                }
                if let Err(error) = credentials::set_permanently(*uid, *gid, groups) {
                    Errno::set_raw(error.raw_os_error().unwrap_or(libc::EPERM));
                    return Err(Step::User);
                }
            }
            if let Some(directory) = &self.directory {
                check(Step::Directory, libc::chdir(directory.as_ptr()).into())?;
            }
            if let Some(digits) = self.pid_digits {
                let pid = libc::getpid();
                digits
                    .write([1_000_000, 100_000, 10_000, 1000, 100, 10, 1].map(|place| b'0' + (pid / place % 10) as u8));
            }
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            if spawn.process_group != ProcessGroup::NewSession {
                let nothing: libc::sigset_t = std::mem::zeroed();
                prepare(libc::sigprocmask(libc::SIG_SETMASK, &nothing, ptr::null_mut()))?;
            }
            libc::execve(self.program.as_ptr(), self.argv.as_ptr(), self.env.as_ptr());
        }
        Err(Step::Exec)
    }
}
