//! Starts child processes that cannot outlive this one, and explains their failures.

use std::io;
use std::os::windows::io::{FromRawHandle, OwnedHandle};
use std::process::ExitStatus;
use std::sync::LazyLock;

use tokio::process::{Child, Command};
use windows::Win32::Foundation::{
    HANDLE, NTSTATUS, STATUS_DLL_NOT_FOUND, STATUS_ENTRYPOINT_NOT_FOUND, STATUS_INVALID_IMAGE_FORMAT,
    STATUS_ORDINAL_NOT_FOUND,
};
use windows::Win32::System::Diagnostics::Debug::{
    SEM_FAILCRITICALERRORS, SEM_NOOPENFILEERRORBOX, SetErrorMode,
};
use windows::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION,
    JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectExtendedLimitInformation, SetInformationJobObject,
};
use windows::Win32::System::Threading::{CREATE_NEW_PROCESS_GROUP, CREATE_NO_WINDOW};

use super::{handle, io_error};
use crate::Crash;

/// Windows closes this handle however the process ends, and then kills all that are in the job.
static JOB: LazyLock<windows::core::Result<OwnedHandle>> = LazyLock::new(|| {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags =
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION;
    // SAFETY: the new handle has no other owner, and the limits have the type and the size that their class names.
    unsafe {
        // Children inherit this. A missing DLL would otherwise wait for someone to close a message box.
        SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOOPENFILEERRORBOX);
        let job = OwnedHandle::from_raw_handle(CreateJobObjectW(None, None)?.0);
        let size = size_of_val(&limits) as u32;
        SetInformationJobObject(
            handle(&job),
            JobObjectExtendedLimitInformation,
            (&raw const limits).cast(),
            size,
        )
        .map(|()| job)
    }
});

/// The child has a hidden console of its own, so that closing this one's window leaves it time to save.
pub fn spawn_supervised(command: &mut Command) -> io::Result<Child> {
    let job = JOB.as_ref().map_err(|error| io_error(error.clone()))?;
    let mut child = command.creation_flags((CREATE_NEW_PROCESS_GROUP | CREATE_NO_WINDOW).0).spawn()?;
    // SAFETY: both handles are open.
    let assigned =
        unsafe { AssignProcessToJobObject(handle(job), HANDLE(child.raw_handle().unwrap_or_default())) };
    match assigned {
        // A child that has exited already cannot be assigned, and its exit status says more.
        Err(error) if child.try_wait()?.is_none() => Err(io_error(error)),
        _ => Ok(child),
    }
}

pub fn explain_crash(status: ExitStatus) -> Option<Crash> {
    // An exception's code has its two highest bits set.
    let code = NTSTATUS(status.code().filter(|&code| code as u32 >> 30 == 3)?);
    Some(match code {
        STATUS_DLL_NOT_FOUND => Crash::Explained(
            "cannot start, since a DLL is missing; run `coord setup`, and see whether a virus scanner has removed one",
        ),
        STATUS_ENTRYPOINT_NOT_FOUND | STATUS_ORDINAL_NOT_FOUND | STATUS_INVALID_IMAGE_FORMAT => {
            Crash::Explained(
                "cannot start, since a DLL is of another version; update Microsoft's Visual C++ runtime and the card's driver",
            )
        }
        _ => Crash::Unexplained(format!("exception {:#010x}", code.0)),
    })
}

pub fn missing_cpp_library() -> Option<&'static str> {
    // SAFETY: Microsoft's runtime can be loaded into any process.
    let is_missing = |name: &&str| unsafe { libloading::Library::new(name) }.is_err();
    ["vcruntime140.dll", "vcruntime140_1.dll", "msvcp140.dll"].into_iter().find(is_missing)
}
