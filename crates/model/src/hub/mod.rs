//! Downloads models from the Hugging Face hub into `huggingface_hub`'s cache, so that each can use the
//! other's snapshots.
//!
//! The `hf-hub` crate does not serve here. No version up to 1.0 checks a plain HTTP download's SHA-256.
//! Version 1.0 does not resume one either, and brings 50 more crates; 0.4 and 0.5 set no timeouts, and
//! corrupt a resumed file when a mirror ignores `Range`.

mod address;
mod cache;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

pub(crate) use address::HubAddress;
use address::{encode, is_hex, parse_file_path};
use cache::Repository;
use coord_download::{DownloadError, Http, Progress};
use serde::Deserialize;

use crate::files::{SelectedFiles, is_config_file, list};
use crate::stored::{MAX_HEADER_BYTES, gguf};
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

#[derive(Clone, Deserialize)]
struct LfsInfo {
    sha256: String,
    size: Option<u64>,
}

/// Enough for the header of every Stable Diffusion file, so that one request is the rule.
const FIRST_BYTES: u64 = 512 << 10;
const GGUF_HEADER_BYTES: u64 = 16 << 20;

/// A weight file as the hub lists it.
#[derive(Clone, Debug)]
pub struct Published {
    pub sha256: String,
    pub size: u64,
    /// `OWNER/MODEL/resolve/COMMIT/FILE`.
    pub hub_path: String,
    /// Only the header is on this machine, in a file whose tensors read as zeros.
    pub is_header_only: bool,
}

#[derive(Default)]
pub(crate) struct Fetched {
    pub files: ModelFiles,
    pub commit: Option<String>,
    /// By the files' standard names.
    pub published: BTreeMap<String, Published>,
    pub warning: Option<String>,
}

pub(crate) struct Hub {
    endpoint: String,
    cache: PathBuf,
    offline: bool,
    token: Option<String>,
    /// The largest file that is downloaded whole, in bytes.
    pub size_limit: u64,
}

/// An empty variable counts as unset.
fn env_var(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

impl Hub {
    pub fn from_environment() -> Self {
        // `huggingface_hub` uses this folder on Windows too, and other programs' downloads are found there.
        let cache = || {
            env::var_os("XDG_CACHE_HOME")
                .map(PathBuf::from)
                .filter(|path| path.is_absolute())
                .or(dirs::home_dir().map(|home| home.join(".cache")))
        };
        let default_home = || cache().unwrap_or_else(env::temp_dir).join("huggingface");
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
            token: token.map(|token| token.trim().to_owned()),
            size_limit: u64::MAX,
        }
    }

    pub fn with_access(self, access: HubAccess) -> Self {
        Self { token: self.token.filter(|_| access == HubAccess::OwnToken), ..self }
    }

    /// Downloads the files that `choose` picks from `revision`. If the hub does not list them, it returns the last
    /// download. `validate` runs after the configs and before the weights. With a `header_folder`, a safetensors
    /// or GGUF file that is not cached is not downloaded either, and a sparse file with its header is put there.
    pub fn fetch(
        &self,
        (id, revision): (&str, &str),
        choose: impl Fn(&[String]) -> Result<SelectedFiles, ModelError>,
        validate: impl Fn(&ModelFiles) -> Result<(), ModelError>,
        header_folder: Option<&Path>,
        progress: Progress<'_>,
    ) -> Result<Fetched, ModelError> {
        if revision
            .split('/')
            .any(|part| part.is_empty() || part == ".." || part.contains(['?', '#', '%', '\\', ' ']))
        {
            return Err(ModelError::file("revision", "write a branch, a tag or a commit"));
        }
        let (repository, http) = (
            Repository::new(&self.cache, id),
            Http::new(self.token.clone()).with_size_limit(self.size_limit),
        );
        let commit = repository.commit_of(revision);
        let snapshot = repository.snapshot(&commit);
        let cached = choose(&list(&snapshot)).ok().map(|chosen| Fetched {
            files: ModelFiles::under(&snapshot, &chosen),
            commit: Some(commit),
            ..Default::default()
        });
        if self.offline {
            return cached.ok_or_else(|| ModelError::Offline(id.to_owned()));
        }
        let explain_refusal = |error| match error {
            DownloadError::Status { status: status @ (401 | 403 | 404), .. } => {
                ModelError::NotOnHub { id: id.to_owned(), status }
            }
            other => other.into(),
        };
        let url =
            format!("{}/api/models/{id}/revision/{}?blobs=true", self.endpoint, revision.replace('/', "%2F"));
        let response = match cached {
            None => http.text(&url).map_err(explain_refusal)?,
            Some(cached) => match http.text_without_retry(&url) {
                Ok(response) => response,
                Err(DownloadError::Status { status, .. }) => {
                    let warning = format!(
                        "the hub answers for `{id}` with HTTP {status}, so the last download is used"
                    );
                    return Ok(Fetched { warning: Some(warning), ..cached });
                }
                Err(_) => return Ok(cached),
            },
        };
        let info = serde_json::from_str::<ModelInfo>(&response).ok().filter(|info| is_hex(&info.sha));
        let ModelInfo { sha, siblings } = info.ok_or_else(|| ModelError::HubAnswer(id.to_owned()))?;

        // The hub lists a gated model's files to anyone, and refuses only to send them.
        let explain_refusal = |error| match explain_refusal(error) {
            ModelError::NotOnHub { id, status: status @ (401 | 403) } => ModelError::Gated { id, status },
            other => other,
        };
        let chosen = choose(&Vec::from_iter(siblings.iter().map(|entry| entry.rfilename.clone())))?;
        let snapshot = repository.snapshot(&sha);
        let mut fetched = Fetched { files: ModelFiles::under(&snapshot, &chosen), ..Default::default() };
        for (standard_name, file) in &chosen {
            if !is_config_file(standard_name) {
                validate(&fetched.files)?;
            }
            let hub_path = format!("{id}/resolve/{sha}/{file}");
            let (url, path) = (format!("{}/{}", self.endpoint, encode(&hub_path)), snapshot.join(file));
            let listed =
                siblings.iter().find(|entry| entry.rfilename == *file).and_then(|entry| entry.lfs.clone());
            let is_weights = !is_config_file(standard_name) && !file.ends_with(".yaml");
            let listed = listed.or_else(|| is_weights.then(|| lfs_from_headers(&http, &url))?);
            let Some(LfsInfo { sha256, size }) =
                listed.as_ref().filter(|lfs| lfs.sha256.len() == 64 && is_hex(&lfs.sha256))
            else {
                http.file(&url, &path, None, progress).map_err(explain_refusal)?;
                continue;
            };
            let is_cached = repository.reuse(sha256, file, &path)?;
            let header = header_folder.zip(*size).filter(|_| !is_cached && has_header(file));
            if let Some((folder, size)) = header {
                let sparse = folder.join(sha256);
                write_header(&http, &url, &sparse, size).map_err(explain_refusal)?;
                fetched.files.0.insert(standard_name.clone(), sparse);
            } else if !is_cached {
                if size.is_some_and(|size| size > self.size_limit) {
                    return Err(ModelError::NoHeader(file.clone()));
                }
                http.file(&url, &repository.blob(sha256), Some(sha256), progress).map_err(explain_refusal)?;
                repository.link(sha256, &path)?;
            }
            let published = |size| Published {
                sha256: sha256.to_lowercase(),
                size,
                hub_path,
                is_header_only: header.is_some(),
            };
            fetched.published.extend(size.map(published).map(|published| (standard_name.clone(), published)));
        }
        // A snapshot without its weights must not replace a whole one as the last download.
        let has_weights = header_folder.is_none() || !fetched.published.is_empty();
        if revision != sha && has_weights && fetched.published.values().all(|file| !file.is_header_only) {
            repository.set_commit(revision, &sha)?;
        }
        Ok(Fetched { commit: Some(sha), ..fetched })
    }
}

/// Mirrors may list only the files' names. A large file's ETag is its SHA-256, as `huggingface_hub` relies on.
fn lfs_from_headers(http: &Http, url: &str) -> Option<LfsInfo> {
    let (sha256, size) =
        match http.headers(url, ["x-linked-etag", "x-linked-size", "etag", "content-length", "location"])? {
            [Some(etag), size, ..] | [None, _, Some(etag), size, None] => (etag, size),
            _ => return None,
        };
    Some(LfsInfo {
        sha256: sha256.trim_start_matches("W/").trim_matches('"').into(),
        size: size?.parse().ok(),
    })
}

pub(crate) fn has_header(file: &str) -> bool {
    file.ends_with(".safetensors") || file.ends_with(".gguf")
}

fn write_header(http: &Http, url: &str, path: &Path, size: u64) -> Result<(), DownloadError> {
    let mut bytes = http.first_bytes(url, FIRST_BYTES.min(size))?;
    let length = match bytes.first_chunk::<8>() {
        // A GGUF file does not give its header's length. With a vocabulary it is about 6 MB.
        Some([b'G', b'G', b'U', b'F', ..]) if gguf::index(&bytes[..], size, path.into()).is_ok() => 0,
        Some([b'G', b'G', b'U', b'F', ..]) => GGUF_HEADER_BYTES.min(size),
        // A safetensors file begins with the length of its JSON header.
        Some(&length) => u64::from_le_bytes(length).min(MAX_HEADER_BYTES) + 8,
        None => 0,
    };
    if length > bytes.len() as u64 {
        bytes = http.first_bytes(url, length)?;
    }
    let written =
        fs::File::create(path).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.set_len(size)));
    written.map_err(|cause| DownloadError::Disk { path: path.into(), cause })
}

/// The URL path `OWNER/MODEL/resolve/COMMIT/FILE` of a local file, if it lies in the hub's cache.
pub fn place_on_hub(path: &Path) -> Option<String> {
    let parts: Option<Vec<_>> =
        path.strip_prefix(Hub::from_environment().cache).ok()?.iter().map(|part| part.to_str()).collect();
    let [repository, "snapshots", commit, file @ ..] = &parts?[..] else { return None };
    let (owner, model) = repository.strip_prefix("models--")?.split_once("--")?;
    Some(format!("{owner}/{model}/resolve/{commit}/{}", file.join("/")))
}

/// This machine's own download of the file at `hub_path`, unverified.
pub fn cached_hub_file(hub_path: &str) -> Option<PathBuf> {
    let (id, commit, file) = parse_file_path(hub_path)?;
    Some(Repository::new(&Hub::from_environment().cache, &id).snapshot(commit).join(file))
        .filter(|path| path.is_file())
}

/// Whether a download may use this machine's `HF_TOKEN`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum HubAccess {
    #[default]
    OwnToken,
    Anonymous,
}

/// Downloads one file by the path that `place_on_hub` gave. `hub_path` comes from another machine, so
/// anything but a model's file at a commit is refused.
pub fn download_from_hub(
    hub_path: &str,
    destination: &Path,
    (sha256, size): (&str, u64),
    access: HubAccess,
    progress: Progress<'_>,
) -> Result<(), ModelError> {
    let hub = Hub::from_environment().with_access(access);
    parse_file_path(hub_path).ok_or(ModelError::BadHubPath)?;
    if hub.offline {
        return Err(ModelError::Offline(hub_path.to_owned()));
    }
    let http = Http::new(hub.token).with_size_limit(size);
    Ok(http.file(&format!("{}/{}", hub.endpoint, encode(hub_path)), destination, Some(sha256), progress)?)
}
