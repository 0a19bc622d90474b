//! Calls Linux-PAM. The library is loaded when it is first needed, so neither the build nor the host has to have it.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

/// Where services are defined, from the root. The first folder that has a file counts.
pub const SERVICE_FOLDERS: [&str; 2] = ["etc/pam.d", "usr/lib/pam.d"];

type Handle = *mut c_void;
type Step = unsafe extern "C" fn(Handle, c_int) -> c_int;
type StartInFolder =
    unsafe extern "C" fn(*const c_char, *const c_char, *const Conversation, *const c_char, *mut Handle) -> c_int;

const SUCCESS: c_int = 0;
const CONVERSATION_ERROR: c_int = 19;
const ITEM_TTY: c_int = 3;
const ESTABLISH_CREDENTIALS: c_int = 0x2;
const DELETE_CREDENTIALS: c_int = 0x4;
const SILENT: c_int = 0x8000;

/// `struct pam_conv`.
#[repr(C)]
struct Conversation {
    function: extern "C" fn(c_int, *const c_void, *mut c_void, *mut c_void) -> c_int,
    data: *mut c_void,
}

/// There is nobody to ask.
extern "C" fn refuse_to_converse(_: c_int, _: *const c_void, _: *mut c_void, _: *mut c_void) -> c_int {
    CONVERSATION_ERROR
}

struct Library {
    start: unsafe extern "C" fn(*const c_char, *const c_char, *const Conversation, *mut Handle) -> c_int,
    /// Since Linux-PAM 1.4.
    start_confdir: Option<StartInFolder>,
    set_item: unsafe extern "C" fn(Handle, c_int, *const c_void) -> c_int,
    getenvlist: unsafe extern "C" fn(Handle) -> *const *const c_char,
    strerror: unsafe extern "C" fn(Handle, c_int) -> *const c_char,
    acct_mgmt: Step,
    setcred: Step,
    open_session: Step,
    close_session: Step,
    end: Step,
}

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(load);

/// A static program can load no library that uses the C library.
#[cfg(target_feature = "crt-static")]
fn load() -> Option<Library> {
    None
}

#[cfg(not(target_feature = "crt-static"))]
fn load() -> Option<Library> {
    /// # Safety
    /// `library` must be open, and `F` the type of a pointer to the function of that name.
    unsafe fn function<F>(library: *mut c_void, name: &CStr) -> Option<F> {
        // SAFETY: the caller vouches for both.
        unsafe { ptr::NonNull::new(libc::dlsym(library, name.as_ptr())).map(|found| std::mem::transmute_copy(&found)) }
    }
    // SAFETY: the library is never closed, and each field has the type that <security/pam_appl.h> declares.
    unsafe {
        let library = ptr::NonNull::new(libc::dlopen(c"libpam.so.0".as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL))?;
        let library = library.as_ptr();
        Some(Library {
            start: function(library, c"pam_start")?,
            start_confdir: function(library, c"pam_start_confdir"),
            set_item: function(library, c"pam_set_item")?,
            getenvlist: function(library, c"pam_getenvlist")?,
            strerror: function(library, c"pam_strerror")?,
            acct_mgmt: function(library, c"pam_acct_mgmt")?,
            setcred: function(library, c"pam_setcred")?,
            open_session: function(library, c"pam_open_session")?,
            close_session: function(library, c"pam_close_session")?,
            end: function(library, c"pam_end")?,
        })
    }
}

pub fn is_available() -> bool {
    LIBRARY.is_some()
}

/// One user's dealings with one service. Its modules may change anything about the calling process.
pub struct Transaction {
    library: &'static Library,
    handle: Handle,
}

impl Transaction {
    /// Reads the service's files, from `folder` if it is given. None if there is no library.
    pub fn start(service: &str, user: &str, folder: Option<&Path>) -> Result<Option<Self>> {
        let Some(library) = LIBRARY.as_ref() else { return Ok(None) };
        let (service, user) = (CString::new(service)?, CString::new(user)?);
        let folder = folder.map(|folder| CString::new(folder.as_os_str().as_bytes())).transpose()?;
        let conversation = Conversation { function: refuse_to_converse, data: ptr::null_mut() };
        let mut transaction = Self { library, handle: ptr::null_mut() };
        // SAFETY: openlog keeps its string, which is static. PAM copies the rest.
        unsafe {
            // Modules log under cron's name, which is what filters and rules for the system's log expect.
            libc::openlog(c"CRON".as_ptr(), libc::LOG_PID, libc::LOG_CRON);
            let (service, user, handle) = (service.as_ptr(), user.as_ptr(), &mut transaction.handle);
            let started = match &folder {
                None => (library.start)(service, user, &conversation, handle),
                Some(folder) => {
                    let start = library.start_confdir.context("PAM before 1.4 cannot read a copy of the service")?;
                    start(service, user, &conversation, folder.as_ptr(), handle)
                }
            };
            transaction.result(started)?;
            transaction.result((library.set_item)(transaction.handle, ITEM_TTY, c"cron".as_ptr().cast()))?;
        }
        Ok(Some(transaction))
    }

    pub fn check_account(&self) -> Result<()> {
        self.step(self.library.acct_mgmt, 0)
    }

    pub fn establish_credentials(&self) -> Result<()> {
        self.step(self.library.setcred, ESTABLISH_CREDENTIALS)
    }

    pub fn delete_credentials(&self) -> Result<()> {
        self.step(self.library.setcred, DELETE_CREDENTIALS)
    }

    pub fn open_session(&self) -> Result<()> {
        self.step(self.library.open_session, 0)
    }

    pub fn close_session(&self) -> Result<()> {
        self.step(self.library.close_session, 0)
    }

    /// What the modules have set, each as `NAME=value`. The list is not freed, since the process is about to end.
    pub fn variables(&self) -> Vec<Vec<u8>> {
        // SAFETY: the result is null, or an array of C strings that ends in a null pointer.
        unsafe {
            let list = (self.library.getenvlist)(self.handle);
            let entries = (0..).map_while(|at| (!list.is_null()).then(|| *list.add(at)).filter(|it| !it.is_null()));
            entries.map(|entry| CStr::from_ptr(entry).to_bytes().to_vec()).collect()
        }
    }

    fn step(&self, step: Step, flags: c_int) -> Result<()> {
        // SAFETY: the handle is the one that `pam_start` gave.
        self.result(unsafe { step(self.handle, flags | SILENT) })
    }

    fn result(&self, code: c_int) -> Result<()> {
        // SAFETY: this returns a static string for any code, and does not use the handle.
        let message = || unsafe { CStr::from_ptr((self.library.strerror)(self.handle, code)) };
        ensure!(code == SUCCESS, "{}", message().to_string_lossy());
        Ok(())
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        if !self.handle.is_null() {
            // SAFETY: the handle is not used again.
            unsafe { (self.library.end)(self.handle, SUCCESS) };
        }
    }
}
