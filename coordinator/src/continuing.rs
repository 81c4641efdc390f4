//! Under `coord run`, submitting a job again continues the stored one, unless that would change its weights.

use std::sync::Arc;

use coord_blobs::Blob;
use coord_job::Manifest;
use coord_proto::v1::{self, JobState};

use crate::cluster::Cluster;
use crate::jobs::Job;

pub enum EarlierRun {
    None,
    /// The job, with the manifest that it last ran.
    Continues(Arc<Job>, Box<Manifest>),
    /// Why the most similar run cannot be continued, as a sentence for the new job's log.
    Differs(String),
}

pub async fn find(cluster: &Cluster, manifest: &Manifest) -> EarlierRun {
    let mut refusals = Vec::new();
    let jobs = if cluster.embedded && !manifest.only_samples { cluster.jobs.all() } else { Vec::new() };
    for job in jobs.into_iter().rev() {
        let status = job.status();
        if status.name != manifest.name.as_str() || status.state() == JobState::Cancelled {
            continue;
        }
        let old = async { cluster.read_manifest(job.manifest()?).await }.await;
        let is_stored = |file: &v1::ResultFile| {
            Blob::from_wire(file.blob.as_ref()).is_ok_and(|blob| cluster.blobs.contains(&blob))
        };
        let (differences, cause) = match old.ok().filter(|_| status.files.iter().all(is_stored)) {
            None => (1, "some of its files in .coord are gone".into()),
            Some(old) => match &manifest.training_changes(&old)[..] {
                [] if status.step <= manifest.steps() => return EarlierRun::Continues(job, old.into()),
                [] => (0, format!("the job now has only {} steps", manifest.steps())),
                changes => (changes.len(), format!("of a change in {}", changes.join(" and "))),
            },
        };
        refusals.extend((status.step > 0).then_some((differences, status.step, cause)));
    }
    refusals.into_iter().min_by_key(|(differences, ..)| *differences).map_or(
        EarlierRun::None,
        |(_, step, cause)| {
            EarlierRun::Differs(format!(
                "starting from step 0, and not from the earlier run's step {step}, because {cause}"
            ))
        },
    )
}
