use coord_blobs::{Blob, Digest};
use coord_job::Manifest;
use coord_job::settings::{Cluster, Count, Precision, Workers};
use coord_model::Architecture;
use coord_model::needs::Needs;
use coord_step::Sharing;

/// What the scheduler knows about a job.
#[derive(Clone, Debug)]
pub struct Demand {
    pub needs: Needs,
    /// Equal for jobs whose slots take equally long.
    pub kind: Digest,
    pub model: Vec<Blob>,
    /// Those that are still to be taken.
    pub steps: u32,
    pub batch: u32,
    pub pictures_per_slot: u32,
    pub precision: Precision,
    pub cluster: Cluster,
    /// What earlier runs have cost.
    pub spent: f64,
}

impl Demand {
    pub fn new(manifest: &Manifest, architecture: Architecture) -> Self {
        let settings = &manifest.settings;
        let workload = manifest.workload(architecture);
        let speed_depends_on =
            (&workload.architecture, workload.adapters, workload.size, settings.train.precision);
        Self {
            kind: Digest::of(format!("{speed_depends_on:?}")),
            needs: Needs::new(workload),
            model: manifest.model.files.values().copied().collect(),
            steps: manifest.steps(),
            batch: settings.train.batch.get(),
            pictures_per_slot: if manifest.class_pictures.is_empty() { 1 } else { 2 },
            precision: settings.train.precision,
            cluster: settings.cluster.clone(),
            spent: 0.0,
        }
    }

    pub(super) fn may_be_shared(&self) -> bool {
        match self.cluster.workers {
            Workers::Auto => self.batch > 1,
            Workers::Exactly(count) => count.get() > 1,
        }
    }

    /// The same job, once it is known to have one worker.
    pub(super) fn alone(&self) -> Self {
        let workers = Workers::Exactly(Count::of::<1>());
        Self { cluster: Cluster { workers, ..self.cluster.clone() }, ..self.clone() }
    }

    pub fn sharing(&self) -> Sharing {
        if self.cluster.workers == Workers::Auto { Sharing::Fastest } else { Sharing::Everyone }
    }
}
