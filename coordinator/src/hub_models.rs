//! Downloads a job's model from the Hugging Face Hub into the blob store.

use std::fs::File;
use std::sync::Arc;

use coord_blobs::{Blob, BlobFolder, Keeper};
use coord_job::ModelRef;
use coord_model::{HubAccess, ModelError, cached_hub_file, download_from_hub};
use coord_proto::v1::FetchProgress;
use tokio::sync::mpsc::Sender;
use tonic::Status;

use crate::cluster::Cluster;
use crate::status::internal;

type Updates = Sender<Result<FetchProgress, Status>>;

pub async fn fetch(
    cluster: Arc<Cluster>,
    model: ModelRef,
    access: HubAccess,
    updates: Updates,
) -> Result<(), Status> {
    for (name, hub_path) in model.hub {
        let is_missing = |blob: &Blob| !cluster.blobs.contains(blob);
        let Some(blob) = model.files.get(&name).copied().filter(is_missing) else { continue };
        let _guard = cluster.hub_lock.lock().await;
        // A caller who has gone gets no further files. One that is under way is finished for the next attempt.
        if updates.is_closed() || !is_missing(&blob) {
            continue;
        }
        cluster.reserve(blob.size).await?;
        let (folder, updates) = (cluster.blobs.folder().clone(), updates.clone());
        let report = move |done_bytes| {
            let _ = updates.try_send(Ok(FetchProgress {
                file: name.clone(),
                done_bytes,
                total_bytes: blob.size,
            }));
        };
        let downloaded =
            tokio::task::spawn_blocking(move || download(&folder, &blob, &hub_path, access, report)).await;
        downloaded.map_err(|error| internal(error.into()))?.map_err(|error| {
            Status::failed_precondition(format!("the coordinator cannot download it by itself: {error}"))
        })?;
        cluster.blobs.persist(&blob).await?;
    }
    Ok(())
}

fn download(
    folder: &BlobFolder,
    blob: &Blob,
    hub_path: &str,
    access: HubAccess,
    report: impl Fn(u64),
) -> Result<(), ModelError> {
    // The coordinator often runs on a desktop that has the model from `coord run`.
    if let Some(cached) =
        cached_hub_file(hub_path).filter(|path| Blob::of_file(path).is_ok_and(|found| found == *blob))
        && folder.put_with(blob.size, |out| std::io::copy(&mut File::open(cached)?, out).map(drop)).is_ok()
    {
        return Ok(());
    }
    download_from_hub(
        hub_path,
        &folder.path(blob),
        (&blob.sha256.to_string(), blob.size),
        access,
        &mut |_, done, _| report(done),
    )
}
