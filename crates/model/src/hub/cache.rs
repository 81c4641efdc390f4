//! One model's folder in `huggingface_hub`'s cache. A large file is stored once, as `blobs/SHA256`, and each
//! commit's `snapshots/COMMIT/FILE` links to it. `refs/REVISION` names the commit that was downloaded last.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use coord_download::{DownloadError, sha256_of};

pub(super) struct Repository(PathBuf);

fn create(path: &Path, write: impl FnOnce() -> io::Result<()>) -> Result<(), DownloadError> {
    let created = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| write());
    created.map_err(|cause| DownloadError::Disk { path: path.into(), cause })
}

impl Repository {
    pub fn new(cache: &Path, id: &str) -> Self {
        Self(cache.join(format!("models--{}", id.replace('/', "--"))))
    }

    pub fn commit_of(&self, revision: &str) -> String {
        fs::read_to_string(self.0.join("refs").join(revision)).unwrap_or(revision.into()).trim().to_owned()
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<(), DownloadError> {
        let path = self.0.join("refs").join(revision);
        create(&path, || fs::write(&path, commit))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    pub fn blob(&self, sha256: &str) -> PathBuf {
        self.0.join("blobs").join(sha256)
    }

    /// Makes `path` from what is cached, if it can. Other snapshots may have `file` as a plain file: those
    /// from a file system without links, and from releases up to 15ebad3.
    pub fn reuse(&self, sha256: &str, file: &str, path: &Path) -> Result<bool, DownloadError> {
        if path.exists() {
            return Ok(true);
        }
        if self.blob(sha256).exists() {
            return self.link(sha256, path).map(|()| true);
        }
        let is_same = |other: &PathBuf| {
            !other.is_symlink()
                && File::open(other)
                    .and_then(|mut other| sha256_of(&mut other))
                    .is_ok_and(|found| found == sha256)
        };
        let snapshots = fs::read_dir(self.0.join("snapshots")).into_iter().flatten().flatten();
        let same = snapshots.map(|snapshot| snapshot.path().join(file)).find(is_same);
        Ok(same.is_some_and(|same| create(path, || fs::hard_link(same, path)).is_ok()))
    }

    /// Where links cannot be made, the blob moves into the snapshot, as with `huggingface_hub`.
    pub fn link(&self, sha256: &str, path: &Path) -> Result<(), DownloadError> {
        let depth = path.strip_prefix(&self.0).map_or(0, |within| within.iter().count() - 1);
        let target = Path::new(&"../".repeat(depth)).join("blobs").join(sha256);
        // A link whose blob was deleted is in the way.
        if !path.exists() {
            let _ = fs::remove_file(path);
        }
        create(path, || match coord_platform::link(&target, path) {
            // Another process has made the link.
            Err(_) if path.exists() => Ok(()),
            linked => linked.or_else(|_| fs::rename(self.blob(sha256), path)),
        })
    }
}
