//! All that differs between operating systems, outside the trainer. No other crate has a `cfg` for one.
//!
//! May import: nothing.

use std::fs::{Metadata, OpenOptions};
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

#[cfg_attr(unix, path = "unix.rs")]
#[cfg_attr(not(unix), path = "other.rs")]
mod system;

pub use system::Interruptions;

/// On Windows a backslash separates a path's parts, and `SO_REUSEADDR` would let two programs share a port.
pub const IS_UNIX: bool = cfg!(unix);

pub fn data_dir(role: &str) -> PathBuf {
    dirs::data_local_dir().unwrap_or_default().join("coord").join(role)
}

/// Raises the limit on open files. A coordinator has two connections for each agent, and the usual limit is
/// 1,024.
pub fn allow_many_files() {
    let _ = rlimit::increase_nofile_limit(u64::MAX);
}

/// Options that create a file which only its owner may read.
pub fn private_file() -> OpenOptions {
    system::private_file()
}

/// The file's ctime on Unix, which no program can set back. Elsewhere, its modification time.
pub fn last_change(file: &Metadata) -> io::Result<SystemTime> {
    system::last_change(file)
}

pub fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    system::symlink(target, link)
}

/// Keeps the terminal's Ctrl-C from reaching a child process.
pub fn shield_from_ctrl_c(command: &mut tokio::process::Command) {
    system::shield_from_ctrl_c(command);
}

/// Sets `TCP_USER_TIMEOUT` on Linux, so that the connection fails when sent data stays unacknowledged for
/// `limit`.
pub fn limit_unanswered(socket: &tokio::net::TcpStream, limit: std::time::Duration) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    return socket2::SockRef::from(socket).set_tcp_user_timeout(Some(limit));
    #[cfg(not(target_os = "linux"))]
    Ok(drop((socket, limit)))
}
