/// An absolute path without links.
pub use std::fs::canonicalize as resolve;
pub use std::fs::remove_file;
/// Moves a file, over any other of the new name.
pub use std::fs::rename as replace;
use std::fs::{File, Metadata, OpenOptions, TryLockError};
use std::io;
/// Makes a second name for a file. The target may be relative to the link's folder.
pub use std::os::unix::fs::symlink as link;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// Creates a new file that only its owner may read.
pub fn create_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)
}

/// The file's ctime, which no program can set back.
pub fn last_change(file: &Metadata) -> io::Result<SystemTime> {
    let since = Duration::new(file.ctime().try_into().unwrap_or_default(), file.ctime_nsec() as u32);
    SystemTime::UNIX_EPOCH.checked_add(since).ok_or(io::ErrorKind::InvalidData.into())
}

/// Sets a file's modification time to now, unless it is a [`link`] to another file.
pub fn touch_unless_link(path: &Path) -> io::Result<()> {
    if path.is_symlink() { Ok(()) } else { File::open(path)?.set_modified(SystemTime::now()) }
}

/// Takes a lock that excludes others who ask for it, and does not keep anyone from reading the file.
pub fn lock_advisory(file: &File) -> io::Result<()> {
    file.lock()
}

pub fn try_lock_advisory(file: &File) -> Result<(), TryLockError> {
    file.try_lock()
}
