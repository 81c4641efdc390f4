//! The scheduler's view of a job.

use std::sync::Arc;

use coord_blobs::{Blob, Digest};
use coord_job::Manifest;
use coord_job::settings::{Cluster, Count, Precision, SyncMode, Workers};
use coord_model::ModelSpec;
use coord_step::local_scaling::{MAX_RATE_SCALE, MAX_TOTAL_WEIGHT};
use coord_step::{Pace, Sharing};

use super::sampling::Sampling;
use super::{DeviceKey, PlanCache};

/// A job's requirements and progress.
#[derive(Clone, Debug)]
pub struct Demand {
    pub plan_cache: Arc<PlanCache>,
    /// Equal for jobs whose slots take equally long.
    pub speed_key: Digest,
    /// Equal for jobs that can start on the same devices.
    pub(super) class: Digest,
    pub model: Vec<Blob>,
    /// Whether agents can download the model from the hub themselves.
    pub(super) is_on_hub: bool,
    pub(super) steps: u32,
    pub(super) sampling: Sampling,
    pub batch: u32,
    pub images_per_slot: u32,
    pub precision: Precision,
    pub cluster: Cluster,
    /// With more workers, `local` finishes its steps sooner but learns too little from each.
    pub(super) max_local_workers: usize,
    pub(super) history: History,
    /// Whether a second worker may join later, although the job is planned for one.
    pub(super) may_grow: bool,
}

/// A job's progress so far.
#[derive(Clone, Debug, Default)]
pub struct History {
    pub steps_left: u32,
    pub spent: f64,
    /// A job that has started before does not wait for all its `workers` again.
    pub has_started: bool,
    /// The devices that the job must not use.
    pub excluded: Vec<DeviceKey>,
    /// Under `local`, the steps in a round of the current run, which joiners cannot change.
    pub interval: Option<u32>,
    pub owner: String,
    /// The job's id, if machines may be rented for it.
    pub renting_job: Option<String>,
}

impl Demand {
    pub fn new(manifest: &Manifest, model: Arc<dyn ModelSpec>) -> Self {
        let workload = manifest.workload(&*model);
        Self::with_plan_cache(manifest, Arc::new(PlanCache::new(model, workload)))
    }

    /// `plan_cache` must be for the manifest's workload. Other jobs may share it.
    pub(crate) fn with_plan_cache(manifest: &Manifest, plan_cache: Arc<PlanCache>) -> Self {
        let (settings, workload) = (&manifest.settings, &plan_cache.estimator.workload);
        let speed_depends_on =
            (&plan_cache.estimator.spec, &workload.trainable, workload.size, settings.train.precision);
        let speed_key = Digest::of(format!("{speed_depends_on:?}"));
        let demand = Self {
            speed_key,
            class: speed_key,
            plan_cache,
            model: manifest.model.files.values().copied().collect(),
            is_on_hub: !manifest.model.hub.is_empty(),
            steps: manifest.steps(),
            sampling: Sampling::of(manifest),
            batch: settings.train.batch.get(),
            images_per_slot: if manifest.class_images.is_empty() { 1 } else { 2 },
            precision: settings.train.precision,
            cluster: settings.cluster.clone(),
            max_local_workers: if settings.train.optimizer.estimates_rate() {
                MAX_TOTAL_WEIGHT
            } else {
                MAX_RATE_SCALE
            },
            history: History::default(),
            may_grow: false,
        };
        demand.with_history(History { steps_left: manifest.steps(), ..Default::default() })
    }

    pub fn with_history(&self, history: History) -> Self {
        let Self { plan_cache, speed_key, batch, images_per_slot, precision, cluster, model, .. } = self;
        let cluster = Cluster { priority: 0, ..cluster.clone() };
        let budget = cluster.max_cost.map(|_| (history.steps_left, history.spent, model, &self.sampling));
        let job = (speed_key, &plan_cache.estimator.workload, batch, images_per_slot, precision, cluster);
        let class = Digest::of(format!(
            "{job:?} {budget:?} {:?}",
            (
                self.max_local_workers,
                history.has_started,
                &history.excluded,
                &history.owner,
                &history.renting_job
            )
        ));
        Self { class, history, ..self.clone() }
    }

    pub fn may_be_shared(&self) -> bool {
        match self.cluster.workers {
            Workers::Auto => self.max_workers() > 1,
            Workers::Exactly(count) => count.get() > 1,
        }
    }

    /// A worker that updates block-wise has no gradient to exchange, so nobody could join it.
    pub(super) fn may_update_blockwise(&self) -> bool {
        self.plan_cache.estimator.workload.may_update_blockwise() && !self.may_be_shared() && !self.may_grow
    }

    /// The same job without its choice of devices, for asking whether it fits on one.
    pub fn on_one_device(&self) -> Self {
        let workers = if self.may_be_shared() { Workers::Auto } else { self.cluster.workers };
        Self { cluster: Cluster { workers, sync: self.cluster.sync, ..Default::default() }, ..self.clone() }
    }

    /// The most workers that `workers = "auto"` uses.
    pub(super) fn max_workers(&self) -> usize {
        if self.cluster.sync == SyncMode::Local { self.max_local_workers } else { self.batch as usize }
    }

    /// Converts a device's pace for images to its pace for the protocol's slots, which under `local` are
    /// whole steps.
    pub fn slot_pace(&self, pace: Pace) -> Pace {
        if self.cluster.sync == SyncMode::Local { Pace::per_slot(pace.seconds(self.batch)) } else { pace }
    }

    pub(super) fn with_sync(&self, sync: SyncMode) -> Self {
        Self { cluster: Cluster { sync, ..self.cluster.clone() }, ..self.clone() }
    }

    pub(super) fn requested_workers(&self) -> usize {
        match self.cluster.workers {
            Workers::Auto => 1,
            Workers::Exactly(count) => count.get() as usize,
        }
    }

    pub(super) fn min_workers(&self) -> usize {
        if self.history.has_started { 1 } else { self.requested_workers() }
    }

    pub(super) fn can_afford(&self, cost: f64) -> bool {
        self.cluster.max_cost.is_none_or(|cap| self.history.spent + cost <= cap.get())
    }

    /// The same job, once it is known to have one worker.
    pub(super) fn with_one_worker(&self) -> Self {
        let workers = Workers::Exactly(Count::of::<1>());
        Self {
            cluster: Cluster { workers, ..self.cluster.clone() },
            may_grow: self.may_be_shared(),
            ..self.clone()
        }
    }

    pub fn sharing(&self) -> Sharing {
        if self.cluster.workers == Workers::Auto { Sharing::Fastest } else { Sharing::Everyone }
    }
}
