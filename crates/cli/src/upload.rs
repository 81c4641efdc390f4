//! Sends a job's manifest and files to the coordinator.

use coord_blobs::{Blob, Remote};
use coord_job::bundle::Bundle;
use coord_proto::v1::SubmitRequest;
use coord_proto::{Connection, explain};
use tonic::Status;

use crate::failure::Outcome;
use crate::progress;
use crate::terminal::print_status;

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

/// Has the coordinator download the files that are on the hub, since a home connection uploads slowly. Returns
/// false if it cannot, as for a gated model.
pub async fn fetch_on_coordinator(bundles: &[Bundle], connection: &Connection) -> Outcome<bool> {
    let mut show = progress::downloads();
    for bundle in bundles.iter().filter(|bundle| !bundle.manifest.model.hub.is_empty()) {
        let manifest = Some(upload(bundle, connection, |_| false).await?.into());
        let fetch = async {
            let mut updates = connection
                .jobs()
                .fetch_model(SubmitRequest { manifest, ..Default::default() })
                .await?
                .into_inner();
            while let Some(update) = updates.message().await? {
                show(
                    &format!("{} on the coordinator", update.file),
                    update.done_bytes,
                    Some(update.total_bytes),
                );
            }
            Ok::<_, Status>(())
        };
        if let Err(status) = fetch.await {
            print_status(format_args!("the model goes through this machine, since {}", explain(&status)));
            return Ok(false);
        }
    }
    Ok(true)
}
