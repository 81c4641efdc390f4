use std::sync::Arc;

use anyhow::{Result, ensure};
use coord_blobs::{Blob, BlobFolder};
use coord_job::Manifest;
use coord_model::{Architecture, Model};

use crate::access::Secrets;
use crate::dispatch::Queue;
use crate::fleet::Fleet;
use crate::jobs::Jobs;
use crate::scheduler::Demand;
use crate::store::Store;

const MAX_MANIFEST_BYTES: u64 = 256 << 20;

/// Everything that a coordinator's tasks share.
pub struct Cluster {
    pub store: Store,
    pub blobs: BlobFolder,
    pub secrets: Secrets,
    pub jobs: Jobs,
    pub fleet: Fleet,
    pub queue: Queue,
    pub embedded: bool,
}

/// How much of a job must have been uploaded.
#[derive(Clone, Copy, PartialEq)]
pub enum Uploaded {
    Configs,
    Everything,
}

impl Cluster {
    pub async fn open(store: Store, blobs: BlobFolder, embedded: bool) -> Result<Arc<Self>> {
        let (secrets, jobs) = (Secrets::load(&store).await?, Jobs::load(&store).await?);
        Ok(Arc::new(Self {
            store,
            blobs,
            secrets,
            jobs,
            fleet: Fleet::default(),
            queue: Queue::default(),
            embedded,
        }))
    }

    /// Reads and checks a job, which may come from any client.
    pub async fn read_job(&self, manifest: Blob, uploaded: Uploaded) -> Result<(Manifest, Demand)> {
        let blobs = self.blobs.clone();
        let read = move || {
            ensure!(
                manifest.size <= MAX_MANIFEST_BYTES,
                "the job's manifest is over 256 MiB; use fewer pictures"
            );
            ensure!(
                blobs.contains(&manifest),
                "the job's manifest is not on the coordinator; submit the job again"
            );
            let manifest = Manifest::from_json(&blobs.read(&manifest)?)?;
            let model = manifest.model.files_in(&blobs);
            if uploaded == Uploaded::Everything {
                let pictures = manifest.all_pictures().map(|picture| (&picture.name, &picture.file));
                for (name, blob) in manifest.model.files.iter().chain(pictures) {
                    ensure!(blobs.contains(blob), "{name} is not on the coordinator; submit the job again");
                }
                Model::open(&model)?;
            }
            let demand = Demand::new(&manifest, Architecture::read(&model)?);
            Ok((manifest, demand))
        };
        tokio::task::spawn_blocking(read).await?
    }
}
