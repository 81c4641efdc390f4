//! Submits a stored job again, perhaps with other settings.

use std::sync::Arc;

use coord_blobs::Blob;
use coord_job::Override;
use coord_job::rerun::reruns;
use coord_model::Model;
use coord_proto::printable;
use coord_proto::v1::{JobSettings, RerunRequest, RerunResponse};
use tonic::Status;

use crate::access::Caller;
use crate::cluster::{Cluster, Uploaded};
use crate::jobs::{Job, Origin};
use crate::lifecycle;
use crate::status::{internal, invalid};

pub async fn settings(cluster: &Cluster, job: &Job) -> Result<JobSettings, Status> {
    let manifest = cluster.read_manifest(job.manifest().map_err(internal)?).await.map_err(invalid)?;
    let (inputs, prompts) =
        (job.record.borrow().inputs.clone(), manifest.samples().map(|sample| sample.prompt));
    Ok(JobSettings { toml: manifest.job_toml(&inputs), prompts: prompts.collect() })
}

pub async fn rerun(
    cluster: Arc<Cluster>,
    job: Arc<Job>,
    RerunRequest { set, rent, .. }: RerunRequest,
    caller: Caller,
) -> Result<RerunResponse, Status> {
    let parse = |text: &String| {
        text.parse().map_err(|error| Status::invalid_argument(format!("{}: {error}", printable(text))))
    };
    let overrides: Vec<Override> = set.iter().map(parse).collect::<Result<_, _>>()?;
    let (old, _) =
        cluster.read_job(job.manifest().map_err(internal)?, Uploaded::Everything).await.map_err(invalid)?;
    let (inputs, blobs, runtime) =
        (job.record.borrow().inputs.clone(), cluster.blobs.clone(), tokio::runtime::Handle::current());
    let change = move || {
        let dimensions = |blob: &Blob| {
            let bytes = runtime.block_on(blobs.read(blob)).map_err(|error| error.to_string())?;
            Ok(coord_job::images::decode(&bytes).map_err(|error| error.to_string())?.dimensions())
        };
        let (model, mut warnings) = (Model::open(&old.model.files_in(blobs.folder()))?, Vec::new());
        anyhow::Ok((reruns((&old, &inputs), &overrides, &model, &dimensions, &mut warnings)?, warnings))
    };
    let (changed, mut warnings) = tokio::task::spawn_blocking(change)
        .await
        .map_err(|error| internal(error.into()))?
        .map_err(invalid)?;
    warnings.sort();
    warnings.dedup();
    let mut jobs = Vec::new();
    for one in changed {
        jobs.push(
            lifecycle::submit_manifest(
                &cluster,
                &one.manifest,
                &caller,
                Origin::new(one.inputs, one.sweep, rent),
            )
            .await?,
        );
    }
    Ok(RerunResponse { jobs, warnings })
}
