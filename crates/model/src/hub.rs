//! Downloads models from the Hugging Face hub into `huggingface_hub`'s cache, so that each can use the
//! other's snapshots.
//!
//! The `hf-hub` crate does not serve here. No version up to 1.0 checks a plain HTTP download's SHA-256.
//! Version 1.0 does not resume one either, and brings 50 more crates; 0.4 and 0.5 set no timeouts, and
//! corrupt a resumed file when a mirror ignores `Range`.

use std::path::{Path, PathBuf};
use std::{env, fs};

use coord_download::{DownloadError, Http, Progress};
use serde::Deserialize;

use crate::files::{SelectedFiles, is_config_file, list};
use crate::{ModelError, ModelFiles};

/// The hub's response to `/api/models/ID/revision/REVISION`.
#[derive(Deserialize)]
struct ModelInfo {
    /// The commit that the revision resolves to.
    sha: String,
    siblings: Vec<RepoFile>,
}

#[derive(Deserialize)]
struct RepoFile {
    rfilename: String,
    /// Only files stored with Git LFS have a published SHA-256.
    lfs: Option<LfsInfo>,
}

#[derive(Deserialize)]
struct LfsInfo {
    sha256: String,
}

pub(crate) struct Hub {
    endpoint: String,
    cache: PathBuf,
    offline: bool,
    http: Http,
}

/// An empty variable counts as unset.
fn env_var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Hub {
    pub fn from_environment() -> Self {
        let default_home = || dirs::cache_dir().unwrap_or_else(env::temp_dir).join("huggingface");
        let home = env_var("HF_HOME").map_or_else(default_home, PathBuf::from);
        let token = env_var("HF_TOKEN").or_else(|| env_var("HUGGING_FACE_HUB_TOKEN")).or_else(|| {
            fs::read_to_string(env_var("HF_TOKEN_PATH").map_or_else(|| home.join("token"), PathBuf::from))
                .ok()
        });
        let endpoint = env_var("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into());
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        Self {
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            cache: env_var("HF_HUB_CACHE")
                .or_else(|| env_var("HUGGINGFACE_HUB_CACHE"))
                .map_or_else(|| home.join("hub"), PathBuf::from),
            offline: env_var("HF_HUB_OFFLINE").is_some_and(is_on),
            http: Http::new(token.map(|token| token.trim().to_owned())),
        }
    }

    /// Downloads the files that `choose` picks from `revision`, and returns them with their commit. Without
    /// a network it returns the last download. `validate` runs after the configs and before the weights.
    pub fn fetch(
        &self,
        id: &str,
        revision: &str,
        choose: impl Fn(&[String]) -> Result<SelectedFiles, ModelError>,
        validate: impl Fn(&ModelFiles) -> Result<(), ModelError>,
        progress: Progress<'_>,
    ) -> Result<(ModelFiles, String), ModelError> {
        if revision
            .split('/')
            .any(|part| part.is_empty() || part == ".." || part.contains(['?', '#', '\\', ' ']))
        {
            return Err(ModelError::file("revision", "write a branch, a tag or a commit"));
        }
        let repository = self.cache.join(format!("models--{}", id.replace('/', "--")));
        let ref_file = repository.join("refs").join(revision);
        let cached = || {
            let commit = fs::read_to_string(&ref_file).unwrap_or(revision.into()).trim().to_owned();
            let snapshot = repository.join("snapshots").join(&commit);
            Some((ModelFiles::under(&snapshot, &choose(&list(&snapshot)).ok()?), commit))
        };
        if self.offline {
            return cached().ok_or_else(|| ModelError::Offline(id.to_owned()));
        }
        let explain_refusal = |error| match error {
            DownloadError::Status { status: status @ (401 | 403 | 404), .. } => {
                ModelError::NotOnHub { id: id.to_owned(), status }
            }
            other => other.into(),
        };
        let url =
            format!("{}/api/models/{id}/revision/{}?blobs=true", self.endpoint, revision.replace('/', "%2F"));
        let response = match self.http.text(&url) {
            Err(error @ (DownloadError::Network { .. } | DownloadError::Busy { .. })) => {
                return cached().ok_or(error.into());
            }
            response => response.map_err(explain_refusal)?,
        };
        let info = serde_json::from_str::<ModelInfo>(&response).ok().filter(|info| is_commit(&info.sha));
        let ModelInfo { sha, siblings } = info.ok_or_else(|| ModelError::HubAnswer(id.to_owned()))?;

        let chosen = choose(&Vec::from_iter(siblings.iter().map(|entry| entry.rfilename.clone())))?;
        let snapshot = repository.join("snapshots").join(&sha);
        let files = ModelFiles::under(&snapshot, &chosen);
        for (standard_name, file) in &chosen {
            if !is_config_file(standard_name) {
                validate(&files)?;
            }
            let lfs =
                siblings.iter().find(|entry| entry.rfilename == *file).and_then(|entry| entry.lfs.as_ref());
            let url = format!("{}/{id}/resolve/{sha}/{file}", self.endpoint);
            self.http
                .file(&url, &snapshot.join(file), lfs.map(|lfs| &*lfs.sha256), progress)
                .map_err(explain_refusal)?;
        }
        if revision != sha {
            fs::create_dir_all(ref_file.parent().unwrap_or(&repository))
                .and_then(|()| fs::write(&ref_file, &sha))
                .map_err(|cause| DownloadError::Disk { path: ref_file, cause })?;
        }
        Ok((files, sha))
    }
}

/// The URL path `OWNER/MODEL/resolve/COMMIT/FILE` of a local file, if it lies in the hub's cache.
pub fn place_on_hub(path: &Path) -> Option<String> {
    let parts: Option<Vec<_>> =
        path.strip_prefix(Hub::from_environment().cache).ok()?.iter().map(|part| part.to_str()).collect();
    let [repository, "snapshots", commit, file @ ..] = &parts?[..] else { return None };
    let (owner, model) = repository.strip_prefix("models--")?.split_once("--")?;
    Some(format!("{owner}/{model}/resolve/{commit}/{}", file.join("/")))
}

/// Downloads one file by the path that `place_on_hub` gave. `hub_path` comes from another machine, so
/// anything but a model's file at a commit is refused.
pub fn download_from_hub(
    hub_path: &str,
    destination: &Path,
    sha256: &str,
    progress: Progress<'_>,
) -> Result<(), ModelError> {
    let (hub, parts) = (Hub::from_environment(), Vec::from_iter(hub_path.split('/')));
    let is_plain = |part: &&str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    match parts[..] {
        _ if hub.offline => Err(ModelError::Offline(hub_path.to_owned())),
        [_, _, "resolve", commit, _, ..] if is_commit(commit) && parts.iter().all(is_plain) => {
            Ok(hub.http.file(&format!("{}/{hub_path}", hub.endpoint), destination, Some(sha256), progress)?)
        }
        _ => Err(ModelError::BadHubPath),
    }
}

fn is_commit(sha: &str) -> bool {
    !sha.is_empty() && sha.chars().all(|c| c.is_ascii_hexdigit())
}
