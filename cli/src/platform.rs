//! What differs between operating systems.

use std::path::{Path, PathBuf};

use coord_blobs::{Blob, BlobFolder};

pub fn data_dir(role: &str) -> PathBuf {
    dirs::data_local_dir().unwrap_or_default().join("coord").join(role)
}

/// Ctrl-C, and a service manager's word to stop. None is missed from the moment that this exists.
pub struct Interruptions {
    #[cfg(unix)]
    signals: [tokio::signal::unix::Signal; 2],
}

impl Interruptions {
    pub fn listen() -> std::io::Result<Self> {
        #[cfg(unix)]
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self {
            #[cfg(unix)]
            signals: [signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?],
        })
    }

    pub async fn next(&mut self) {
        #[cfg(unix)]
        {
            let [interrupt, terminate] = &mut self.signals;
            tokio::select! { _ = interrupt.recv() => (), _ = terminate.recv() => () }
        }
        #[cfg(not(unix))]
        let _ = tokio::signal::ctrl_c().await;
    }
}

/// Each agent has two connections, and the usual limit is 1,024 files.
pub fn allow_many_files() {
    let _ = rlimit::increase_nofile_limit(u64::MAX);
}

/// Spares a copy where the file system has links. Where it has none, the upload makes one.
pub fn try_to_link(folder: &BlobFolder, blob: &Blob, file: &Path) {
    #[cfg(unix)]
    let _ = folder.link(blob, file);
}
