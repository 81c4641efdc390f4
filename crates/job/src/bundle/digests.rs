//! Caches the hashes of model files, which take seconds to compute and seldom change.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use coord_blobs::{Blob, Digest};

const MIN_CACHED_BYTES: u64 = 1 << 20;
/// A younger file is not cached, since it could change again within the resolution of the file system's
/// timestamps. This is above that resolution on any file system.
const MIN_AGE: Duration = Duration::from_secs(3);

pub struct DigestCache<'a> {
    /// Keeps hashes between runs. If it is lost or read-only, files are only hashed again.
    folder: &'a Path,
    /// The jobs of a sweep share their model.
    in_memory: HashMap<PathBuf, Blob>,
}

impl<'a> DigestCache<'a> {
    pub fn new(folder: &'a Path) -> Self {
        Self { folder, in_memory: HashMap::new() }
    }

    pub fn with_known(self, in_memory: HashMap<PathBuf, Blob>) -> Self {
        Self { in_memory, ..self }
    }

    pub fn blob(&mut self, path: &Path) -> io::Result<Blob> {
        if let Some(&known) = self.in_memory.get(path) {
            return Ok(known);
        }
        let blob = blob_of(path, self.folder, SystemTime::now())?;
        self.in_memory.insert(path.to_owned(), blob);
        Ok(blob)
    }
}

fn blob_of(path: &Path, cache: &Path, now: SystemTime) -> io::Result<Blob> {
    let metadata = fs::metadata(path)?;
    let changed = coord_platform::last_change(&metadata)?;
    let version = format!("{} {:?} {changed:?}", metadata.len(), metadata.modified()?);
    let entry =
        cache.join(Digest::of(coord_platform::resolve(path)?.as_os_str().as_encoded_bytes()).to_string());
    let cached = fs::read(&entry).ok().and_then(|text| serde_json::from_slice::<(String, Blob)>(&text).ok());
    if let Some((_, blob)) = cached.filter(|(of, _)| *of == version) {
        return Ok(blob);
    }
    let blob = Blob::of_file(path)?;
    if blob.size >= MIN_CACHED_BYTES && now.duration_since(changed).is_ok_and(|age| age > MIN_AGE) {
        let text = serde_json::to_vec(&(version, blob))?;
        let _ = fs::create_dir_all(cache).and_then(|()| fs::write(entry, text));
    }
    Ok(blob)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_remembered_only_while_its_file_stays_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let (path, cache) = (folder.path().join("model"), folder.path().join("notes"));
        let [first, second] = [1, 2].map(|byte| vec![byte; MIN_CACHED_BYTES as usize]);
        let later = || blob_of(&path, &cache, SystemTime::now() + 2 * MIN_AGE).unwrap();
        fs::write(&path, &first).unwrap();
        let metadata = fs::metadata(&path).unwrap();
        assert_eq!(blob_of(&path, &cache, metadata.modified().unwrap()).unwrap(), Blob::of(&first));
        assert!(!cache.exists());

        assert_eq!(later(), Blob::of(&first));
        let entry = fs::read_dir(&cache).unwrap().next().unwrap().unwrap().path();
        let [real, marked] = [&first[..], b"marked"].map(|bytes| Digest::of(bytes).to_string());
        fs::write(&entry, fs::read_to_string(&entry).unwrap().replace(&real, &marked)).unwrap();
        assert_eq!(later().sha256.to_string(), marked);

        // Like `cp -p`, this keeps the size and the modification time.
        let changed = |metadata| coord_platform::last_change(&metadata).unwrap();
        while changed(fs::metadata(&path).unwrap()) == changed(metadata.clone()) {
            fs::write(&path, &second).unwrap();
            fs::File::open(&path).unwrap().set_modified(metadata.modified().unwrap()).unwrap();
        }
        assert_eq!(later(), Blob::of(&second));
        fs::write(&entry, "[\"torn").unwrap();
        assert_eq!(later(), Blob::of(&second));
    }
}
