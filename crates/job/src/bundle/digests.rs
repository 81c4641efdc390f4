//! Caches the hashes of model files, which take seconds to compute and seldom change.

use std::collections::HashMap;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use coord_blobs::{Blob, Digest};

const WORTH_BYTES: u64 = 1 << 20;
/// A younger file is not cached, since it could change again within the resolution of the file system's
/// timestamps. This is above that resolution on any file system.
const SETTLED: Duration = Duration::from_secs(3);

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

    pub fn blob(&mut self, path: &Path) -> io::Result<Blob> {
        if let Some(&known) = self.in_memory.get(path) {
            return Ok(known);
        }
        let blob = blob_of(path, self.folder, SystemTime::now())?;
        self.in_memory.insert(path.to_owned(), blob);
        Ok(blob)
    }
}

fn blob_of(path: &Path, notes: &Path, now: SystemTime) -> io::Result<Blob> {
    let about = fs::metadata(path)?;
    let changed = coord_platform::last_change(&about)?;
    let version = format!("{} {:?} {changed:?}", about.len(), about.modified()?);
    let note = notes.join(Digest::of(fs::canonicalize(path)?.as_os_str().as_encoded_bytes()).to_string());
    let noted = fs::read(&note).ok().and_then(|text| serde_json::from_slice::<(String, Blob)>(&text).ok());
    if let Some((_, blob)) = noted.filter(|(of, _)| *of == version) {
        return Ok(blob);
    }
    let blob = Blob::of_file(path)?;
    if blob.size >= WORTH_BYTES && now.duration_since(changed).is_ok_and(|age| age > SETTLED) {
        let text = serde_json::to_vec(&(version, blob))?;
        let _ = fs::create_dir_all(notes).and_then(|()| fs::write(note, text));
    }
    Ok(blob)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_remembered_only_while_its_file_stays_as_it_is() {
        let folder = tempfile::tempdir().unwrap();
        let (path, notes) = (folder.path().join("model"), folder.path().join("notes"));
        let [first, second] = [1, 2].map(|byte| vec![byte; WORTH_BYTES as usize]);
        let later = || blob_of(&path, &notes, SystemTime::now() + 2 * SETTLED).unwrap();
        fs::write(&path, &first).unwrap();
        let about = fs::metadata(&path).unwrap();
        assert_eq!(blob_of(&path, &notes, about.modified().unwrap()).unwrap(), Blob::of(&first));
        assert!(!notes.exists());

        assert_eq!(later(), Blob::of(&first));
        let note = fs::read_dir(&notes).unwrap().next().unwrap().unwrap().path();
        let [real, marked] = [&first[..], b"marked"].map(|bytes| Digest::of(bytes).to_string());
        fs::write(&note, fs::read_to_string(&note).unwrap().replace(&real, &marked)).unwrap();
        assert_eq!(later().sha256.to_string(), marked);

        // Like `cp -p`, this keeps the size and the modification time.
        let changed = |about| coord_platform::last_change(&about).unwrap();
        while changed(fs::metadata(&path).unwrap()) == changed(about.clone()) {
            fs::write(&path, &second).unwrap();
            fs::File::open(&path).unwrap().set_modified(about.modified().unwrap()).unwrap();
        }
        assert_eq!(later(), Blob::of(&second));
        fs::write(&note, "[\"torn").unwrap();
        assert_eq!(later(), Blob::of(&second));
    }
}
