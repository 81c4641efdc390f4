use std::fs::{Metadata, OpenOptions};
use std::io;
pub use std::os::unix::fs::symlink;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::time::{Duration, SystemTime};

use tokio::signal::unix::{Signal, SignalKind, signal};

/// Listens for SIGINT and SIGTERM. No signal is missed once this exists.
pub struct Interruptions([Signal; 2]);

impl Interruptions {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () }
    }
}

pub fn last_change(file: &Metadata) -> io::Result<SystemTime> {
    let since = Duration::new(file.ctime().try_into().unwrap_or_default(), file.ctime_nsec() as u32);
    SystemTime::UNIX_EPOCH.checked_add(since).ok_or(io::ErrorKind::InvalidData.into())
}

pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.mode(0o600);
    options
}

pub fn shield_from_ctrl_c(command: &mut tokio::process::Command) {
    command.process_group(0);
}
