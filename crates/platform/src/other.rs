use std::fs::{Metadata, OpenOptions};
use std::io;
use std::path::Path;
use std::time::SystemTime;

/// Listens for Ctrl-C.
pub struct Interruptions;

impl Interruptions {
    pub fn listen() -> io::Result<Self> {
        Ok(Self)
    }

    pub async fn next(&mut self) {
        let _ = tokio::signal::ctrl_c().await;
    }
}

/// The file inherits the permissions of the user's own data folder.
pub fn private_file() -> OpenOptions {
    OpenOptions::new()
}

pub fn symlink(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub fn shield_from_ctrl_c(_: &mut tokio::process::Command) {}

pub fn last_change(file: &Metadata) -> io::Result<SystemTime> {
    file.modified()
}
