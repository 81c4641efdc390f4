//! The models that the cluster has, which are those of its jobs.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use coord_blobs::{Blob, Digest};
use coord_job::ModelRef;
use coord_model::files::{ASSISTANT, START};
use serde::Serialize;

use super::Drafts;

#[derive(Clone, Serialize)]
pub struct StoredModel {
    /// What `model.base` is set to. Two models can have one name, so a hash of the files follows it.
    pub id: String,
    /// The name of the newest job that has it.
    job: String,
    #[serde(skip)]
    pub model: Arc<ModelRef>,
}

/// By the job's manifest, which is slow to read.
pub(super) type ModelCache = tokio::sync::Mutex<HashMap<Blob, StoredModel>>;

impl Drafts {
    pub(super) async fn stored_models(&self) -> Vec<StoredModel> {
        let (mut cache, mut models) = (self.models.lock().await, BTreeMap::<_, StoredModel>::new());
        let mut earlier = std::mem::take(&mut *cache);
        for job in self.cluster.jobs.all().iter().filter(|job| job.record.borrow().job.steps > 0) {
            let Ok(blob) = job.manifest() else { continue };
            let mut stored = match earlier.remove(&blob).or_else(|| cache.get(&blob).cloned()) {
                Some(stored) => stored,
                None => {
                    let Ok(manifest) = self.cluster.read_manifest(blob).await else { continue };
                    let mut model = manifest.model;
                    model.files.retain(|name, _| ![START, ASSISTANT].contains(&name.as_str()));
                    let id =
                        format!("{}@{:.8}", model.name, Digest::of(format!("{:?}", model.files)).to_string());
                    StoredModel { id, job: manifest.name.to_string(), model: model.into() }
                }
            };
            models.get(&stored.id).inspect(|same| stored.model = same.model.clone());
            cache.insert(blob, stored.clone());
            models.insert(stored.id.clone(), stored);
        }
        models.into_values().collect()
    }
}
