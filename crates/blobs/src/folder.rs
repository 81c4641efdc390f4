use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;
use tokio::io::{AsyncSeekExt, AsyncWriteExt};

use crate::blob::hash_to_end;
use crate::error::io_error;
use crate::{Blob, Digest, FolderError, Hashing};

/// The space that is left free on a disk, so that records and logs can still be written.
const RESERVE_BYTES: u64 = 16 << 20;
/// A transfer that has not moved for this long will not be resumed.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub blob: Blob,
    pub last_used: SystemTime,
}

/// Blobs as plain files. A file under its final name is always whole and verified, and several
/// processes may share the folder.
#[derive(Clone, Debug)]
pub struct BlobFolder {
    root: PathBuf,
}

impl BlobFolder {
    pub fn open(root: impl Into<PathBuf>) -> Result<Self, FolderError> {
        let root = root.into();
        fs::create_dir_all(&root).map_err(io_error(&root))?;
        Ok(Self { root })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, blob: &Blob) -> PathBuf {
        self.root.join(blob.sha256.to_string())
    }

    fn partial_path(&self, blob: &Blob) -> PathBuf {
        self.path(blob).with_extension("partial")
    }

    pub fn contains(&self, blob: &Blob) -> bool {
        fs::metadata(self.path(blob)).is_ok_and(|file| file.len() == blob.size)
    }

    /// Whether the blob is here. If so, it is marked as recently used.
    pub fn touch(&self, blob: &Blob) -> bool {
        let is_here = self.contains(blob);
        // A link leads to a user's own file, whose modification time must not change.
        if is_here {
            let _ = coord_platform::touch_unless_link(&self.path(blob));
        }
        is_here
    }

    fn files(&self) -> Result<impl Iterator<Item = (String, u64, SystemTime)>, FolderError> {
        let describe = |entry: fs::DirEntry| {
            let file = entry.metadata().ok()?;
            Some((entry.file_name().into_string().ok()?, file.len(), file.modified().ok()?))
        };
        Ok(fs::read_dir(&self.root).map_err(io_error(&self.root))?.flatten().filter_map(describe))
    }

    pub fn list(&self) -> Result<Vec<Entry>, FolderError> {
        let entry = |(name, size, last_used): (String, _, _)| {
            Some(Entry { blob: Blob { sha256: name.parse().ok()?, size }, last_used })
        };
        Ok(self.files()?.filter_map(entry).collect())
    }

    /// Deletes what broken transfers and crashed writers have left.
    pub(crate) fn remove_leftovers(&self) -> Result<(), FolderError> {
        for (name, _, changed) in self.files()? {
            let is_unfinished = name.ends_with(".partial") || name.starts_with(".tmp");
            if is_unfinished && changed.elapsed().is_ok_and(|idle| idle > ABANDONED_AFTER) {
                let _ = fs::remove_file(self.root.join(name));
            }
        }
        Ok(())
    }

    /// The free space beyond the reserve. It is unlimited on network file systems that report a size of zero.
    pub(crate) fn free_bytes(&self) -> u64 {
        let known = fs4::statvfs(&self.root).ok().filter(|disk| disk.total_space() > 0);
        known.map_or(u64::MAX, |disk| disk.available_space().saturating_sub(RESERVE_BYTES))
    }

    pub(crate) fn check_space(&self, bytes: u64) -> Result<(), FolderError> {
        let cause = || {
            io::Error::new(io::ErrorKind::StorageFull, format!("there is no room for {}", ByteSize(bytes)))
        };
        if bytes <= self.free_bytes() { Ok(()) } else { Err(io_error(&self.root)(cause())) }
    }

    /// How many bytes of an interrupted transfer are here.
    pub fn received(&self, blob: &Blob) -> u64 {
        fs::metadata(self.partial_path(blob)).map_or(0, |file| file.len().min(blob.size))
    }

    pub fn put(&self, bytes: &[u8]) -> Result<Blob, FolderError> {
        self.put_with(bytes.len() as u64, |out| out.write_all(bytes))
    }

    /// Stores what `write` gives, which is about `size` bytes.
    pub fn put_with(
        &self,
        size: u64,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Blob, FolderError> {
        self.check_space(size)?;
        let store = || {
            let mut hashing = Hashing::new(temporary_in(&self.root)?);
            write(&mut hashing)?;
            let (file, blob) = hashing.finish();
            // Windows cannot replace a blob that a trainer has mapped, and need not.
            persist(file, &self.path(&blob))
                .or_else(|error| self.contains(&blob).then_some(()).ok_or(error))
                .map(|()| blob)
        };
        store().map_err(io_error(&self.root))
    }

    /// Verifies and opens a blob that is too large for [`Self::read`]. A damaged one is removed.
    pub fn open_verified(&self, blob: &Blob) -> Result<File, FolderError> {
        let path = self.path(blob);
        if Blob::of_file(&path).map_err(io_error(&path))? != *blob {
            return self.remove(blob).and(Err(FolderError::Mismatch(blob.sha256)));
        }
        File::open(&path).map_err(io_error(&path))
    }

    /// Adds a user's file as a link instead of a copy. That is sound only while the file does not change,
    /// so it suits a folder that one command fills and uses.
    pub fn link(&self, blob: &Blob, file: &Path) -> Result<(), FolderError> {
        let target = coord_platform::resolve(file).map_err(io_error(file))?;
        self.remove(blob)?;
        coord_platform::link(target, self.path(blob)).map_err(io_error(&self.root))
    }

    /// Reads a blob that is small enough for memory, and verifies it. A damaged one is removed, so
    /// that it is fetched or made again.
    pub fn read(&self, blob: &Blob) -> Result<Vec<u8>, FolderError> {
        let path = self.path(blob);
        let bytes = fs::read(&path).map_err(io_error(&path))?;
        if Blob::of(&bytes) != *blob {
            self.remove(blob)?;
            return Err(FolderError::Mismatch(blob.sha256));
        }
        Ok(bytes)
    }

    pub fn remove(&self, blob: &Blob) -> Result<(), FolderError> {
        let path = self.path(blob);
        match coord_platform::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(io_error(&path)(error)),
            _ => Ok(()),
        }
    }

    /// Starts or resumes receiving a blob, after waiting for any other writer of it. `None` if the blob is
    /// here already.
    pub(crate) async fn receive(&self, blob: &Blob) -> Result<Option<Incoming>, FolderError> {
        if self.contains(blob) {
            return Ok(None);
        }
        self.check_space(blob.size - self.received(blob))?;
        Incoming::open(*blob, self.partial_path(blob), self.path(blob)).await
    }
}

/// Writes a file so that a crash leaves either the old content or the new.
pub fn write_atomically(path: &Path, bytes: &[u8]) -> Result<(), FolderError> {
    let write = || {
        let mut file = temporary_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(bytes)?;
        persist(file, path)
    };
    write().map_err(io_error(path))
}

/// A temporary file with the umask's permissions, instead of tempfile's 0600.
fn temporary_in(folder: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new().make_in(folder, |path| File::create_new(path))
}

fn persist(file: NamedTempFile, path: &Path) -> io::Result<()> {
    file.as_file().sync_all()?;
    // tempfile's own `persist` takes no long path on Windows, and fails while a reader has the old file open.
    let mut temporary = file.into_temp_path();
    coord_platform::replace(&temporary, path).inspect(|()| temporary.disable_cleanup(true))
}

/// A blob that is being received. If this is dropped, what has arrived stays in `partial` to be resumed.
pub(crate) struct Incoming {
    blob: Blob,
    file: tokio::fs::File,
    partial: PathBuf,
    destination: PathBuf,
    hasher: Sha256,
    received: u64,
}

impl Incoming {
    /// `None` if another writer finished the file while this one waited for it.
    pub async fn open(
        blob: Blob,
        partial: PathBuf,
        destination: PathBuf,
    ) -> Result<Option<Self>, FolderError> {
        let mut file = loop {
            // Windows cannot truncate a file that is open for appending. Hashing moves the position to the end.
            let options = OpenOptions::new().read(true).write(true).create(true).truncate(false).clone();
            let file = options.open(&partial).map_err(io_error(&partial))?;
            let waited = lock(&file).await.map_err(io_error(&partial))?;
            if !waited {
                break file;
            }
            // The writer before us may have renamed or removed the file that we have open.
            if !partial.exists() && destination.exists() {
                return Ok(None);
            }
        };
        let resume = move || {
            if file.metadata()?.len() > blob.size {
                file.set_len(0)?;
            }
            let mut hasher = Sha256::new();
            hash_to_end(&mut file, &mut hasher).map(|received| (file, hasher, received))
        };
        let resumed = tokio::task::spawn_blocking(resume).await.unwrap_or_else(|error| Err(error.into()));
        let (file, hasher, received) = resumed.map_err(io_error(&partial))?;
        Ok(Some(Self { blob, file: file.into(), partial, destination, hasher, received }))
    }

    pub fn received(&self) -> u64 {
        self.received
    }

    /// Discards what has arrived.
    pub async fn restart(&mut self) -> Result<(), FolderError> {
        (self.hasher, self.received) = (Sha256::new(), 0);
        self.file.set_len(0).await.map_err(io_error(&self.partial))?;
        self.file.rewind().await.map(drop).map_err(io_error(&self.partial))
    }

    /// Takes bytes that belong at `offset`, skipping any that are here already.
    pub async fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), FolderError> {
        let digest = self.blob.sha256;
        let gap = FolderError::Gap { digest, expected: self.received, offset };
        let known = self.received.checked_sub(offset).ok_or(gap)?;
        let fresh = data.get(known as usize..).unwrap_or_default();
        if self.received + fresh.len() as u64 > self.blob.size {
            return Err(FolderError::Mismatch(digest));
        }
        self.file.write_all(fresh).await.map_err(io_error(&self.partial))?;
        self.hasher.update(fresh);
        self.received += fresh.len() as u64;
        Ok(())
    }

    pub async fn finish(mut self) -> Result<(), FolderError> {
        self.file.flush().await.map_err(io_error(&self.partial))?;
        if self.received < self.blob.size {
            let (digest, expected) = (self.blob.sha256, self.received);
            return Err(FolderError::Gap { digest, expected, offset: self.blob.size });
        }
        if Digest(self.hasher.finalize().into()) != self.blob.sha256 {
            coord_platform::remove_file(&self.partial).map_err(io_error(&self.partial))?;
            return Err(FolderError::Mismatch(self.blob.sha256));
        }
        self.file.sync_all().await.map_err(io_error(&self.partial))?;
        coord_platform::replace(&self.partial, &self.destination).map_err(io_error(&self.destination))
    }
}

/// Takes the file's lock, and says whether it had to wait. It polls so that it can be cancelled.
async fn lock(file: &File) -> io::Result<bool> {
    let mut waited = false;
    loop {
        match coord_platform::try_lock_advisory(file) {
            Ok(()) => return Ok(waited),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
        waited = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn folder() -> (tempfile::TempDir, BlobFolder) {
        let root = tempfile::tempdir().unwrap();
        let folder = BlobFolder::open(root.path()).unwrap();
        (root, folder)
    }

    #[tokio::test]
    async fn an_interrupted_blob_stays_hidden_and_resumes() {
        let (_root, folder) = folder();
        let blob = Blob::of(b"0123456789");
        let mut first = folder.receive(&blob).await.unwrap().unwrap();
        first.write(0, b"0123").await.unwrap();
        assert!(matches!(first.finish().await, Err(FolderError::Gap { expected: 4, .. })));
        assert!(!folder.contains(&blob));
        assert_eq!(folder.received(&blob), 4);

        let mut second = folder.receive(&blob).await.unwrap().unwrap();
        assert!(matches!(second.write(5, b"56789").await, Err(FolderError::Gap { .. })));
        second.write(2, b"23456789").await.unwrap();
        second.finish().await.unwrap();
        assert_eq!(folder.read(&blob).unwrap(), b"0123456789");
    }

    #[tokio::test]
    async fn wrong_bytes_are_refused_and_forgotten() {
        let (_root, folder) = folder();
        let blob = Blob::of(b"right");
        let mut incoming = folder.receive(&blob).await.unwrap().unwrap();
        assert!(matches!(incoming.write(0, b"too long").await, Err(FolderError::Mismatch(_))));
        incoming.write(0, b"wrong").await.unwrap();
        assert!(matches!(incoming.finish().await, Err(FolderError::Mismatch(_))));
        assert!(!folder.contains(&blob));
        assert_eq!(folder.received(&blob), 0);
    }

    #[tokio::test]
    async fn a_second_writer_waits_and_finds_the_work_done() {
        let (_root, folder) = folder();
        let blob = Blob::of(b"once");
        let mut first = folder.receive(&blob).await.unwrap().unwrap();
        let finish = async {
            first.write(0, b"once").await.unwrap();
            first.finish().await.unwrap();
        };
        let (second, ()) = tokio::join!(biased; folder.receive(&blob), finish);
        assert!(second.unwrap().is_none());
        assert_eq!(folder.read(&blob).unwrap(), b"once");
    }

    #[test]
    fn damage_on_disk_is_noticed_on_reading() {
        let (_root, folder) = folder();
        let blob = folder.put(b"sound").unwrap();
        fs::write(folder.path(&blob), b"wound").unwrap();
        assert!(matches!(folder.read(&blob), Err(FolderError::Mismatch(_))));
        assert!(!folder.contains(&blob));
    }
}
