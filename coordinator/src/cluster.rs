//! The state that a coordinator's tasks share, and reading a job's manifest from it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, bail, ensure};
use coord_blobs::{Blob, BlobStore, Digest};
use coord_job::Manifest;
use coord_model::files::is_config_file;
use coord_model::resources::Workload;
use coord_model::{Model, ModelSpec, read_spec, starting_values};
use tokio::sync::{Semaphore, watch};

use crate::access::{AgentNames, Secrets, SignInCodes};
use crate::fleet::Fleet;
use crate::jobs::Jobs;
use crate::lock;
use crate::metrics::Metrics;
use crate::pools::Pool;
use crate::queue::Queue;
use crate::rentals::Rentals;
use crate::scheduler::{Demand, PlanCache};
use crate::store::Store;

const MAX_MANIFEST_BYTES: u64 = 256 << 20;
const QUEUED_JOBS_READ_AT_ONCE: usize = 4;

pub struct Cluster {
    pub store: Store,
    pub blobs: Arc<BlobStore>,
    pub secrets: Secrets,
    pub sign_in_codes: SignInCodes,
    pub agent_names: AgentNames,
    pub jobs: Jobs,
    pub fleet: Arc<Fleet>,
    pub queue: Queue,
    pub rentals: Rentals,
    pub pools: Vec<Pool>,
    pub metrics: Metrics,
    pub embedded: bool,
    /// The addresses of every coordinator that may lead.
    pub addresses: watch::Sender<Vec<String>>,
    /// Limits how many queued jobs read their manifests at once, so that they do not starve the running jobs
    /// when a coordinator starts.
    pub manifest_reads: Semaphore,
    pub gc_lock: tokio::sync::Mutex<()>,
    /// Models are downloaded one file at a time.
    pub hub_lock: tokio::sync::Mutex<()>,
    plan_caches: Mutex<HashMap<Digest, Weak<PlanCache>>>,
}

/// How much of a job must have been uploaded.
#[derive(Clone, Copy, PartialEq)]
pub enum Uploaded {
    Configs,
    Everything,
}

impl Cluster {
    pub async fn open(
        store: Store,
        blobs: BlobStore,
        addresses: Vec<String>,
        embedded: bool,
        rentals: Rentals,
        pools: Vec<Pool>,
    ) -> Result<Arc<Self>> {
        let (blobs, secrets) = (Arc::new(blobs), Secrets::load(&store).await?);
        rentals.restore_tokens(&secrets)?;
        Ok(Arc::new(Self {
            secrets,
            sign_in_codes: SignInCodes::default(),
            agent_names: AgentNames::load(&store).await?,
            jobs: Jobs::load(&store, &blobs).await?,
            store,
            blobs,
            fleet: Arc::default(),
            queue: Queue::default(),
            rentals,
            pools,
            metrics: Metrics::new()?,
            embedded,
            addresses: watch::Sender::new(addresses),
            manifest_reads: Semaphore::new(QUEUED_JOBS_READ_AT_ONCE),
            gc_lock: Default::default(),
            hub_lock: Default::default(),
            plan_caches: Mutex::default(),
        }))
    }

    pub async fn read_manifest(&self, manifest: Blob) -> Result<Manifest> {
        ensure!(manifest.size <= MAX_MANIFEST_BYTES, "the job's manifest is over 256 MiB; use fewer images");
        ensure!(
            self.blobs.contains(&manifest),
            "the job's manifest is not on the coordinator; submit the job again"
        );
        let json = self.blobs.read(&manifest).await?;
        Ok(tokio::task::spawn_blocking(move || Manifest::from_json(&json)).await??)
    }

    /// Reads and checks a job, which may come from any client.
    pub async fn read_job(
        self: &Arc<Self>,
        manifest: Blob,
        uploaded: Uploaded,
    ) -> Result<(Manifest, Demand)> {
        let manifest = self.read_manifest(manifest).await?;
        for (name, blob) in &manifest.model.files {
            if uploaded == Uploaded::Everything || is_config_file(name) {
                self.require_blob(name, blob)?;
                self.blobs.fetch(blob).await?;
            }
        }
        let cluster = self.clone();
        let read = move || {
            let model = manifest.model.files_in(cluster.blobs.folder());
            if uploaded == Uploaded::Everything {
                manifest.all_images().try_for_each(|image| {
                    image.blobs().try_for_each(|blob| cluster.require_blob(&image.name, &blob))
                })?;
                starting_values(&Model::open(&model)?, &manifest.trainable())?;
            }
            let spec = read_spec(&model)?;
            if let Some(problem) = manifest.mismatch(&*spec) {
                bail!(problem);
            }
            let plan_cache = cluster.plan_cache(spec.clone(), manifest.workload(&*spec));
            let demand = Demand::with_plan_cache(&manifest, plan_cache);
            Ok((manifest, demand))
        };
        tokio::task::spawn_blocking(read).await?
    }

    fn require_blob(&self, name: &str, blob: &Blob) -> Result<()> {
        ensure!(self.blobs.contains(blob), "{name} is not on the coordinator; submit the job again");
        Ok(())
    }

    /// Jobs with equal architectures and workloads share one cache.
    fn plan_cache(&self, spec: Arc<dyn ModelSpec>, workload: Workload) -> Arc<PlanCache> {
        let (key, mut known) = (Digest::of(format!("{spec:?} {workload:?}")), lock(&self.plan_caches));
        known.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let plan_cache = Arc::new(PlanCache::new(spec, workload));
            known.retain(|_, other| other.strong_count() > 0);
            known.insert(key, Arc::downgrade(&plan_cache));
            plan_cache
        })
    }
}
