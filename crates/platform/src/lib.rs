//! All that differs between Linux and Windows. No other crate has a `cfg` for one, but the trainer's memory pool.
//!
//! `unix` and `windows` have the same public items. `unix` says what each is for, and `windows` what differs there.
//!
//! May import: nothing.

pub mod names;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;

pub use system::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum System {
    Linux,
    Windows,
}

impl System {
    pub const THIS: Self = if cfg!(windows) { Self::Windows } else { Self::Linux };
}

/// On Windows a backslash separates a path's parts, and `SO_REUSEADDR` would let two programs share a port.
pub const IS_UNIX: bool = cfg!(unix);

/// A GPU as Windows lists it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adapter {
    pub name: String,
    /// The PCI ids.
    pub vendor_id: u32,
    pub device_id: u32,
    /// Without the host memory that Windows lends to every GPU.
    pub dedicated_bytes: u64,
    /// What a process may use before Windows moves its data to host memory.
    pub budget_bytes: Option<u64>,
    pub driver_version: Option<[u16; 4]>,
}

/// How the system has ended a child.
pub enum Crash {
    /// What happened and why, as it follows the program's name in a sentence.
    Explained(&'static str),
    /// Only the signal or the exception.
    Unexplained(String),
}

pub fn data_dir(role: &str) -> PathBuf {
    dirs::data_local_dir().unwrap_or_default().join("coord").join(role)
}

/// `libNAME.so` or `NAME.dll`.
pub fn library_file(name: &str) -> String {
    format!("{DLL_PREFIX}{name}{DLL_SUFFIX}")
}

/// Raises the limit on open files. A coordinator has two connections for each agent, and the usual limit is
/// 1,024.
pub fn allow_many_files() {
    let _ = rlimit::increase_nofile_limit(u64::MAX);
}

/// Sets `TCP_USER_TIMEOUT` on Linux, so that the connection fails when sent data stays unacknowledged for
/// `limit`. Windows gives up by itself after five retransmissions.
pub fn limit_unanswered(socket: &tokio::net::TcpStream, limit: std::time::Duration) -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    socket2::SockRef::from(socket).set_tcp_user_timeout(Some(limit))?;
    let _ = (socket, limit);
    Ok(())
}
