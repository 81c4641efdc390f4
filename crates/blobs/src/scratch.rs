//! Files that the processes using one blob folder derive from its blobs, and share while any of them runs.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::error::io_error;
use crate::{BlobFolder, Digest, FolderError};

const SCRATCH: &str = "scratch";
const LOCK: &str = ".lock";

/// A folder that is kept while any process has it open. So its files never outlast a power cut, and need no checksum.
pub struct Scratch {
    folder: PathBuf,
    _shared_lock: File,
}

fn lock_file(folder: &Path) -> io::Result<File> {
    fs::create_dir_all(folder).and_then(|()| File::create(folder.join(LOCK)))
}

/// Deletes the folders that nobody has open. No other process opens or deletes one until the result is dropped.
fn remove_unused(root: &Path) -> io::Result<File> {
    let guard = lock_file(root)?;
    guard.lock()?;
    for folder in fs::read_dir(root)?.flatten().map(|entry| entry.path()).filter(|path| path.is_dir()) {
        if lock_file(&folder)?.try_lock().is_ok() {
            fs::remove_dir_all(folder)?;
        }
    }
    Ok(guard)
}

impl BlobFolder {
    /// Processes that give the same `key` share the folder.
    pub fn scratch(&self, key: Digest) -> Result<Scratch, FolderError> {
        let root = self.root().join(SCRATCH);
        let open = || {
            let (_guard, folder) = (remove_unused(&root)?, root.join(key.to_string()));
            let lock = lock_file(&folder)?;
            lock.lock_shared().map(|()| Scratch { folder, _shared_lock: lock })
        };
        open().map_err(io_error(&root))
    }

    pub fn remove_unused_scratch(&self) -> Result<(), FolderError> {
        let root = self.root().join(SCRATCH);
        if root.is_dir() { remove_unused(&root).map(drop).map_err(io_error(&root)) } else { Ok(()) }
    }
}

impl Scratch {
    /// The path of the file `name`. If it is missing, `write` gives its bytes, while other processes wait for it.
    pub fn get_or_write<E: From<FolderError>>(
        &self,
        name: &str,
        write: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<(), FolderError>) -> Result<(), E>,
    ) -> Result<PathBuf, E> {
        let path = self.folder.join(name);
        let (partial, turn) = (path.with_extension("partial"), path.with_extension("lock"));
        let _turn =
            File::create(&turn).and_then(|file| file.lock().map(|()| file)).map_err(io_error(&turn))?;
        if !path.exists() {
            let mut file = File::create(&partial).map_err(io_error(&partial))?;
            write(&mut |bytes| file.write_all(bytes).map_err(io_error(&self.folder)))?;
            drop(file);
            coord_platform::replace(&partial, &path).map_err(io_error(&path))?;
        }
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_written_once_and_lasts_until_its_last_user_has_gone() {
        let root = tempfile::tempdir().unwrap();
        let blobs = BlobFolder::open(root.path()).unwrap();
        let [first, second] = [(); 2].map(|()| blobs.scratch(Digest::of("model")).unwrap());
        let broken = first
            .get_or_write("weight", |write| write(b"half").and(Err(FolderError::Missing(Digest::of("")))));
        assert!(broken.is_err());
        let path = first.get_or_write("weight", |write| write(b"first")).unwrap();
        assert_eq!(second.get_or_write("weight", |write| write(b"second")).unwrap(), path);

        drop(first);
        blobs.remove_unused_scratch().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"first");
        drop(second);
        let _after_a_restart = blobs.scratch(Digest::of("model")).unwrap();
        assert!(!path.exists());
        assert!(blobs.list().unwrap().is_empty());
    }
}
