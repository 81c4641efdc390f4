//! Sends a job's manifest and files to the coordinator.

use coord_blobs::{Blob, Remote};
use coord_job::bundle::Bundle;
use coord_proto::Connection;

use crate::failure::Outcome;
use crate::progress;

/// Uploads the manifest and those of its files that `wanted` picks. Returns the manifest's blob.
#[tracing::instrument(skip_all)]
pub async fn upload(
    bundle: &Bundle,
    connection: &Connection,
    wanted: impl Fn(&Blob) -> bool,
) -> Outcome<Blob> {
    let json = serde_json::to_vec(&bundle.manifest)?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, &json)?;
    let manifest = Blob::of(&json);
    let files =
        bundle.files.iter().filter(|(blob, _)| wanted(blob)).map(|(blob, path)| (*blob, path.clone()));
    let files: Vec<_> = files.chain([(manifest, file.path().to_owned())]).collect();
    let progress = progress::transfers("uploading", files.iter().map(|(blob, _)| *blob).collect());
    Remote(connection.clone()).upload(files, &progress).await?;
    Ok(manifest)
}
