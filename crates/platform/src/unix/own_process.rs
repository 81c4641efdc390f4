//! The process's own memory use, standard output and exit.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;

pub fn resident_bytes() -> u64 {
    status_bytes("VmRSS:")
}

/// Avoids `getrusage`, whose peak starts from that of the parent process.
pub fn peak_resident_bytes() -> u64 {
    status_bytes("VmHWM:")
}

fn status_bytes(key: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().next()?.parse().ok());
    kib.unwrap_or(0u64) << 10
}

/// Lets glibc's malloc keep this much free memory at the top of its heap, and serve blocks up to an eighth of it from there.
/// By default it returns a pass's small tensors to the kernel, which must clear those pages again in the next pass.
pub fn keep_free_heap(bytes: i32) {
    // SAFETY: `mallopt` takes malloc's own lock, and only sets these limits.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, bytes);
        libc::mallopt(libc::M_MMAP_THRESHOLD, bytes / 8);
    }
}

/// Takes standard output for messages to the parent. Whatever a driver prints then goes to standard error.
pub fn claim_stdout() -> io::Result<File> {
    let claimed = io::stdout().as_fd().try_clone_to_owned()?;
    // SAFETY: both descriptors are open, and dup2 touches no memory.
    match unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(claimed.into()),
    }
}

/// Exits without running libtorch's destructors, which can crash or hang while other threads compute.
pub fn exit_now(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
