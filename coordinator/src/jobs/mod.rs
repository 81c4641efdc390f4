//! The index of all jobs. Clients watch the state in memory, and the store follows it.

mod history;
mod job;
mod unsaved;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use coord_blobs::{Blob, BlobStore};
use coord_job::Manifest;
use coord_job::settings::JobName;
use coord_proto::v1::{self, JobState, ResultFile};
pub use job::{DesiredState, Job, JobLock};

use crate::store::{Batch, JobRecord, Store, key};
use crate::{lock, unix_time};

/// What a submission says about its job beside the manifest. The fields are those of [`JobRecord`].
#[derive(Clone, Default)]
pub struct Origin {
    pub trace: String,
    pub inputs: String,
    pub sweep: String,
    pub rent: Option<v1::RentRequest>,
}

impl Origin {
    pub fn new(inputs: String, sweep: Option<JobName>, rent: Option<v1::RentRequest>) -> Self {
        Self {
            inputs,
            sweep: sweep.map(|name| name.to_string()).unwrap_or_default(),
            rent,
            ..Default::default()
        }
    }
}

/// Starts the deadline of a job that may rent, and its count of failed machines.
pub fn begin_renting(record: &mut JobRecord, manifest: &Manifest) {
    if let Some(max_cost) = manifest.settings.cluster.max_cost.filter(|_| record.job.rent.is_some()) {
        (record.renting_since, record.rent_budget) = (unix_time().as_secs_f64(), max_cost.get());
    }
}

pub struct Jobs {
    index: Mutex<Index>,
    store: Store,
    blobs: Arc<BlobStore>,
}

#[derive(Default)]
struct Index {
    in_order: BTreeMap<u64, Arc<Job>>,
    /// Each job's sequence number by id, including jobs whose first save is in progress.
    sequences: HashMap<String, u64>,
    next_sequence: u64,
}

impl Jobs {
    pub async fn load(store: &Store, blobs: &Arc<BlobStore>) -> Result<Self> {
        let mut files = HashMap::<_, Vec<_>>::new();
        for (key, file) in store.scan::<ResultFile>(key::FILES, key::FILES).await? {
            files.entry(key.split('/').nth(1).unwrap_or_default().to_owned()).or_default().push(file);
        }
        let mut index = Index::default();
        for (_, mut record) in store.scan::<JobRecord>(key::JOBS, key::JOBS).await? {
            record.job.files = files.remove(&record.job.id).unwrap_or_default();
            index.next_sequence = index.next_sequence.max(record.sequence + 1);
            index.sequences.insert(record.job.id.clone(), record.sequence);
            index.in_order.insert(record.sequence, Job::new(record, store.clone(), blobs.clone()));
        }
        Ok(Self { index: index.into(), store: store.clone(), blobs: blobs.clone() })
    }

    /// The job is locked before it becomes visible, so the caller is its first holder.
    pub async fn create(
        &self,
        manifest: &Manifest,
        blob: Blob,
        owner: &str,
        Origin { trace, inputs, sweep, rent }: Origin,
    ) -> Result<(Arc<Job>, Option<JobLock>)> {
        let (id, sequence) = lock(&self.index).reserve();
        let status = v1::Job {
            id,
            name: manifest.name.to_string(),
            owner: owner.into(),
            sweep,
            rent,
            state: JobState::Queued.into(),
            steps: manifest.steps(),
            manifest: Some(blob.into()),
            submitted_at: unix_time().as_secs(),
            ..Default::default()
        };
        let mut record = JobRecord { job: status, sequence, trace, inputs, ..Default::default() };
        begin_renting(&mut record, manifest);
        let job = Job::new(record, self.store.clone(), self.blobs.clone());
        let job_lock = job.acquire().await;
        job.save().await?;
        lock(&self.index).in_order.insert(sequence, job.clone());
        Ok((job, job_lock))
    }

    pub async fn remove(&self, job: &Job, _: &JobLock) -> Result<()> {
        let lists = [key::files, key::loss, key::log].map(|list| list(&job.id));
        self.store
            .write(lists.into_iter().fold(Batch::default().delete(key::job(&job.id)), Batch::delete_under))
            .await?;
        let mut index = lock(&self.index);
        if let Some(sequence) = index.sequences.remove(&job.id) {
            index.in_order.remove(&sequence);
        }
        Ok(())
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<Arc<Job>> {
        lock(&self.index).in_order.values().cloned().collect()
    }

    /// Oldest first, without their files.
    pub fn statuses(&self) -> Vec<v1::Job> {
        self.all().into_iter().map(|job| v1::Job { files: Vec::new(), ..job.status() }).collect()
    }

    /// Finds a job by id, or else the newest with that name, preferring `owner`'s jobs.
    pub fn find(&self, wanted: &str, owner: &str) -> Option<Arc<Job>> {
        let Index { in_order, sequences, .. } = &*lock(&self.index);
        let by_id = sequences.get(wanted).and_then(|sequence| in_order.get(sequence));
        let named = in_order.values().filter(|job| job.record.borrow().job.name == wanted);
        // A job of `coord sample` has no steps, and the name of the job that it samples.
        let preference = |job: &v1::Job| (job.steps > 0, job.owner == owner);
        by_id.or_else(|| named.max_by_key(|job| preference(&job.record.borrow().job))).cloned()
    }
}

impl Index {
    fn reserve(&mut self) -> (String, u64) {
        let mut id = String::new();
        while id.is_empty() || self.sequences.contains_key(&id) {
            id = hex::encode(rand::random::<[u8; 4]>());
        }
        self.sequences.insert(id.clone(), self.next_sequence);
        self.next_sequence += 1;
        (id, self.next_sequence - 1)
    }
}
