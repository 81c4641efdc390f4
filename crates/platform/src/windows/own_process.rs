//! The process's own memory use, standard output and exit.

use std::fs::File;
use std::io;
use std::os::windows::io::AsHandle;

use windows::Win32::System::Console::{STD_OUTPUT_HANDLE, SetStdHandle};
use windows::Win32::System::ProcessStatus::{GetProcessMemoryInfo, PROCESS_MEMORY_COUNTERS};
use windows::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};

use super::{handle, io_error};

fn counters() -> PROCESS_MEMORY_COUNTERS {
    let mut counters = PROCESS_MEMORY_COUNTERS::default();
    // SAFETY: the call gets the structure's real size.
    let _ =
        unsafe { GetProcessMemoryInfo(GetCurrentProcess(), &mut counters, size_of_val(&counters) as u32) };
    counters
}

pub fn resident_bytes() -> u64 {
    counters().WorkingSetSize as u64
}

pub fn peak_resident_bytes() -> u64 {
    counters().PeakWorkingSetSize as u64
}

/// Windows' heap has no such setting.
pub fn keep_free_heap(_: i32) {}

/// Both the C runtime's descriptor and the system's handle are redirected, since a library may use either.
pub fn claim_stdout() -> io::Result<File> {
    let claimed = io::stdout().as_handle().try_clone_to_owned()?;
    // SAFETY: both descriptors are open, and standard error's handle stays open until the process ends.
    unsafe {
        if libc::dup2(2, 1) == -1 {
            return Err(io::Error::other("standard output cannot be redirected"));
        }
        SetStdHandle(STD_OUTPUT_HANDLE, handle(&io::stderr())).map_err(io_error)?;
    }
    Ok(claimed.into())
}

/// Even `_exit` would run each DLL's destructors.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: ending the process has no preconditions.
    let _ = unsafe { TerminateProcess(GetCurrentProcess(), status as u32) };
    std::process::exit(status)
}
