//! Links, locks, and files that another program has open. The standard library handles long and UNC paths.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use backon::{BlockingRetryable, ExponentialBuilder};
use windows::Win32::Foundation::{ERROR_ACCESS_DENIED, ERROR_LOCK_VIOLATION, ERROR_SHARING_VIOLATION};
use windows::Win32::Storage::FileSystem::{
    FILE_READ_ATTRIBUTES, FILE_WRITE_ATTRIBUTES, GetFileInformationByHandle, LOCK_FILE_FLAGS,
    LOCKFILE_EXCLUSIVE_LOCK, LOCKFILE_FAIL_IMMEDIATELY, LockFileEx,
};
use windows::Win32::System::IO::OVERLAPPED;

use super::{handle, io_error};

/// Virus scanners and the search indexer open each new file for a moment. The waits add up to 2.5 s.
const BACKOFF: ExponentialBuilder =
    ExponentialBuilder::new().with_min_delay(Duration::from_millis(10)).with_max_times(8);

fn retry_while_open(change: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let codes = [ERROR_ACCESS_DENIED, ERROR_SHARING_VIOLATION].map(|code| Some(code.0 as i32));
    let is_open = |error: &io::Error| codes.contains(&error.raw_os_error());
    change.retry(BACKOFF).when(is_open).call().map_err(|error| match is_open(&error) {
        true => io::Error::new(error.kind(), format!("{error}; close any program that has the file open")),
        false => error,
    })
}

/// RAM disks and some cloud drives cannot give a file's final path. There, links stay unresolved.
pub fn resolve(path: impl AsRef<Path>) -> io::Result<PathBuf> {
    fs::canonicalize(&path).or_else(|_| fs::metadata(&path).and_then(|_| std::path::absolute(&path)))
}

pub fn replace(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    retry_while_open(|| fs::rename(&from, &to))
}

pub fn remove_file(path: impl AsRef<Path>) -> io::Result<()> {
    retry_while_open(|| fs::remove_file(&path))
}

/// A symbolic link takes a privilege, so this is a hard link. It fails between two drives, and on FAT.
pub fn link(target: impl AsRef<Path>, link: impl AsRef<Path>) -> io::Result<()> {
    fs::hard_link(link.as_ref().with_file_name("").join(target), link)
}

/// A copy keeps its original's modification time, but not its creation time.
pub fn last_change(file: &Metadata) -> io::Result<SystemTime> {
    Ok(file.modified()?.max(file.created()?))
}

pub fn touch_unless_link(path: &Path) -> io::Result<()> {
    let file = OpenOptions::new().access_mode((FILE_READ_ATTRIBUTES | FILE_WRITE_ATTRIBUTES).0).open(path)?;
    let mut information = Default::default();
    // SAFETY: the file is open, and the structure outlives the call.
    unsafe { GetFileInformationByHandle(handle(&file), &mut information) }.map_err(io_error)?;
    if information.nNumberOfLinks > 1 { Ok(()) } else { file.set_modified(SystemTime::now()) }
}

/// Windows forbids reading the bytes that are locked, so this locks one far beyond the file's end.
fn lock_last_byte(file: &File, flags: LOCK_FILE_FLAGS) -> io::Result<()> {
    let mut position = OVERLAPPED::default();
    position.Anonymous.Anonymous.OffsetHigh = i32::MAX as u32;
    // SAFETY: the file is open for synchronous calls, so `position` is not used after this one.
    unsafe { LockFileEx(handle(file), LOCKFILE_EXCLUSIVE_LOCK | flags, None, 1, 0, &mut position) }
        .map_err(io_error)
}

pub fn lock_advisory(file: &File) -> io::Result<()> {
    lock_last_byte(file, LOCK_FILE_FLAGS::default())
}

pub fn try_lock_advisory(file: &File) -> Result<(), TryLockError> {
    lock_last_byte(file, LOCKFILE_FAIL_IMMEDIATELY).map_err(|error| match error.raw_os_error() {
        Some(code) if code == ERROR_LOCK_VIOLATION.0 as i32 => TryLockError::WouldBlock,
        _ => TryLockError::Error(error),
    })
}
