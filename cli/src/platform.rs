//! What differs between operating systems.

use std::path::{Path, PathBuf};

use coord_blobs::{Blob, BlobFolder};

pub fn data_dir(role: &str) -> PathBuf {
    dirs::data_local_dir().unwrap_or_default().join("coord").join(role)
}

/// Ends at Ctrl-C, or when a service manager says to stop.
pub async fn interrupted() {
    #[cfg(unix)]
    if let Ok(mut terminate) = tokio::signal::unix::signal(tokio::signal::unix::SignalKind::terminate()) {
        return tokio::select! { _ = tokio::signal::ctrl_c() => (), _ = terminate.recv() => () };
    }
    let _ = tokio::signal::ctrl_c().await;
}

/// Spares a copy where the file system has links. Where it has none, the upload makes one.
pub fn try_to_link(folder: &BlobFolder, blob: &Blob, file: &Path) {
    #[cfg(unix)]
    let _ = folder.link(blob, file);
}
