//! Receives a draft's files in chunks, so that an interrupted upload goes on where it broke, and unpacks zips.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::Arc;

use coord_blobs::{Blob, Digest, Keeper};
use coord_job::FOLDER_INDEX;
use coord_job::dataset::{self, ArchiveError};
use coord_proto::printable;
use serde::Deserialize;
use tonic::Status;

use super::{Draft, blocking};
use crate::cluster::Cluster;
use crate::status::{internal, invalid};
use crate::store::{Batch, DraftFile};

pub const CHUNK_BYTES: usize = 4 << 20;
const MAX_FILES: usize = 100_000;
/// In bytes. File systems take names of 255.
const MAX_NAME: usize = 255;
const MAX_PATH: usize = 1000;
const THUMBNAIL_SIDE: u32 = 384;
/// No photo is larger, and a file must be in memory to be decoded.
const MAX_IMAGE_BYTES: u64 = 512 << 20;

/// Where a request's bytes belong.
#[derive(Deserialize)]
pub struct Chunk {
    path: String,
    /// The whole file's size.
    size: u64,
    /// The file's modification time, which tells it from another of the same name and size.
    version: String,
    offset: u64,
}

/// The path within the draft, or `None` for a file such as `.DS_Store`.
fn checked_path(name: &str) -> Result<Option<String>, Status> {
    let refuse = |problem: &str| {
        Status::invalid_argument(format!("the name {:.200} {problem}; rename the file", printable(name)))
    };
    let path = dataset::safe_path(name).map_err(|_| refuse("points outside the upload"))?;
    match &path {
        Some(path) if path.len() > MAX_PATH || path.split('/').any(|part| part.len() > MAX_NAME) => {
            Err(refuse("is too long"))
        }
        Some(path) if path.contains(char::is_control) => Err(refuse("has a control character")),
        _ => Ok(path),
    }
}

/// The paths, the files within those that are folders, and the caption files that belong to no other image.
pub(super) fn with_own_files(paths: Vec<String>, files: &BTreeMap<String, DraftFile>) -> Vec<String> {
    let is_caption =
        |path: &&String| [".txt", ".caption"].iter().any(|end| path.to_lowercase().ends_with(end));
    let with_captions = |path: String| {
        let stem = format!("{}.", path.rsplit_once('.').map_or(&path[..], |(stem, _)| stem));
        let alike =
            files.range(stem.clone()..).map(|(other, _)| other).take_while(|other| other.starts_with(&stem));
        let (captions, others): (Vec<_>, Vec<_>) = alike.partition(is_caption);
        let captions = captions.into_iter().filter(|_| others == [&path]).cloned();
        let folder = format!("{path}/");
        let within = files
            .range(folder.clone()..)
            .map(|(other, _)| other.clone())
            .take_while(|other| other.starts_with(&folder));
        Vec::from_iter(captions.chain(within).chain([path.clone()]))
    };
    paths.into_iter().flat_map(with_captions).collect()
}

/// The uploaded diffusers folders, and the weight files outside them.
pub(super) fn uploaded_models(files: &BTreeMap<String, DraftFile>) -> Vec<&str> {
    let folders =
        Vec::from_iter(files.keys().filter_map(|path| path.strip_suffix(FOLDER_INDEX)?.strip_suffix('/')));
    let is_single_file = |path: &&str| {
        [".safetensors", ".ckpt", ".gguf"].iter().any(|end| path.ends_with(end))
            && !folders.iter().any(|folder| Path::new(path).starts_with(folder))
    };
    files.keys().map(String::as_str).filter(is_single_file).chain(folders.iter().copied()).collect()
}

struct UnpackError(Status);

impl From<ArchiveError> for UnpackError {
    fn from(error: ArchiveError) -> Self {
        Self(match error {
            ArchiveError::NotAZip(_) => {
                Status::invalid_argument("it is not a whole zip; make it again, or add its images themselves")
            }
            other => invalid(other.into()),
        })
    }
}

/// Stores a file that has arrived whole. A zip's files go into a folder of its name, as when a job.toml names it.
fn store(cluster: &Cluster, file: &Path, path: String, size: u64) -> Result<Vec<(String, Blob)>, Status> {
    let (runtime, mut stored) = (tokio::runtime::Handle::current(), Vec::new());
    let put = |size, content: &mut dyn Read| {
        let blob = cluster.blobs.folder().put_with(size, |out| io::copy(content, out).map(drop))?;
        runtime.block_on(cluster.blobs.persist(&blob)).map(|()| blob)
    };
    let Some((stem, _)) =
        path.rsplit_once('.').filter(|(_, extension)| extension.eq_ignore_ascii_case("zip"))
    else {
        return Ok(vec![(path, put(size, &mut File::open(file)?)?)]);
    };
    let unpack = |name: &str, size, content: &mut dyn Read| {
        let Some(path) = checked_path(&format!("{stem}/{name}")).map_err(UnpackError)? else {
            return Ok(size);
        };
        if stored.len() == MAX_FILES {
            return Err(UnpackError(too_many()));
        }
        runtime.block_on(cluster.reserve(size)).map_err(UnpackError)?;
        let blob = put(size, content).map_err(|error| UnpackError(error.into()))?;
        stored.push((path, blob));
        Ok(blob.size)
    };
    dataset::for_each_member(file, unpack).map_err(|UnpackError(status)| status)?;
    Ok(stored)
}

fn too_many() -> Status {
    Status::resource_exhausted(format!(
        "a job in the browser has at most {MAX_FILES} files; use `coord submit` for more"
    ))
}

impl Draft {
    /// Returns how many of the file's bytes have arrived. The bytes are ignored unless they are the next ones.
    pub async fn receive(
        self: Arc<Self>,
        Chunk { path, size, version, offset }: Chunk,
        bytes: axum::body::Bytes,
    ) -> Result<u64, Status> {
        let Some(path) = checked_path(&path)? else { return Ok(size) };
        let (cluster, _guard) = (self.cluster().clone(), self.receiving.lock().await);
        // The blob folder deletes a `.partial` file that has been abandoned.
        let name = format!("upload-{}.partial", Digest::of(format!("{} {size} {version} {path}", self.id)));
        let partial = cluster.blobs.folder().root().join(name);
        let received = fs::metadata(&partial).map_or(0, |file| file.len());
        if offset != received && received < size {
            return Ok(received);
        }
        let bytes = bytes.slice(..bytes.len().min(size.saturating_sub(received) as usize));
        if received == 0 {
            cluster.reserve(size).await?;
        }
        let received = received + bytes.len() as u64;
        let write = move || {
            File::options().append(true).create(true).open(&partial)?.write_all(&bytes)?;
            let stored = (received >= size).then(|| store(&cluster, &partial, path, size));
            stored.iter().try_for_each(|_| coord_platform::remove_file(&partial))?;
            stored.transpose()
        };
        if let Some(stored) = blocking(write).await?? {
            self.add(stored).await?;
        }
        Ok(received)
    }

    async fn add(&self, stored: Vec<(String, Blob)>) -> Result<(), Status> {
        let mut content = self.content.lock().await;
        if content.files.len() + stored.len() > MAX_FILES {
            return Err(too_many());
        }
        // An image that is uploaded again keeps its edited caption.
        let file = |(path, blob): (String, Blob)| {
            let same = content.files.get(&path).filter(|old| old.blob == blob.into()).cloned();
            (path, Some(same.unwrap_or(DraftFile { blob: blob.into(), caption: None })))
        };
        let changes = stored.into_iter().map(file).collect();
        self.save(&mut content, changes, Batch::default()).await
    }

    pub(super) async fn read_image(&self, path: &str) -> Result<Vec<u8>, Status> {
        let blob = self.content.lock().await.files.get(path).and_then(|file| Blob::try_from(&file.blob).ok());
        let blob = blob
            .filter(|blob| blob.size <= MAX_IMAGE_BYTES)
            .ok_or_else(|| Status::not_found("there is no such image"))?;
        self.cluster().blobs.read(&blob).await.map_err(|error| internal(error.into()))
    }

    /// A small JPEG, since browsers cannot show every format, and thousands of whole photos would be slow.
    pub async fn thumbnail(&self, path: &str) -> Result<Vec<u8>, Status> {
        let _permit = self.drafts.thumbnails.acquire().await;
        let bytes = self.read_image(path).await?;
        blocking(move || coord_job::images::small_jpeg(&bytes, THUMBNAIL_SIDE))
            .await?
            .map_err(|error| invalid(error.into()))
    }
}
