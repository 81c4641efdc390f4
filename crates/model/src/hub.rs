//! Downloads from the Hugging Face hub into the cache that its own tools use, so neither fetches a
//! file twice.

use std::path::{Path, PathBuf};
use std::{env, fs};

use coord_download::{DownloadError, Http, Progress};
use serde::Deserialize;

use crate::files::{Chosen, is_text, list};
use crate::{ModelError, ModelFiles};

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
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            fs::read_to_string(variable("HF_TOKEN_PATH").map_or_else(|| home.join("token"), PathBuf::from))
                .ok()
        });
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: variable("HF_HUB_CACHE")
                .or_else(|| variable("HUGGINGFACE_HUB_CACHE"))
                .map_or_else(|| home.join("hub"), PathBuf::from),
            offline: variable("HF_HUB_OFFLINE").is_some_and(is_on),
            http: Http::new(token.map(|token| token.trim().to_owned())),
        }
    }

    /// The files that `choose` picks, with their commit, as `revision` is now or, without a network,
    /// as it was last downloaded. `vet` sees them when only the configs are there.
    pub fn fetch(
        &self,
        id: &str,
        revision: &str,
        choose: impl Fn(&[String]) -> Result<Chosen, ModelError>,
        vet: impl Fn(&ModelFiles) -> Result<(), ModelError>,
        progress: Progress<'_>,
    ) -> Result<(ModelFiles, String), ModelError> {
        if revision
            .split('/')
            .any(|part| part.is_empty() || part == ".." || part.contains(['?', '#', '\\', ' ']))
        {
            return Err(ModelError::file("revision", "write a branch, a tag or a commit"));
        }
        let repository = self.cache.join(format!("models--{}", id.replace('/', "--")));
        let reference = repository.join("refs").join(revision);
        let cached = || {
            let commit = fs::read_to_string(&reference).unwrap_or(revision.into()).trim().to_owned();
            let snapshot = repository.join("snapshots").join(&commit);
            Some((ModelFiles::under(&snapshot, &choose(&list(&snapshot)).ok()?), commit))
        };
        if self.offline {
            return cached().ok_or_else(|| ModelError::Offline(id.to_owned()));
        }
        let refused = |error| match error {
            DownloadError::Status { status: status @ (401 | 403 | 404), .. } => {
                ModelError::NotOnHub { id: id.to_owned(), status }
            }
            other => other.into(),
        };
        let url =
            format!("{}/api/models/{id}/revision/{}?blobs=true", self.endpoint, revision.replace('/', "%2F"));
        let answer = match self.http.text(&url) {
            Err(error @ DownloadError::Network { .. }) => return cached().ok_or(error.into()),
            answer => answer.map_err(refused)?,
        };
        let listing = serde_json::from_str::<Listing>(&answer).ok().filter(|listing| is_commit(&listing.sha));
        let Listing { sha, siblings } = listing.ok_or_else(|| ModelError::HubAnswer(id.to_owned()))?;

        let chosen = choose(&Vec::from_iter(siblings.iter().map(|entry| entry.rfilename.clone())))?;
        let snapshot = repository.join("snapshots").join(&sha);
        let files = ModelFiles::under(&snapshot, &chosen);
        for (usual, file) in &chosen {
            if !is_text(usual) {
                vet(&files)?;
            }
            let large =
                siblings.iter().find(|entry| entry.rfilename == *file).and_then(|entry| entry.lfs.as_ref());
            let url = format!("{}/{id}/resolve/{sha}/{file}", self.endpoint);
            self.http
                .file(&url, &snapshot.join(file), large.map(|large| &*large.sha256), progress)
                .map_err(refused)?;
        }
        if revision != sha {
            fs::create_dir_all(reference.parent().unwrap_or(&repository))
                .and_then(|()| fs::write(&reference, &sha))
                .map_err(|cause| DownloadError::Disk { path: reference, cause })?;
        }
        Ok((files, sha))
    }
}

/// For a file in the hub's cache: `OWNER/MODEL/resolve/COMMIT/FILE`.
pub fn place_on_hub(path: &Path) -> Option<String> {
    let parts: Option<Vec<_>> =
        path.strip_prefix(Hub::from_environment().cache).ok()?.iter().map(|part| part.to_str()).collect();
    let [repository, "snapshots", commit, file @ ..] = &parts?[..] else { return None };
    let (owner, model) = repository.strip_prefix("models--")?.split_once("--")?;
    Some(format!("{owner}/{model}/resolve/{commit}/{}", file.join("/")))
}

/// `place` comes from another machine, so it may name nothing but a file of a model.
pub fn download_from_hub(
    place: &str,
    to: &Path,
    sha256: &str,
    progress: Progress<'_>,
) -> Result<(), ModelError> {
    let (hub, parts) = (Hub::from_environment(), Vec::from_iter(place.split('/')));
    let is_plain = |part: &&str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match parts[..] {
        _ if hub.offline => Err(ModelError::file("hub", "HF_HUB_OFFLINE is set")),
        [_, _, "resolve", commit, _, ..] if is_commit(commit) && parts.iter().all(is_plain) => {
            Ok(hub.http.file(&format!("{}/{place}", hub.endpoint), to, Some(sha256), progress)?)
        }
        _ => Err(ModelError::file("place on the hub", "it is not that of a model's file")),
    }
}

fn is_commit(sha: &str) -> bool {
    !sha.is_empty() && sha.chars().all(|c| c.is_ascii_hexdigit())
}
