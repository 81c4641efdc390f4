//! Downloads from the Hugging Face hub into the cache that its own tools use, so neither fetches a
//! file twice.

use std::path::{Path, PathBuf};
use std::{env, fs};

use coord_download::{DownloadError, Http, Progress};
use serde::Deserialize;

use crate::files::{Prefer, select};
use crate::{Architecture, ModelError, ModelFiles};

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    rfilename: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    sha256: String,
}

pub(crate) struct Hub {
    endpoint: String,
    cache: PathBuf,
    offline: bool,
    http: Http,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Hub {
    pub fn from_environment() -> Self {
        let default_home = || dirs::cache_dir().unwrap_or_else(env::temp_dir).join("huggingface");
        let home = variable("HF_HOME").map_or_else(default_home, PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(home.join("token")).ok());
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: variable("HF_HUB_CACHE").map_or_else(|| home.join("hub"), PathBuf::from),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            http: Http::new(token.map(|token| token.trim().to_owned())),
        }
    }

    /// The model as its main branch is now or, without a network, as it was last downloaded.
    pub fn fetch(&self, id: &str, progress: Progress<'_>) -> Result<ModelFiles, ModelError> {
        let repository = self.cache.join(format!("models--{}", id.replace('/', "--")));
        if self.offline {
            return cached(&repository).ok_or_else(|| ModelError::Offline(id.to_owned()));
        }
        let refused = |error| match error {
            DownloadError::Status { status: status @ (401 | 403 | 404), .. } => {
                ModelError::NotOnHub { id: id.to_owned(), status }
            }
            other => other.into(),
        };
        let answer =
            match self.http.text(&format!("{}/api/models/{id}/revision/main?blobs=true", self.endpoint)) {
                Err(error @ DownloadError::Network { .. }) => return cached(&repository).ok_or(error.into()),
                answer => answer.map_err(refused)?,
            };
        let listing = serde_json::from_str::<Listing>(&answer).ok().filter(|listing| is_commit(&listing.sha));
        let listing = listing.ok_or_else(|| ModelError::HubAnswer(id.to_owned()))?;

        let entry = |file: &str| listing.siblings.iter().find(|entry| entry.rfilename == file);
        // Half the download, and what mixed-precision training would round to anyway.
        let chosen = select(|file| entry(file).is_some(), Prefer::Fp16)?;
        let snapshot = repository.join("snapshots").join(&listing.sha);
        let files = ModelFiles::under(&snapshot, &chosen);
        for (_, file) in &chosen {
            if file.ends_with(".safetensors") {
                // Refuse a model that cannot be trained before downloading gigabytes of it.
                Architecture::read(&files)?;
            }
            let url = format!("{}/{id}/resolve/{}/{file}", self.endpoint, listing.sha);
            let sha256 = entry(file).and_then(|entry| entry.lfs.as_ref()).map(|large| large.sha256.as_str());
            self.http.file(&url, &snapshot.join(file), sha256, progress).map_err(refused)?;
        }
        let refs = repository.join("refs");
        fs::create_dir_all(&refs)
            .and_then(|()| fs::write(refs.join("main"), &listing.sha))
            .map_err(|cause| DownloadError::Disk { path: refs, cause })?;
        Ok(files)
    }
}

fn is_commit(sha: &str) -> bool {
    !sha.is_empty() && sha.chars().all(|c| c.is_ascii_hexdigit())
}

fn cached(repository: &Path) -> Option<ModelFiles> {
    let commit = fs::read_to_string(repository.join("refs/main")).ok()?;
    let snapshot = repository.join("snapshots").join(commit.trim());
    let chosen = select(|file| snapshot.join(file).is_file(), Prefer::Fp16).ok()?;
    Some(ModelFiles::under(&snapshot, &chosen))
}
